"""Weights that several parts of one model read."""

import numpy as np
import pytest

from tests.support.models import Builder, assert_close, oracle, random_feeds


@pytest.mark.parametrize(
    ("op", "shape", "weights"),
    [("MatMul", ("n", 32), (32, 48)), ("Conv", ("n", 16, 8, 8), (16, 16, 3, 3))],
)
def test_both_branches_may_pack_the_same_weights(runtime, backend, op, shape, weights):
    """As in a merged decoder, which has one branch for the prompt and one for later tokens."""
    graph = Builder()
    x, shared = graph.input("x", shape), graph.weight(*weights)
    then, otherwise = graph.branch(), graph.branch()
    y = graph.If(
        graph.input("flag", (), bool),
        then_branch=then.graph(then.node(op, x, shared)),
        else_branch=otherwise.graph(otherwise.node(op, otherwise.Relu(x), shared)),
    )
    model = graph.model(y=y)
    with runtime.load(model, backends=[backend]) as network:
        for flag in (True, False):
            feeds = random_feeds(model) | {"flag": np.array(flag)}
            assert_close(network.run(feeds), oracle(model, feeds))
