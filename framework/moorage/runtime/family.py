"""A loaded `Template`: a network for each of its latest shapes, over one state and one arena."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from typing import Generic, NamedTuple, cast

from moorage._fork import watch_forks
from moorage._interrupts import uninterrupted
from moorage.compilation.signature import Signature
from moorage.compilation.templates import InputShapes, Note, Template
from moorage.errors import ProtectedError, StateError, UnsupportedError
from moorage.graph.values import Array
from moorage.memory._lease import Lease
from moorage.memory._supply import Supply
from moorage.memory._transfers import Value
from moorage.planning import Buffer, Plan, Strategy
from moorage.runtime.arenas import release_all
from moorage.runtime.backends import Backends, Options
from moorage.runtime.lifecycle import Networks
from moorage.runtime.network import Network
from moorage.runtime.open_backend import OpenBackend
from moorage.runtime.report import ArenaPlan, BackendMemory, Report
from moorage.runtime.request import LoadRequest
from moorage.runtime.state_blocks import BlockPlan, Shapes, Slot
from moorage.runtime.state_memory import StateMemory
from moorage.runtime.tasks import RunContext

CACHED_SHAPES = 4


class ShapedNetwork(NamedTuple, Generic[Note]):
    """A family's network for one set of shapes, with what its template noted of it."""

    network: Network
    note: Note


