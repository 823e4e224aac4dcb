"""A stage with addresses: the list of things that one run does."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from moorage.errors import InputError, MoorageError, PluginError
from moorage.graph.values import Array, Tensor
from moorage.memory import Region, Span
from moorage.memory._lease import Lease
from moorage.memory._region import Mode
from moorage.memory._supply import Supply
from moorage.plugins import Run
from moorage.runtime.aliasing import Place
from moorage.runtime.footing import Footing
from moorage.runtime.profile import Profiler
from moorage.runtime.report import Unplanned
from moorage.runtime.routes import Action, Cross, Execute, Load, Store
from moorage.runtime.slots import Slot
from moorage.runtime.stages import Call, Stage
from moorage.runtime.transfers import Value, direct_view, fetch, put
from moorage.runtime.workspaces import Workspace


class Port(NamedTuple):
    """A caller's tensor, bound to an input or an output."""

    tensor: Tensor
    span: Span
    in_place: Mapping[str, Region]
    """By backend. Any other one gets a copy, in each run."""


@dataclass(slots=True)
class Passage:
    """What one run holds outside its arenas."""

    values: dict[str, Value]
    found: list[Tensor] = field(default_factory=list)
    """The outputs of the current stage whose sizes it took a run to learn."""
    leases: list[Lease] = field(default_factory=list)
    unplanned: list[Unplanned] = field(default_factory=list)

    def hold(self, tensor: Tensor, value: Value, supply: Supply, reason: str) -> None:
        self.leases.append(supply.lease(tensor.nbytes, f"unplanned tensor {tensor.name!r}"))
        self.values[tensor.name] = span = self.leases[-1].span(0, tensor.nbytes)
        put(value, span, tensor.nbytes)
        self.unplanned.append(Unplanned(tensor.name, supply.opener.backend, tensor.nbytes, reason))


Task = Callable[[Passage], object]


class Bound(NamedTuple):
    """It refers to neither its stage nor its layout, so that it can be cached under them."""

    tasks: tuple[Task, ...]
    leftover: tuple[tuple[str, Tensor], ...]
    """In a last stage, the outputs that no task delivers, each with the tensor that it is."""


class Binder:
    """Gives each program of a stage its memory, in one workspace."""

    def __init__(
        self,
        stage: Stage,
        footing: Footing,
        workspace: Workspace,
        ports: Mapping[str, Port],
        profiler: Profiler | None = None,
    ) -> None:
        self._stage, self._footing, self._workspace = stage, footing, workspace
        self._layout, self._profiler = footing.layout(stage), profiler
        self._ports = {stage.origin(name): port for name, port in ports.items()}
        self._outputs = {stage.origin(name): name for name in footing.ends.outputs}

    def bind(self) -> Bound:
        for name, port in self._ports.items():
            _check_shape(port, self._stage.tensors.get(name))
        tasks = tuple(filter(None, map(self._task, self._layout.actions)))
        stored = {action.name for action in self._layout.actions if isinstance(action, Store)}
        missing = () if self._stage.rest else self._outputs.keys() - stored
        unsized = {tensor.name: tensor for call in self._stage.calls for tensor in call.unsized}
        tensors = {**unsized, **self._stage.tensors} if missing else {}
        return Bound(tasks, tuple((self._outputs[name], tensors[name]) for name in missing))

    def _task(self, action: Action) -> Task | None:
        match action:
            case Execute():
                return self._execute(action)
            case Load(name, place):
                return self._load(self._stage.tensors[name], place)
            case Cross(source, target):
                size = self._stage.tensors[source.name].nbytes
                return partial(_copy, self._span(source), self._span(target), size)
            case Store(name, place):
                return self._store(self._stage.tensors[name], place)

    def _load(self, tensor: Tensor, place: Place) -> Task | None:
        span = self._span(place)
        if self._in_place(place) is not None:
            is_input = tensor.name in self._footing.ends.inputs
            return None if is_input else partial(_fill, tensor, self._ports[tensor.name].span)
        if not tensor.constant and (view := direct_view(span, tensor)) is not None:
            return partial(_load_view, tensor, span, view)
        return partial(_fill, tensor, span)

    def _store(self, tensor: Tensor, place: Place) -> Task | None:
        span, port = self._span(place), self._ports.get(tensor.name)
        if port is not None:
            if self._in_place(place) is None:
                return partial(_deliver, tensor, span, port.span)
            return partial(_note, tensor.name, port.span) if self._stage.rest else None
        if tensor.name in self._outputs or tensor.name in self._stage.awaits:
            if (view := direct_view(span, tensor)) is not None:
                return partial(_take_view, tensor.name, view)
            return partial(_take, tensor, span)
        return partial(_carry, tensor, span, self._footing.supplies[place.backend])

    def _in_place(self, place: Place) -> Region | None:
        port = self._ports.get(place.name) if place.call is None else None
        return port.in_place.get(place.backend) if port else None

    def _span(self, place: Place, user: str | None = None) -> Span:
        root, offset = self._layout.aliases.locate(place)
        size = self._layout.sizes[place]
        if (region := self._in_place(root)) is not None:
            offset += self._ports[root.name].span.offset
            if region.block.size < offset + size:
                raise InputError(
                    f"Backend {root.backend!r} needs {offset + size} bytes for {root.name!r}, "
                    f"padding included, but its memory has {region.block.size}."
                )
            return Span(region, offset, size)
        key, start = self._layout.homes[root]
        opener = self._footing.supplies[user or place.backend].opener
        return Span(self._workspace.region(key, opener), start + offset, size)

    def _execute(self, action: Execute) -> Task:
        call, slot = action.call, action.call.slot.require()
        weights = self._footing.weights[slot.id]
        read = (name for step in call.program.steps for name in step.reads)
        memory = {name: weights.span(name) for name in read if name in weights.places}
        memory |= {name: self._span(place, slot.id) for name, place in action.places.items()}
        run: Run
        if self._profiler is None:
            with slot.blamed("bind a program"):
                run = slot.backend.bind(call.program, memory)
        else:
            run = partial(self._profiler.measure, call, memory)
        if brackets := _brackets(call, memory):
            run = partial(_bracketed, run, brackets)
        if slot.turn is not None:
            run = partial(_in_turn, run, slot.turn)
        if call.unsized:
            return partial(_call_and_hold, slot, run, call.unsized, self._footing.supplies[slot.id])
        return partial(_call, slot, run)


