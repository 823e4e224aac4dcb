"""A variant with addresses: the copies and calls that one run makes, in one workspace."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from moorage._interrupts import interruptibly, uninterrupted
from moorage.compilation.compiled import (
    Action,
    BufferId,
    CopyAcross,
    CopyIn,
    CopyOut,
    Execute,
    Layout,
    ProgramCall,
    Variant,
)
from moorage.errors import InputError, MoorageError, PluginError
from moorage.graph.values import Array, Tensor
from moorage.memory import Region, Span, bracket
from moorage.memory._lease import Lease
from moorage.memory._region import Bytes, Mode
from moorage.memory._supply import Supply
from moorage.memory._transfers import Value, direct_bytes, fetch, put
from moorage.plugins import Backend, Run
from moorage.runtime.arenas import Workspace
from moorage.runtime.memory import ArenaPlans, NetworkMemory, Placed
from moorage.runtime.open_backend import OpenBackend
from moorage.runtime.profile import Profiler
from moorage.runtime.report import Unplanned
from moorage.symbolic import Evaluator, evaluated, is_symbolic


class Port(NamedTuple):
    """A caller's tensor, bound to an input or an output."""

    tensor: Tensor
    span: Span
    in_place: Mapping[str, Region]
    """By backend. Any other one gets a copy, in each run."""

    def check(self, shape: tuple[int, ...]) -> None:
        if shape != self.tensor.shape:
            raise InputError(
                f"Output {self.tensor.name!r} has the shape {list(shape)}, "
                f"but the tensor bound to it has {list(self.tensor.dims)}."
            )


@dataclass(slots=True)
class RunState:
    """What one run holds outside its arenas, and what it had to do on the way."""

    inputs: Mapping[str, Tensor]
    values: dict[str, Value]
    held: dict[str, Tensor] = field(default_factory=dict)
    """The tensors behind the values that are neither inputs nor arrays."""
    leases: list[Lease] = field(default_factory=list)
    unplanned: list[Unplanned] = field(default_factory=list)
    specialised: int = 0
    compiled: int = 0

    def tensor(self, name: str) -> Tensor:
        if isinstance(value := self.values[name], Span):
            return self.held.get(name) or self.inputs[name]
        return Tensor(name, value.dtype, value.shape)

    def note(self, tensor: Tensor, span: Span) -> None:
        self.held[tensor.name], self.values[tensor.name] = tensor, span

    def hold(self, tensor: Tensor, value: Value, supply: Supply, reason: str) -> None:
        """Keep a copy of the value, in a block of its own, until the run ends."""
        self.leases.append(supply.lease(tensor.nbytes, f"unplanned tensor {tensor.name!r}"))
        self.note(tensor, span := self.leases[-1].span(0, tensor.nbytes))
        put(value, span, tensor.nbytes)
        self.unplanned.append(Unplanned(tensor.name, supply.opener.backend, tensor.nbytes, reason))


Task: TypeAlias = Callable[[RunState], object]
_Maker: TypeAlias = Callable[[Sequence[int], Sequence[int]], Task | None]
"""Makes a task, given the values of a bound variant's sizes and those of its symbols."""


class BoundVariant:
    """The tasks that run one variant in one workspace, for the shape that it was last sized to.

    It keeps neither its variant nor its layout alive, so that it can be cached under them.
    """

    def __init__(
        self,
        layout: Layout,
        makers: Sequence[_Maker],
        sizes: Sequence[int],
        leftover: Mapping[str, str],
    ) -> None:
        self.layout = weakref.ref(layout)
        self.symbols: tuple[int, ...] | None = None
        self.tasks: tuple[Task, ...] = ()
        self.leftover = leftover
        """At the end of a run, the outputs that no task delivers, each with the tensor it is."""
        self._makers, self._sizes = makers, Evaluator(sizes)

    def resize(self, symbols: tuple[int, ...], placed: Placed) -> None:
        self.symbols, numbers = None, self._sizes(placed.symbols)
        self.tasks = tuple(filter(None, [make(numbers, placed.symbols) for make in self._makers]))
        self.symbols = symbols


