"""Layer normalisations, alone and with the sums that come before them."""

from __future__ import annotations

import numpy as np

from moorage.plugins import Expansion, Tensor
from moorage_ort_operators._checks import rank


def layer_norm(
    graph: Expansion,
    x: Tensor,
    gain: Tensor,
    shift: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor | None]:
    """Its output has the type of `gain`. Only a node without statistics has a tuned kernel."""
    x = graph.CastLike(x, gain)
    if graph.wants(1) or graph.wants(2):
        return list(
            graph.node("LayerNormalization", x, gain, shift, axis=axis, epsilon=epsilon, outputs=3)
        )
    return [graph.LayerNormalization(x, gain, shift, axis=axis, epsilon=epsilon), None, None]


def rms_norm(
    graph: Expansion,
    x: Tensor,
    gain: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor | None]:
    y = graph.RMSNormalization(graph.CastLike(x, gain), gain, axis=axis, epsilon=epsilon)
    return [y, _inverse_rms(graph, x, axis, epsilon) if graph.wants(1) else None]


def _inverse_rms(graph: Expansion, x: Tensor, axis: int, epsilon: float) -> Tensor:
    x, axes = graph.Cast(x, to=np.float32), range(axis, 0 if axis < 0 else rank(x))
    return graph.Reciprocal(
        graph.Sqrt(graph.Add(graph.ReduceMean(graph.Mul(x, x), list(axes)), epsilon))
    )


def _summed(graph: Expansion, x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    """The bias comes first, as it did before the fusion: the product that made `x` takes it in."""
    return graph.Add(graph.Add(x, bias) if bias else x, skip)


def skip_layer_norm(
    graph: Expansion,
    x: Tensor,
    skip: Tensor,
    gain: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor | None]:
    total = _summed(graph, x, skip, bias)
    return [*layer_norm(graph, total, gain, shift, epsilon=epsilon), total]


def skip_rms_norm(
    graph: Expansion,
    x: Tensor,
    skip: Tensor,
    gain: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor | None]:
    total = _summed(graph, x, skip, bias)
    inverse = _inverse_rms(graph, total, -1, epsilon) if graph.wants(1) or graph.wants(2) else None
    mean = graph.Mul(inverse, 0.0) if graph.wants(1) else None
    return [graph.RMSNormalization(total, gain, epsilon=epsilon), mean, inverse, total]


def embed_layer_norm(
    graph: Expansion,
    word_ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gain: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor | None]:
    position_ids = position_ids or _counted(graph, word_ids)
    total = graph.Add(graph.Gather(words, word_ids), graph.Gather(positions, position_ids))
    if segment_ids and segments:
        total = graph.Add(total, graph.Gather(segments, segment_ids))
    y = graph.LayerNormalization(total, gain, shift, epsilon=epsilon)
    return [y, _lengths(graph, word_ids, mask), total]


def quantised_embed_layer_norm(
    graph: Expansion,
    word_ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gain: Tensor,
    shift: Tensor,
    mask: Tensor | None,
    word_scale: Tensor,
    position_scale: Tensor,
    segment_scale: Tensor | None,
    gain_scale: Tensor,
    shift_scale: Tensor,
    word_zero: Tensor,
    position_zero: Tensor,
    segment_zero: Tensor | None,
    gain_zero: Tensor,
    shift_zero: Tensor,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor | None]:
    def rows(table: Tensor, ids: Tensor, scale: Tensor | None, zero: Tensor | None) -> Tensor:
        return graph.DequantizeLinear(graph.Gather(table, ids), scale, zero)

    total = graph.Add(
        rows(words, word_ids, word_scale, word_zero),
        rows(positions, _counted(graph, word_ids), position_scale, position_zero),
    )
    if segment_ids and segments:
        total = graph.Add(total, rows(segments, segment_ids, segment_scale, segment_zero))
    gain = graph.DequantizeLinear(gain, gain_scale, gain_zero)
    shift = graph.DequantizeLinear(shift, shift_scale, shift_zero)
    return [
        graph.LayerNormalization(total, gain, shift, epsilon=epsilon),
        _lengths(graph, word_ids, mask),
    ]


def _counted(graph: Expansion, word_ids: Tensor) -> Tensor:
    return graph.Range(0, graph.Gather(graph.Shape(word_ids), 1), 1)


def _lengths(graph: Expansion, word_ids: Tensor, mask: Tensor | None) -> Tensor:
    """The words that the mask keeps in each sentence; without one, zeros."""
    if mask is None:
        return graph.Expand(np.int32(0), graph.Shape(word_ids, end=1))
    kept = graph.Cast(graph.Equal(mask, graph.CastLike(1, mask)), to=np.int32)
    return graph.ReduceSum(kept, [1], keepdims=0)
