"""The backend under test, and the cases that it takes."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import moorage
from moorage.errors import UnsupportedError
from moorage.graph.values import Array
from moorage.memory import Allocator, TensorHandle
from moorage.runtime.network import Network
from moorage.testing import _onnx_cases, _own_cases
from moorage.testing._case import Case
from moorage.testing._verdict import NotChecked, during

_TRIES = 8
"""How many of an operator's cases a quick check offers, before it takes the operator as absent."""


@dataclass(frozen=True)
class Subject:
    id: str
    plugin: object | None
    options: Mapping[str, Any]
    allocators: Sequence[Allocator]
    time_limit: float
    full: bool

    @contextmanager
    def started(self) -> Iterator[Trial]:
        """A runtime of its own, so that what one check breaks does not fail the next."""
        with moorage.Runtime(
            plugins=None if self.plugin is None else [],
            options={self.id: self.options} if self.plugin is None else None,
        ) as runtime:
            if self.plugin is not None:
                runtime.register(self.plugin, options={self.id: self.options})
            yield Trial(self, runtime)


class Trial:
    """The backend, opened for one check."""

    def __init__(self, subject: Subject, runtime: moorage.Runtime) -> None:
        self.subject, self.runtime, self.id = subject, runtime, subject.id
        self.opened = runtime._backends[subject.id].require()
        self.capabilities = self.opened.capabilities

    def takes(self, case: Case) -> bool:
        backend = self.opened.backend
        with during(f"When offered {case.name}"), suppress(UnsupportedError):
            if case.graph and not any(backend.why_not(node) for node in case.graph.nodes):
                backend.prepare(case.graph, dict(self.opened.options))
                return case.undisputed
        return False

    def taken(self, cases: Iterable[Case]) -> Iterator[Case]:
        return filter(self.takes, cases)

    def probe(self, rows: int = 37) -> Case:
        """Something to run, for the checks that are not about one operator."""
        for case in self.taken(chain(_own_cases.chains(rows), _own_cases.awkward())):
            return case
        for case in self._published():
            return case
        raise NotChecked("The backend takes none of the kit's models.")

    def cases(self) -> list[Case]:
        """Our own, then one of ONNX's for each operator that the backend takes, or all of them."""
        chains = islice(self.taken(_own_cases.chains()), None if self.subject.full else 1)
        cases = [*chains, *self.taken(_own_cases.awkward()), *self._published()]
        if not cases:
            raise NotChecked("The backend takes none of the kit's models.")
        return cases

    def in_time(self, cases: Sequence[Case]) -> Iterator[Case]:
        """The first case, and others until the time is up: a driver may compile each for long."""
        deadline = time.monotonic() + self.subject.time_limit
        for case in cases:
            yield case
            if time.monotonic() > deadline and not self.subject.full:
                return

    def load(self, case: Case, **settings: Any) -> Network:
        return self.runtime.load(case.model, backends=[self.id], **settings)

    def handle(self, array: Array) -> TensorHandle:
        handle = self.runtime.allocate_tensor(self.id, array.shape, array.dtype)
        with handle.map("w") as mapped:
            mapped[...] = array
        return handle

    def verify(self, case: Case, **settings: Any) -> None:
        """Run twice: the second run finds what the first one left in memory."""
        network = self.load(case, **settings)
        try:
            for _ in range(2):
                case.verify(network.run(case.inputs))
        finally:
            network.unload()

    def _published(self) -> Iterator[Case]:
        for cases in _onnx_cases.by_operator().values():
            if self.subject.full:
                yield from self.taken(_forms(cases))
            else:
                yield from islice(self.taken(_forms(cases[:_TRIES])), 1)


def _forms(cases: Iterable[Case]) -> Iterator[Case]:
    """ONNX's cases feed every operand, where real models store most of them."""
    for case in cases:
        if len(case.inputs) > 1:
            yield case.with_weights
        yield case
