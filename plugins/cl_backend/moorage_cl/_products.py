"""Matrix products, and convolutions as products whose left factor is never written out."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moorage.plugins.compiler import Anchor, Convolution, Epilogue, MatMul, Packing, Window
from moorage_cl._dispatch import (
    Dispatch,
    kernel_file,
    parts,
    power_above,
    split_numbers,
    vector_width,
)
from moorage_cl._expressions import epilogue_function
from moorage_cl._tiles import Sizes, Strip, Tile, ranked

if TYPE_CHECKING:
    from moorage_cl._device import Limits


class Panels(NamedTuple):
    """Weights packed as [groups, panels, depth, width], so that a tile reads one run of memory."""

    groups: int
    width: int

    @classmethod
    def packing(cls, anchor: Anchor, limits: Limits) -> Packing:
        dims = [dim for dim in anchor.weights if isinstance(dim, int)]
        if anchor.kind is Convolution:
            depth, columns = math.prod(dims[1:]), dims[0] // anchor.groups
        else:
            depth, columns = dims[-2:]
        width = _panel_width(limits)
        if anchor.groups > 1 or limits.kind != "cpu":  # on a CPU, one kernel more costs more
            width = min(width, max(power_above(columns), 4))
        return Packing(
            (anchor.groups, parts(columns, width), depth, width), cls(anchor.groups, width)
        )

    def pack(self, weights: NDArray[Any]) -> NDArray[np.float32]:
        """From a convolution's four dimensions, or from a product's two."""
        if weights.ndim == 4:
            by_column = weights.transpose(0, 2, 3, 1).reshape(self.groups, -1, weights[0].size)
        else:
            by_column = weights.T[np.newaxis]
        _, columns, depth = by_column.shape
        packed = np.zeros((self.groups, parts(columns, self.width), depth, self.width), np.float32)
        for panel, first in enumerate(range(0, columns, self.width)):
            part = by_column[:, first : first + self.width]
            packed[:, panel, :, : part.shape[1]] = part.transpose(0, 2, 1)
        return packed


class Strides(NamedTuple):
    """Of a factor. `line` goes to the left factor's next row, or the right one's next column."""

    batch: int
    line: int
    depth: int


class Image(NamedTuple):
    """The left factor of a convolution that is more than a product of pixels."""

    window: Window
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    tap_strides: tuple[int, ...]
    """Of weights that are not packed, down the window and across it. They may be negative."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Product:
    """Its buffers are the output, the input, the weights and the epilogue's extras."""

    sizes: Sizes
    input: Strides
    weights: Strides | Panels
    output: Strides
    epilogue: Epilogue
    image: Image | None = None
    channel_batch: int = 0
    """How far one entry of the batch moves the epilogue's channel."""
    tile: Tile | Strip | None = None
    """The tuner's choice, in place of the rule's."""

    @classmethod
    def of_matmul(cls, task: MatMul) -> Product:
        batch, rows, depth = task.input.shape
        columns = task.output.shape[2]
        if isinstance(task.packing, Panels):
            weights: Strides | Panels = task.packing
        else:
            weights = Strides(*(task.weights.strides[axis] for axis in (0, 2, 1)))
        return cls(
            sizes=Sizes(batch, rows, columns, depth),
            input=Strides(*task.input.strides),
            weights=weights,
            output=Strides(rows * columns, columns, 1),
            epilogue=task.epilogue,
        )

    @classmethod
    def of_convolution(cls, task: Convolution) -> Product:
        images, outputs, height, width = task.output.shape
        columns, channels = outputs // task.groups, task.input.shape[1] // task.groups
        depth, strides = math.prod(task.window.kernel) * channels, task.input.strides
        if isinstance(task.packing, Panels):
            weights: Strides | Panels = task.packing
        else:
            to_column, to_channel = task.weights.strides[:2]
            weights = Strides(columns * to_column, to_column, to_channel)
        image = Image(task.window, task.input.shape, strides, task.weights.strides[2:])
        return cls(
            sizes=Sizes(task.groups, images * height * width, columns, depth),
            input=Strides(channels * strides[1], strides[3], strides[1]),
            weights=weights,
            output=Strides(columns, task.output.strides[3] or outputs, 1),
            epilogue=task.epilogue,
            image=None if _pointwise(task) else image,
            channel_batch=columns,
        )

    @property
    def channels(self) -> int:
        """The depth of one tap."""
        return self.sizes.depth // (math.prod(self.image.window.kernel) if self.image else 1)

    @property
    def backwards(self) -> bool:
        """Whether it reads memory before the start of its weights."""
        return min(self._weights_numbers(1).values()) < 0

    @property
    def signature(self) -> str:
        """What decides the best tile, as the tuning file names it."""
        taps = "x".join(map(str, self.image.window.kernel)) if self.image else "none"
        dense = f"{self._dense_input():d}{self._dense_weights(4):d}"
        return f"{'x'.join(map(str, self.sizes))} window={taps} dense={dense}"

    def dispatch(self, limits: Limits) -> Dispatch:
        panel = self.weights.width if isinstance(self.weights, Panels) else _panel_width(limits)
        width = min(vector_width(limits), panel)
        macros = {"WIDTH": width, "PANEL": panel, "WINDOWED": self.image is not None}
        batch, rows, columns, _ = self.sizes
        groups: tuple[int, ...]
        choices = ranked(self.sizes, limits)
        tile = self.tile if self.tile and self.tile in choices else choices[0]
        macros |= {name.upper(): value for name, value in tile._asdict().items()}
        if isinstance(tile, Strip):
            macros |= {"DENSE_WEIGHTS": self._dense_weights(panel)}
            kernel, size = "product_direct", 1
            groups = (parts(rows, tile.rows), parts(columns, panel), batch)
        else:
            macros |= {"DENSE_WEIGHTS": self._dense_weights(4), "DENSE_INPUT": self._dense_input()}
            macros |= {"PACKED": isinstance(self.weights, Panels)}
            kernel, size = "product_tiled", tile.group_size
            groups = (tile.groups(self.sizes) * batch,)
        fixed, numbers = split_numbers(limits, *self._numbers(panel))
        sources = (kernel_file("vectors"), epilogue_function(self.epilogue), kernel_file("product"))
        return Dispatch(
            code="\n".join([*sources, kernel_file(kernel)]),
            operands=dict.fromkeys(("output", "input", "weights", *self.epilogue.buffers), "float"),
            groups=groups,
            group_size=size,
            macros=macros,
            fixed=fixed,
            numbers=numbers,
            whole_vectors=limits.kind != "cpu" and _quads(columns, *self.output[:2]),
        )

    def _dense_input(self) -> bool:
        steps = [self.image.strides[axis] for axis in (0, 2)] if self.image else []
        return self.input.depth == 1 and _quads(self.channels, *self.input[:2], *steps)

    def _dense_weights(self, run: int) -> bool:
        """Whether each `run` columns may be loaded at once."""
        if isinstance(self.weights, Panels):
            return True
        batch, column, depth = self.weights
        taps = self.image.tap_strides if self.image else ()
        return column == 1 and self.sizes.columns % run == 0 and _quads(batch, depth, *taps)

    def _numbers(self, panel: int) -> tuple[Mapping[str, int], Mapping[str, int]]:
        """Those that stay as they are when the input changes its shape, and the others."""
        _, rows, columns, depth = self.sizes
        steady = {"columns": columns, "depth": depth, "channels": self.channels}
        steady |= {"output_row": self.output.line, "channel_batch": self.channel_batch}
        steady |= self._weights_numbers(panel)
        varying = {"rows": rows, "output_batch": self.output.batch}
        varying |= {"input_batch": self.input.batch}
        along = {"input_x" if self.image else "input_row": self.input.line}
        (steady if self.input.depth == 1 else varying).update(along, input_depth=self.input.depth)
        if self.image:
            window, shape, strides, _ = self.image
            steady |= window_numbers(window)
            varying |= {"height": shape[2], "width": shape[3]}
            varying |= {"input_image": strides[0], "input_y": strides[2]}
            varying |= {"out_height": window.output[0], "out_width": window.output[1]}
        elif not isinstance(self.weights, Panels):  # then no number comes from a weight
            return {}, steady | varying
        return steady, varying

    def _weights_numbers(self, panel: int) -> dict[str, int]:
        if isinstance(self.weights, Panels):
            to_panel = self.sizes.depth * panel
            batch, column, depth = parts(self.sizes.columns, panel) * to_panel, 1, panel
            across = self.channels * panel
            down = across * (self.image.window.kernel[1] if self.image else 1)
        else:
            batch, column, depth = self.weights
            to_panel = panel * column
            down, across = self.image.tap_strides if self.image else (0, 0)
        strides = {"batch": batch, "panel": to_panel, "column": column, "depth": depth}
        strides |= {"y": down, "x": across}
        return {f"weights_{name}": stride for name, stride in strides.items()}


def window_numbers(window: Window) -> dict[str, int]:
    pairs = {
        "taps": window.kernel,
        "stride": window.strides,
        "dilation": window.dilations,
        "pad": window.before,
    }
    return {
        f"{name}_{axis}": n for name in pairs for axis, n in zip("yx", pairs[name], strict=True)
    }


def _pointwise(task: Convolution) -> bool:
    """Whether each output pixel comes from its own input pixel, and those are evenly spaced."""
    images, _, height, width = task.input.shape
    image, _, line, pixel = task.input.strides
    even = (height == 1 or line == width * pixel) and (
        images == 1 or image == height * width * pixel
    )
    return even and task.window.kernel == task.window.strides == (1, 1) and not task.window.padded


def _panel_width(limits: Limits) -> int:
    return 2 * vector_width(limits) if limits.kind == "cpu" else 32


def _quads(*numbers: int) -> bool:
    return all(number % 4 == 0 for number in numbers)