class Binder:
    """Gives each program and each copy of a variant its memory."""

    def __init__(
        self,
        variant: Variant,
        plans: ArenaPlans,
        memory: NetworkMemory,
        workspace: Workspace,
        ports: Mapping[str, Port],
        profiler: Profiler | None = None,
    ) -> None:
        self._variant, self._layout, self._memory = variant, plans.layout, memory
        self._workspace, self._profiler = workspace, profiler
        self._ports = {variant.origin(name): port for name, port in ports.items()}
        self._outputs = {variant.origin(name): name for name in memory.compiled.signature.outputs}
        self._homes = plans.homes
        self._makers: list[_Maker] = []
        self._sizes: list[int] = []

    def bind(self) -> BoundVariant:
        variant, actions = self._variant, self._layout.actions
        for name, port in self._ports.items():
            if name in variant.tensors:
                self._add(partial(_check_port, port), name)
        for name, value in variant.values.items():
            self._add_value(variant.tensors[name], value)
        for action in actions:
            self._add_action(action)
        delivered = {action.buffer.name for action in actions if isinstance(action, CopyOut)}
        missing = () if variant.following else self._outputs.keys() - delivered
        leftover = {self._outputs[origin]: origin for origin in missing}
        return BoundVariant(self._layout, self._makers, self._sizes, leftover)

    def _add(self, make: Callable[..., Task | None], name: str, *spans: Span) -> None:
        """For each shape, `make` gets the tensor and the spans with plain numbers in them."""
        tensor, start = self._variant.tensors[name], len(self._sizes)
        self._sizes += tensor.dims
        places = [(span.region, len(self._sizes) + 2 * at) for at, span in enumerate(spans)]
        dtype, end = tensor.dtype, len(self._sizes)
        self._sizes += (number for span in spans for number in span[1:])

        def sized(numbers: Sequence[int], _: object) -> Task | None:
            plain = [Span(region, numbers[at], numbers[at + 1]) for region, at in places]
            return make(Tensor(name, dtype, tuple(numbers[start:end])), *plain)

        self._makers.append(sized)

    def _add_value(self, tensor: Tensor, value: Array) -> None:
        """A shape value that a program reads, or that leaves this variant."""
        name, start, end = tensor.name, len(self._sizes), len(self._sizes) + value.size
        if not value.dtype.hasobject:
            self._makers.append(lambda *_: partial(_give, name, value))
            return
        self._sizes += value.flat
        dtype, shape = tensor.dtype, value.shape
        self._makers.append(
            lambda numbers, _: partial(
                _give, name, np.array(numbers[start:end], dtype).reshape(shape)
            )
        )

    def _add_action(self, action: Action) -> None:
        if isinstance(action, Execute):
            self._add_call(action.call, action.buffers)
            return
        name, span = action.buffer.name, self._span(action.buffer)
        if isinstance(action, CopyAcross):
            self._add(_copy_across, name, span, self._span(action.target))
        elif isinstance(action, CopyIn):
            if self._in_place(action.buffer) is None:
                self._add(partial(_copy_in, direct_bytes(span.region)), name, span)
            elif name not in self._memory.compiled.signature.inputs:
                self._add(partial(_copy_in, None), name, self._ports[name].span)
        else:
            self._add(self._copy_out(action.buffer, span.region), name, span)

    def _copy_out(self, buffer: BufferId, region: Region) -> Callable[..., Task | None]:
        following = self._variant.following
        if (port := self._ports.get(buffer.name)) is not None:
            if self._in_place(buffer) is None:
                return lambda tensor, span: partial(_deliver, tensor, span, port.span)
            return lambda tensor, _: (
                partial(_deliver, tensor, None, port.span) if following else None
            )
        if buffer.name in self._outputs or (following and buffer.name in following.valued):
            return partial(_copy_to_host, direct_bytes(region))
        supply = self._memory.supplies[buffer.backend]
        return lambda tensor, span: partial(_carry, tensor, span, supply)

    def _in_place(self, buffer: BufferId) -> Region | None:
        port = self._ports.get(buffer.name) if buffer.call is None else None
        return port.in_place.get(buffer.backend) if port else None

    def _span(self, buffer: BufferId, user: str | None = None) -> Span:
        root, offset, size = self._layout.locations[buffer]
        if (region := self._in_place(root)) is not None:
            span = Span(region, offset + self._ports[root.name].span.offset, size)
            self._add(partial(_check_room, root.backend), root.name, span)
            return span
        key, start = self._homes[root]
        opener = self._memory.supplies[user or buffer.backend].opener
        return Span(self._workspace.region(key, opener), start + offset, size)

    def _add_call(self, call: ProgramCall, buffers: Mapping[str, BufferId]) -> None:
        backend = self._memory.backends[call.backend].require()
        weights = self._memory.weights[backend.id]
        read = (name for step in call.program.steps for name in step.reads)
        spans = {name: weights.span(name) for name in read if name in weights.layout.places}
        spans |= {name: self._span(buffer, backend.id) for name, buffer in buffers.items()}
        supply = self._memory.supplies[backend.id]
        self._makers.append(_BoundCall(backend, call, spans, supply, self._profiler).task)


