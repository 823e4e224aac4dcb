"""A program in the making: its buffers, its steps, and the place of each tensor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from moorage.graph.formula import Axis, Const, Expr, Formula, Load
from moorage.graph.operators.terms import Term
from moorage.graph.values import Node, Tensor
from moorage.plugins._program import Copy, Program, Step
from moorage.plugins.compiler._chains import dtype_of
from moorage.plugins.compiler._claims import Compiled, Launch
from moorage.plugins.compiler._flatten import STATUS, flatten
from moorage.plugins.compiler._status import Status
from moorage.plugins.compiler._strides import Order, Shape, StridedView, dense_strides
from moorage.symbolic import fingerprint, known

_TARGET = "target"


class ProgramBuilder:
    """Collects buffers and steps. A step is charged to `nodes`, which the caller keeps current."""

    def __init__(self, tensors: Mapping[str, Tensor], constants: Mapping[str, str]) -> None:
        self.tensors = tensors
        self.nodes: Sequence[Node] = ()
        self.places: dict[str, StridedView] = {}
        self._constants = constants
        self._buffers: dict[str, int] = {}
        self._steps: list[Step] = []
        self._copies: dict[Hashable, StridedView] = {}
        self._serials = itertools.count(1)
        self._faults: list[str] = []
        self._own_fault = ""
        self._status = self.temporary("status", STATUS, ())

    def shape(self, tensor: Tensor) -> Shape:
        """A constant from another's `origin` is not among `tensors`."""
        return self.tensors.get(tensor.name, tensor).dims

    def place(self, tensor: Tensor) -> StridedView:
        """Where a tensor is. One that no step has made is an input or a constant."""
        if tensor.name not in self.places:
            shape = self.shape(tensor)
            if name := self._constants.get(tensor.name):
                return StridedView(name, dtype_of(tensor), shape, dense_strides(shape))
            self.places[tensor.name] = self.own(tensor)
        return self.places[tensor.name]

    def own(self, tensor: Tensor, order: Order | None = None) -> StridedView:
        """A buffer that has the tensor's name."""
        sized = self.tensors.get(tensor.name, tensor)
        return self._buffer(sized.name, dtype_of(sized), sized.dims, order)

    def temporary(
        self, hint: str, dtype: np.dtype[Any], shape: Shape, order: Order | None = None
    ) -> StridedView:
        """A buffer that has no tensor's name."""
        while (name := f"{hint}#{next(self._serials)}") in self.tensors:
            pass
        return self._buffer(name, dtype, shape, order)

    def arranged(
        self, place: StridedView, order: Order | None = None, dtype: np.dtype[Any] | None = None
    ) -> StridedView:
        """The same values, dense in this layout and of this dtype; a copy only if need be."""
        dtype = place.dtype if dtype is None else dtype
        if dtype == place.dtype and (dense := place.dense(order)):
            return dense
        key = fingerprint((place, order, dtype))
        if key not in self._copies:
            self._copies[key] = self.temporary(place.buffer, dtype, place.shape, order)
            self.move(place, self._copies[key], "reorder" if dtype == place.dtype else "cast")
        return self._copies[key]

    def move(self, source: StridedView, target: StridedView, label: str = "") -> None:
        """An open size may be 0 here, so that an empty cache needs no program of its own."""
        there = source[:2] == target[:2] and known(source.offset == target.offset)
        if known(target.size == 0) or (there and source.restrided(target.strides)):
            return
        value = Term(Load("source", (), source.dtype)).to(target.dtype).expr
        self.map(target, value, {"source": source}, label)
        order = target.order
        if source.dtype == target.dtype and source.dense(order) and target.dense(order):
            width = target.dtype.itemsize
            copy = Copy(
                source=source.buffer,
                target=target.buffer,
                size=target.size * width,
                source_offset=source.offset * width,
                target_offset=target.offset * width,
            )
            self._steps[-1] = replace(self._steps[-1], copy=copy, in_place=())

    def map(
        self, target: StridedView, value: Expr, places: Mapping[str, StridedView], label: str = ""
    ) -> None:
        """Fill `target` with a value whose loads have no index, and are broadcast."""
        if not known(target.size == 0):
            axes = tuple(itertools.starmap(Axis, enumerate(target.shape)))
            spread = {key: place.broadcast(target.shape) for key, place in places.items()}
            self.run(Formula(_TARGET, axes, axes, value), {**spread, _TARGET: target}, label)

    def run(self, formula: Formula, places: Mapping[str, StridedView], label: str = "") -> None:
        flat = flatten(formula, places, self._fault)
        target, *sources = (places[tensor] for tensor in flat.tensors)
        status = (self._status.buffer,) * (len(flat.nest.operands) - len(flat.tensors))
        buffers = (target.buffer, *(source.buffer for source in sources), *status)
        read_elsewhere = {places[t].buffer for t in flat.tensors[1:] if t not in flat.aligned}
        whole = known(math.prod(axis.extent for axis in formula.axes) == target.size)
        reusable = [source for source in sources if whole and source.buffer not in read_elsewhere]
        offsets = (0,) * len(buffers)
        launch = Launch(
            kernel=flat.nest, buffers=buffers, arguments=flat.arguments, offsets=offsets
        )
        self.add(
            Step(
                label=label,
                reads=buffers[1:] + buffers[:1] * formula.serial,
                writes=(target.buffer, *status),
                in_place=self.overlays(target, reusable),
                dtype=target.dtype.name,
                data=launch,
            )
        )

    def overlays(
        self, target: StridedView, reusable: Sequence[StridedView]
    ) -> tuple[tuple[str, str], ...]:
        """The pairs for `Step.in_place`: those in which both places fill their buffers alike."""
        if not self.fills(target):
            return ()
        alike = (d for d in reusable if d.dtype.itemsize == target.dtype.itemsize and self.fills(d))
        return tuple(dict.fromkeys((target.buffer, donor.buffer) for donor in alike))

    def add(self, step: Step) -> None:
        """Add a step, with the names of the nodes before its label."""
        ops = "+".join(dict.fromkeys(node.op for node in self.nodes))
        self._steps.append(
            replace(
                step,
                label=f"{ops} {step.label}".strip(),
                nodes=tuple(node.name for node in self.nodes),
                reads=tuple(dict.fromkeys(step.reads)),
            )
        )

    def guard(self) -> tuple[StridedView, int]:
        """The status word, and what a kernel stores there for an index that is out of range."""
        return self._status, self._fault()

    def extend(self, steps: Sequence[Step]) -> None:
        """Add steps that were made `loop_body`."""
        self._steps += steps

    @contextmanager
    def loop_body(self) -> Iterator[list[Step]]:
        """Collect the steps of a loop's body. They may never run, so nothing builds on them."""
        outer = self._steps, self._copies
        self._steps, self._copies = [], dict(self._copies)
        yield self._steps
        self._steps, self._copies = outer

    @contextmanager
    def failing_with(self, fault: str) -> Iterator[None]:
        """The guards that are added in here have a message of their own."""
        self._own_fault = fault
        yield
        self._own_fault = ""

    def program(self, outputs: Collection[str], options: Mapping[str, Any]) -> Program:
        steps = _needed(self._steps, outputs)
        status = Status(self._status.buffer, tuple(self._faults))
        checked = any(status.buffer in step.writes for step in steps)
        if checked:
            steps = self._with_status(steps)
        named = {name for step in steps for name in step.reads + step.writes + step.scratch}
        named.update(outputs)
        return Program(
            steps=tuple(steps),
            buffers={name: size for name, size in self._buffers.items() if name in named},
            reads_back=checked,
            data=Compiled(options, status if checked else None),
        )

    def _with_status(self, steps: list[Step]) -> list[Step]:
        """Clear the status word first, and keep it to the end, whichever copies are dropped."""
        self.nodes = ()
        self.map(self._status, Const(0, STATUS), {}, "clear status")
        last = max(position for position, step in enumerate(steps) if not step.copy)
        word = (self._status.buffer,)
        ending = [
            s if word[0] in s.reads else replace(s, reads=s.reads + word) for s in steps[last:]
        ]
        return [self._steps[-1], *steps[:last], *ending]

    def _buffer(
        self, name: str, dtype: np.dtype[Any], shape: Shape, order: Order | None
    ) -> StridedView:
        self._buffers[name] = math.prod(shape) * dtype.itemsize
        return StridedView(name, dtype, shape, dense_strides(shape, order))

    def fills(self, place: StridedView) -> bool:
        return known(self._buffers.get(place.buffer) == place.footprint * place.dtype.itemsize)

    def _fault(self) -> int:
        usual = f"{self.nodes[-1]} was given an index that is out of range. Check the inputs."
        fault = self._own_fault or usual
        if fault not in self._faults[-1:]:
            self._faults.append(fault)
        return len(self._faults)


def _needed(steps: Sequence[Step], outputs: Collection[str]) -> list[Step]:
    """Without the steps whose results nothing reads, such as a reorder for a declined task."""
    wanted, kept = set(outputs), []
    for step in reversed(steps):
        if not wanted.isdisjoint(step.writes):
            wanted.update(step.reads)
            kept.append(step)
    return kept[::-1]
