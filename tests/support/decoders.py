"""Small language models with a key-value cache, in each form that exporters write."""

import numpy as np

from tests.support.models import Builder, session

STATE = {"present.*": "past.*"}
FORMS = ("concat", "attention", "grouped")
"""Concat onto the past with repeated heads, Attention's own cache, and GroupQueryAttention."""
WORDS = 50


def decoder(form, layers=2, heads=4, groups=2, width=16, longest=300):
    """Takes `ids`, and a `mask` over the past and the new tokens. Gives `logits`."""
    g = Builder(opset=23 if form == "attention" else 17)
    ids, mask = (
        g.input("ids", ("batch", "new"), np.int64),
        g.input("mask", ("batch", "all"), np.int64),
    )
    angles = np.arange(longest)[:, None] * 0.5 ** np.arange(width // 2)
    tables = [g.constant(turn(angles).astype(np.float32)) for turn in (np.cos, np.sin)]
    attend = {"concat": _spelt_out, "attention": _standard, "grouped": _grouped}[form]
    x, size, presents = g.Gather(g.weight(WORDS, heads * width), ids), heads * width, {}
    for layer in range(layers):
        names = [f"{layer}.key", f"{layer}.value"]
        pasts = [g.input(f"past.{name}", ("batch", groups, "old", width)) for name in names]
        normal = _rms_norm(g, x, size)
        parts = [g.MatMul(normal, g.weight(size, n * width)) for n in (heads, groups, groups)]
        mixed, *results = attend(g, parts, pasts, mask, tables, heads, groups, width)
        presents |= {f"present.{name}": result for name, result in zip(names, results, strict=True)}
        x = g.Add(x, g.MatMul(mixed, g.weight(size, size)))
        normal = _rms_norm(g, x, size)
        gate, up = (g.MatMul(normal, g.weight(size, 2 * size)) for _ in range(2))
        x = g.Add(x, g.MatMul(g.Mul(g.Mul(gate, g.Sigmoid(gate)), up), g.weight(2 * size, size)))
    return g.model(logits=g.MatMul(x, g.weight(size, WORDS)), **presents)


def _rms_norm(g, x, size):
    axes = ([[-1]], {}) if g.opsets[""] >= 18 else ([], {"axes": [-1]})
    root = g.Sqrt(g.Add(g.ReduceMean(g.Pow(x, 2.0), *axes[0], **axes[1]), 1e-5))
    return g.Mul(g.weight(size), g.Mul(x, g.Div(1.0, root)))


def _size(g, x, axis):
    return g.Gather(g.Shape(x), axis)


def _split(g, x, count, width):
    return g.Transpose(g.Reshape(x, [0, 0, count, width]), perm=[0, 2, 1, 3])


def _places(g, query, past):
    old = _size(g, past, 2)
    return g.Range(old, g.Add(old, _size(g, query, 1)), 1)


def _seen(g, mask, places):
    causal = g.LessOrEqual(g.Range(0, _size(g, mask, 1), 1), g.Unsqueeze(places, [1]))
    return g.And(causal, g.Unsqueeze(g.Cast(mask, to=9), [1, 2]))


def _spelt_out(g, parts, pasts, mask, tables, heads, groups, width):
    places = _places(g, parts[0], pasts[0])
    cos, sin = (g.Concat(*[g.Gather(table, places)] * 2, axis=-1) for table in tables)

    def rotated(x):
        low, high = g.Slice(x, [0], [width // 2], [3]), g.Slice(x, [width // 2], [width], [3])
        return g.Add(g.Mul(x, cos), g.Mul(g.Concat(g.Neg(high), low, axis=-1), sin))

    def repeated(x):
        spread = g.Expand(g.Unsqueeze(x, [2]), [1, 1, heads // groups, 1, 1])
        return g.Reshape(spread, g.Concat([0, heads], g.Shape(x, start=2), axis=0))

    query, key, value = map(_split, [g] * 3, parts, (heads, groups, groups), [width] * 3)
    key, value = g.Concat(pasts[0], rotated(key), axis=-2), g.Concat(pasts[1], value, axis=-2)
    scores = g.MatMul(rotated(query), g.Transpose(repeated(key), perm=[0, 1, 3, 2]))
    hidden = g.Where(_seen(g, mask, places), 0.0, np.finfo(np.float32).min)
    weights = g.Softmax(g.Add(g.Mul(scores, width**-0.5), hidden), axis=-1)
    mixed = g.Transpose(g.MatMul(weights, repeated(value)), perm=[0, 2, 1, 3])
    return g.Reshape(mixed, [0, 0, heads * width]), key, value


def _standard(g, parts, pasts, mask, tables, heads, groups, width):
    places = _places(g, parts[0], pasts[0])
    positions = g.Expand(places, g.Shape(parts[0], end=2))
    query, key = (
        g.RotaryEmbedding(x, *tables, positions, num_heads=count)
        for x, count in zip(parts, (heads, groups), strict=False)
    )
    seen, counts = _seen(g, mask, places), {"q_num_heads": heads, "kv_num_heads": groups}
    return g.Attention(query, key, parts[2], seen, *pasts, outputs=3, **counts)


def _grouped(g, parts, pasts, mask, tables, heads, groups, width):
    last = g.Cast(g.Sub(g.ReduceSum(mask, [1], keepdims=0), 1), to=6)
    total = g.Cast(_size(g, mask, 1), to=6)
    settings = {"num_heads": heads, "kv_num_heads": groups, "do_rotary": 1}
    return g.GroupQueryAttention(
        *parts, *pasts, last, total, *tables, outputs=3, domain="com.microsoft", **settings
    )


def feeds(tokens, past):
    """For a row of tokens, or for a batch of rows, after `past` others."""
    ids = np.atleast_2d(np.array(tokens, np.int64))
    return {"ids": ids, "mask": np.ones((len(ids), past + ids.shape[1]), np.int64)}


def say(state, tokens):
    return state.run(feeds(tokens, state.length))["logits"]


class Oracle:
    """One conversation in onnxruntime, which is handed its cache back in each run."""

    def __init__(self, model, batch=1):
        self._session = session(model)
        self.cache = {
            each.name: np.zeros((batch, each.shape[1], 0, each.shape[3]), np.float32)
            for each in self._session.get_inputs()[2:]
        }

    def run(self, given):
        logits, *presents = self._session.run(None, given | self.cache)
        self.cache = dict(zip(self.cache, presents, strict=True))
        return logits

    def say(self, tokens):
        return self.run(feeds(tokens, self.cache["past.0.key"].shape[2]))