class _BoundCall:
    """One program with its memory."""

    def __init__(
        self,
        backend: OpenBackend,
        call: ProgramCall,
        memory: Mapping[str, Span],
        supply: Supply,
        profiler: Profiler | None,
    ) -> None:
        self._backend, self._unsized, self._supply = backend, call.unsized, supply
        self._brackets = _brackets(call, memory)
        self._resize: Callable[[Sequence[int]], Run]
        plugin = backend.backend
        if profiler is not None:
            self._resize = lambda s: partial(
                profiler.measure, plugin, *evaluated((call, memory), s)
            )
        elif call.symbolic:
            with backend.blamed("bind a program"):
                self._resize = plugin.bind_symbolic(call.program, memory)
        elif any(is_symbolic(span.offset) or is_symbolic(span.size) for span in memory.values()):
            self._resize = Backend.bind_symbolic(plugin, call.program, memory)  # it binds anew
        else:
            self._resize = _once(partial(plugin.bind, call.program, memory))

    def task(self, _: object, symbols: Sequence[int]) -> Task:
        backend = self._backend
        with backend.blamed("bind a program"):
            run = self._resize(symbols)
        if self._brackets or backend.turn is not None:
            run = partial(_in_turn, run, self._brackets, backend.turn)
        if self._unsized:
            return partial(_call_and_hold, backend, run, self._unsized, self._supply)
        return partial(_call, backend, run)


def _once(bind: Callable[[], Run]) -> Callable[[Sequence[int]], Run]:
    runs: list[Run] = []

    def resize(_: Sequence[int]) -> Run:
        if not runs:
            runs.append(bind())
        return runs[0]

    return resize


def _check_port(port: Port, tensor: Tensor) -> None:
    port.check(tensor.dims)


def _check_room(backend: str, tensor: Tensor, span: Span) -> None:
    if span.region.block.size < span.offset + span.size:
        raise InputError(
            f"Backend {backend!r} needs {span.offset + span.size} bytes for {tensor.name!r}, "
            f"padding included, but its memory has {span.region.block.size}."
        )


def _give(name: str, value: Array, state: RunState) -> None:
    state.values[name] = value


def _copy_in(direct: Bytes | None, tensor: Tensor, span: Span) -> Task:
    """`direct` is the span's whole region, if the host may simply write there."""
    name, size = tensor.name, tensor.nbytes
    view = None if direct is None else np.ndarray(tensor.dims, tensor.dtype, direct, span.offset)

    def task(state: RunState) -> None:
        value = state.values[name]
        if view is not None and not isinstance(value, Span):
            view[...] = value
        elif not (isinstance(value, Span) and value == span):  # a bound output may be there by now
            put(value, span, size)

    return task


def _copy_to_host(direct: Bytes | None, tensor: Tensor, span: Span) -> Task:
    name = tensor.name
    view = None if direct is None else np.ndarray(tensor.dims, tensor.dtype, direct, span.offset)

    def task(state: RunState) -> None:
        state.values[name] = fetch(span, tensor) if view is None else view.copy()

    return task


def _copy_across(tensor: Tensor, source: Span, target: Span) -> Task:
    size = tensor.nbytes
    return lambda _: put(source, target, size)


def _deliver(tensor: Tensor, source: Span | None, target: Span, state: RunState) -> None:
    if source is not None:
        put(source, target, tensor.nbytes)
    state.note(tensor, target)


def _carry(tensor: Tensor, span: Span, supply: Supply, state: RunState) -> None:
    state.hold(tensor, span, supply, "it outlives a point where the data decides what follows")


def _call(backend: OpenBackend, run: Run, state: object) -> Mapping[str, Array] | None:
    try:
        return run()
    except MoorageError:
        raise
    except (Exception, SystemExit) as error:
        raise backend.failure("run a program", error) from error


def _call_and_hold(
    backend: OpenBackend, run: Run, unsized: tuple[Tensor, ...], supply: Supply, state: RunState
) -> None:
    results = _call(backend, run, state) or {}
    for declared in unsized:
        array = results.get(declared.name)
        if not isinstance(array, np.ndarray) or array.dtype != declared.dtype:
            raise PluginError(
                f"Backend {backend.id!r} must return {declared.name!r} as an array of "
                f"{declared.dtype}, since its size depends on the data. It gave {array!r:.60}."
            )
        tensor = Tensor(declared.name, array.dtype, array.shape)
        state.hold(tensor, array, supply, "its size depends on the data")


def _brackets(call: ProgramCall, memory: Mapping[str, Span]) -> dict[Region, Mode]:
    """The regions that must be handed to the backend for each run, and back after it."""
    if not any(span.region.bracketed for span in memory.values()):
        return {}
    modes: dict[Region, Mode] = {}
    for step in call.program.steps:
        for name in step.reads:
            modes.setdefault(memory[name].region, "r")
        for name in (*step.writes, *step.scratch):
            modes[memory[name].region] = "rw"
    return {region: mode for region, mode in modes.items() if region.bracketed}


@uninterrupted
def _in_turn(
    run: Run, brackets: Mapping[Region, Mode], turn: AbstractContextManager[object] | None
) -> Mapping[str, Array] | None:
    with ExitStack() as stack:
        if turn is not None:
            stack.enter_context(turn)
        if brackets:
            stack.enter_context(bracket(brackets))
        return interruptibly(run)
