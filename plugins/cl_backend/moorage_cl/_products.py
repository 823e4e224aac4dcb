"""Matrix products, and convolutions as products whose left factor is never written out."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moorage.plugins.compiler import Anchor, Convolution, Epilogue, MatMul, Packing, Window
from moorage.plugins.sizes import known
from moorage_cl._dispatch import (
    Dispatch,
    equal,
    is_open,
    kernel_file,
    parts,
    power_above,
    quads,
    split_numbers,
    stride_or,
    vector_width,
)
from moorage_cl._expressions import epilogue_function
from moorage_cl._menus import Menu, Tiling
from moorage_cl._tiles import TILES, Sizes, shortlist

if TYPE_CHECKING:
    from moorage_cl._device import Limits

_DEEP = 8192
"""On a GPU, only sums of more terms than this are carried: see `product_tiled.cl`."""
_HEAVY = 1 << 28
"""With this many multiplications, a product is worth a kernel that no other layer can use."""
_UNSTEADY = frozenset(
    {"rows", "output_batch", "input_batch", "input_image", "input_y", "input_depth"}
    | {"height", "width", "out_height", "out_width"}
)
"""The numbers that follow the input's shape."""
_DEEPEST_TILE = max(tile.depth for tile in TILES)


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
            output=Strides(columns, stride_or(task.output.strides[3], outputs), 1),
            epilogue=task.epilogue,
            image=None if _pointwise(task) else image,
            channel_batch=columns,
        )

    @property
    def channels(self) -> int:
        """The depth of one tap."""
        return self.sizes.depth // (math.prod(self.image.window.kernel) if self.image else 1)

    def menu(self, limits: Limits) -> Menu:
        panel = self.weights.width if isinstance(self.weights, Panels) else _panel_width(limits)
        width = min(vector_width(limits), panel)
        macros = {"WIDTH": width, "PANEL": panel, "WINDOWED": self.image is not None}
        batch, rows, columns, depth = self.sizes
        tiling = self._tiling(limits)
        if limits.kind == "cpu":
            kernel = "product_direct"
            macros["DENSE_WEIGHTS"] = known(self._dense_weights(panel))
        else:
            kernel = "product_tiled"
            macros["DENSE_INPUT"], macros["DENSE_WEIGHTS"] = map(known, tiling.dense)
            macros["PACKED"] = isinstance(self.weights, Panels)
            macros["DEEP"] = 0 if known(depth <= _DEEP) else _DEEP
        fixed, numbers = split_numbers(limits, *self._numbers(panel))
        steady = [n for n in numbers if n not in _UNSTEADY and not is_open(numbers[n])]
        weighted = self.image or isinstance(self.weights, Panels)  # or no number is from a weight
        sources = (kernel_file("vectors"), epilogue_function(self.epilogue), kernel_file("product"))
        dispatch = Dispatch(
            code="\n".join([*sources, kernel_file(kernel)]),
            operands=dict.fromkeys(("output", "input", "weights", *self.epilogue.buffers), "float"),
            extent=(rows, columns, batch),
            macros=macros,
            fixed=fixed,
            numbers=numbers,
            steady=tuple(steady) if weighted and limits.kind != "cpu" else (),
            whole_vectors=limits.kind != "cpu" and known(quads(columns, *self.output[:2])),
        )
        heavy = known(math.prod(self.sizes) >= _HEAVY) and not is_open(*self.sizes)
        return Menu((dispatch.knowing(dispatch.steady) if heavy else dispatch,), tiling)

    def _tiling(self, limits: Limits) -> Tiling:
        depth = self.sizes.depth
        return Tiling(
            sizes=self.sizes,
            taps=self.image.window.kernel if self.image else (),
            dense=(self._dense_input(), self._dense_weights(4)),
            tiles=shortlist(self.sizes, limits),
            depth_factor=1 if is_open(depth) else math.gcd(depth, _DEEPEST_TILE),
            timeable=all(known(stride >= 0) for stride in self._weights_numbers(1).values()),
        )

    def _dense_input(self) -> int:
        steps = [self.image.strides[axis] for axis in (0, 2)] if self.image else []
        return (self.input.depth == 1) & quads(self.channels, *self.input[:2], *steps)

    def _dense_weights(self, run: int) -> int:
        """The truth that each `run` columns may be loaded at once."""
        if isinstance(self.weights, Panels):
            return True
        batch, column, depth = self.weights
        taps = self.image.tap_strides if self.image else ()
        return (column == 1) & (self.sizes.columns % run == 0) & quads(batch, depth, *taps)

    def _numbers(self, panel: int) -> tuple[Mapping[str, int], Mapping[str, int]]:
        """Those that a GPU's inner loop must know, and the others."""
        _, rows, columns, depth = self.sizes
        numbers = {"rows": rows, "columns": columns, "depth": depth, "channels": self.channels}
        numbers |= {"output_batch": self.output.batch, "output_row": self.output.line}
        numbers |= {"input_batch": self.input.batch, "input_depth": self.input.depth}
        numbers |= {"input_x" if self.image else "input_row": self.input.line}
        numbers |= {"channel_batch": self.channel_batch, **self._weights_numbers(panel)}
        inner = ["input_depth"] if known(self.input.depth == 1) else []
        if isinstance(self.weights, Panels):
            inner += ["weights_column", "weights_depth"]
        if self.image:
            window, shape, strides, _ = self.image
            numbers |= window_numbers(window)
            numbers |= {"height": shape[2], "width": shape[3]}
            numbers |= {"input_image": strides[0], "input_y": strides[2]}
            numbers |= {"out_height": window.output[0], "out_width": window.output[1]}
            inner += ["taps_y", "taps_x", "dilation_y", "dilation_x"]
            if not equal(window.kernel, (1, 1)):
                inner.append("channels")  # each round divides by it
        return {name: numbers.pop(name) for name in inner}, numbers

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
    lines = known(height == 1) or known(line == width * pixel)
    even = lines and (known(images == 1) or known(image == height * width * pixel))
    window = task.window
    return even and equal(window.kernel + window.strides, (1,) * 4) and not window.padded


def _panel_width(limits: Limits) -> int:
    return 2 * vector_width(limits) if limits.kind == "cpu" else 32
