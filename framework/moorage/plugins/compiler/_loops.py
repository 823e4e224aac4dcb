"""The steps of a loop: its body's, once, between a `Repeat` and an `Again`.

A carried value has one buffer for all turns. The turn's number is in memory too, so the nests that
take a slice, or stack a result, are ordinary ones with a computed index.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from moorage.errors import InputError
from moorage.graph.formula import INDEX, Axis, Const, Expr, Formula, Load
from moorage.graph.loops import Loop, ScanAxis
from moorage.graph.operators.terms import Term, checked
from moorage.graph.values import Node, Tensor
from moorage.plugins._program import Step
from moorage.plugins.compiler._builder import ProgramBuilder
from moorage.plugins.compiler._claims import Launch
from moorage.plugins.compiler._loop_ends import Again, Repeat
from moorage.plugins.compiler._strides import StridedView
from moorage.symbolic import known, minimum

MAX_TURNS = 1_000_000
"""For a backend that has no option `max_turns`."""
_TURN = Load("turn", (), INDEX)


class LoopWriter:
    """Writes one loop."""

    def __init__(self, node: Node, builder: ProgramBuilder, max_turns: int) -> None:
        self._node, self._builder, self._max_turns = node, builder, max_turns
        self._loop = loop = Loop.of(node.with_tensors(builder.tensors))
        self._turn = builder.own(loop.turn)._replace(shape=(), strides=())
        self._carried = [builder.own(tensor) for tensor in loop.carried]
        self._stacks = [builder.own(t) if t else None for t in node.outputs[len(loop.initial) :]]
        self._needs_limit = loop.conditional and not known(loop.count <= max_turns)
        self._fault = (
            f"{node} would not have ended after {max_turns} turns. "
            "If it needs more, raise the option 'max_turns'."
        )

    def write(self, body: Callable[[], None]) -> None:
        """`body` adds the steps of the body's nodes."""
        builder, loop = self._builder, self._loop
        if loop.trips and not loop.conditional and loop.count > self._max_turns:
            raise InputError(self._fault)
        for first, place in zip(loop.initial, self._carried, strict=True):
            builder.move(builder.place(first), place, "initial")
        if not known(loop.count == 0):
            builder.map(self._turn, Const(0, INDEX), {}, "first turn")
            with builder.loop_body() as steps:
                self._turn_steps(body)
            self._enclose(_in_place(steps, self._carried, builder.fills))
        results = zip(self._node.outputs, (*self._carried, *self._stacks), strict=True)
        builder.places.update((tensor.name, place) for tensor, place in results if tensor and place)

    def _turn_steps(self, body: Callable[[], None]) -> None:
        builder, loop = self._builder, self._loop
        for whole, way, part in zip(loop.scanned, loop.scans, loop.slices, strict=True):
            self._copy(_along(builder.place(whole), way), builder.own(part), stacking=False)
        body()
        builder.nodes = (self._node,)
        for stack, way, part in zip(self._stacks, loop.stacks, loop.stacked, strict=True):
            if stack:
                self._copy(_along(stack, way), builder.place(part), stacking=True)
        updates = list(map(self._update, loop.updates, self._carried))
        for update, place in zip(updates, self._carried, strict=True):
            builder.move(update, place, "carry")
        following = Term(_TURN) + 1
        if self._needs_limit:
            following = checked(following, self._max_turns + 1, wrap=False)
        with builder.failing_with(self._fault):
            builder.map(self._turn, following.expr, {"turn": self._turn}, "next turn")

    def _copy(self, whole: StridedView, part: StridedView, *, stacking: bool) -> None:
        """Between the turn's slice of a tensor, and a tensor of its own."""
        if known(part.size == 0):
            return
        axes = tuple(itertools.starmap(Axis, enumerate(part.shape)))
        ends: list[tuple[str, tuple[Expr, ...]]] = [("whole", (_TURN, *axes)), ("part", axes)]
        (target, index), source = ends if stacking else ends[::-1]
        formula = Formula(
            target, axes, index, Load(*source, whole.dtype if stacking else part.dtype)
        )
        places = {"whole": whole, "part": part, "turn": self._turn}
        self._builder.run(formula, places, "stack" if stacking else "slice")

    def _update(self, tensor: Tensor, own: StridedView) -> StridedView:
        """A new value that is a view of a carried one is set aside, as that is overwritten next."""
        place = self._builder.place(tensor)
        unchanged = place.buffer == own.buffer and place.is_arranged_as(own)
        if unchanged or all(place.buffer != each.buffer for each in self._carried):
            return place
        aside = self._builder.temporary(tensor.name, place.dtype, place.shape)
        self._builder.move(place, aside, "set aside")
        return aside

    def _enclose(self, steps: Sequence[Step]) -> None:
        """The plan knows nothing of repeats, so both ends name all that must outlive a turn."""
        places = filter(None, (self._turn, *self._carried, *self._stacks))
        own = tuple(place.buffer for place in places)
        if not known(self._loop.count <= 1):
            once, steps = _hoisted(steps, own)
            self._builder.extend(once)
        kept = tuple(place.buffer for place in (self._turn, *self._carried))
        made = {name for step in steps for name in (*step.writes, *step.scratch)}
        outer = tuple(name for step in steps for name in step.reads if name not in made)
        count = (
            minimum(self._loop.count, self._max_turns + 1)
            if self._needs_limit
            else self._loop.count
        )
        repeat = Repeat(count, self._carried[0].buffer if self._loop.conditional else None)
        self._builder.add(Step(label="repeat", reads=kept, writes=own, data=repeat))
        self._builder.extend(steps)
        self._builder.add(Step(label="again", reads=own + outer, writes=own, data=Again()))


