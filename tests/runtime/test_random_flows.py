"""Random graphs of branches, shapes and data-dependent sizes, split between backends."""

import random

import numpy as np
import pytest

from tests.support.backends import device_plugin, host_plugin
from tests.support.models import Builder, assert_close, oracle

WIDTH = 16
_SPLITS = (
    ["host"],
    ["some", "host"],
    ["vault", "host"],
    ["some", "vault", "host"],
    ["some", "cpu"],
)


class Flow:
    """Grows a graph. Each of `values` is float32[WIDTH], and each of `sizes` is int64[1]."""

    def __init__(self, graph, dice, values, sizes, depth=0):
        self.graph, self.dice, self.depth = graph, dice, depth
        self.values, self.sizes = list(values), list(sizes)

    def grow(self, steps):
        moves = [self.unary, self.binary, self.measure, self.count, self.scale, self.shuffle]
        for _ in range(steps):
            self.dice.choice(moves + [self.branch] * (2 - self.depth))()
        return self

    def value(self):
        return self.dice.choice(self.values)

    def unary(self):
        op = self.dice.choice(["Neg", "Abs", "Relu", "Identity"])
        self.values.append(self.graph.node(op, self.value()))

    def binary(self):
        op = self.dice.choice(["Add", "Sub", "Max"])
        self.values.append(self.graph.node(op, self.value(), self.value()))

    def measure(self):
        self.sizes.append(self.graph.Shape(self.value()))

    def count(self):
        found = self.graph.NonZero(self.graph.Relu(self.value()))
        self.sizes.append(self.graph.Shape(found, start=1))

    def scale(self):
        size = self.graph.Cast(self.dice.choice(self.sizes), to=1)
        self.values.append(self.graph.Add(self.value(), size))

    def shuffle(self):
        """Cuts at a size, which the data may have decided."""
        cut, source = self.dice.choice(self.sizes), self.value()
        tail, head = self.graph.Slice(source, cut, [WIDTH]), self.graph.Slice(source, [0], cut)
        self.values.append(self.graph.Concat(tail, head, axis=0))

    def branch(self):
        total = self.graph.ReduceSum(self.value(), keepdims=0)
        condition = self.dice.choice(["flag", self.graph.Greater(total, 0.0)])
        sides = {"then_branch": self.side(), "else_branch": self.side()}
        *values, size = self.graph.If(condition, outputs=3, **sides)
        self.values += values
        self.sizes.append(size)

    def side(self):
        graph = self.graph.branch()
        inner = Flow(graph, self.dice, self.values, self.sizes, self.depth + 1)
        inner.values.append(graph.constant(np.arange(WIDTH, dtype=np.float32)))
        inner.grow(self.dice.randrange(5))
        results = inner.value(), inner.values[-1], inner.sizes[-1]
        return graph.graph(*map(graph.Identity, results))


def random_flow(dice):
    graph = Builder()
    graph.input("flag", (), bool)
    x = graph.input("x", ("n",))
    flow = Flow(graph, dice, [x], [graph.Shape(x)]).grow(dice.randrange(2, 9))
    made = flow.values + flow.sizes
    return graph.model(*dict.fromkeys([flow.values[-1], *dice.choices(made, k=4)]))


def check_flow(runtime, seed):
    dice, numbers = random.Random(seed), np.random.default_rng(seed)
    model = random_flow(dice)
    feeds = {"flag": np.array(False), "x": np.zeros(WIDTH, np.float32)}
    backends = dice.choice(_SPLITS)
    with runtime.load(model, backends=[*backends, "reference"]) as network:
        places = {
            name: somewhere(runtime, dice, backends, like)
            for name, like in oracle(model, feeds).items()
            if name != "x"
        }
        binding = network.bind(feeds, places)
        for _ in range(4):
            feeds["flag"][()] = dice.random() < 0.5
            feeds["x"][:] = numbers.integers(-9, 10, WIDTH)
            expected = oracle(model, feeds)
            binding.run()
            assert_close({k: np.asarray(v) for k, v in binding.outputs.items()}, expected)
            assert_close(network.run(feeds), expected)
            if dice.random() < 0.3:
                runtime.set_allocator(dice.choice(backends), None)


def somewhere(runtime, dice, backends, like):
    """Memory for an output: an array, a strided one, or a tensor of any of the backends."""
    kind = dice.choice([1, 2, *backends])
    if kind in backends:
        return runtime.allocate_tensor(kind, like.shape, like.dtype)
    return np.full(like.size * kind, 77, like.dtype)[::kind]


@pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning")
@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 1000), marks=pytest.mark.full)], ids=["few", "many"]
)
def test_runs_and_bindings_agree_with_onnxruntime(runtime, host, seeds):
    runtime.register(host_plugin("some", ops={"Add", "Neg", "Relu", "Slice", "Identity"}), "some")
    runtime.register(device_plugin(ops={"Sub", "Abs", "Cast", "Concat", "Greater"}), "vault")
    for seed in seeds:
        try:
            check_flow(runtime, seed)
        except Exception as error:
            error.add_note(f"The seed was {seed}.")
            raise
