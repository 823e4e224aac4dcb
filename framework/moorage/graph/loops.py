"""The one form that Loop, Scan and the recurrent layers take, for a backend that declares `loops`.

A loop runs its *body* for some *turns*. It *carries* values of an unchanging shape from one turn to
the next, *scans* inputs by giving each turn one slice, and *stacks* a result of each turn.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from moorage.errors import ModelError
from moorage.graph.edit import with_bodies
from moorage.graph.values import LOWERED_DOMAIN, Node, Subgraph, Tensor
from moorage.symbolic import maximum


class ScanAxis(NamedTuple):
    """How the turns go through a scanned input, or a stacked output."""

    axis: int = 0
    backwards: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Loop:
    """A loop's node, taken apart."""

    body: Subgraph
    """From the turn's number, the carried values and the slices, to the values to carry on and
    those to stack."""
    initial: tuple[Tensor, ...]
    trips: Tensor | None = None
    """The most turns. Without it, the scanned inputs' length is."""
    scanned: tuple[Tensor, ...] = ()
    scans: tuple[ScanAxis, ...] = ()
    stacks: tuple[ScanAxis, ...] = ()
    conditional: bool = False
    """Whether the first carried value must be true for a turn to start. Each stack then has room
    for the most turns, and holds junk past those that were taken."""

    @classmethod
    def of(cls, node: Node) -> Loop:
        trips, split = node.inputs[0], len(node.inputs) - len(node.attributes["scans"])
        initial, scanned = (
            tuple(filter(None, p)) for p in (node.inputs[1:split], node.inputs[split:])
        )
        return cls(trips=trips, initial=initial, scanned=scanned, **node.attributes)

    def node(self, name: str, outputs: Sequence[Tensor | None]) -> Node:
        """`outputs` are the last carried values, and then the stacks."""
        attributes = {"scans": self.scans, "stacks": self.stacks, "conditional": self.conditional}
        inputs = (self.trips, *self.initial, *self.scanned)
        bare = Node(name, "Loop", inputs, tuple(outputs), attributes, domain=LOWERED_DOMAIN)
        return with_bodies(bare, {"body": self.body})

    @property
    def turn(self) -> Tensor:
        return self.body.inputs[0]

    @property
    def carried(self) -> tuple[Tensor, ...]:
        return self.body.inputs[1 : 1 + len(self.initial)]

    @property
    def slices(self) -> tuple[Tensor, ...]:
        return self.body.inputs[1 + len(self.initial) :]

    @property
    def updates(self) -> tuple[Tensor, ...]:
        return self.body.outputs[: len(self.initial)]

    @property
    def stacked(self) -> tuple[Tensor, ...]:
        return self.body.outputs[len(self.initial) :]

    @property
    def count(self) -> int:
        """The most turns, once the inputs are sized and `trips` has its value."""
        if self.trips is None:
            return self.scanned[0].dims[self.scans[0].axis]
        return maximum(self.trips.value().item(), 0)


def is_loop(node: Node) -> bool:
    return node.op == "Loop" and node.domain == LOWERED_DOMAIN


def body_inputs(node: Node) -> list[Tensor]:
    """Those of a loop whose inputs are sized, with their sizes."""
    loop = Loop.of(node)
    if loop.trips is not None and loop.trips.value().size != 1:
        raise ModelError(f"The trip count of {node} has the shape {list(loop.trips.dims)}.")
    shapes = [loop.turn.dims, *(tensor.dims for tensor in loop.initial)]
    for tensor, (axis, _) in zip(loop.scanned, loop.scans, strict=True):
        if tensor.dims[axis] != loop.count:
            raise ModelError(f"{node} scans lengths of {loop.count} and {tensor.dims[axis]}.")
        shapes.append(tensor.dims[:axis] + tensor.dims[axis + 1 :])
    return [replace(t, shape=shape) for t, shape in zip(loop.body.inputs, shapes, strict=True)]


def loop_outputs(node: Node, tensors: Mapping[str, Tensor]) -> tuple[Tensor | None, ...]:
    """Those of a loop whose inputs are sized. `tensors` has the body's, sized too."""
    loop = Loop.of(node)
    shapes = [tensor.dims for tensor in loop.initial]
    for first, update in zip(loop.initial, loop.updates, strict=True):
        if (later := tensors.get(update.name, update).dims) != first.dims:
            raise ModelError(
                f"{node} starts with {first.name!r} of shape {list(first.dims)}, "
                f"but a turn gives it the shape {list(later)}."
            )
    for tensor, (axis, _) in zip(loop.stacked, loop.stacks, strict=True):
        dims = tensors.get(tensor.name, tensor).dims
        shapes.append((*dims[:axis], loop.count, *dims[axis:]))
    pairs = zip(node.outputs, shapes, strict=True)
    return tuple(tensor and Tensor(tensor.name, tensor.dtype, shape) for tensor, shape in pairs)
