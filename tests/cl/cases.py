"""Small models, each of which takes another way through the kernels. Sizes are odd on purpose."""

import numpy as np

from tests.support.models import Builder, random_feeds


def convolution(shape, weights, *, fed=False, inner=False, residual=False, **attributes):
    graph = Builder()
    x = graph.input("x", shape)
    w = graph.input("w", weights) if fed else graph.weight(*weights)
    if residual or inner:  # this makes the input channels-last
        x = graph.Conv(x, graph.weight(shape[1], shape[1], *[1] * (len(shape) - 2)))
    y = graph.Conv(x, w, graph.weight(weights[0]), **attributes)
    return graph.model(graph.Relu(graph.Add(y, x) if residual else y))


def flipped_filters():
    """As training passes them: stored [height, width, in, out], and read backwards."""
    graph = Builder()
    flipped = graph.Slice(graph.input("w", (3, 2, 5, 32)), [-1, -1], [-9, -9], [0, 1], [-1, -1])
    filters = graph.Transpose(flipped, perm=[3, 2, 0, 1])
    return graph.model(graph.Conv(graph.input("x", (2, 5, 6, 5)), filters, pads=PADS))


def product(left, right, *, fed=False):
    graph = Builder()
    w = graph.input("w", right) if fed else graph.weight(*right)
    return graph.model(graph.MatMul(graph.input("x", left), w))


def transposed_gemm():
    graph = Builder()
    factors = graph.input("a", (21, 10)), graph.input("b", (7, 21)), graph.input("c", (10, 7))
    return graph.model(graph.Gemm(*factors, transA=1, transB=1, alpha=0.5, beta=2.0))


def gelu_layer():
    graph = Builder()
    x = graph.Add(
        graph.MatMul(graph.input("x", (2, 9, 24)), graph.weight(24, 36)), graph.weight(36)
    )
    smooth = graph.Mul(graph.Mul(x, 0.5), graph.Add(graph.Erf(graph.Div(x, 2**0.5)), 1.0))
    return graph.model(graph.LeakyRelu(smooth, alpha=0.3))


def joined_branches():
    graph = Builder()
    x = graph.Conv(graph.input("x", (2, 3, 6, 5)), graph.weight(6, 3, 1, 1))
    wide = graph.Conv(x, graph.weight(5, 6, 3, 3), pads=[1] * 4)
    pooled = graph.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4)
    return graph.model(graph.Conv(graph.Concat(wide, pooled, axis=1), graph.weight(4, 11, 1, 1)))


def pool(op, channels, **attributes):
    graph = Builder()
    x = graph.Conv(graph.input("x", (2, 3, 10, 9)), graph.weight(channels, 3, 1, 1))
    return graph.model(graph.node(op, x, **attributes))


def rows(op, columns):
    graph = Builder()
    x = graph.input("x", (3, 2, columns))
    factors = (graph.weight(columns), graph.weight(columns)) if op != "Softmax" else ()
    return graph.model(graph.node(op, graph.Mul(x, 4.0), *factors))


def attention(queries, keys, width, masked):
    """The first keys are masked out, so that a whole block of scores is -inf."""
    graph = Builder()

    def heads(name, length, order):
        split = graph.Reshape(graph.input(name, (2, length, 3 * width)), [2, length, 3, width])
        return graph.Transpose(split, perm=order)

    scores = graph.MatMul(heads("q", queries, [0, 2, 1, 3]), heads("k", keys, [0, 2, 3, 1]))
    scores = graph.Div(scores, width**0.5)
    if masked:
        mask = np.where(np.arange(keys) < keys - 5, -np.inf, 0).astype(np.float32)
        scores = graph.Add(scores, graph.Add(graph.input("m", (2, 1, 1, keys)), mask))
    mixed = graph.MatMul(graph.Softmax(scores), heads("v", keys, [0, 2, 1, 3]))
    return graph.model(graph.Reshape(graph.Transpose(mixed, perm=[0, 2, 1, 3]), [2, queries, -1]))


def reduction(op, shape, axes, dtype=np.float32):
    graph = Builder(opset=18)
    return graph.model(graph.node(op, graph.input("x", shape, dtype), axes, keepdims=0))


