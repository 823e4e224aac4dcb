"""The backend under test, and the cases that it takes."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar
from unittest.mock import patch

import moorage
from moorage._progress import progress
from moorage.compilation.lowering import lowered
from moorage.errors import UnsupportedError
from moorage.formats.load import load
from moorage.graph.values import Array, Subgraph
from moorage.memory import Allocator, TensorHandle
from moorage.plugins.compiler import Compiler, Task
from moorage.runtime.network import Network
from moorage.testing import _onnx_cases, _own_cases, _selection
from moorage.testing._attribute_cases import variations
from moorage.testing._case import Case
from moorage.testing._journal import Journal, Outcome
from moorage.testing._kernel_cases import kernel_forms
from moorage.testing._networks import networks
from moorage.testing._verdict import Failure, NotChecked, during, expect, explain

_NO_MODEL = "The backend takes none of the kit's models."
_LEFT_OUT = {"refused": "refused", "unsized": "whose sizes depend on values, so not guarded"}
_NAMED = 3


class OwnModel(NamedTuple):
    """One of the author's own."""

    name: str
    model: Any
    inputs: Mapping[str, Any] | None


_Named = TypeVar("_Named", Case, OwnModel)


@dataclass(frozen=True)
class Subject:
    """The backend under test, and what its check was asked for."""

    id: str
    plugin: object | None
    options: Mapping[str, Any]
    allocators: Sequence[Allocator]
    models: Sequence[OwnModel]
    time_limit: float
    full: bool
    fail_fast: bool
    cases: list[Case] = field(default_factory=list)
    """Those that it takes, once the first check has asked."""

    @contextmanager
    def started(self, journal: Journal, *, alone: bool = True) -> Iterator[Trial]:
        """A runtime of its own, so that what one check breaks does not fail the next."""
        options = {self.id: self.options}
        if self.plugin is None:
            runtime = moorage.Runtime(options=options)
        else:
            runtime = moorage.Runtime(plugins=[] if alone else None)
        with runtime:
            if self.plugin is not None:
                if rival := runtime._backends.by_id.get(self.id):
                    runtime.deregister(rival.plugin)
                runtime.register(self.plugin, options=options)
            yield Trial(self, runtime, journal)


