"""Specialising a schedule for one set of shapes, as far as it can go without running anything.

Most networks are a single stage. A new one starts wherever a shape or a branch depends on data.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from moorage._fork import watch_forks
from moorage.errors import InputError, ModelError, PluginError
from moorage.graph import meaning
from moorage.graph.values import Array, Node, Tensor
from moorage.plugins import Program
from moorage.runtime.hosting import Hosting, branches, measures
from moorage.runtime.schedule import Branch, Part, Schedule
from moorage.runtime.slots import Slot

CACHED_STAGES = 32
HOST_BYTES = 1 << 24
"""The most that one value may take if it decides a shape, or is computed on the way to one."""


@dataclass(frozen=True, eq=False)
class Call:
    """One program of a stage."""

    slot: Slot
    program: Program
    inputs: Mapping[str, str]
    """From the program's name for each input to the name of the tensor that it is."""
    outputs: tuple[str, ...]
    unsized: tuple[Tensor, ...]
    """The outputs that the run returns, as their sizes depend on the data."""


@dataclass(frozen=True)
class _Join:
    """The end of a branch: from here on, the `If`'s outputs are names for the branch's."""

    names: tuple[tuple[str, str], ...]
    awaits: tuple[str, ...] = ()

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(inner for _, inner in self.names)


@dataclass(frozen=True, eq=False)
class Stage:
    """Calls that share one plan. The mappings cover all earlier stages too."""

    key: tuple[Hashable, ...]
    calls: tuple[Call, ...]
    tensors: Mapping[str, Tensor]
    """Sized, and with their values where the host knows them."""
    origins: Mapping[str, str]
    """The tensor behind each output of an `If`."""
    rest: tuple[Part | Branch | _Join, ...]

    def origin(self, name: str) -> str:
        return self.origins.get(name, name)

    @cached_property
    def awaits(self) -> tuple[str, ...]:
        """The values that the next stage depends on."""
        names = map(self.origin, self.rest[0].awaits if self.rest else ())
        return tuple(n for n in names if n not in self.tensors or not self.tensors[n].constant)

    @property
    def carried(self) -> frozenset[str]:
        """What later stages read."""
        return frozenset(self.origin(name) for item in self.rest for name in item.reads)


class Specialiser:
    """Makes the stages of one network, and remembers those that it used last."""

    def __init__(self, schedule: Schedule, hosting: Hosting) -> None:
        self._start = Stage((), (), {}, {}, schedule)
        self._hosting = hosting
        self._cache: OrderedDict[tuple[Hashable, ...], Stage] = OrderedDict()
        self._room = CACHED_STAGES + 2 * len(hosting.pauses)  # one run may need a stage for each
        self._after_fork()
        watch_forks(self)

    def after(self, stage: Stage | None, facts: Hashable, tensors: Iterable[Tensor]) -> Stage:
        """The next stage, or the first. `facts` sums up `tensors`, which are newly known."""
        stage = stage or self._start
        key = (*stage.key, facts)
        try:  # with no lock, so that a known shape never waits for a new one
            self._cache.move_to_end(key)
            return self._cache[key]
        except KeyError:
            pass
        with self._lock:
            if (found := self._cache.get(key)) is None:
                self._cache[key] = found = _Walk(stage, tensors, self._hosting).finish(key)
                if len(self._cache) > self._room:
                    self._cache.popitem(last=False)
            return found

    def _after_fork(self) -> None:
        self._lock = threading.RLock()