def _along(place: StridedView, way: ScanAxis) -> StridedView:
    """With the turns along its first axis, in their order."""
    others = (axis for axis in range(len(place.shape)) if axis != way.axis)
    place = place.permuted((way.axis, *others))
    if not way.backwards:
        return place
    step, *rest = place.strides
    return place._replace(strides=(-step, *rest), offset=place.offset + (place.shape[0] - 1) * step)


def _hoisted(steps: Sequence[Step], own: Sequence[str]) -> tuple[list[Step], list[Step]]:
    """The steps that do the same in every turn, such as packing weights, and the others.

    A step with a guard stays, since it shares the status word, and must not fail if no turn runs.
    """
    writers = Counter([*own, *(name for step in steps for name in step.writes)])
    once, others, depth = list[Step](), list[Step](), 0
    for step in steps:
        depth += isinstance(step.data, Repeat)
        invariant = not depth and not any(writers[name] for name in step.reads)
        if invariant and all(writers[name] == 1 for name in step.writes):
            writers.subtract(step.writes)
            once.append(step)
        else:
            others.append(step)
        depth -= isinstance(step.data, Again)
    return once, others


def _in_place(
    steps: Sequence[Step], carried: Sequence[StridedView], fills: Callable[[StridedView], bool]
) -> Sequence[Step]:
    """A new value is made where it is carried, with no copy, if the old one is done with."""
    buffers = {place.buffer for place in carried}
    for place in carried:
        carry = next((step for step in steps if place.buffer in step.writes), None)
        if carry is None or carry.copy is None or carry.copy.source in buffers:
            continue
        new, old = carry.copy.source, place.buffer
        writers = [at for at, step in enumerate(steps) if new in step.writes]
        if len(writers) != 1 or not fills(place._replace(buffer=new)):
            continue
        producer, *later = steps[writers[0] :]
        if (old not in producer.reads or (new, old) in producer.in_place) and not any(
            old in step.reads for step in later
        ):
            steps = [_renamed(step, new, old) for step in steps if step is not carry]
    return steps


def _renamed(step: Step, before: str, after: str) -> Step:
    if before not in (*step.reads, *step.writes):
        return step

    def names(given: Sequence[str]) -> tuple[str, ...]:
        return tuple(after if name == before else name for name in given)

    data = step.data
    if isinstance(data, Launch):
        data = replace(data, buffers=names(data.buffers))
    reads, writes = names(step.reads), names(step.writes)
    in_place = tuple(pair for pair in step.in_place if before not in pair)
    return replace(step, reads=reads, writes=writes, in_place=in_place, copy=None, data=data)