class Trial:
    """The backend, opened for one check."""

    def __init__(self, subject: Subject, runtime: moorage.Runtime, journal: Journal) -> None:
        self.subject, self.runtime, self.id, self.journal = subject, runtime, subject.id, journal
        self.opened = runtime._backends[subject.id].require()
        self.capabilities = self.opened.capabilities
        self._tasks: Counter[str] = Counter()

    def graph(self, case: Case) -> Subgraph | None:
        """The model as this backend gets it, with the composite nodes that it takes whole."""
        if case.graph and self.capabilities.composite_operators:
            kept = {node.op for node in case.graph.nodes}
            if any(node.op_type not in kept for node in case.model.graph.node):
                return load(case.model, extensions=self.runtime._extensions([self.id]))
        return case.graph

    def takes(self, case: Case) -> bool:
        self.journal.note(case=case.name)
        with during(f"When offered {case.name}"), suppress(UnsupportedError):
            if graph := self.graph(case):
                if self.accepts(graph):
                    self.opened.backend.prepare(graph, dict(self.opened.options))
                    return case.undisputed
                # A Loop or a NonZero reaches a backend that declares it only as its parts.
                parts, origins = lowered(graph, [self.opened])
                return bool(origins) and self.accepts(parts) and case.undisputed
        return False

    def accepts(self, graph: Subgraph) -> bool:
        return not any(map(self.opened.backend.why_not, graph.nodes))

    def taken(self, cases: Iterable[Case]) -> Iterator[Case]:
        return filter(self.takes, cases)

    def probe(self, rows: int = 37) -> Case:
        """Something to run, for the checks that are not about one operator."""
        own = chain(_own_cases.chains(rows), networks(), _own_cases.awkward())
        for case in chain(self.taken(own), self._published()):
            return case
        raise NotChecked(_NO_MODEL)

    def own_cases(self) -> list[Case]:
        """The probe, the kit's networks, and the operators that backends have tuned kernels for."""
        cases = [self.probe(), *self.taken((*networks(), *_own_cases.awkward()))]
        return list({case.name: case for case in cases}.values())

    def cases(self) -> list[Case]:
        """Our own, and then enough of ONNX's to vary each attribute, or all of them."""
        if not self.subject.cases:
            chains = islice(self.taken(_own_cases.chains()), None if self.subject.full else 1)
            own = self.taken((*networks(), *_own_cases.awkward(), *kernel_forms(), *variations()))
            self.subject.cases.extend([*chains, *own, *self._published()])
        return self.subject.cases

    def sweep(self, cases: Sequence[Case], check: Callable[[Case], None]) -> str:
        """Check each case, whatever became of the others, and say what was covered."""
        if not cases:
            raise NotChecked(_NO_MODEL)
        with self._counting_tasks():
            self.attempt(cases, check)
        outcomes = self.journal.outcomes
        passed = [case for case in cases if outcomes.get(case.name) == "passed"]
        if not self.journal.failures:
            expect(passed, f"The backend accepted {len(outcomes)} cases, and then ran none.")
        ops = {node.op_type for case in passed for node in case.model.graph.node}
        notes = [f"{_counted(len(passed), 'case')} of {_counted(len(ops), 'operator')}"]
        for outcome, note in _LEFT_OUT.items():
            if names := [name for name in outcomes if outcomes[name] == outcome]:
                more = ", ..." * (len(names) > _NAMED)
                notes.append(f"{len(names)} {note} ({', '.join(names[:_NAMED])}{more})")
        if late := len(cases) - len(outcomes):
            notes.append(f"{late} NOT REACHED in the time limit")
        if tasks := ", ".join(f"{kind} {count}" for kind, count in sorted(self._tasks.items())):
            notes.append(f"tasks for its tuned kernels: {tasks}")
        return "; ".join(notes)

    @contextmanager
    def _counting_tasks(self) -> Iterator[None]:
        """Count, by kind and by type, the tasks for which a generator gives launches."""
        backend = self.opened.backend
        if not isinstance(backend, Compiler):
            yield
            return
        launches = backend.launches

        def counting(task: Task, options: Mapping[str, Any]) -> Any:
            if answer := launches(task, options):
                source = getattr(task, "input", task.output).dtype
                self._tasks[type(task).__name__ + f" of {source}" * (source != "float32")] += 1
            return answer

        with patch.object(backend, "launches", counting):
            yield

    def attempt(self, cases: Sequence[_Named], check: Callable[[_Named], None]) -> None:
        """Leave an outcome in the journal for the first case, and for others while time lasts."""
        journal, deadline = self.journal, time.monotonic() + self.subject.time_limit
        for done, case in enumerate(cases, 1):
            if case.name not in journal.outcomes:  # as it is, if the check goes on after a crash
                journal.note(case=case.name, resumable=True)
                journal.record(case.name, _outcome(case, check))
            progress(journal.title, done, len(cases))
            late = time.monotonic() > deadline and not self.subject.full
            if done < len(cases) and (late or (self.subject.fail_fast and journal.failures)):
                cause = "The time limit" if late else "The first failure"
                journal.note(gap=f"{cause} left {len(cases) - done} of {len(cases)} cases untried.")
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
                yield from self.taken(form for case in cases for form in _selection.forms(case))
            else:
                yield from _selection.enough(cases, self.takes)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _outcome(case: _Named, check: Callable[[_Named], None]) -> Outcome:
    try:
        check(case)
    except NotChecked:
        return "unsized"
    except UnsupportedError:
        return "refused"  # a clear refusal, even a late one, gives no wrong answer
    except (Exception, SystemExit) as error:
        return Failure(case.name, explain(error) + (case.setting if isinstance(case, Case) else ""))
    return "passed"