class Family(Generic[Note]):
    """The networks of one template, and the state that they share.

    One thread uses it at a time. Its state starts as zeros, and moves with a swap.

    The state lies on the first backend that takes weights at run time.
    """

    @uninterrupted
    def __init__(
        self,
        template: Template[Note],
        backends: Backends,
        networks: Networks,
        wanted: Sequence[str] | None,
        planners: Mapping[str, str | Strategy],
        options: Options | None,
    ) -> None:
        self._template, self._backends, self._networks = template, backends, networks
        self._planners = {pool: backends.planner(choice) for pool, choice in planners.items()}
        self._targets, self._options = _from_first_trainable(backends.candidates(wanted)), options
        self._by_shapes: dict[tuple[tuple[int, ...], ...], ShapedNetwork[Note]] = {}
        """By the shapes of the inputs, the latest last."""
        self._after_fork()
        watch_forks(self)
        home, first = self._targets[0], next(iter(template.regions.values()))
        tensors = [tensor for region in template.regions.values() for tensor in region]
        shapes = {t.name: cast("tuple[int, ...]", t.shape) for t in tensors}
        alignment = max(home.capabilities.alignment, 64)
        sizes = (math.prod(shapes[t.name]) * t.dtype.itemsize for t in first)
        pairs = zip(template.labels, sizes, strict=True)
        self._buffers = [Buffer(label, 0, 1, size, alignment) for label, size in pairs]
        with networks.changing("make a trainer"):
            self._plan = _unprotected(home.supply).plan(
                self._buffers, self._planners[template.pool]
            )
            blocks = list(_blocks(template, home.id, self._buffers, self._plan))
            self._memory = StateMemory(tensors, partial(_given, blocks), template.name)
            self._memory.fill(shapes, {}, {home.id: home.supply})
            networks.residents.add(self)

    @property
    def backend(self) -> str | None:
        """The id of the one that holds the state; None once that is released."""
        return None if self._memory.released else self._targets[0].id

    def check(self) -> None:
        """Raise if its runtime was closed, or its backend has gone."""
        home = self._targets[0]
        if self._backends.all().get(home.id) is not home:
            raise StateError(f"Backend {home.id!r} was deregistered, and took the training along.")

    def network_for(self, shapes: InputShapes) -> ShapedNetwork[Note]:
        key, by_shapes = tuple(shapes.values()), self._by_shapes
        by_shapes[key] = by_shapes.pop(key) if key in by_shapes else self._load(shapes)
        if len(by_shapes) > CACHED_SHAPES:
            by_shapes.pop(next(iter(by_shapes))).network.unload()
        return by_shapes[key]

    def run(self, shaped: ShapedNetwork[Note], inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        """The caller has checked the inputs. The result has the outputs, among other things."""
        executor, values = shaped.network._executor, dict[str, Value](inputs)
        run = RunContext(executor.signature.inputs, values)
        with self._lock:
            executor.group.lend(executor.advance, self._memory, run, executor.unbound, None)
        return cast("Mapping[str, Array]", values)

    def read(self, name: str) -> Array:
        with self._lock:
            return self._memory.read(name)

    def write(self, name: str, value: Array) -> None:
        with self._lock:
            self._memory.write(name, value)

    def report(self) -> Report:
        """That of the latest shape. The state counts as weights, and is the first of the arenas."""
        home, latest = self._targets[0], self._latest
        report = latest.report() if latest else _empty_report(self._template.name, home)
        held = report.memory[home.id]
        held = replace(held, weight_bytes=held.weight_bytes + self._memory.nbytes(home.id))
        arenas = (self._state_plan(), *report.arenas)
        return replace(report, memory={**report.memory, home.id: held}, arenas=arenas)

    @uninterrupted
    def unload(self) -> None:
        while self._latest:
            self._latest.unload()
            self._by_shapes.popitem()
        with self._lock:
            leases = self._memory.detach()
        release_all(leases)

    def held(self) -> AbstractContextManager[object]:
        return self._lock

    def move(
        self, backend: OpenBackend, supply: Supply, undo: ExitStack
    ) -> Callable[[], list[Lease]]:
        if backend is not self._targets[0] or self._memory.released:
            return list  # nothing to commit, and nothing to release
        return self._memory.move(backend, _unprotected(supply), undo)

    @property
    def _latest(self) -> Network | None:
        return next((shaped.network for shaped in reversed(self._by_shapes.values())), None)

    def _load(self, shapes: InputShapes) -> ShapedNetwork[Note]:
        graph, arrangement, note = self._template.instance(shapes)
        request = LoadRequest(
            name=self._template.name,
            signature=Signature.of(graph),
            arrangement=arrangement,
            planners=self._planners,
            backends=[backend.id for backend in self._targets],
            options=self._options,
            share_memory_with=self._latest,
        )
        network = self._networks.load(graph, request)
        with ExitStack() as undo:
            undo.callback(network.unload)
            self._check_home(network._executor.compiled.users)
            undo.pop_all()
        return ShapedNetwork(network, note)

    def _check_home(self, users: Mapping[str, Sequence[str]]) -> None:
        home = self._targets[0].id
        for region in self._template.regions.values():
            for label, tensor in zip(self._template.labels, region, strict=True):
                for backend in {*users[tensor.name], *users[tensor.output]} - {home}:
                    raise UnsupportedError(
                        f"Weight {label!r} lives on {home!r}, but one of its nodes can only run on "
                        f"{backend!r}. Put that backend first."
                    )

    def _state_plan(self) -> ArenaPlan:
        """All regions end to end: what region `k` holds is at `k × capacity + offset`."""
        home, plan, regions = self._targets[0], self._plan, self._template.regions
        capacity, buffers, offsets = home.supply.padded(plan.size), [], {}
        for number, region in enumerate(regions):
            for buffer in self._buffers:
                buffers.append(replace(buffer, id=f"{region}/{buffer.id}"))
                offsets[buffers[-1].id] = number * capacity + plan.offsets[buffer.id]
        size, bound = capacity * (len(regions) - 1) + plan.size, plan.lower_bound * len(regions)
        whole = replace(plan, offsets=offsets, size=size, lower_bound=bound)
        return ArenaPlan(home.id, self._template.pool, tuple(buffers), whole)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        """Keeps a swap away. Nothing that holds it may wait for a change to the runtime."""


def _blocks(
    template: Template[Note], backend: str, buffers: Sequence[Buffer], plan: Plan
) -> Iterator[BlockPlan]:
    for region, tensors in template.regions.items():
        pairs = zip(tensors, buffers, strict=True)
        slots = [
            Slot(tensor.name, plan.offsets[buffer.id], buffer.size) for tensor, buffer in pairs
        ]
        purpose = f"the {template.pool} memory ({region}) of {template.name!r}"
        yield BlockPlan(backend, plan.size, buffers[0].alignment, purpose, slots, planned=True)


def _given(blocks: Sequence[BlockPlan], _: Shapes) -> Sequence[BlockPlan]:
    return blocks


def _unprotected(supply: Supply) -> Supply:
    if supply.protected:
        raise ProtectedError("Training reads its loss back, so its memory cannot be protected.")
    return supply


def _from_first_trainable(listed: Sequence[OpenBackend]) -> list[OpenBackend]:
    available = [backend for backend in listed if backend.available]
    for position, backend in enumerate(available):
        if backend.capabilities.non_const_weights:
            return available[position:]
    names = ", ".join(repr(backend.id) for backend in available)
    raise UnsupportedError(f"Training needs the capability non_const_weights, which {names} lacks.")


def _empty_report(name: str, backend: OpenBackend) -> Report:
    supply, managed = backend.supply, backend.capabilities.managed_memory
    memory = BackendMemory(supply.ledger.name, supply.source.name, 0, 0, managed)
    return Report(name, False, (), (), {backend.id: memory}, (), (), ())
