"""Attention and MultiHeadAttention, spelt as exporters spell them, which backends fuse again.

A tensor that is split into heads is [batch, heads, tokens, head size].
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from moorage.plugins import Expansion, Tensor
from moorage_ort_operators._checks import fixed, rank, refuse_given, require, size, unsupported
from moorage_ort_operators._products import matmul_integer_to_float

MASKED_SCORE = -1e30
"""Added to a score that must have no weight. It is finite, so that no row gives NaN."""


def length(graph: Expansion, x: Tensor, axis: int) -> Tensor:
    return graph.Gather(graph.Shape(x), axis)


def heads(graph: Expansion, x: Tensor, count: int) -> Tensor:
    """[batch, tokens, width], split into heads."""
    width = fixed(x, -1)
    require(count > 0 and (width or 0) % count == 0, f"its width must divide into {count} heads")
    split = graph.Reshape(x, [0, 0, count, width // count if width else -1])
    return graph.Transpose(split, perm=[0, 2, 1, 3])


def merge_heads(graph: Expansion, x: Tensor) -> Tensor:
    count, width = fixed(x, 1), fixed(x, 3)
    target = [0, 0, count * width if count and width else -1]
    return graph.Reshape(graph.Transpose(x, perm=[0, 2, 1, 3]), target)


def scores_of(graph: Expansion, query: Tensor, key: Tensor, scale: float) -> Tensor:
    """In float32. A scale of 0 stands for one over the root of the head size."""
    query, key = (graph.Cast(x, to=np.float32) for x in (query, key))
    scores = graph.MatMul(query, graph.Transpose(key, perm=[0, 1, 3, 2]))
    if scale or fixed(query, 3):
        return graph.Mul(scores, float(scale or size(query, 3) ** -0.5))
    return graph.Div(scores, graph.Sqrt(graph.Cast(length(graph, query, 3), to=np.float32)))


def weighted(graph: Expansion, weights: Tensor, value: Tensor) -> Tensor:
    return graph.CastLike(graph.MatMul(weights, graph.Cast(value, to=np.float32)), value)


def _attend(
    graph: Expansion,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Tensor | None,
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
) -> Tensor:
    """`key` and `value` begin with the tokens of `past`."""
    terms = [graph.Cast(bias, to=np.float32)] if bias else []
    if mask:
        terms.append(graph.Where(_unmasked(graph, mask, key), 0.0, float(mask_filter_value)))
    if unidirectional:
        terms.append(graph.Where(_not_later(graph, query, key, past), 0.0, MASKED_SCORE))
    scores = scores_of(graph, query, key, scale)
    if terms:
        scores = graph.Add(scores, graph.Sum(*terms))
    return merge_heads(graph, weighted(graph, graph.Softmax(scores), value))


def _unmasked(graph: Expansion, mask: Tensor, key: Tensor) -> Tensor:
    """A mask has a flag for each key; or each sentence's end, and then perhaps each one's start."""
    mask = graph.Cast(mask, to=np.int64)
    if rank(mask) in (2, 3):
        return graph.Unsqueeze(graph.Greater(mask, 0), [1, 2] if rank(mask) == 2 else [1])
    if rank(mask) != 1:
        raise unsupported(f"a mask of {rank(mask)} dimensions")
    batch, places = graph.Shape(key, end=1), graph.Range(0, length(graph, key, 2), 1)
    twice = graph.Mul(batch, 2)
    ends = graph.Slice(mask, [0], batch)
    starts = graph.Slice(graph.Concat(mask, mask, axis=0), batch, twice)
    starts = graph.Where(graph.Equal(graph.Shape(mask), twice), starts, 0)
    starts, ends = (graph.Unsqueeze(each, [1, 2, 3]) for each in (starts, ends))
    return graph.And(graph.GreaterOrEqual(places, starts), graph.Less(places, ends))


def _not_later(graph: Expansion, query: Tensor, key: Tensor, past: Tensor | None) -> Tensor:
    """As in onnxruntime, the last query sees every key, even where there are more of those."""
    count = length(graph, query, 2)
    rows = graph.Unsqueeze(graph.Range(0, count, 1), [1])
    places = graph.Add(rows, length(graph, past, -2)) if past else rows
    seen = graph.LessOrEqual(graph.Range(0, length(graph, key, 2), 1), places)
    return graph.Or(seen, graph.Equal(graph.Add(rows, 1), count))


def _projected(
    graph: Expansion,
    merged: Tensor,
    widths: Sequence[int],
    count: int,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    **settings: Any,
) -> list[Tensor | None]:
    """Self-attention on queries, keys and values that lie side by side."""
    parts = graph.node("Split", merged, widths, axis=-1, outputs=3)
    query, key, value = (heads(graph, part, count) for part in parts)
    if past:
        key = graph.Concat(graph.Gather(past, 0), key, axis=2)
        value = graph.Concat(graph.Gather(past, 1), value, axis=2)
    y = _attend(graph, query, key, value, past, mask, bias, **settings)
    if not graph.wants(1):
        return [y]
    return [y, graph.Concat(graph.Unsqueeze(key, [0]), graph.Unsqueeze(value, [0]), axis=0)]


def attention(
    graph: Expansion,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Tensor | None]:
    refuse_given(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    merged = graph.MatMul(x, weights)
    return _projected(
        graph,
        graph.Add(merged, bias) if bias else merged,
        qkv_hidden_sizes or [size(weights, 1) // 3] * 3,
        num_heads,
        mask,
        past,
        attention_bias,
        scale=scale,
        mask_filter_value=mask_filter_value,
        unidirectional=unidirectional,
    )


def quantised_attention(
    graph: Expansion,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Tensor | None]:
    refuse_given(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    merged = matmul_integer_to_float(
        graph, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias
    )
    return _projected(
        graph,
        merged,
        qkv_hidden_sizes or [size(weights, 1) // 3] * 3,
        num_heads,
        mask,
        past,
        None,
        scale=scale,
        mask_filter_value=mask_filter_value,
        unidirectional=unidirectional,
    )


def multi_head_attention(
    graph: Expansion,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
) -> list[Tensor | None]:
    """Keys and values that come split into heads have had their bias already."""
    refuse_given(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if key is None or value is None or rank(query) != 3:
        raise unsupported("a query or a key that is packed with the value")
    require(bool(past_key) == bool(past_value), "it needs both past_key and past_value, or neither")
    whole = rank(key) == 3
    if bias:
        width = size(query, 2)
        query = graph.Add(query, graph.Slice(bias, [0], [width]))
        if whole:
            key = graph.Add(key, graph.Slice(bias, [width], [2 * width]))
            value = graph.Add(value, graph.Slice(bias, [2 * width], [size(bias, 0)]))
    if whole:
        key, value = heads(graph, key, num_heads), heads(graph, value, num_heads)
    if past_key:
        key, value = graph.Concat(past_key, key, axis=2), graph.Concat(past_value, value, axis=2)
    y = _attend(
        graph,
        heads(graph, query, num_heads),
        key,
        value,
        past_key,
        mask,
        attention_bias,
        scale=scale,
        mask_filter_value=mask_filter_value,
        unidirectional=unidirectional,
    )
    return [y, key, value]
