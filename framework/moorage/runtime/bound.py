"""A variant with addresses: the copies and calls that one run makes, in one workspace."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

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
from moorage.errors import InputError
from moorage.graph.values import Array, Tensor
from moorage.memory import Region, Span
from moorage.memory._transfers import Value, direct_bytes
from moorage.plugins import Backend
from moorage.runtime import tasks
from moorage.runtime.arenas import Workspace
from moorage.runtime.calls import BoundCall
from moorage.runtime.memory import ArenaPlans, NetworkMemory, SizedLayout
from moorage.runtime.ports import Port, Ports, StatePort
from moorage.runtime.tasks import Task
from moorage.symbolic import Evaluator, fingerprint, known, symbol

if TYPE_CHECKING:
    from moorage.runtime.profile import Profiler

_TaskFactory: TypeAlias = Callable[[Sequence[int], Sequence[int]], Task | None]
"""Makes a task, given the values of a bound variant's sizes and those of its symbols."""


_LARGE_INPUT, _LARGE_INPUTS = 1 << 15, 1 << 20
"""The bytes of one input, and of all such, from which they are not copied into the arena."""
_NOTHING: Mapping[str, int] = MappingProxyType({})


def _is_dense(array: Array) -> bool:
    flags = array.flags
    return flags.c_contiguous and flags.aligned


class BoundVariant:
    """The tasks that run one variant in one workspace, for the shape that it was last sized to.

    It keeps neither its variant nor its layout alive, so that it can be cached under them.
    """

    def __init__(
        self,
        layout: Layout,
        factories: Sequence[_TaskFactory],
        sizes: Sequence[int],
        leftover: Mapping[str, str],
        lendable: Mapping[str, Span],
    ) -> None:
        self.layout = weakref.ref(layout)
        self.symbols: tuple[int, ...] | None = None
        self.tasks: tuple[Task, ...] = ()
        self.leftover = leftover
        """At the end of a run, the outputs that no task delivers, each with the tensor it is."""
        self._factories, self._sizes = factories, Evaluator(sizes)
        self._lendable = {name: span.region.block.address for name, span in lendable.items()}
        self._homes = Evaluator(span.offset for span in lendable.values())
        self._lent: Mapping[str, int] = _NOTHING
        """The addresses of the inputs that the programs now read where the caller has them."""

    def resize(
        self, symbols: tuple[int, ...], placed: SizedLayout, inputs: Mapping[str, Value]
    ) -> None:
        self.symbols, lent = None, self._borrowable(inputs)
        homes = zip(self._lendable.items(), self._homes(placed.symbols), strict=True)
        offsets = (lent[name] - arena if name in lent else home for (name, arena), home in homes)
        values = (*placed.symbols, *offsets)
        numbers = self._sizes(values)
        self.tasks = tuple(filter(None, [make(numbers, values) for make in self._factories]))
        self.symbols, self._lent = symbols, lent

    def suits(self, symbols: tuple[int, ...], inputs: Mapping[str, Value]) -> bool:
        return self.symbols == symbols and (
            not self._lendable or self._lent == self._borrowable(inputs)
        )

    def _borrowable(self, values: Mapping[str, Value]) -> Mapping[str, int]:
        """The addresses of the arrays that cost more to copy than the programs do to resize."""
        arrays, size = {}, 0
        for name in self._lendable:
            array = values.get(name)
            if type(array) is np.ndarray and array.nbytes >= _LARGE_INPUT and _is_dense(array):
                arrays[name], size = array, size + array.nbytes
        if size < _LARGE_INPUTS:
            return _NOTHING
        return {name: array.ctypes.data for name, array in arrays.items()}


