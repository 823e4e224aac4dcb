"""A *pattern* is some nodes that a tuned kernel may do: how it is offered, and made a task."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, cast

import numpy as np

from moorage.graph.formula import Load
from moorage.graph.operators.terms import FLOAT16, FLOAT32, DType, Term
from moorage.graph.values import Array, Dim, Node, Tensor
from moorage.plugins.compiler._builder import ProgramBuilder
from moorage.plugins.compiler._chains import RESULT, Chain, ChainBuilder, dtype_of
from moorage.plugins.compiler._claims import Anchor, Claim
from moorage.plugins.compiler._storage import Weights
from moorage.plugins.compiler._strides import (
    Order,
    Shape,
    StridedView,
    dense_strides,
    is_unit,
    row_major,
)
from moorage.plugins.compiler._tasks import (
    Epilogue,
    MatMul,
    Softmax,
    Task,
    View,
)
from moorage.symbolic import known


@dataclass(slots=True)
class TaskSite:
    """One pattern in one program. It notes which place each of the task's views stands for."""

    builder: ProgramBuilder
    claim: Claim
    output: StridedView
    epilogue: Epilogue
    stored: str | None
    """The constant that holds the weights, if they were rearranged or packed."""
    roles: dict[str, StridedView] = field(default_factory=dict)

    def view(self, role: str, place: StridedView | None) -> View:
        assert place is not None
        self.roles[role] = place
        return View(role, place.shape, place.strides, place.dtype)

    def dense(
        self, place: StridedView, order: Order | None = None, dtype: DType = FLOAT32
    ) -> StridedView:
        return self.builder.arranged(
            place, order, place.dtype if self.takes(place, dtype) else dtype
        )

    def takes(self, place: StridedView, dtype: DType = FLOAT32) -> bool:
        """Whether a kernel that computes in `dtype` reads this place without a cast before it."""
        halves = self.claim.reads_float16 and (place.dtype, dtype) == (FLOAT16, FLOAT32)
        return halves or place.dtype == dtype

    def common(self, output: StridedView | None) -> dict[str, Any]:
        """The fields that every task has."""
        note = self.claim.packing.note if self.claim.packing else None
        return {"output": self.view("output", output), "epilogue": self.epilogue, "packing": note}

    def packed(self, shape: Shape) -> View:
        return self.view("weights", StridedView(cast("str", self.stored), FLOAT32, shape, ()))


@dataclass(frozen=True, kw_only=True, eq=False)
class Pattern(ABC):
    """Some nodes that one task can do, together with the chain `own` after it."""

    nodes: tuple[Node, ...]
    inputs: tuple[Tensor, ...]
    """What the task reads. Weights come second."""
    output: Tensor
    own: Chain
    dtype: DType = FLOAT32
    """That in which the task reads its first input."""
    bypassed: tuple[Node, ...] = ()
    """Nodes that are done here too, though others may still need their results."""

    raw: ClassVar[Load] = RESULT
    """What the task computes, as `own` reads it."""
    needs_packing: ClassVar[bool] = False
    channel: ClassVar[int | None] = -1
    """The output's axis along which extras run. None if the task can have no epilogue."""
    rearranges: ClassVar[bool] = False
    """Whether the weights must go through `weights`, even if they are not packed."""

    @abstractmethod
    def anchor(self) -> Anchor: ...

    @abstractmethod
    def task(self, site: TaskSite) -> Task | None:
        """None if these shapes are not what a task can be."""

    def widened(self, value: Array) -> Array:
        """The constant weights, in the type that `Compiler.pack_weights` is given."""
        return np.asarray(value, FLOAT32)

    def weights(self, value: Array) -> Array:
        """The constant weights, in the shape that the anchor states."""
        return value

    def rearrangement(self) -> object:
        """What `weights` depends on, besides the class and the value."""
        return None

    def stored_weights(self, dtypes: Collection[str]) -> Weights | None:
        """The constant weights in the narrowest of these types; None if they need `weights`."""
        return None

    def source(self, site: TaskSite) -> StridedView:
        """The task's first input, in any layout."""
        return site.builder.place(self.inputs[0])

    def reads(self, claim: Claim) -> Order | None:
        """The layout in which the first input is best made."""
        return None

    def writes(self, claim: Claim) -> Order:
        return row_major(len(dims(self.output)))

    def raw_shape(self, builder: ProgramBuilder) -> Shape:
        """The shape of `Site.output`."""
        return builder.shape(self.output)

    def result(self, site: TaskSite) -> StridedView:
        """What `own` reads, once the task has run."""
        return site.output