def _check_shape(port: Port, tensor: Tensor | None) -> None:
    if tensor is not None and tensor.shape != port.tensor.shape:
        raise InputError(
            f"Output {port.tensor.name!r} has the shape {list(tensor.dims)}, "
            f"but the tensor bound to it has {list(port.tensor.dims)}."
        )


def finish(bound: Bound, passage: Passage, ports: Mapping[str, Port]) -> None:
    """Deliver the outputs that are an input, a shape, or something that was held on the way."""
    found = {tensor.name: tensor for tensor in passage.found}
    for name, declared in bound.leftover:
        tensor = found.get(declared.name, declared)
        value = tensor.value() if tensor.constant else passage.values[tensor.name]
        if (port := ports.get(name)) is None:
            passage.values[tensor.name] = fetch(value, tensor)
        elif value is not port.span:
            _check_shape(port, tensor)
            put(value, port.span, tensor.nbytes)


def _fill(tensor: Tensor, span: Span, passage: Passage) -> None:
    """The span may be a bound output, which an earlier stage may or may not have written."""
    value = tensor.value() if tensor.constant else passage.values[tensor.name]
    if value is not span:
        put(value, span, tensor.nbytes)


def _load_view(tensor: Tensor, span: Span, view: Array, passage: Passage) -> None:
    if isinstance(value := passage.values[tensor.name], Span):
        put(value, span, view.nbytes)
    else:
        view[...] = value


def _copy(source: Span, target: Span, size: int, passage: Passage) -> None:
    put(source, target, size)


def _note(name: str, span: Span, passage: Passage) -> None:
    passage.values[name] = span


def _deliver(tensor: Tensor, source: Span, target: Span, passage: Passage) -> None:
    put(source, target, tensor.nbytes)
    passage.values[tensor.name] = target


def _take(tensor: Tensor, span: Span, passage: Passage) -> None:
    passage.values[tensor.name] = fetch(span, tensor)


def _take_view(name: str, view: Array, passage: Passage) -> None:
    passage.values[name] = view.copy()


def _carry(tensor: Tensor, span: Span, supply: Supply, passage: Passage) -> None:
    passage.hold(tensor, span, supply, "it outlives a point where the data decides what follows")


def _call(slot: Slot, run: Run, passage: object) -> Mapping[str, Array] | None:
    try:
        return run()
    except MoorageError:
        raise
    except (Exception, SystemExit) as error:
        raise slot.failure("run a program", error) from error


def _call_and_hold(
    slot: Slot, run: Run, unsized: tuple[Tensor, ...], supply: Supply, passage: Passage
) -> None:
    results = _call(slot, run, passage) or {}
    for declared in unsized:
        array = results.get(declared.name)
        if not isinstance(array, np.ndarray) or array.dtype != declared.dtype:
            raise PluginError(
                f"Backend {slot.id!r} must return {declared.name!r} as an array of "
                f"{declared.dtype}, since its size depends on the data. It gave {array!r:.60}."
            )
        passage.found.append(Tensor(declared.name, array.dtype, array.shape))
        passage.hold(passage.found[-1], array, supply, "its size depends on the data")


def _in_turn(run: Run, turn: AbstractContextManager[object]) -> Mapping[str, Array] | None:
    with turn:
        return run()


def _brackets(call: Call, memory: Mapping[str, Span]) -> dict[Region, Mode]:
    if not any(span.region.bracketed for span in memory.values()):
        return {}
    modes: dict[Region, Mode] = {}
    for step in call.program.steps:
        for name in step.reads:
            modes.setdefault(memory[name].region, "r")
        for name in (*step.writes, *step.scratch):
            modes[memory[name].region] = "rw"
    return {region: mode for region, mode in modes.items() if region.bracketed}


def _bracketed(run: Run, modes: Mapping[Region, Mode]) -> Mapping[str, Array] | None:
    with ExitStack() as stack:
        for region, mode in modes.items():
            region.begin(mode)
            stack.callback(region.end, mode)
        return run()
