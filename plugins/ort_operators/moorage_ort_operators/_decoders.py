"""What a decoder repeats: rotary embedding, and attention over a cache whose heads are shared."""

from __future__ import annotations

import numpy as np

from moorage.plugins import Expansion, Tensor
from moorage_ort_operators._attention import MASKED_SCORE, heads, length, scores_of, weighted
from moorage_ort_operators._checks import fixed, rank, refuse_given, require, size


def rotary_embedding(
    graph: Expansion,
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Tensor:
    """A lone position is that of the first token."""
    refuse_given(is_packed_batching=is_packed_batching, scale=scale != 1 and scale)
    if rank(positions) < 2:
        steps = graph.Range(0, length(graph, x, -2), 1)
        positions = graph.Add(graph.Reshape(positions, [1, 1]), steps)
        positions = graph.Expand(positions, graph.Concat(graph.Shape(x, end=1), [1], axis=0))
    if rank(x) == 3 and not num_heads:
        require(size(cos, 1), "its cos_cache is empty")
        num_heads = size(x, 2) // (2 * size(cos, 1))
    if 0 < rotary_embedding_dim < 2 * size(cos, 1):
        cos, sin = (_narrowed(graph, table, rotary_embedding_dim // 2) for table in (cos, sin))
    return _rotated(graph, x, positions, cos, sin, num_heads if rank(x) == 3 else None, interleaved)


def _narrowed(graph: Expansion, table: Tensor, width: int) -> Tensor:
    """onnxruntime reads a table that is too wide as if its rows were narrower, end to end."""
    used = graph.Mul(graph.Shape(table, end=1), width)
    return graph.Reshape(graph.Slice(graph.Reshape(table, [-1]), [0], used), [-1, width])


def _rotated(
    graph: Expansion,
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    count: int | None,
    interleaved: int,
) -> Tensor:
    """The angles are looked up apart from the rotation, so that all layers share the lookup."""
    width = 2 * size(cos, 1)
    cos, sin = (graph.CastLike(graph.Gather(table, positions), x) for table in (cos, sin))
    return graph.RotaryEmbedding(
        x, cos, sin, interleaved=interleaved, num_heads=count, rotary_embedding_dim=width
    )


def group_query_attention(
    graph: Expansion,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_places: Tensor,
    total: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    query_seqlens: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
    sliding_window_cache: int = 0,
    kv_cache_bit_width: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> list[Tensor | None]:
    """`last_places` has the place of each sequence's last token, and `total` the longest's length.

    The cache that comes in may hold just the past, or have room to spare. It grows to `total`.
    """
    refuse_given(
        k_scale=k_scale,
        v_scale=v_scale,
        query_seqlens=query_seqlens,
        sliding_window_cache=sliding_window_cache,
        k_quant_type=k_quant_type != "NONE" and k_quant_type,
        v_quant_type=v_quant_type != "NONE" and v_quant_type,
    )
    require(
        0 < kv_num_heads <= num_heads and num_heads % kv_num_heads == 0,
        "num_heads must be a multiple of kv_num_heads",
    )
    require(bool(past_key) == bool(past_value), "it needs both past_key and past_value, or neither")
    count = length(graph, query, 1)
    if key is None or value is None:
        head = size(query, 2) // (num_heads + 2 * kv_num_heads)
        widths = [head * num_heads, head * kv_num_heads, head * kv_num_heads]
        query, key, value = graph.node("Split", query, widths, axis=2, outputs=3)
    shape = graph.Shape(query)
    query, key, value = (
        heads(graph, query, num_heads),
        heads(graph, key, kv_num_heads),
        heads(graph, value, kv_num_heads),
    )
    width = fixed(query, 3)
    scale = scale or (width**-0.5 if width else 0.0)
    if q_norm_weight and k_norm_weight:
        query = graph.RMSNormalization(
            query, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon
        )
        key = graph.RMSNormalization(key, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)

    total = graph.Reshape(graph.Cast(total, to=np.int64), [1])
    ends = graph.Add(graph.Reshape(graph.Cast(last_places, to=np.int64), [-1]), 1)
    starts = graph.Max(graph.Sub(ends, count), 0)  # A first prompt may be padded on the right.
    steps = graph.Range(0, count, 1)
    places = graph.Add(graph.Unsqueeze(starts, [1]), steps)
    if do_rotary:
        require(cos and sin, "do_rotary needs cos_cache and sin_cache")
        assert cos and sin
        positions = places
        if position_ids:  # Of those of a first prompt, only the first counts.
            first = graph.Slice(position_ids, [0, 0], [1, 1])
            positions = graph.Where(
                graph.Equal(total, count), graph.Add(first, steps), position_ids
            )
        query, key = (
            _rotated(graph, x, positions, cos, sin, None, rotary_interleaved) for x in (query, key)
        )

    present = [
        _cached(graph, *pair, starts, total) for pair in ((past_key, key), (past_value, value))
    ]
    key, value = (graph.Slice(cache, [0], total, [2]) for cache in present)
    if not (softcap or head_sink or smooth_softmax == 1):
        mask = _mask(graph, places, ends, total, causal, local_window_size)
        if bias:
            mask = graph.Add(mask, graph.Cast(graph.Slice(bias, [0], total, [3]), to=np.float32))
        keys, values = (_repeated(graph, x, num_heads, kv_num_heads, width) for x in (key, value))
        weights = graph.Softmax(graph.Add(scores_of(graph, query, keys, scale), mask))
        return [
            _merge_heads_like(graph, graph.CastLike(graph.MatMul(weights, values), value), shape),
            *present,
        ]
    groups = _Groups(graph, num_heads, kv_num_heads, count)
    mask = _mask(
        graph, graph.Tile(places, [1, groups.members]), ends, total, causal, local_window_size
    )
    scores = scores_of(graph, groups.merged(query), key, scale)
    if softcap:
        scores = graph.Mul(graph.Tanh(graph.Div(scores, softcap)), softcap)
    if bias:
        mask = graph.Add(mask, groups.bias(graph.Slice(bias, [0], total, [3])))
    scores = graph.Add(scores, mask)
    sinks = groups.sinks(head_sink) if head_sink else 0.0 if smooth_softmax == 1 else None
    weights = graph.Softmax(scores) if sinks is None else _with_sink(graph, scores, sinks)
    return [
        _merge_heads_like(graph, groups.split(weighted(graph, weights, value), width), shape),
        *present,
    ]


def _cached(
    graph: Expansion, past: Tensor | None, new: Tensor, starts: Tensor, total: Tensor
) -> Tensor:
    if past is None:
        return new
    lacking = graph.Max(graph.Sub(total, graph.Shape(past, start=2, end=3)), 0)
    grown = graph.Pad(past, graph.Concat([0] * 6, lacking, [0], axis=0))
    return graph.TensorScatter(grown, new, starts, axis=2)


def _merge_heads_like(graph: Expansion, x: Tensor, shape: Tensor) -> Tensor:
    """In the query's own shape. Inference then sees that all layers can share one mask."""
    return graph.Reshape(graph.Transpose(x, perm=[0, 2, 1, 3]), shape, allowzero=1)


def _repeated(graph: Expansion, x: Tensor, heads: int, groups: int, width: int | None) -> Tensor:
    """A head for each of the query's, in float32. A fused kernel reads the shared ones instead."""
    x = graph.Cast(x, to=np.float32)
    if heads == groups:
        return x
    spread = graph.Expand(graph.Unsqueeze(x, [2]), [1, 1, heads // groups, 1, 1])
    sizes = graph.Shape(x, start=2, end=3), [width] if width else graph.Shape(x, start=3)
    return graph.Reshape(spread, graph.Concat([0, heads], *sizes, axis=0))


def _mask(
    graph: Expansion, places: Tensor, ends: Tensor, total: Tensor, causal: int, window: int
) -> Tensor:
    """What is added to the scores of queries at these places: [batch, 1, queries, total]."""
    keys, places = graph.Range(0, graph.Squeeze(total), 1), graph.Unsqueeze(places, [1, 3])
    seen = graph.Less(keys, graph.Unsqueeze(ends, [1, 2, 3]))
    if causal:
        seen = graph.And(seen, graph.LessOrEqual(keys, places))
    if window >= 0:
        seen = graph.And(seen, graph.Greater(keys, graph.Sub(places, window)))
    return graph.Where(seen, 0.0, MASKED_SCORE)


def _with_sink(graph: Expansion, scores: Tensor, sinks: Tensor | float) -> Tensor:
    """A softmax with one more score in each row, whose weight goes nowhere."""
    top = graph.Max(graph.ReduceMax(scores, [-1]), sinks)
    powers = graph.Exp(graph.Sub(scores, top))
    return graph.Div(
        powers, graph.Add(graph.ReduceSum(powers, [-1]), graph.Exp(graph.Sub(sinks, top)))
    )


class _Groups:
    """The query heads that share a head of the cache, laid end to end as if they were one.

    So the cache is not repeated even where attention is not fused.
    """

    def __init__(self, graph: Expansion, heads: int, groups: int, tokens: Tensor) -> None:
        self._graph, self._heads, self._groups = graph, heads, groups
        self._tokens = graph.Reshape(tokens, [1])
        self.members = heads // groups

    def merged(self, x: Tensor) -> Tensor:
        graph = self._graph
        rows, last = graph.Mul(self._tokens, self.members), graph.Shape(x, start=3)
        return graph.Reshape(x, graph.Concat([0, self._groups], rows, last, axis=0))

    def split(self, x: Tensor, width: int | None) -> Tensor:
        return self._graph.Reshape(
            x, self._graph.Concat([0, self._heads], self._tokens, [width or -1], axis=0)
        )

    def bias(self, bias: Tensor) -> Tensor:
        graph = self._graph
        full = graph.Concat([1, self._heads], self._tokens, [1], axis=0)
        return self.merged(graph.Expand(graph.Cast(bias, to=np.float32), full))

    def sinks(self, sinks: Tensor) -> Tensor:
        return self.bias(self._graph.Reshape(sinks, [1, -1, 1, 1]))