def pattern_fields(
    nodes: tuple[Node, ...],
    *inputs: Tensor,
    finish: Callable[[ChainBuilder, Term], Term] | None = None,
) -> dict[str, Any]:
    """The fields that every pattern has. `finish` is what the nodes do to the task's result."""
    links, output = ChainBuilder(), next(nodes[-1].writes)
    value = finish(links, Term(RESULT)) if finish else Term(RESULT)
    own = links.chain(value.to(dtype_of(output)))
    return {"nodes": nodes, "inputs": inputs, "output": output, "own": own}


def dims(tensor: Tensor) -> tuple[Dim, ...]:
    return tensor.shape or ()


@dataclass(frozen=True, kw_only=True, eq=False)
class ProductPattern(Pattern):
    """A MatMul or a Gemm."""

    transposed: tuple[bool, bool] = (False, False)
    """Which of the factors are transposed."""

    def anchor(self) -> Anchor:
        left, right = (dims(t)[:: -1 if transpose else 1] for t, transpose in self._factors())
        constant = self.inputs[1].constant and len(right) == 2 and 0 not in right
        shape = dims(self.output)
        return Anchor(kind=MatMul, input=left, output=shape, weights=right, constant=constant)

    def weights(self, value: Array) -> Array:
        return value.T if self.transposed[1] else value

    def rearrangement(self) -> object:
        return self.transposed[1]

    def stored_weights(self, dtypes: Collection[str]) -> Weights | None:
        return Weights.of(self.inputs[1], 0 if self.transposed[1] else 1, dtypes)

    def task(self, site: TaskSite) -> Task:
        places = zip((self.source(site), self.right(site)), self.transposed, strict=True)
        left, right = (
            place.permuted((1, 0)) if transpose else place for place, transpose in places
        )
        *batch, rows, columns = site.output.shape
        count, depth = math.prod(batch), left.shape[-1]
        if is_unit(math.prod(right.shape[:-2])):
            batch, count, rows = [], 1, count * rows
            flat = left.reshaped((rows, depth))
            flat = flat or site.dense(left, dtype=self.dtype).reshaped((rows, depth))
            left = cast("StridedView", flat)
            right = cast("StridedView", right.reshaped((depth, columns)))
        if site.claim.packing:
            left, weights = site.dense(left, dtype=self.dtype), site.packed((1, depth, columns))
        else:
            weights = site.view("weights", _stack(site, right, batch))
        return MatMul(
            input=site.view("input", _stack(site, left, batch, self.dtype)),
            weights=weights,
            exact=self.anchor().exact,
            **site.common(site.output.reshaped((count, rows, columns))),
        )

    def right(self, site: TaskSite) -> StridedView:
        """The second factor, in any layout."""
        if not site.stored:
            return site.builder.place(self.inputs[1])
        shape = self.inputs[1].dims
        return StridedView(site.stored, FLOAT32, shape, dense_strides(shape))

    def _factors(self) -> zip[tuple[Tensor, bool]]:
        return zip(self.inputs[:2], self.transposed, strict=True)


def _stack(
    site: TaskSite, factor: StridedView, batch: Sequence[int], dtype: DType = FLOAT32
) -> StridedView:
    """A factor as [B, rows, columns], with one stride of 1; a dense copy if it has no such form."""
    rows, columns = factor.shape[-2:]
    spread = factor.broadcast((*batch, rows, columns))
    shape = (math.prod(batch), rows, columns)
    if site.takes(factor, dtype) and (stack := spread.reshaped(shape)):
        apart, down, across = stack.strides
        for strides in ((apart, down, 1), (apart, 1, across)):
            pitch, length = (strides[1], columns) if is_unit(strides[2]) else (strides[2], rows)
            if known(pitch >= length) and known(apart >= 0) and stack.restrided(strides):
                return stack._replace(strides=strides)
    return cast("StridedView", site.dense(spread, dtype=dtype).reshaped(shape))


@dataclass(frozen=True, kw_only=True, eq=False)
class SoftmaxPattern(Pattern):
    """A softmax over some axes."""

    axes: tuple[int, ...]

    channel = None

    def anchor(self) -> Anchor:
        shape = tuple(dims(self.output)[axis] for axis in self._order())
        return Anchor(kind=Softmax, input=shape, output=shape)

    def writes(self, claim: Claim) -> Order:
        return self._order()

    def task(self, site: TaskSite) -> Task:
        order, source = self._order(), site.builder.place(self.inputs[0])
        columns = math.prod(source.shape[axis] for axis in self.axes)
        shape = (source.size // columns, columns)
        rows = site.dense(source, order).permuted(order).reshaped(shape)
        output = site.output.permuted(order).reshaped(shape)
        return Softmax(input=site.view("input", rows), **site.common(output))

    def _order(self) -> Order:
        others = (axis for axis in range(len(dims(self.output))) if axis not in self.axes)
        return (*others, *self.axes)
