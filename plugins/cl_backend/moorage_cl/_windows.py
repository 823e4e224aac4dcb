"""Depthwise convolutions and pools: a window slides over each channel by itself."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moorage.plugins.compiler import Anchor, Convolution, Packing, Pool
from moorage.plugins.sizes import known
from moorage_cl._dispatch import (
    Dispatch,
    ceil_div,
    group_size,
    multiples_of_4,
    split_numbers,
    stride_or,
    vector_width,
)
from moorage_cl._menus import Menu
from moorage_cl._products import window_numbers
from moorage_cl._vectors import operand_types, vector_source

if TYPE_CHECKING:
    from moorage_cl._device import Limits

_FUNCTIONS = {"max": 1, "mean": 2, "padded_mean": 3}  # as in window.cl


class Taps(NamedTuple):
    """Depthwise weights packed as [height, width, channels]."""

    channels: int

    @classmethod
    def packing(cls, anchor: Anchor) -> Packing:
        channels, _, height, width = (dim for dim in anchor.weights if isinstance(dim, int))
        return Packing((height, width, channels), cls(channels))

    def pack(self, weights: NDArray[Any]) -> NDArray[np.float32]:
        return np.ascontiguousarray(weights[:, 0].transpose(1, 2, 0))


@dataclass(frozen=True, slots=True)
class WindowJob:
    """A depthwise convolution or a pool.

    Its buffers are the output, the input, a convolution's weights and the epilogue's extras.
    """

    task: Convolution | Pool

    def menu(self, limits: Limits) -> Menu:
        task, width, size = self.task, vector_width(limits), group_size(limits, 128)
        images, channels, out_height, out_width = task.output.shape
        run, runs = (out_width, 1) if limits.kind == "cpu" else (1, out_width)
        items = images * out_height * runs * ceil_div(channels, width)
        pixel = stride_or(task.output.strides[3], channels)
        steady = {"channels": channels, "output_x": pixel, "run": run}
        steady |= window_numbers(task.window)
        fixed, numbers = split_numbers(limits, steady, self._extents())
        weights = {} if isinstance(task, Pool) else {"weights": task.weights}
        views = {"output": task.output, "input": task.input, **weights}
        operands = operand_types(views, task.epilogue)
        dispatch = Dispatch(
            code=vector_source(limits, operands, task.epilogue, "window"),
            operands=operands,
            extent=(items, 1, 1),
            share=(size, 1),
            group_size=size,
            macros={
                "WIDTH": width,
                "FUNCTION": _FUNCTIONS[task.function] if isinstance(task, Pool) else 0,
            },
            fixed=fixed,
            numbers=numbers,
            whole_vectors=limits.kind != "cpu" and known(multiples_of_4(channels, pixel)),
        )
        return Menu.of(dispatch)

    def _extents(self) -> dict[str, int]:
        images, _, height, width = self.task.input.shape
        window = self.task.window
        return {
            "height": height,
            "width": width,
            "padded_height": height + window.after[0] - window.overhang[0],
            "padded_width": width + window.after[1] - window.overhang[1],
            "out_height": window.output[0],
            "out_width": window.output[1],
            "lines": images * window.output[0],
        }
