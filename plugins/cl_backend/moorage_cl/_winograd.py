"""Large 3 by 3 convolutions with a quarter of the multiplications: Winograd's F(4x4, 3x3).

The weights are transformed in every run, into scratch. That costs little beside the products that
are worth it, and so a network keeps one copy of its weights, at their own size, for all shapes.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from moorage.plugins.compiler import Convolution, Epilogue, Given, Launch, PanelLayout, Storage
from moorage.plugins.sizes import known, where
from moorage_cl._dispatch import (
    Dispatch,
    ceil_div,
    equal,
    every,
    group_size,
    multiples_of_4,
    stride_or,
)
from moorage_cl._menus import Menu
from moorage_cl._products import Product, Strides
from moorage_cl._tiles import Sizes
from moorage_cl._vectors import DType, operand_types, vector_source
from moorage_cl._weights import Panels, panels_of

if TYPE_CHECKING:
    from moorage_cl._device import Limits

_PLANES = 36
_PLAIN = Epilogue(
    extras=(), body=(Given(id=0, dtype=np.dtype(np.float32), operand=None),), result=0
)


class Stage(enum.IntEnum):
    """Which transform a kernel does. `winograd.cl` knows these numbers."""

    WEIGHTS = 0
    INPUT = 1
    OUTPUT = 2


@dataclass(frozen=True, slots=True)
class Transform:
    """One of the three transforms, as a job."""

    stage: Stage
    plane: int
    numbers: Mapping[str, int]
    source: DType | Panels
    """The weights, or the type of the input."""
    epilogue: Epilogue = _PLAIN

    def menu(self, limits: Limits) -> Menu:
        size = group_size(limits, 64)
        if isinstance(source := self.source, Panels):
            read, macros = {"weights": source.dtype}, source.macros
            files, also = ["panels", "winograd"], source.fields
        else:
            read, macros, files, also = {"input": source}, {}, ["winograd"], ()
        operands = operand_types({"output": self.epilogue.dtype, **read}, self.epilogue)
        dispatch = Dispatch(
            code=vector_source(limits, operands, self.epilogue, *files, also=also),
            operands=operands,
            extent=(self.plane // 4, 1, 1),
            share=(size, 1),
            group_size=size,
            macros={"WIDTH": 4, "STAGE": int(self.stage), **macros},
            numbers={"plane": self.plane, **self.numbers},
            whole_vectors=True,
        )
        return Menu.of(dispatch)


def applies(task: Convolution) -> bool:
    window, channels = task.window, task.input.shape[1]
    plain = equal(window.kernel, (3, 3)) and equal(window.strides + window.dilations, (1,) * 4)
    whole = known(multiples_of_4(channels, task.output.shape[1], task.output.strides[3]))
    packed = (
        panels_of(task.packing) is not None and task.groups == 1 and task.input.dtype.kind == "f"
    )
    return plain and whole and packed and equal(task.input.strides[1::2], (1, channels))


def pays(task: Convolution, limits: Limits) -> int:
    """The truth that the multiplications saved outweigh three more launches and their traffic."""
    images, _, height, width = task.output.shape
    filled = 10 * images * height * width > 6 * 16 * _sizes(task).rows
    return limits.kind != "cpu" and _is_large(task, limits) & filled


def _is_large(task: Convolution, limits: Limits) -> int:
    _, tiles, columns, channels = _sizes(task)
    busy = tiles * columns * channels >= 20_000 * limits.compute_units
    return every(busy, tiles >= 64, columns >= 64, channels >= 64)


def launches(task: Convolution, limits: Limits) -> list[Launch]:
    """Small shapes, which it never pays for, get no scratch."""
    needs_scratch = known(pays(task, limits)) or _is_large(task, limits)

    def into(temporary: str, plane: int, job: Transform | Product, *sources: str) -> Launch:
        return Launch(
            kernel=job,
            buffers=(temporary, *sources),
            temporaries={temporary: where(needs_scratch, _PLANES * plane * 4, 0)},
            label=f"winograd {temporary}",
        )

    sizes, panels = _sizes(task), panels_of(task.packing)
    assert panels is not None
    _, tiles, columns, channels = sizes
    filters = Panels(PanelLayout(Storage(), _PLANES, columns, channels, panels.layout.width))
    numbers = {"channels": channels, "weights_panel": panels.pitch}
    weights = Transform(Stage.WEIGHTS, filters.layout.panels * filters.pitch, numbers, panels)
    spread = Transform(Stage.INPUT, tiles * channels, _image(task, Stage.INPUT), task.input.dtype)
    collect = Transform(
        Stage.OUTPUT, tiles * columns, _image(task, Stage.OUTPUT), _PLAIN.dtype, task.epilogue
    )
    product = Product(
        sizes=sizes,
        input=Strides(spread.plane, channels, 1),
        weights=filters,
        output=Strides(collect.plane, columns, 1),
        epilogue=_PLAIN,
    )
    return [
        into("tiles", spread.plane, spread, task.input.buffer),
        replace(into("filters", weights.plane, weights, task.weights.buffer), dtype=panels.name),
        into("products", collect.plane, product, "tiles", "filters"),
        Launch(
            kernel=collect,
            buffers=(task.output.buffer, "products", *task.epilogue.buffers),
            in_place=task.epilogue.residuals,
            label="winograd output",
        ),
    ]


def _sizes(task: Convolution) -> Sizes:
    images, columns, height, width = task.output.shape
    return Sizes(
        _PLANES, images * ceil_div(height, 4) * ceil_div(width, 4), columns, task.input.shape[1]
    )


def _image(task: Convolution, stage: Stage) -> dict[str, int]:
    view, pads = (task.input, task.window.before) if stage is Stage.INPUT else (task.output, (0, 0))
    return {
        "channels": view.shape[1],
        "height": view.shape[2],
        "width": view.shape[3],
        "pixel": stride_or(view.strides[3], view.shape[1]),
        "pad_y": pads[0],
        "pad_x": pads[1],
        "tiles_down": ceil_div(task.output.shape[2], 4),
        "tiles_across": ceil_div(task.output.shape[3], 4),
    }