class _Walk:
    """Goes along a schedule, sizing tensors, until an item needs what only a run can tell."""

    def __init__(self, start: Stage, learnt: Iterable[Tensor], hosting: Hosting) -> None:
        self._tensors = dict(start.tensors) | {tensor.name: tensor for tensor in learnt}
        self._origins = dict(start.origins)
        self._rest = list(reversed(start.rest))
        self._hosting = hosting
        self._calls: list[Call] = []
        for name, origin in self._origins.items():
            self._name(name, origin)

    def finish(self, key: tuple[Hashable, ...]) -> Stage:
        while self._rest and self._ready(self._rest[-1]):
            item = self._rest.pop()
            if isinstance(item, Part):
                self._specialise(item)
            elif isinstance(item, Branch):
                self._enter(item)
            else:
                for outer, inner in item.names:
                    self._name(outer, self._origins.get(inner, inner))
        rest = tuple(reversed(self._rest))
        return Stage(key, tuple(self._calls), self._tensors, self._origins, rest)

    def _ready(self, item: Part | Branch | _Join) -> bool:
        known = self._tensors
        sized = isinstance(item, _Join) or all(name in known for name in item.reads)
        return sized and all(known[name].constant for name in item.awaits)

    def _name(self, name: str, origin: str) -> None:
        self._origins[name] = origin
        if origin in self._tensors:
            self._tensors[name] = replace(self._tensors[origin], name=name)

    def _enter(self, branch: Branch) -> None:
        (condition,) = self._hosting.deciding[branch.node]
        value = self._tensors.get(condition.name, condition).value()
        if value.size != 1:
            raise InputError(f"The condition of {branch.node} has {value.size} values, not one.")
        side = 0 if value.item() else 1
        pairs = zip(branch.node.outputs, branches(branch.node)[side].outputs, strict=True)
        self._rest.append(_Join(tuple((outer.name, inner.name) for outer, inner in pairs if outer)))
        self._rest.extend(reversed(branch.sides[side]))

    def _specialise(self, part: Part) -> None:
        own: dict[str, Tensor] = {}
        for node in part.nodes:
            sized = node.with_tensors(self._tensors)
            try:
                outputs = [tensor for tensor in self._outputs(node, sized) if tensor]
            except ModelError as error:
                raise InputError(f"These inputs do not fit the model. {error}") from None
            self._tensors.update((tensor.name, tensor) for tensor in outputs if tensor.sized)
            if node not in self._hosting.host:
                self._show(node, sized, outputs, own)
        if part.slot is not None and part.subgraph.outputs:
            self._calls.append(self._call(part.slot, part, own))

    def _outputs(self, node: Node, sized: Node) -> tuple[Tensor | None, ...]:
        if node in self._hosting.host:
            return _evaluate(sized)
        if node in self._hosting.deciding:
            return meaning.infer(sized)
        if all(t.sized for t in node.writes) or not all(t.sized for t in sized.reads):
            return node.outputs
        from moorage.graph.shapes import infer_unknown  # needs onnx

        return infer_unknown(sized)

    def _show(self, node: Node, sized: Node, outputs: list[Tensor], own: dict[str, Tensor]) -> None:
        """A backend sees a value only where it must, so that it does not compile others in."""
        deciding = {tensor.name for tensor in self._hosting.deciding.get(node, ())}
        for declared, tensor in zip(node.reads, sized.reads, strict=True):
            if tensor.name in deciding:
                own[tensor.name] = tensor
            elif tensor.name not in own:
                plain = declared.constant or not tensor.constant
                own[tensor.name] = tensor if plain else replace(tensor, data=None)
        own.update((tensor.name, tensor) for tensor in outputs)

    def _call(self, slot: Slot, part: Part, tensors: dict[str, Tensor]) -> Call:
        with slot.blamed("specialise a subgraph"):
            program = slot.backend.specialise(part.prepared, tensors)
        inputs = [tensors[tensor.name] for tensor in part.subgraph.inputs]
        outputs = [tensors[tensor.name] for tensor in part.subgraph.outputs]
        sized = [tensor for tensor in outputs if tensor.sized]
        return Call(
            slot,
            _checked(slot, part, program, inputs, sized),
            {tensor.name: self._origins.get(tensor.name, tensor.name) for tensor in inputs},
            tuple(tensor.name for tensor in sized),
            tuple(tensor for tensor in outputs if not tensor.sized),
        )


def _evaluate(node: Node) -> tuple[Tensor | None, ...]:
    arrays: tuple[Array | None, ...]
    if measures(node):
        (tensor,) = node.reads
        dims = tensor.dims[node.attributes.get("start", 0) : node.attributes.get("end")]
        arrays = (np.array(dims if node.op == "Shape" else np.prod(dims), np.int64),)
    else:
        outputs = meaning.infer(node)
        if any(tensor and tensor.nbytes > HOST_BYTES for tensor in outputs):
            raise ModelError(f"{node} decides a shape with more than {HOST_BYTES} bytes.")
        values = [tensor.value() if tensor else None for tensor in node.inputs]
        arrays = meaning.evaluate(replace(node, outputs=outputs), values)
    pairs = zip(node.outputs, arrays, strict=False)
    return tuple(tensor and Tensor.of(tensor.name, np.asarray(array)) for tensor, array in pairs)


def _checked(
    slot: Slot, part: Part, program: Program, inputs: list[Tensor], outputs: list[Tensor]
) -> Program:
    """The program with every boundary tensor among its buffers, if it keeps to the contract."""

    def fault(text: str) -> PluginError:
        return PluginError(f"The program of backend {slot.id!r} {text}.")

    if not isinstance(program, Program):
        raise fault(f"is {program!r:.60}, not a Program")
    boundary = {tensor.name: tensor.nbytes for tensor in (*inputs, *outputs)}
    for name, size in boundary.items():
        if program.buffers.get(name, size) < size:
            raise fault(f"gives {name!r} {program.buffers[name]} bytes, though it takes {size}")
    buffers = boundary | dict(program.buffers)
    fixed = {tensor.name for tensor in inputs} | {c.name for c in part.prepared.constants}
    written: set[str] = set()
    for step in program.steps:
        for name in (*step.reads, *step.writes, *step.scratch):
            if name not in buffers and name not in fixed:
                raise fault(f"names {name!r} in step {step.label!r}, but never declares it")
        written.update(step.writes, step.scratch)
    if overwritten := sorted(written & fixed):
        raise fault(f"writes to {overwritten[0]!r}, which is an input or a constant")
    if missing := [t.name for t in outputs if t.nbytes and t.name not in written]:
        raise fault(f"never writes its output {missing[0]!r}")
    return replace(program, buffers=buffers)
