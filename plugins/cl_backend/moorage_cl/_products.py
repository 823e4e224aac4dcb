"""Matrix products, and convolutions as products whose left factor is never written out."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from moorage.plugins.compiler import Convolution, Epilogue, MatMul, Window
from moorage.plugins.sizes import known
from moorage_cl._dispatch import (
    Dispatch,
    equal,
    every,
    is_open,
    multiples_of_4,
    split_numbers,
    stride_or,
    vector_width,
)
from moorage_cl._menus import Menu, Tiling
from moorage_cl._ranking import shortlist
from moorage_cl._tiles import TILES, Sizes
from moorage_cl._vectors import DType, operand_types, vector_source
from moorage_cl._weights import QUAD, Panels, panel_width, panels_of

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
_FEW_ROWS = 8
"""With fewer, a product only waits for its weights, and tensor cores gain nothing."""
_DOT_VENDORS = ("khronos", "arm", "nvidia")
_FLOAT = np.dtype(np.float32)


class Strides(NamedTuple):
    """The strides of a factor. `line` goes to the left's next row, or the right's next column."""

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
    """A batch of matrix products.

    Its buffers are the output, the input, the weights, any zero point, and the extras.
    """

    sizes: Sizes
    input: Strides
    weights: Strides | Panels
    output: Strides
    epilogue: Epilogue
    image: Image | None = None
    channel_batch: int = 0
    """How far one entry of the batch moves the epilogue's channel."""
    input_dtype: DType = _FLOAT
    weights_dtype: DType = _FLOAT
    """Of weights that are not packed."""
    has_zero: bool = False
    cores: str = ""
    """The type that it multiplies on tensor cores, if it does: "float16" or "tf32"."""

    @classmethod
    def of_matmul(cls, task: MatMul) -> Product:
        batch, rows, depth = task.input.shape
        columns = task.output.shape[2]
        weights = panels_of(task.packing) or Strides(*(task.weights.strides[i] for i in (0, 2, 1)))
        return cls(
            sizes=Sizes(batch, rows, columns, depth),
            input=Strides(*task.input.strides),
            weights=weights,
            output=Strides(rows * columns, columns, 1),
            epilogue=task.epilogue,
        ).typed_as(task)

    @classmethod
    def of_convolution(cls, task: Convolution) -> Product:
        images, outputs, height, width = task.output.shape
        columns, channels = outputs // task.groups, task.input.shape[1] // task.groups
        depth, strides = math.prod(task.window.kernel) * channels, task.input.strides
        weights: Strides | Panels | None = panels_of(task.packing)
        if weights is None:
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
        ).typed_as(task)

    def typed_as(self, task: Convolution | MatMul) -> Product:
        """With the task's types. Each step of an integer product takes four channels."""
        typed = replace(self, input_dtype=task.input.dtype, weights_dtype=task.weights.dtype)
        if not typed.integers:
            return typed
        sizes = self.sizes._replace(depth=self.sizes.depth // QUAD)
        left = self.input._replace(depth=QUAD)
        return replace(typed, sizes=sizes, input=left, has_zero=task.zero is not None)

    def on_tensor_cores(self, precision: str) -> Product:
        """The same on those, unless they would round further than the model and the load allow."""
        if self.integers or known(self.sizes.rows < _FEW_ROWS):
            return self
        if self._in_halves() or (precision == "float16" and isinstance(self.weights, Panels)):
            return replace(self, cores="float16")
        return self if precision == "float32" else replace(self, cores="tf32")

    def _in_halves(self) -> bool:
        """Whether both factors are float16. Quantised weights count as such if the result is."""
        panels = panels_of(self.weights)
        weights = panels.dtype if panels else self.weights_dtype
        if panels and panels.layout.storage.quantised:
            weights = self.epilogue.dtype
        return bool(self.input_dtype == weights == np.float16)

    @property
    def integers(self) -> bool:
        return self.input_dtype.kind != "f"

    @property
    def channels(self) -> int:
        """The depth of one tap."""
        return self.sizes.depth // (math.prod(self.image.window.kernel) if self.image else 1)

    def menu(self, limits: Limits) -> Menu:
        panels = panels_of(self.weights)
        panel = panels.layout.width if panels else panel_width(limits)
        width = min(vector_width(limits), panel)
        macros = {"WIDTH": width, "PANEL": panel, "WINDOWED": self.image is not None}
        macros |= {"PACKED": panels is not None, "INTEGERS": self.integers}
        macros |= panels.macros if panels else {}
        if self.integers:
            macros |= {"UNSIGNED_INPUT": self.input_dtype.kind == "u", "HAS_ZERO": self.has_zero}
            macros |= {f"{vendor.upper()}_DOT": limits.dot == vendor for vendor in _DOT_VENDORS}
        batch, rows, columns, depth = self.sizes
        tiling = self._tiling(limits)
        if limits.kind == "cpu":
            files: tuple[str, ...] = ("product_direct",)
            macros["DENSE_WEIGHTS"] = known(self._dense_weights(panel))
        elif self.cores:
            files = ("product_fetch", "warps", "product_cores")
            macros["DENSE_INPUT"], macros["DENSE_WEIGHTS"] = map(known, tiling.dense)
            macros["CHUNKED_INPUT"], macros["CHUNKED_WEIGHTS"] = self._chunked()
        else:
            files = ("product_fetch", "product_tiled")
            macros["DENSE_INPUT"], macros["DENSE_WEIGHTS"] = map(known, tiling.dense)
            macros["DEEP"] = 0 if self.integers or known(depth <= _DEEP) else _DEEP
        fixed, numbers = split_numbers(limits, *self._numbers(panel))
        steady = [n for n in numbers if n not in _UNSTEADY and not is_open(numbers[n])]
        weighted = self.image or isinstance(self.weights, Panels)  # or no number is from a weight
        operands = self._operands()
        dispatch = Dispatch(
            code=self._code(limits, operands, *files),
            operands=operands,
            extent=(rows, columns, batch),
            macros=macros,
            fixed=fixed,
            numbers=numbers,
            steady=tuple(steady) if weighted and limits.kind != "cpu" else (),
            whole_vectors=limits.kind != "cpu" and known(multiples_of_4(columns, *self.output[:2])),
        )
        heavy = known(math.prod(self.sizes) >= _HEAVY) and not is_open(*self.sizes)
        return Menu((dispatch.with_constants(dispatch.steady) if heavy else dispatch,), tiling)

    def _operands(self) -> dict[str, str]:
        weights = self.weights.dtype if isinstance(self.weights, Panels) else self.weights_dtype
        dtypes = {"output": self.epilogue.dtype, "input": self.input_dtype, "weights": weights}
        zero = {"zero": self.input_dtype} if self.has_zero else {}
        return operand_types(dtypes | zero, self.epilogue)

    def _code(self, limits: Limits, operands: Mapping[str, str], *kernel: str) -> str:
        if self.integers:
            return vector_source(limits, operands, self.epilogue, "dot", "product", *kernel)
        panels = panels_of(self.weights)
        files, also = (("panels", "product"), panels.fields) if panels else (("product",), ())
        return vector_source(limits, operands, self.epilogue, *files, *kernel, also=also)

    def _tiling(self, limits: Limits) -> Tiling:
        depth = self.sizes.depth
        return Tiling(
            sizes=self.sizes,
            taps=self.image.window.kernel if self.image else (),
            dense=(self._dense_input(4), self._dense_weights(4)),
            tiles=shortlist(self.sizes, limits, self.cores),
            depth_factor=1 if is_open(depth) else math.gcd(depth, _DEEPEST_TILE),
            timeable=all(known(stride >= 0) for stride in self._weights_numbers(1).values()),
            cores=self.cores,
        )

    def _chunked(self) -> tuple[bool, bool]:
        """Whether the input, and the weights, already lie as the tensor cores read them."""
        term = np.dtype(np.float16) if self.cores == "float16" else _FLOAT
        chunk, panels = 16 // term.itemsize, panels_of(self.weights)
        return (
            self.input_dtype == term and known(self._dense_input(chunk)),
            panels is not None and panels.dtype == term and panels.layout.width % chunk == 0,
        )

    def _dense_input(self, run: int) -> int:
        """The truth that each `run` terms may be loaded at once."""
        steps = [self.image.strides[axis] for axis in (0, 2)] if self.image else []
        size = QUAD if self.integers else 1
        apart = (stride // size for stride in (*self.input[:2], *steps))
        return (self.input.depth == size) & every(*(n % run == 0 for n in (self.channels, *apart)))

    def _dense_weights(self, run: int) -> int:
        """The truth that each `run` columns may be loaded at once."""
        if isinstance(self.weights, Panels):
            return True
        batch, column, depth = self.weights
        taps = self.image.tap_strides if self.image else ()
        return (column == 1) & (self.sizes.columns % run == 0) & multiples_of_4(batch, depth, *taps)

    def _numbers(self, panel: int) -> tuple[Mapping[str, int], Mapping[str, int]]:
        """Those that a GPU's inner loop must know, and the others."""
        _, rows, columns, depth = self.sizes
        numbers = {"rows": rows, "columns": columns, "depth": depth, "channels": self.channels}
        numbers |= {"output_batch": self.output.batch, "output_row": self.output.line}
        numbers |= {"input_batch": self.input.batch, "input_depth": self.input.depth}
        numbers |= {"input_x" if self.image else "input_row": self.input.line}
        numbers |= {"channel_batch": self.channel_batch, **self._weights_numbers(panel)}
        inner = ["input_depth"] if self.integers or known(self.input.depth == 1) else []
        if isinstance(self.weights, Panels):
            inner.append("weights_column")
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
            pitch = self.weights.pitch
            strides = {"batch": self.weights.layout.panels * pitch, "panel": pitch, "column": 1}
        else:
            batch, column, depth = self.weights
            down, across = self.image.tap_strides if self.image else (0, 0)
            strides = {"batch": batch, "panel": panel * column, "column": column, "depth": depth}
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
