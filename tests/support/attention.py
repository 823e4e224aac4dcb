"""Attention over shared heads with any sizes, and its result in float64."""

import numpy as np

from tests.support.models import Builder


def shared_attention(heads, groups, depth, value_depth, guarded=False):
    """Takes `q`, `k`, `v` and `mask`. If `guarded`, a query that sees no key gives zeros."""
    g = Builder()
    query, mask = g.input("q", ("b", heads, "s", depth)), g.input("mask", ("b", 1, "s", "t"))
    key, value = (
        g.Reshape(
            g.Expand(
                g.Unsqueeze(g.input(name, ("b", groups, "t", width)), [2]), [heads // groups, 1, 1]
            ),
            [0, heads, -1, width],
        )
        for name, width in (("k", depth), ("v", value_depth))
    )
    scores = g.Mul(g.MatMul(query, g.Transpose(key, perm=[0, 1, 3, 2])), depth**-0.5)
    weights = g.Softmax(g.Add(scores, mask))
    if guarded:
        weights = g.Where(g.IsNaN(weights), 0.0, weights)
    return g.model(y=g.MatMul(weights, value))


def causal_feeds(model, batch, queries, keys, hidden, blind=False):
    """The queries are the last tokens. If `blind`, the first of them sees no key at all."""
    random, sizes = np.random.default_rng(keys), {"b": batch, "s": queries, "t": keys}
    feeds = {}
    for each in model.graph.input:
        shape = [dim.dim_value or sizes[dim.dim_param] for dim in each.type.tensor_type.shape.dim]
        feeds[each.name] = random.standard_normal(shape, np.float32)
    later = np.arange(keys) > np.maximum(np.arange(queries) + keys - queries, 0)[:, None]
    feeds["mask"][..., later] = hidden
    if blind:
        feeds["mask"][:, :, 0] = hidden
    return feeds


def attended(feeds):
    query, key, value, mask = (feeds[name].astype(np.float64) for name in ("q", "k", "v", "mask"))
    key, value = (x.repeat(query.shape[1] // x.shape[1], axis=1) for x in (key, value))
    scores = query @ key.swapaxes(2, 3) * query.shape[3] ** -0.5 + mask
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ value).astype(np.float32)