def lookup():
    graph = Builder()
    return graph.model(graph.Gather(graph.weight(10, 7), graph.input("i", (2, 3), np.int64)))


def running_sum():
    graph = Builder()
    return graph.model(graph.CumSum(graph.input("x", (3, 70)), 1))


def halves():
    graph = Builder()
    x = graph.Cast(graph.input("x", (5, 33)), to=10)
    return graph.model(graph.Transpose(x), graph.Less(graph.Cast(x, to=1), 0.25))


PADS = [1, 1, 1, 1]


def suppression():
    graph = Builder()
    boxes, scores = graph.input("boxes", (2, 150, 4)), graph.input("scores", (2, 3, 150))
    return graph.model(graph.NonMaxSuppression(boxes, scores, [9], [0.2], [0.5]))


def regions(**attributes):
    graph = Builder()
    corners = np.sort(graph.random.uniform(-4, 15, (7, 2, 2)), axis=1).astype(np.float32)
    inputs = graph.input("x", (2, 5, 9, 11)), corners.reshape(-1, 4), np.arange(7) % 2
    return graph.model(graph.RoiAlign(*inputs, output_height=2, output_width=3, **attributes))


CASES = {
    "stem": lambda: convolution((2, 3, 13, 11), (10, 3, 5, 3), strides=[2, 1], pads=[2, 0, 1, 1]),
    "residual 3x3": lambda: convolution((2, 36, 7, 5), (36, 36, 3, 3), residual=True, pads=PADS),
    "residual 1x1": lambda: convolution((1, 40, 5, 7), (40, 40, 1, 1), residual=True),
    "groups": lambda: convolution((1, 12, 6, 6), (12, 4, 3, 3), residual=True, group=3, pads=PADS),
    "dilated 1d": lambda: convolution((2, 5, 31), (7, 5, 3), dilations=[4], pads=[3, 6]),
    "fed weights": lambda: convolution((1, 6, 6, 5), (10, 3, 2, 3), fed=True, group=2),
    "flipped filters": flipped_filters,
    "depthwise": lambda: convolution((2, 20, 7, 6), (20, 1, 3, 3), group=20, pads=PADS),
    "odd depthwise": lambda: convolution((1, 7, 9, 9), (7, 1, 5, 3), group=7, strides=[2, 2]),
    "joined branches": joined_branches,
    "one row": lambda: product((1, 600), (600, 10)),
    "batched product": lambda: product((2, 3, 9, 20), (3, 20, 32), fed=True),
    "transposed gemm": transposed_gemm,
    "gelu layer": gelu_layer,
    "max pool": lambda: pool("MaxPool", 8, kernel_shape=[3, 3], strides=[2, 2], pads=PADS),
    "mean pool": lambda: pool("AveragePool", 5, kernel_shape=[3, 2], pads=[1, 0, 1, 1]),
    "padded mean": lambda: pool(
        "AveragePool",
        4,
        kernel_shape=[3, 3],
        strides=[2, 2],
        pads=PADS,
        ceil_mode=1,
        count_include_pad=1,
    ),
    "global pool": lambda: pool("GlobalAveragePool", 6),
    "softmax": lambda: rows("Softmax", 37),
    "layer norm": lambda: rows("LayerNormalization", 600),
    "odd layer norm": lambda: rows("LayerNormalization", 19),
    "attention": lambda: attention(19, 21, 8, masked=False),
    "masked attention": lambda: attention(5, 70, 36, masked=True),
    "one query": lambda: attention(1, 300, 8, masked=False),
    "one masked query": lambda: attention(1, 270, 72, masked=True),
    "long sum": lambda: reduction("ReduceSum", (3, 40, 2, 31), [1, 3]),
    "long integer max": lambda: reduction("ReduceMax", (2, 300), [1], np.int32),
    "lookup": lookup,
    "running sum": running_sum,
    "halves": halves,
    "suppression": suppression,
    "regions": regions,
    "largest in regions": lambda: regions(mode="max", sampling_ratio=1),
}


def case(name):
    model = CASES[name]()
    return model, random_feeds(model)
