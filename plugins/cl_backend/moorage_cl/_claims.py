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
from moorage_cl._products import Product
from moorage_cl._transformers import AttentionJob, RowsJob, keys_at_once
from moorage_cl._weights import QUAD, packing, panels_of
from moorage_cl._windows import Taps, WindowJob

if TYPE_CHECKING:
    from moorage_cl._device import Limits

_LARGEST_POOL = 64
"""The taps that one work-item of a GPU walks by itself. A nest gives more to a work-group."""


def claim(anchor: Anchor, limits: Limits, *, rounds: bool) -> Claim | None:
    """If it `rounds`, weights and results are float16 in memory, though the model has float32."""
    if anchor.dtype.kind != "f":
        return _of_integers(anchor, limits)
    if anchor.kind is Attention and not _fuses_attention(anchor, limits):
        return None
    # Attention's scores stay float32, as masks add the least float there is to them.
    scores = anchor.kind is Softmax or (anchor.kind is MatMul and not anchor.constant)
    terms = Claim(
        wide_output=anchor.kind in (Convolution, Pool),
        epilogue_dtypes=frozenset({"float16"}),
        reads_float16=True,
        rounds_output=rounds and not scores,
    )
    if anchor.kind is Convolution and _is_depthwise(anchor):
        return replace(terms, packing=Taps.packing(anchor))
    if anchor.kind is Convolution:
        terms = replace(terms, reads="any", strided_weights=True)
    return replace(terms, packing=packing(anchor, limits, rounds=rounds))


def _of_integers(anchor: Anchor, limits: Limits) -> Claim | None:
    """Whatever the dot product does not suit is done in floats, on weights that are still 8-bit."""
    if anchor.weight_range is None or (anchor.kind is Convolution and _is_depthwise(anchor)):
        return None
    channels = anchor.weights[1 if anchor.kind is Convolution else -2]
    least, most = anchor.weight_range
    if not (isinstance(channels, int) and channels % QUAD == 0 and least >= -128 and most <= 127):
        return None
    return Claim(
        packing=packing(anchor, limits, rounds=False),
        epilogue_dtypes=frozenset({"int8", "uint8", "int32"}),
    )


def _is_depthwise(anchor: Anchor) -> bool:
    return anchor.constant and anchor.weights[:2] == (anchor.groups, 1)


def launches(
    task: Task, limits: Limits, *, winograd: bool, precision: str
) -> Sequence[Launch] | None:
    match task:
        case Convolution(packing=Taps()):
            return _launch(WindowJob(task), "depthwise", task, task.input, task.weights)
        case Convolution():
            job = _on_best_units(Product.of_convolution(task), task, limits, precision)
            return _convolution(job, task, limits, winograd and not task.exact)
        case MatMul():
            return _product(_on_best_units(Product.of_matmul(task), task, limits, precision), task)
        case Pool() if limits.kind == "cpu" or _is_small(task):
            return _launch(WindowJob(task), "pool", task, task.input)
        case Softmax() | LayerNorm():
            return _launch(RowsJob(task), "rows", task, task.input, in_place=(task.input.buffer,))
        case Attention() if keys_at_once(task.key.shape[3], task.value.shape[3], limits):
            return _attention(AttentionJob(task), limits)
    return None


def _on_best_units(
    job: Product, task: Convolution | MatMul, limits: Limits, precision: str
) -> Product:
    """Tensor cores do not promise that whole sums stay exact."""
    return job.on_tensor_cores(precision) if limits.tensor_cores and not task.exact else job


def _attention(job: AttentionJob, limits: Limits) -> list[Launch]:
    _, *inputs = job.views.values()
    label = "attention on float16 tensor cores" if job.uses_cores(limits) else "attention"
    return _launch(job, label, job.task, *inputs)


def _convolution(job: Product, task: Convolution, limits: Limits, winograd: bool) -> list[Launch]:
    direct = _product(job, task)
    pays = winograd and not job.cores and _winograd.applies(task) and _winograd.pays(task, limits)
    if known(pays == 0):
        return direct
    return _only_if(pays, _winograd.launches(task, limits)) + _only_if(pays == 0, direct)


def _product(job: Product, task: Convolution | MatMul) -> list[Launch]:
    inputs = (task.input, task.weights, *filter(None, [task.zero]))
    label = f"product on {job.cores} tensor cores" if job.cores else "product"
    (launch,), panels = _launch(job, label, task, *inputs), panels_of(task.packing)
    return [replace(launch, dtype=panels.name) if panels and panels.name != "float32" else launch]


def _is_small(task: Pool) -> bool:
    return known(math.prod(task.window.kernel) <= _LARGEST_POOL)


def _only_if(truth: int, launches: list[Launch]) -> list[Launch]:
    """Launches for some shapes. That truth is their one argument."""
    return [] if known(truth == 0) else [replace(each, arguments=(truth,)) for each in launches]


def _fuses_attention(anchor: Anchor, limits: Limits) -> bool:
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
    dtype = inputs[0].dtype.name
    return [Launch(kernel=job, buffers=buffers, in_place=in_place, label=label, dtype=dtype)]
