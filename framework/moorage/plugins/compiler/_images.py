"""The patterns that slide a window over an image. One of a single row stands for a 1-D signal."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, TypeVar, cast

from moorage.graph.formula import Axis, Formula, Load, Reduce
from moorage.graph.meaning import Window, window
from moorage.graph.operators.attributes import Steps
from moorage.graph.operators.convolution import source_of
from moorage.graph.operators.terms import FLOAT32, Term, const, every, size, total, where
from moorage.graph.values import Array, Dim, Node, Tensor
from moorage.plugins.compiler._builder import ProgramBuilder
from moorage.plugins.compiler._claims import Anchor, Claim
from moorage.plugins.compiler._patterns import Pattern, TaskSite, dims
from moorage.plugins.compiler._storage import Weights
from moorage.plugins.compiler._strides import (
    Order,
    Shape,
    StridedView,
    channels_last,
    dense_strides,
    row_major,
)
from moorage.plugins.compiler._tasks import Convolution, Pool, Task, View
from moorage.symbolic import maximum, same

T = TypeVar("T")

_MAX_UNROLLED = 9
"""So few taps are added without a loop, which lets their addresses be worked out once a pixel."""


def _planar(spatial: tuple[T, ...], row: T) -> tuple[T, ...]:
    return (row,) * (2 - len(spatial)) + spatial


def _image_shape(shape: tuple[Dim, ...]) -> tuple[Dim, ...]:
    return shape[:2] + _planar(shape[2:], 1)


def _image(place: StridedView) -> StridedView:
    return place.unsqueezed(2) if len(place.shape) == 3 else place


def is_valid_convolution(node: Node, image: Tensor, weights: Tensor) -> bool:
    """Whether a backend can be shown a convolution before `infer` has had its chance to refuse."""
    if not weights.sized or len(weights.dims) != len(dims(image)) or 0 in weights.dims:
        return False
    strides, dilations, groups = Steps.of(node)
    steps = (strides, dilations)
    fitting = all(len(s) in (0, len(weights.dims) - 2) and min(s, default=1) > 0 for s in steps)
    return fitting and groups > 0 and weights.dims[0] % groups == 0


@dataclass(frozen=True, kw_only=True, eq=False)
class _ImagePattern(Pattern):
    """The base of patterns whose task reads and writes an image."""

    channel: ClassVar[int | None] = 1

    def reads(self, claim: Claim) -> Order | None:
        return None if claim.reads == "any" else self._order(claim.reads)

    def writes(self, claim: Claim) -> Order:
        return self._order(claim.writes)

    def _order(self, layout: str) -> Order:
        return (row_major if layout == "row_major" else channels_last)(len(dims(self.output)))

    def _steps(self, name: str) -> Shape:
        return _planar(getattr(Steps.of(self.nodes[0]), name), 1)

    def _anchor(self, kind: type[Task]) -> Anchor:
        source, result = (_image_shape(dims(tensor)) for tensor in (self.inputs[0], self.output))
        strides, dilations = self._steps("strides"), self._steps("dilations")
        steps: dict[str, Any] = {"strides": strides, "dilations": dilations}
        return Anchor(kind=kind, input=source, output=result, dtype=self.dtype, **steps)

    def _input(self, site: TaskSite) -> View:
        place = self.source(site)
        order = self.reads(site.claim)
        if order is None and not place.dense():
            order = self._order("channels_last")
        return site.view("input", _image(site.dense(place, order, self.dtype)))

    def _window(self, builder: ProgramBuilder) -> Window:
        found = window(self.nodes[0].with_tensors(builder.tensors))
        if len(found.kernel) == 2:
            return found
        ones = {name: (1, *getattr(found, name)) for name in ("kernel", "strides", "dilations")}
        zeros = {name: (0, *getattr(found, name)) for name in ("before", "after", "overhang")}
        return Window(**ones, **zeros, output=(1, *found.output), group=found.group)


@dataclass(frozen=True, kw_only=True, eq=False)
class PoolPattern(_ImagePattern):
    """A pooling node, sliding or global."""

    function: Literal["max", "mean", "padded_mean"]

    def anchor(self) -> Anchor:
        return self._anchor(Pool)

    def task(self, site: TaskSite) -> Task:
        return Pool(
            input=self._input(site),
            window=self._window(site.builder),
            function=self.function,
            **site.common(_image(site.output)),
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class ConvolutionPattern(_ImagePattern):
    """A Conv in one or two dimensions."""

    def anchor(self) -> Anchor:
        return replace(
            self._anchor(Convolution),
            weights=self._filters(),
            constant=self.inputs[1].constant,
            groups=Steps.of(self.nodes[0]).group,
        )

    def weights(self, value: Array) -> Array:
        return value.reshape(self._filters())

    def stored_weights(self, dtypes: Collection[str]) -> Weights | None:
        plain = len(self.inputs[1].dims) <= 4 and not self.rearranges
        return Weights.of(self.inputs[1], 0, dtypes) if plain else None

    def task(self, site: TaskSite) -> Task:
        found = self._window(site.builder)
        return Convolution(
            input=self._input(site),
            weights=self._weights(site),
            window=found,
            groups=found.group,
            exact=self.anchor().exact,
            **site.common(self._output(site)),
        )

    def _output(self, site: TaskSite) -> StridedView:
        return _image(site.output)

    def _filters(self) -> Shape:
        return cast("Shape", _image_shape(self.inputs[1].dims))

    def _weights(self, site: TaskSite) -> View:
        shape = self._filters()
        if site.claim.packing:
            return site.packed(shape)
        if site.stored:
            return site.view(
                "weights", StridedView(site.stored, FLOAT32, shape, dense_strides(shape))
            )
        place = site.builder.place(self.inputs[1])
        as_it_is = site.claim.strided_weights and site.takes(place)
        return site.view("weights", _image(place if as_it_is else site.dense(place)))


@dataclass(frozen=True, kw_only=True, eq=False)
class TransposedPattern(ConvolutionPattern):
    """A ConvTranspose, as one convolution and a nest that deals its channels out to the pixels.

    Along an axis whose kernel is a whole number of strides, the outputs at one phase of the stride
    are an ordinary convolution of the input, and each phase gets channels of its own. Along any
    other, each tap does, and the nest adds up the taps that meet. Making such a kernel up with
    zeros would turn an infinite input into NaN.
    """

    finite: bool
    """Whether the weights are. If not, they may not meet the zeros around the input either."""

    channel = None
    rearranges = True

    def anchor(self) -> Anchor:
        plain = super().anchor()
        shape = (plain.input[0], self._filters()[0], None, None)
        return replace(plain, output=shape, strides=(1, 1))

    def weights(self, value: Array) -> Array:
        (down, across), (_, channels, rows, columns) = self._phases(), self._filters()
        taps = value.reshape(channels, -1, rows, down, columns, across)[:, :, ::-1, :, ::-1]
        return taps.transpose(3, 5, 1, 0, 2, 4).reshape(self._filters())

    def rearrangement(self) -> object:
        return self._phases()

    def raw_shape(self, builder: ProgramBuilder) -> Shape:
        shape = builder.shape(self.output)
        return (shape[0], self._filters()[0], *self._window(builder).output[4 - len(shape) :])

    def result(self, site: TaskSite) -> StridedView:
        shape, found = site.builder.shape(self.output), super()._window(site.builder)
        result = site.builder.temporary(self.output.name, FLOAT32, shape, site.output.order)
        target, made = _image(result), _image(site.output)
        whole = tuple(map(operator.mul, made.shape[2:], found.strides))
        if self._phases() == found.strides and same(
            (*found.before, *target.shape[2:]), (0, 0, *whole)
        ):
            site.builder.move(*_interleaved(made, target, found.strides), "phases")
            return result
        axes = tuple(Axis(number, extent) for number, extent in enumerate(target.shape))
        image, filter_, *point = map(Term, axes)
        counts = tuple(-(-n // step) for n, step in zip(self._phases(), found.strides, strict=True))

        def part(steps: Sequence[Term]) -> Term:
            phases, sources, lands = [], [], []
            for axis, count in enumerate(self._phases()):
                position, stride = point[axis] + size(found.before[axis]), found.strides[axis]
                source, phase = position // stride, position % stride
                if count != stride:
                    dim = made.shape[2 + axis]
                    source, phase, hit = source_of(position, steps[axis], count, stride, 1, dim)
                    lands.append(hit)
                sources.append(source)
                phases.append(phase)
            channel = (phases[0] * self._phases()[1] + phases[1]) * size(shape[1]) + filter_
            index = tuple(each.expr for each in (image, channel, *sources))
            return where(every(lands), Term(Load("phases", index, FLOAT32)), 0)

        if math.prod(counts) <= _MAX_UNROLLED:
            points = itertools.product(*map(range, counts))
            value = total(part([*map(const, steps)]) for steps in points).expr
        else:
            loops = tuple(itertools.starmap(Axis, enumerate(counts, len(axes))))
            value = Reduce("add", loops, part([*map(Term, loops)]).expr, FLOAT32)
        formula = Formula("dealt", axes, axes, value)
        site.builder.run(formula, {"dealt": target, "phases": made}, "phases")
        return result

    def _phases(self) -> Shape:
        """For each axis, how many sets of channels the convolution makes."""
        axes = zip(super()._filters()[2:], self._steps("strides"), strict=True)
        return tuple(
            stride if self.finite and taps % stride == 0 else taps for taps, stride in axes
        )

    def _filters(self) -> Shape:
        channels, filters, rows, columns = super()._filters()
        down, across = self._phases()
        return (down * across * filters, channels, rows // down, columns // across)

    def _window(self, builder: ProgramBuilder) -> Window:
        found, kernel = super()._window(builder), self._filters()[2:]
        source = _planar(builder.shape(self.inputs[0])[2:], 1)
        axes = zip(found.output, found.before, found.strides, source, self._phases(), strict=True)
        output = tuple(
            maximum((n - 1 + pad) // stride + 1, dim) if phases == stride else dim
            for n, pad, stride, dim, phases in axes
        )
        before = tuple(taps - 1 for taps in kernel)
        after = tuple(length - dim for length, dim in zip(output, source, strict=True))
        return Window(kernel, (1, 1), (1, 1), before, after, (0, 0), output)


def _interleaved(
    phases: StridedView, image: StridedView, strides: Shape
) -> tuple[StridedView, StridedView]:
    """Both as [N, C, rows, phase, columns, phase], where each pixel has its one source."""
    (images, channels, *_), (down, across) = image.shape, strides
    shape = (images, channels, phases.shape[2], down, phases.shape[3], across)
    n, c, y, x = phases.strides
    source = phases._replace(shape=shape, strides=(n, c, y, across * channels * c, x, channels * c))
    n, c, y, x = image.strides
    return source, image._replace(shape=shape, strides=(n, c, down * y, y, across * x, x))
