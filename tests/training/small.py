"""A small classifier and its batches, with no need of PyTorch."""

import numpy as np

from moorage.training import Adam, Trainer
from tests.support.models import Builder


def classifier(seed=0, activation="Relu"):
    g = Builder(seed=seed)
    x = g.input("x", ("batch", 2, 6, 6))
    x = g.Conv(x, g.weight(4, 2, 3, 3, name="conv.weight"), g.weight(4, name="conv.bias"))
    x = g.MaxPool(g.node(activation, x, name="activation"), kernel_shape=[2, 2], strides=[2, 2])
    x = g.Add(x, g.Conv(x, g.weight(4, 4, 3, 3, name="block.weight"), pads=[1] * 4))
    head = g.weight(3, 16, name="head.weight"), g.weight(3, name="head.bias")
    return g.model(logits=g.Gemm(g.Flatten(x), *head, transB=1))


def batch(seed=0, size=4):
    random = np.random.default_rng(seed)
    return {"x": random.standard_normal((size, 2, 6, 6), np.float32)}, random.integers(0, 3, size)


def trainer_of(runtime, model=None, **settings):
    settings = {"loss": "cross_entropy", "optimizer": Adam(0.01), "backends": ["cpu"]} | settings
    return Trainer(runtime, classifier() if model is None else model, **settings)


def assert_same(weights, others):
    assert weights.keys() == others.keys()
    for name in weights:
        np.testing.assert_array_equal(weights[name], others[name], name)
