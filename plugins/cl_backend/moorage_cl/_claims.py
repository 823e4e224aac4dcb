"""Which work has a kernel of its own on a device, and the launches that do it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from moorage.plugins.compiler import (
    Anchor,
    Attention,
    Claim,
    Convolution,
    Launch,
    LayerNorm,
    MatMul,
    Pool,
    Softmax,
    Task,
    View,
)
from moorage.plugins.sizes import known
from moorage_cl import _winograd
from moorage_cl._menus import Job
from moorage_cl._products import Panels, Product
from moorage_cl._transformers import Attending, Rows, keys_at_once
from moorage_cl._windows import Sliding, Taps

if TYPE_CHECKING:
    from moorage_cl._device import Limits

_LARGEST_POOL = 64
"""The taps that one work-item of a GPU walks by itself. A nest gives more to a work-group."""


def claim(anchor: Anchor, limits: Limits) -> Claim | None:
    if anchor.kind is Convolution:
        if anchor.constant and anchor.weights[:2] == (anchor.groups, 1):
            return Claim(packing=Taps.packing(anchor), wide_output=True)
        packing = Panels.packing(anchor, limits) if anchor.constant else None
        return Claim(reads="any", packing=packing, wide_output=True, strided_weights=True)
    if anchor.kind is MatMul:
        return Claim(packing=Panels.packing(anchor, limits) if anchor.constant else None)
    if anchor.kind is Attention:
        return Claim() if _attends(anchor, limits) else None
    return Claim(wide_output=anchor.kind is Pool)


def launches(task: Task, limits: Limits, *, winograd: bool) -> Sequence[Launch] | None:
    match task:
        case Convolution(packing=Taps()):
            return _launch(Sliding(task), "depthwise", task, task.input, task.weights)
        case Convolution():
            return _convolution(task, limits, winograd and not task.exact)
        case MatMul():
            return _launch(Product.of_matmul(task), "product", task, task.input, task.weights)
        case Pool() if limits.kind == "cpu" or _is_small(task):
            return _launch(Sliding(task), "pool", task, task.input)
        case Softmax() | LayerNorm():
            return _launch(Rows(task), "rows", task, task.input, in_place=(task.input.buffer,))
        case Attention() if keys_at_once(task.key.shape[3], task.value.shape[3], limits):
            _, *inputs = Attending(task).views.values()
            return _launch(Attending(task), "attention", task, *inputs)
    return None


def _convolution(task: Convolution, limits: Limits, winograd: bool) -> list[Launch]:
    direct = _launch(Product.of_convolution(task), "product", task, task.input, task.weights)
    pays = winograd and _winograd.applies(task) and _winograd.pays(task, limits)
    if known(pays == 0):
        return direct
    return _only_if(pays, _winograd.launches(task, limits)) + _only_if(pays == 0, direct)


def _is_small(task: Pool) -> bool:
    return known(math.prod(task.window.kernel) <= _LARGEST_POOL)


def _only_if(truth: int, launches: list[Launch]) -> list[Launch]:
    """Launches for some shapes. That truth is their one argument."""
    return [] if known(truth == 0) else [replace(each, arguments=(truth,)) for each in launches]


def _attends(anchor: Anchor, limits: Limits) -> bool:
    """On a CPU, two products and a softmax are quicker, unless heads must be repeated for them.

    Unknown widths are nearly always fine.
    """
    widths = (
        dims[-1] if isinstance(dims[-1], int) else 4 for dims in (anchor.input, anchor.weights)
    )
    key_width, value_width = widths
    pays = limits.kind != "cpu" or "shared_heads" in anchor.features
    return pays and keys_at_once(key_width, value_width, limits) > 0


def _launch(
    job: Job, label: str, task: Task, *inputs: View, in_place: tuple[str, ...] = ()
) -> list[Launch]:
    buffers = (task.output.buffer, *(view.buffer for view in inputs), *task.epilogue.buffers)
    in_place += task.epilogue.residuals
    return [Launch(kernel=job, buffers=buffers, in_place=in_place, label=label)]
