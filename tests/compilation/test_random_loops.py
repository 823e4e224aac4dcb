"""Random bodies, whose views, copies and updates in place must all survive being repeated."""

import random

import numpy as np
import pytest

import moorage
from tests.support.models import Builder, assert_close, oracle, random_feeds

SIDE = 16
"""A row then fills a cache line, so that a plan may lay pieces inside each other."""


def halves(g, a, b):
    return g.Concat(g.Slice(a, [SIDE // 2], [SIDE], [0]), g.Slice(b, [0], [SIDE // 2], [0]), axis=0)


MOVES = [
    lambda g, a, b: g.Add(a, b),
    lambda g, a, b: g.Tanh(a),
    lambda g, a, b: g.Transpose(a),
    lambda g, a, b: g.Identity(a),
    lambda g, a, b: g.Slice(a, [-1], [-SIDE - 1], [0], [-1]),
    lambda g, a, b: g.Reshape(g.Flatten(g.Transpose(a), axis=0), [SIDE, SIDE]),
    lambda g, a, b: g.Add(g.MatMul(a, g.weight(SIDE, SIDE)), b),
    lambda g, a, b: g.Softmax(a),
    lambda g, a, b: g.Expand(g.ReduceMax(a, axes=[0]), g.Shape(b)),
    halves,
]


def grown(graph, chance, values, count, depth):
    for _ in range(count):
        if depth and chance.random() < 0.4:
            values = values + looped(graph, chance, values, depth - 1)
        else:
            values = [*values, chance.choice(MOVES)(graph, *chance.choices(values, k=2))]
    return values


def looped(graph, chance, values, depth):
    body, name, count = graph.branch(), f"loop{chance.getrandbits(32)}", chance.randint(1, 3)
    body.input(f"{name}i", (), np.int64)
    going = body.Identity(body.input(f"{name}c", (), bool))
    carried = [body.input(f"{name}h{at}", (SIDE, SIDE)) for at in range(count)]
    inner = grown(
        body, chance, [*chance.choices(values, k=2), *carried], chance.randint(1, 5), depth
    )
    results = [body.Identity(each) for each in chance.choices(inner[-5:], k=count + 1)]
    trips, initial = chance.choice(["trips", 2]), chance.choices(values, k=count)
    *last, stack = graph.Loop(
        trips, True, *initial, body=body.graph(going, *results), outputs=count + 1
    )
    return [*last, graph.ReduceMean(stack, axes=[0], keepdims=0)]


def random_model(seed):
    graph, chance = Builder(seed=seed), random.Random(seed)
    graph.input("trips", (), np.int64)
    values = grown(graph, chance, [graph.input(name, (SIDE, SIDE)) for name in "xy"], 2, 0)
    values = grown(graph, chance, values + looped(graph, chance, values, 1), 2, 1)
    return graph.model(*(graph.Neg(each) for each in values[-4:]))


@pytest.fixture(scope="module")
def runtime():
    with moorage.Runtime(plugins=["cpu"]) as runtime:
        yield runtime


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(8, 200))]
)
def test_a_random_loop_agrees_with_onnxruntime(runtime, seed):
    model = random_model(seed)
    with runtime.load(model, backends=["cpu"], strict=True) as network:
        for trips in (3, 1):
            feeds = random_feeds(model) | {"trips": np.array(trips)}
            assert_close(network.run(feeds), oracle(model, feeds), 1e-3)