class Binder:
    """Gives each program and each copy of a variant its memory."""

    def __init__(
        self,
        variant: Variant,
        plans: ArenaPlans,
        memory: NetworkMemory,
        workspace: Workspace,
        ports: Ports,
        profiler: Profiler | None = None,
    ) -> None:
        self._variant, self._layout, self._memory = variant, plans.layout, memory
        self._workspace, self._profiler = workspace, profiler
        self._ports = {variant.origin(name): port for name, port in ports.by_name.items()}
        self._state, state = ports.state, memory.compiled.arrangement.state
        self._results = {variant.origin(tensor.output) for tensor in state}
        returned = (name for name in memory.compiled.signature.outputs if name not in ports.state)
        self._outputs = {variant.origin(name): name for name in returned}
        self._homes, self._lendable = dict(plans.homes), dict[str, Span]()
        self._symbols = plans.symbols
        self._awaited = variant.following.valued if variant.following else ()
        self._factories: list[_TaskFactory] = []
        self._sizes: list[int] = []

    def bind(self) -> BoundVariant:
        variant, actions = self._variant, self._layout.actions
        self._make_inputs_lendable()
        for name, port in self._ports.items():
            if name in variant.tensors:
                self._add(partial(_check_port, port), name)
        self._add_state_shapes()
        for name, value in variant.values.items():
            self._add_value(variant.tensors[name], value)
        for action in actions:
            self._add_action(action)
        delivered = {action.buffer.name for action in actions if isinstance(action, CopyOut)}
        missing = () if variant.following else self._outputs.keys() - delivered
        leftover = {self._outputs[origin]: origin for origin in missing}
        return BoundVariant(self._layout, self._factories, self._sizes, leftover, self._lendable)

    def _add_state_shapes(self) -> None:
        """Check that what is written in a state fits there, and tell the run its shapes.

        A decoder has dozens of caches that are alike, so each kind is looked at once.
        """
        kinds: dict[Hashable, tuple[StatePort, slice, list[str]]] = {}
        for buffer, name in self._layout.in_state.items():
            port, dims = self._state[name], self._variant.tensors[buffer.name].dims
            if name == port.tensor.output:
                if (kind := fingerprint((dims, port.room, port.tensor.kind))) not in kinds:
                    kinds[kind] = port, slice(len(self._sizes), len(self._sizes) + len(dims)), []
                    self._sizes += dims
                kinds[kind][2].append(port.tensor.name)

        def sized(numbers: Sequence[int], _: object) -> Task:
            shapes: dict[str, tuple[int, ...]] = {}
            for port, place, names in kinds.values():
                port.check(shape := tuple(numbers[place]))
                shapes |= dict.fromkeys(names, shape)
            return partial(tasks.set_state_shapes, shapes)

        if kinds:
            self._factories.append(sized)

    def _make_inputs_lendable(self) -> None:
        """Give the offset of each input a symbol, so that a run can point it at the caller's array.

        That needs one backend that binds symbolic sizes itself, and works in plain host memory.
        Such an offset may lie outside its region, which `bind` is never given.
        """
        actions, locations = self._layout.actions, self._layout.locations
        if self._ports or len(self._memory.backends) > 1:
            return
        (backend,) = self._memory.backends.values()
        binds_itself = type(backend.backend).bind_symbolic is not Backend.bind_symbolic
        if not (binds_itself and backend.capabilities.symbolic_sizes):
            return
        leaving = {locations[each.buffer].root for each in actions if isinstance(each, CopyOut)}
        for buffer in (each.buffer for each in actions if isinstance(each, CopyIn)):
            own = locations[buffer].root == buffer and buffer not in leaving
            given = buffer.name in self._memory.compiled.signature.inputs
            fixed = not self._variant.symbolic and self._variant.tensors[buffer.name].nbytes
            if fixed and fixed < _LARGE_INPUTS:
                continue
            if own and given and buffer.name not in self._state:
                span = self._span(buffer)
                unpadded = known(span.size == self._variant.tensors[buffer.name].nbytes)
                if unpadded and direct_bytes(span.region) is not None:
                    offset = symbol(self._symbols + len(self._lendable))
                    self._homes[buffer] = self._homes[buffer][0], offset
                    self._lendable[buffer.name] = span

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

        self._factories.append(sized)

    def _add_value(self, tensor: Tensor, value: Array) -> None:
        """A shape value that a program reads, or that leaves this variant."""
        name, start, end = tensor.name, len(self._sizes), len(self._sizes) + value.size
        if name in self._memory.compiled.random_keys:
            self._factories.append(lambda *_: partial(tasks.draw_key, name))
            return
        if not value.dtype.hasobject:
            self._factories.append(lambda *_: partial(tasks.set_value, name, value))
            return
        self._sizes += value.flat
        dtype, shape = tensor.dtype, value.shape
        self._factories.append(
            lambda numbers, _: partial(
                tasks.set_value, name, np.array(numbers[start:end], dtype).reshape(shape)
            )
        )

    def _add_action(self, action: Action) -> None:
        if isinstance(action, Execute):
            self._add_call(action.call, action.buffers)
            return
        name, span = action.buffer.name, self._span(action.buffer)
        in_state, following = action.buffer in self._layout.in_state, self._variant.following
        if isinstance(action, CopyAcross):
            self._add(tasks.copy_across, name, span, self._span(action.target))
        elif in_state and (isinstance(action, CopyIn) or not following):
            return
        elif isinstance(action, CopyOut) and name in self._results and (in_state or not following):
            self._add(lambda tensor, at: partial(tasks.deliver, tensor, None, at), name, span)
        elif isinstance(action, CopyIn):
            if self._in_place(action.buffer) is None:
                self._add_transfer(tasks.write_view, tasks.copy_in, name, span)
            elif name not in self._memory.compiled.signature.inputs:
                self._add(partial(partial, tasks.copy_in), name, self._ports[name].span)
        elif name not in self._ports and (name in self._outputs or name in self._awaited):
            self._add_transfer(tasks.read_view, tasks.copy_to_host, name, span)
        else:
            self._add(self._copy_out(action.buffer), name, span)

    def _add_transfer(
        self, by_view: Callable[..., None], by_region: Callable[..., None], name: str, span: Span
    ) -> None:
        """A copy to or from the host. A decoder has hundreds, so one through a view is lean."""
        if (whole := direct_bytes(span.region)) is None:
            self._add(partial(partial, by_region), name, span)
            return
        tensor, region, start = self._variant.tensors[name], span.region, len(self._sizes)
        dtype, end, room = tensor.dtype, start + len(tensor.dims), whole.size
        self._sizes += (*tensor.dims, span.offset)

        def sized(numbers: Sequence[int], _: object) -> Task | None:
            if not 0 <= (offset := numbers[end]) < room and all(numbers[start:end]):
                return None  # an input that the caller lends lies outside the arena
            view = np.ndarray(numbers[start:end], dtype, whole, offset)
            return partial(by_view, name, view, region, offset)

        self._factories.append(sized)

    def _copy_out(self, buffer: BufferId) -> Callable[..., Task | None]:
        following = self._variant.following
        if (port := self._ports.get(buffer.name)) is not None:
            if self._in_place(buffer) is None:
                return lambda tensor, span: partial(tasks.deliver, tensor, span, port.span)
            return lambda tensor, _: (
                partial(tasks.deliver, tensor, None, port.span) if following else None
            )
        if buffer in self._layout.lasting:
            return lambda tensor, span: partial(tasks.deliver, tensor, None, span)
        supply = self._memory.supplies[buffer.backend]
        return lambda tensor, span: partial(tasks.carry, tensor, span, supply)

    def _in_place(self, buffer: BufferId) -> Region | None:
        port = self._ports.get(buffer.name) if buffer.call is None else None
        return port.in_place.get(buffer.backend) if port else None

    def _span(self, buffer: BufferId, user: str | None = None) -> Span:
        root, offset, size = self._layout.locations[buffer]
        if (name := self._layout.in_state.get(root)) is not None:
            slot = self._state[name].span
            return Span(slot.region, slot.offset + offset, size)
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
        call = replace(call, symbolic=True) if self._lendable else call
        self._factories.append(BoundCall(backend, call, spans, supply, self._profiler).task)


def _check_port(port: Port, tensor: Tensor) -> Task | None:
    port.check(tensor.dims)
    return (
        partial(tasks.set_output_shape, port.tensor.name, tensor.dims)
        if port.variable_size
        else None
    )


def _check_room(backend: str, tensor: Tensor, span: Span) -> None:
    if span.region.block.size < span.offset + span.size:
        raise InputError(
            f"Backend {backend!r} needs {span.offset + span.size} bytes for {tensor.name!r}, "
            f"padding included, but its memory has {span.region.block.size}."
        )
