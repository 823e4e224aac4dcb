"""A small network for tests of where its tensors lie."""

from functools import cache

import numpy as np

from tests.support.models import Builder, assert_close, session

SHAPE, OUT_SHAPE = (4, 16), (4, 8)
NBYTES, OUT_NBYTES = 256, 128


@cache
def model():
    """From `x` to `y`, with weights and an intermediate tensor."""
    graph = Builder()
    hidden = graph.Relu(graph.MatMul(graph.input("x", SHAPE), graph.weight(16, 16)))
    return graph.model(y=graph.MatMul(hidden, graph.weight(16, 8))).SerializeToString()


def sample(seed=0):
    return np.random.default_rng(seed).standard_normal(SHAPE, np.float32)


def check(y, x):
    """`y` is what onnxruntime makes of `x`."""
    assert_close(np.asarray(y), _peer().run(None, {"x": np.array(x, np.float32)})[0])


def check_live(binding, x, y):
    """Each run sees `x` as it is then, and leaves its result in `y`, with no other call."""
    for seed in (1, 2):
        x[...] = sample(seed)
        binding.run()
        check(y.astype(np.float32), sample(seed))


def floats(block, shape):
    return block.view()[: 4 * np.prod(shape)].view(np.float32).reshape(shape)


@cache
def _peer():
    return session(model())
