"""Small models with open sizes, of the kinds that people run."""

import numpy as np

from tests.support.models import Builder


def encoder():
    """Attention over `ids` and `mask`, with its reshapes computed as exporters write them."""
    graph = Builder()
    ids = graph.input("ids", ("batch", "length"), np.int64)
    mask = graph.input("mask", ("batch", "length"))
    x = graph.Gather(graph.weight(10, 32), ids)
    lead = graph.Slice(graph.Shape(x), [0], [2])

    def heads(order):
        split = graph.Reshape(
            graph.MatMul(x, graph.weight(32, 32)), graph.Concat(lead, [2, 16], axis=0)
        )
        return graph.Transpose(split, perm=order)

    scores = graph.MatMul(heads([0, 2, 1, 3]), heads([0, 2, 3, 1]))
    weights = graph.Softmax(graph.Add(scores, graph.Unsqueeze(mask, [1, 2])), axis=-1)
    mixed = graph.Transpose(graph.MatMul(weights, heads([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    joined = graph.Reshape(mixed, graph.Concat(lead, [32], axis=0))
    normal = graph.LayerNormalization(graph.Add(joined, x), graph.weight(32))
    return graph.model(y=graph.Mul(normal, graph.Cast(graph.Size(ids), to=1)))


def detector():
    """A feature pyramid, which takes only sides that halve evenly."""
    graph = Builder()
    x = graph.input("x", (1, 3, "height", "width"))
    same = {"pads": [1, 1, 1, 1]}
    fine = graph.Relu(graph.Conv(x, graph.weight(16, 3, 3, 3), strides=[2, 2], **same))
    coarse = graph.Conv(fine, graph.weight(16, 1, 3, 3), group=16, strides=[2, 2], **same)
    coarse = graph.Conv(coarse, graph.weight(16, 16, 3, 3), **same)
    merged = graph.Add(fine, graph.Resize(coarse, None, [1.0, 1.0, 2.0, 2.0]))
    gate = graph.Sigmoid(graph.GlobalAveragePool(merged))
    return graph.model(y=graph.Conv(graph.Mul(merged, gate), graph.weight(1, 16, 1, 1)))


def decoder():
    """One step with a cache, which it returns one longer."""
    graph = Builder()
    x, past = graph.input("x", (1, "new", 16)), graph.input("past", (1, "old", 16))
    present = graph.Concat(past, graph.MatMul(x, graph.weight(16, 16)), axis=1)
    weights = graph.Softmax(graph.MatMul(x, graph.Transpose(present, perm=[0, 2, 1])), axis=-1)
    return graph.model(y=graph.MatMul(weights, present), present=present)
