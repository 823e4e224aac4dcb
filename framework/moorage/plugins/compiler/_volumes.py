"""A convolution in three dimensions, as one in two."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, replace

from moorage.graph.formula import Axis, Formula, Load
from moorage.graph.meaning import Window, window
from moorage.graph.operators.terms import FLOAT32, Term, inside, nearest, size, where
from moorage.graph.values import Dim
from moorage.plugins.compiler._builder import ProgramBuilder
from moorage.plugins.compiler._claims import Anchor, Claim
from moorage.plugins.compiler._images import ConvolutionPattern
from moorage.plugins.compiler._patterns import TaskSite, dims
from moorage.plugins.compiler._strides import Order, Shape, StridedView
from moorage.plugins.compiler._tasks import View


@dataclass(frozen=True, kw_only=True, eq=False)
class VolumePattern(ConvolutionPattern):
    """A Conv in three dimensions.

    Each plane of the output is an image of the batch.

    A nest first gathers the planes under the kernel, so that taps in depth become channels.
    """

    def anchor(self) -> Anchor:
        plain, taps = super().anchor(), self.inputs[1].dims[2]
        source, result = dims(self.inputs[0]), dims(self.output)
        channels: Dim = source[1] * taps if isinstance(source[1], int) else None
        shapes = (None, channels, *source[3:]), (None, *result[1:2], *result[3:])
        return replace(plain, input=shapes[0], output=shapes[1])

    def reads(self, claim: Claim) -> Order | None:
        return None

    def _order(self, layout: str) -> Order:
        return (0, 2, 1, 3, 4) if layout == "row_major" else (0, 2, 3, 4, 1)

    def _steps(self, name: str) -> Shape:
        return super()._steps(name)[-2:]

    def _filters(self) -> Shape:
        filters, channels, taps, *plane = self.inputs[1].dims
        return (filters, channels * taps, *plane)

    def _window(self, builder: ProgramBuilder) -> Window:
        found = self._volume(builder)
        fields = {each.name: getattr(found, each.name) for each in dataclasses.fields(found)}
        return Window(group=fields.pop("group"), **{key: row[1:] for key, row in fields.items()})

    def _volume(self, builder: ProgramBuilder) -> Window:
        return window(self.nodes[0].with_tensors(builder.tensors))

    def _input(self, site: TaskSite) -> View:
        volume, found = self.source(site), self._volume(site.builder)
        images, channels, depth, *plane = volume.shape
        shape = (images, found.output[0], channels, found.kernel[0], *plane)
        order = None if site.claim.reads == "row_major" else (0, 1, 4, 5, 2, 3)
        planes = site.builder.temporary(volume.buffer, FLOAT32, shape, order)
        axes = tuple(Axis(number, extent) for number, extent in enumerate(shape))
        image, out, channel, tap, *point = map(Term, axes)
        level = out * found.strides[0] + tap * found.dilations[0] - size(found.before[0])
        index = tuple(part.expr for part in (image, channel, nearest(level, depth), *point))
        value = Term(Load("volume", index, volume.dtype)).to(FLOAT32)
        formula = Formula("planes", axes, axes, where(inside(level, depth), value, 0).expr)
        site.builder.run(formula, {"planes": planes, "volume": volume}, "planes")
        merged = (images * shape[1], channels * shape[3], *plane)
        strides = tuple(planes.strides[axis] for axis in (1, 3, 4, 5))
        return site.view("input", planes._replace(shape=merged, strides=strides))

    def _output(self, site: TaskSite) -> StridedView:
        images, filters, depth, *plane = site.output.shape
        strides = tuple(site.output.strides[axis] for axis in (2, 1, 3, 4))
        return site.output._replace(shape=(images * depth, filters, *plane), strides=strides)

    def _weights(self, site: TaskSite) -> View:
        if site.claim.packing:
            return site.packed(self._filters())
        place = site.dense(site.builder.place(self.inputs[1]))
        return site.view("weights", place.reshaped(self._filters()))
