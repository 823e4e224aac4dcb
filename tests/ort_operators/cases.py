"""For each of onnxruntime's operators, a node with random attributes and shapes.

A maker takes a `Draw`, and gives the node's inputs and attributes. An array is stored in the model,
unless it is wrapped by `fed`. 8-bit weights stay within 7 bits, where onnxruntime's sums are exact.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tests.support.models import Builder

MAKERS = {}


@dataclass
class Fed:
    array: np.ndarray
    open_axes: tuple


def fed(array, *open_axes):
    return Fed(np.asarray(array), open_axes)


class Draw:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.outputs, self.domain, self.opset = (0,), "com.microsoft", self.one(11, 13, 17, 21)
        self.tolerance = 1e-4

    def one(self, *options):
        return options[self.random.integers(len(options))]

    def int(self, least, most):
        return int(self.random.integers(least, most + 1))

    def flag(self):
        return self.int(0, 1)

    def maybe(self, value):
        return value if self.flag() else None

    def shape(self, least=1, most=4):
        return tuple(self.int(1, 5) for _ in range(self.int(least, most)))

    def floats(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def weights(self, *shape):
        return self.floats(*shape) * np.float32(0.3)

    def ints(self, shape, least, most, dtype=np.int32):
        return np.asarray(self.random.integers(least, most + 1, shape), dtype)

    def levels(self, dtype, *shape):
        return self.ints(shape, np.iinfo(dtype).min, np.iinfo(dtype).max, dtype)

    def narrow(self, dtype, *shape):
        return self.ints(shape, np.iinfo(dtype).min // 2, np.iinfo(dtype).max // 2, dtype)

    def scale(self, *shape, around=0.03):
        return np.asarray(self.random.uniform(around / 2, around * 2, shape), np.float32)

    def byte(self):
        return self.one(np.uint8, np.int8)

    def quantised(self, dtype, *shape):
        return [fed(self.levels(dtype, *shape), 0), *self.grid(dtype)]

    def grid(self, dtype, around=0.03):
        return [self.scale(around=around), dtype(self.int(-20, 20) + 128 * (dtype == np.uint8))]


def build(name, seed):
    """The model, its feeds and the tolerance. Odd seeds leave sizes open; some feed the weights."""
    draw = Draw(seed)
    inputs, attributes = MAKERS[name](draw)
    graph, feeds, names = Builder(draw.opset), {}, []
    for position, value in enumerate(inputs):
        if seed % 5 == 4 and isinstance(value, np.ndarray) and value.dtype.isbuiltin == 1:
            value = fed(value)
        if isinstance(value, Fed):
            key, array = f"x{position}", value.array
            axes = value.open_axes if seed % 2 else ()
            dims = [f"{key}_{a}" if a in axes else n for a, n in enumerate(array.shape)]
            feeds[key], value = array, graph.input(key, dims, array.dtype)
        names.append(np.asarray(value) if isinstance(value, np.generic) else value)
    given = {key: value for key, value in attributes.items() if value is not None}
    graph.node(name, *names, outputs=max(draw.outputs) + 1, domain=draw.domain, **given)
    results = graph.nodes[0].output
    results[:] = [result if at in draw.outputs else "" for at, result in enumerate(results)]
    model = graph.model(*filter(None, results))
    model.ir_version = 10
    return model, feeds, draw.tolerance


def maker(*names):
    def register(function):
        MAKERS.update({name: lambda d, name=name: function(d, name) for name in names})

    return register


@maker("FusedConv")
def _(d, name):
    group, axes = d.one(1, 1, 2), d.one(1, 2, 2)
    kernel, filters = [d.int(1, 3) for _ in range(axes)], group * d.int(1, 4)
    x = d.floats(d.int(1, 2), group * 3, *(d.int(4, 7) for _ in range(axes)))
    activation, parameters = d.one(
        ("Relu", None),
        ("Tanh", None),
        ("Sigmoid", None),
        ("LeakyRelu", [0.2]),
        ("Clip", [-0.3, 0.6]),
        ("HardSigmoid", [0.3, 0.4]),
    )
    pads, strides = [d.flag() for _ in range(2 * axes)], [d.int(1, 2) for _ in range(axes)]
    sides = zip(x.shape[2:], pads, pads[axes:], kernel, strides, strict=False)
    added = d.floats(len(x), filters, *((n + a + b - k) // s + 1 for n, a, b, k, s in sides))
    inputs = [
        fed(x, 0),
        d.weights(filters, 3, *kernel),
        d.maybe(d.floats(filters)),
        d.maybe(fed(added, 0)),
    ]
    return inputs, {
        "activation": activation,
        "activation_params": parameters,
        "group": group,
        "pads": pads,
        "strides": strides,
    }


@maker("FusedGemm")
def _(d, name):
    m, k, n, a, b = d.int(1, 6), d.int(1, 9), d.int(1, 20), d.flag(), d.flag()
    both = {"activation_alpha": 0.4, "activation_beta": 0.6}
    activation, parameters = d.one(
        *((each, {}) for each in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")),
        *((each, {"activation_alpha": 0.3}) for each in ("LeakyRelu", "Elu", "ThresholdedRelu")),
        *((each, both) for each in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")),
        ("Selu", {"activation_alpha": 1.5, "activation_gamma": 1.1}),
    )
    inputs = [
        fed(d.floats(*(m, k)[:: 1 - 2 * a]), a),
        d.weights(*(k, n)[:: 1 - 2 * b]),
        d.maybe(d.floats(n)),
    ]
    return inputs, dict(
        transA=a,
        transB=b,
        alpha=d.one(1.0, 0.5),
        beta=d.one(1.0, 2.0),
        activation=activation,
        **parameters,
    )


@maker("FusedMatMul", "TransposeMatMul")
def _(d, name):
    batch, k, attributes = d.shape(0, 2), d.int(1, 7), {"alpha": d.one(1.0, 0.3, -2.0)}

    def factor(side, rows, columns):
        attributes[f"trans{side}"] = turned = d.flag()
        rows, columns = (rows, columns)[:: 1 - 2 * turned]
        if batch and name == "FusedMatMul" and d.flag():
            attributes[f"transBatch{side}"] = 1
            return fed(d.floats(rows, *batch, columns), 0)
        return fed(d.floats(*batch, rows, columns), 0)

    return [factor("A", d.int(1, 6), k), factor("B", k, d.int(1, 6))], attributes


@maker("Gelu", "BiasGelu", "FastGelu", "QuickGelu")
def _(d, name):
    x = d.floats(*d.shape()) * 3
    biased = name == "BiasGelu" or (name == "FastGelu" and d.flag())
    alpha = d.one(None, 1.0, 0.7) if name == "QuickGelu" else None
    return [fed(x, 0), *[d.floats(x.shape[-1])] * biased], {"alpha": alpha}


@maker("Trilu")
def _(d, name):
    return [fed(d.floats(*d.shape(2)), 0), d.maybe(np.int64(d.int(-2, 2)))], {"upper": d.flag()}


@maker("LayerNormalization", "SimplifiedLayerNormalization")
def _(d, name):
    x, full = d.floats(*d.shape(1, 3), d.int(3, 20)), name == "LayerNormalization"
    axis = d.one(-1, d.int(-x.ndim, x.ndim - 1))
    d.domain, d.opset, d.outputs = "", d.one(11, 14), d.one((0,), (0, 1, 2) if full else (0,))
    weights = [d.floats(*x.shape[axis:]) for _ in range(1 + full * d.flag())]
    return [fed(x, 0), *weights], {"axis": axis, "epsilon": d.one(None, 0.1)}


@maker("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def _(d, name):
    shape = (d.int(1, 3), d.int(1, 5), width := d.int(3, 40))
    skip = d.floats(*d.one(shape, shape, (1, *shape[1:]), shape[1:]))
    optional = [d.maybe(d.floats(width)) for _ in range(1 + ("Simplified" not in name))]
    d.outputs = d.one((0,), (0, 3))
    return [fed(d.floats(*shape), 0, 1), fed(skip, 0), d.floats(width), *optional], {
        "epsilon": d.one(None, 0.1)
    }


def _sentences(d):
    shape, segmented = (d.int(1, 3), d.int(1, 6)), d.flag()
    mask = np.arange(shape[1]) < d.ints((shape[0], 1), 1, shape[1])
    ids = [fed(d.ints(shape, 0, 19), 0, 1), fed(d.ints(shape, 0, 1), 0, 1) if segmented else None]
    return ids, d.maybe(fed(mask.astype(np.int32), 0, 1)), shape


@maker("EmbedLayerNormalization")
def _(d, name):
    (ids, mask, shape), width = _sentences(d), d.int(4, 20)
    tables = [d.floats(20, width), d.floats(8, width), ids[1] and d.floats(2, width)]
    positions = d.maybe(fed(d.ints((d.one(1, shape[0]), shape[1]), 0, 7), 1))
    d.outputs = d.one((0, 1), (0, 1, 2))
    return [*ids, *tables, d.floats(width), d.floats(width), mask, positions], {
        "epsilon": d.one(None, 0.1)
    }


@maker("QEmbedLayerNormalization")
def _(d, name):
    (ids, mask, _), width, kind = _sentences(d), d.int(4, 20), d.byte()
    shapes = [(20, width), (8, width), ids[1] and (2, width), (width,), (width,)]
    grids = [d.grid(kind) if shape else (None, None) for shape in shapes]
    d.outputs = (0, 1)
    tables = [shape and d.levels(kind, *shape) for shape in shapes]
    return [*ids, *tables, mask, *(g[0] for g in grids), *(g[1] for g in grids)], {}


def _key_mask(d, batch, tokens, total):
    ends = d.ints(batch, 1, total)
    flags = (d.ints((batch, tokens, total), 0, 1) | (np.arange(total) == 0)).astype(np.int32)
    return d.one(None, fed(ends, 0), fed(flags[:, 0], 0, 1), fed(flags, 0, 1, 2))


def _attention_settings(d):
    return {
        "scale": d.one(None, 0.2),
        "unidirectional": d.flag(),
        "mask_filter_value": d.one(None, -3.0),
    }


@maker("Attention", "QAttention")
def _(d, name):
    batch, tokens, width, count, head = (
        d.int(1, 3),
        d.int(1, 6),
        d.int(2, 9),
        d.int(1, 3),
        d.one(2, 8),
    )
    old = d.one(0, 0, 3)
    past = fed(d.floats(2, batch, count, old, head), 1, 3) if old else None
    mask = _key_mask(d, batch, tokens, old + tokens)
    settings = _attention_settings(d) | {"num_heads": count}
    d.outputs = (0, 1) if old else (0,)
    widths = [count * head] * 3
    if name == "QAttention":
        kind, each = d.byte(), d.one((), (sum(widths),))
        x, weights = (
            fed(d.levels(np.uint8, batch, tokens, width), 0, 1),
            d.narrow(kind, width, sum(widths)),
        )
        scales = [d.scale(around=0.01), d.scale(*each, around=0.005)]
        zeros = [np.uint8(120), d.narrow(kind, *each)]
        return [x, weights, d.floats(sum(widths)), *scales, mask, *zeros, past], settings
    if not old and d.flag():
        settings["qkv_hidden_sizes"] = widths = [*widths[:2], count * 3]
    if not settings["unidirectional"] and d.int(0, 3) == 0:
        ends = d.ints(batch, 1, old + tokens)
        mask = fed(np.concatenate([ends, ends // 2]), 0)
    bias = d.maybe(fed(d.floats(d.one(1, batch), d.one(1, count), tokens, old + tokens), 2, 3))
    weights = [d.weights(width, sum(widths)), d.floats(sum(widths))]
    return [
        fed(d.floats(batch, tokens, width), 0, 1),
        *weights,
        mask,
        past,
        None if old else bias,
    ], settings


@maker("MultiHeadAttention")
def _(d, name):
    batch, tokens, count, head = d.int(1, 3), d.int(1, 6), d.int(1, 3), d.one(2, 8)
    form = d.one("self", "cross", "split", "past")
    keys = d.int(1, 7) if form in ("cross", "split") else tokens
    old, wide = 3 * (form == "past"), d.one(head, 4) if form == "cross" else head
    pair = [fed(d.floats(batch, keys, count * n), 0, 1) for n in (head, wide)]
    bias = d.maybe(d.floats(count * (2 * head + wide)))
    if form == "split":
        pair = [fed(d.floats(batch, count, keys, head), 0, 2) for _ in range(2)]
    past = [fed(d.floats(batch, count, old, head), 0, 2) for _ in range(2 * bool(old))]
    added = d.maybe(fed(d.floats(d.one(1, batch), d.one(1, count), tokens, old + keys), 2, 3))
    d.outputs = (0, 1, 2) if old else (0,)
    settings = _attention_settings(d) | {"num_heads": count}
    if form in ("cross", "split"):
        settings["unidirectional"] = 0
    mask = _key_mask(d, batch, tokens, old + keys)
    return [
        fed(d.floats(batch, tokens, count * head), 0, 1),
        *pair,
        bias,
        mask,
        added,
        *past,
    ], settings


def _angles(d, half):
    angles = d.floats(24, half) * 3
    return [np.cos(angles), np.sin(angles)]


@maker("RotaryEmbedding")
def _(d, name):
    batch, tokens, count, head = d.int(1, 3), d.int(1, 5), d.int(1, 3), d.one(4, 16)
    part = d.one(None, head // 2)
    half = d.one(part or head, head) // 2
    x = d.one(
        fed(d.floats(batch, tokens, count * head), 0, 1),
        fed(d.floats(batch, count, tokens, head), 0, 2),
    )
    positions = d.one(
        fed(d.ints(1, 0, 9, np.int64)), fed(d.ints((batch, tokens), 0, 23, np.int64), 0, 1)
    )
    settings = {
        "interleaved": d.flag(),
        "rotary_embedding_dim": part,
        "num_heads": count if part else d.maybe(count),
    }
    return [x, positions, *_angles(d, half)], settings


@maker("GroupQueryAttention")
def _(d, name):
    groups, head, old = d.int(1, 2), d.one(16, 32), d.one(0, 4, 7)
    count, tokens = groups * d.int(1, 3), d.one(1, 1, 3, 5)
    batch = 1 if old and tokens > 1 else d.int(1, 3)
    total = old + tokens
    last = np.full(batch, total - 1, np.int32)
    parts = [fed(d.floats(batch, tokens, n * head), 0, 1) for n in (count, groups, groups)]
    if d.flag():
        parts = [fed(np.concatenate([part.array for part in parts], 2), 0, 1), None, None]
    past = [d.floats(batch, groups, old + d.one(0, 0, 9), head)] * 2
    past = [past[0], d.floats(*past[0].shape)]
    if old:
        last[1:] -= d.ints(batch - 1, 0, 3)
    for cache in past:  # what lies past a sequence's end is not specified
        for row, end in zip(cache, last + 1 - tokens, strict=True):
            row[:, end:] = 0
    rotary = d.flag()
    angles = _angles(d, d.one(8, head // 2)) if rotary else [None, None]
    positions = d.maybe(fed(d.ints((batch, tokens), 0, 15, np.int64), 0, 1)) if rotary else None
    bias = d.maybe(fed(d.floats(d.one(1, batch), d.one(1, count), tokens, total), 2, 3))
    sink = d.one(None, None, d.floats(count))
    d.outputs, causal = (0, 1, 2), d.one(None, None, None, 0)
    caches = [fed(cache, 0, 2) if cache.size or total > 1 else None for cache in past]
    inputs = [*parts, *caches, fed(last, 0), fed(np.int32(total)), *angles, positions, bias, sink]
    return inputs, {
        "num_heads": count,
        "kv_num_heads": groups,
        "do_rotary": rotary,
        "rotary_interleaved": d.flag(),
        "scale": d.one(None, 0.1),
        "softcap": d.one(None, None, 2.0),
        "causal": causal,
        "local_window_size": d.one(None, 2, 4) if causal is None else None,
        "smooth_softmax": d.one(None, None, 1),
    }


@maker("MatMulNBits")
def _(d, name):
    bits, block, k, n = d.one(2, 4, 4, 8), d.one(16, 32), d.one(16, 40, 96), d.int(1, 20)
    blocks = -(-k // block)
    zeros = d.one(None, d.levels(np.uint8, n, -(-blocks * bits // 8)))
    groups = None
    if bits == 4 and d.flag():
        zeros = d.one(zeros, d.floats(n, blocks) + 8)
        groups = d.maybe(d.ints(k, 0, blocks - 1)) if k % (2 * block) == 0 else None
    scales = d.scale(*d.one((n, blocks), (n * blocks,)))
    weights = d.levels(np.uint8, n, blocks, block * bits // 8)
    inputs = [
        fed(d.floats(*d.shape(1, 2), k), 0),
        weights,
        scales,
        zeros,
        groups,
        d.maybe(d.floats(n)),
    ]
    return inputs, {"K": k, "N": n, "bits": bits, "block_size": block, "accuracy_level": 0}


@maker("GatherBlockQuantized")
def _(d, name):
    rows, blocks, d.opset = d.int(2, 9), d.int(1, 3), 21
    indices = fed(d.ints(d.shape(1, 2), -rows, rows - 1, d.one(np.int32, np.int64)), 0)
    if d.flag():
        bits = d.one(2, 4, 8)
        zeros = d.maybe(d.levels(np.uint8, rows, -(-blocks * bits // 8)))
        data = d.levels(np.uint8, rows, blocks * 2 * bits)
        return [data, indices, d.scale(rows, blocks), zeros], {"bits": bits, "block_size": 16}
    kind, least = d.one((ml_dtypes.int4, -8), (ml_dtypes.uint4, 0))
    along, blocked = d.int(0, 2), d.int(0, 2)
    shape = [20 if axis == blocked else rows for axis in range(3)]
    grid = [2 if axis == blocked else rows for axis in range(3)]
    data, zeros = (d.ints(each, least, least + 15, np.int8).astype(kind) for each in (shape, grid))
    return [data, indices, d.scale(*grid), d.maybe(zeros)], {
        "block_size": 16,
        "gather_axis": along,
        "quantize_axis": blocked,
    }


@maker("MatMulIntegerToFloat", "DynamicQuantizeMatMul")
def _(d, name):
    rows, k, n, kind = d.shape(1, 2), d.int(1, 40), d.int(2, 20), d.byte()
    each = d.one((), (n,))
    b, scale, zero, bias = (
        d.narrow(kind, k, n),
        d.scale(*each),
        d.maybe(d.narrow(kind, *each)),
        d.maybe(d.floats(n)),
    )
    if name == "DynamicQuantizeMatMul":
        return [fed(d.floats(*rows, k), 0), b, scale, zero, bias], {}
    a, a_scale, a_zero = d.quantised(np.uint8, *rows, k)
    return [a, b, a_scale, scale, d.maybe(a_zero), zero, bias], {}


@maker("QGemm")
def _(d, name):
    m, k, n, a, b = d.int(1, 6), d.int(1, 40), d.int(2, 20), d.flag(), d.flag()
    left, right = d.one((np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8))
    each = d.one((), (n,))
    weights = [d.narrow(right, *(k, n)[:: 1 - 2 * b]), d.scale(*each), d.narrow(right, *each)]
    bias = d.maybe(d.ints(d.one((n,), (m, n)), -999, 999))
    inputs = [
        *d.quantised(left, *(m, k)[:: 1 - 2 * a]),
        *weights,
        bias,
        *d.one([], d.grid(left, 0.3)),
    ]
    return inputs, {"transA": a, "transB": b, "alpha": d.one(1.0, 0.5)}


@maker("DynamicQuantizeLSTM")
def _(d, name):
    steps, batch, width, hidden, kind = d.int(1, 5), d.int(1, 3), d.int(2, 8), d.int(2, 6), d.byte()
    direction = d.one("forward", "reverse", "bidirectional")
    ways = 1 + (direction == "bidirectional")
    each = d.one((ways,), (ways, 4 * hidden))
    zero = np.full(each, 0 if kind == np.int8 else 64 if len(each) == 1 else 128, kind)
    states = [d.maybe(fed(d.weights(ways, batch, hidden), 1)) for _ in range(2)]
    weights = [d.narrow(kind, ways, n, 4 * hidden) for n in (width, hidden)]
    grids = [d.scale(*each, around=0.003), zero, d.scale(*each, around=0.003), zero]
    d.outputs, d.tolerance = (0, 1, 2), 3e-2  # onnxruntime rounds the input and each state
    bias, peepholes = d.maybe(d.weights(ways, 8 * hidden)), d.maybe(d.weights(ways, 3 * hidden))
    inputs = [
        fed(d.floats(steps, batch, width), 1),
        *weights,
        bias,
        None,
        *states,
        peepholes,
        *grids,
    ]
    return inputs, {"hidden_size": hidden, "direction": direction}


@maker("QLinearAdd", "QLinearMul")
def _(d, name):
    kind, shape = d.byte(), d.shape()
    other = d.quantised(kind, *d.one(shape, shape[-1:], (1,)))
    return [*d.quantised(kind, *shape), *other, *d.grid(kind, 0.06)], {}


@maker("QLinearSigmoid", "QLinearLeakyRelu")
def _(d, name):
    kind, leaky = d.byte(), name == "QLinearLeakyRelu"
    x, scale, zero = d.quantised(kind, *d.shape())
    y_scale, y_zero = d.grid(kind, 0.02 if leaky else 0.01)
    return [x, scale, d.maybe(zero), y_scale, d.maybe(y_zero)], {"alpha": 0.2 if leaky else None}


@maker("QLinearAveragePool", "QLinearGlobalAveragePool")
def _(d, name):
    kind, settings = d.byte(), {"channels_last": d.flag()}
    if name == "QLinearAveragePool":
        settings |= {
            "kernel_shape": [d.int(2, 3)] * 2,
            "strides": [d.int(1, 2)] * 2,
            "pads": [d.flag()] * 4,
            "count_include_pad": d.flag(),
        }
    return [*d.quantised(kind, *(d.int(3, 6) for _ in range(4))), *d.grid(kind)], settings


@maker("QLinearSoftmax")
def _(d, name):
    kind, shape = d.byte(), d.shape(2)
    grid = [np.float32(1 / 256), kind(np.iinfo(kind).min)]
    return [*d.quantised(kind, *shape), *grid], {
        "opset": d.one(11, 13),
        "axis": d.int(-len(shape), len(shape) - 1),
    }


@maker("QLinearConcat")
def _(d, name):
    kind, shape = d.byte(), d.shape()
    parts = [each for _ in range(d.int(1, 3)) for each in d.quantised(kind, *shape)]
    return [*d.grid(kind), *parts], {"axis": d.int(-len(shape), len(shape) - 1)}


@maker("QLinearWhere")
def _(d, name):
    kind, shape = d.byte(), d.shape()
    sides = [*d.quantised(kind, *shape), *d.quantised(kind, *d.one(shape, shape[-1:]))]
    return [fed(d.ints(shape, 0, 1, bool), 0), *sides, *d.grid(kind)], {}


@maker("QLinearConv")
def _(d, name):
    last, filters, kind = d.flag(), d.int(2, 6), d.byte()
    x = d.quantised(kind, d.int(1, 2), *((5, 6, 3) if last else (3, 5, 6)))
    weights = [d.narrow(np.int8, filters, 3, 3, 3), d.scale(*d.one((), (filters,))), np.int8(0)]
    inputs = [*x, *weights, *d.grid(kind, 0.2), d.maybe(d.ints(filters, -999, 999))]
    return inputs, {"channels_last": last, "pads": [d.flag()] * 4, "strides": [d.int(1, 2)] * 2}


@maker("NhwcMaxPool")
def _(d, name):
    x = fed(d.levels(d.byte(), d.int(1, 2), 5, 6, d.int(1, 9)), 0)
    return [x], {
        "kernel_shape": [d.int(2, 3)] * 2,
        "strides": [d.int(1, 2)] * 2,
        "pads": [d.flag()] * 4,
    }


@maker("QuantizeLinear", "DequantizeLinear")
def _(d, name):
    kind, shape = d.one(np.uint8, np.int8, np.int16, np.uint16), d.shape(2)
    axis = d.maybe(d.int(0, len(shape) - 1))
    each = () if axis is None else (shape[axis],)
    x = d.floats(*shape) if name == "QuantizeLinear" else d.levels(kind, *shape)
    return [fed(x), d.scale(*each), d.narrow(kind, *each)], {"axis": axis}
