"""Random graphs under every kind of claim, against onnxruntime."""

import random

import numpy as np
import pytest

from tests.support.models import Builder, oracle, random_feeds

SETTINGS = [
    {},
    {"wide_output": True, "strided_weights": True},
    {"reads": "any", "pack": False},
    {"reads": "row_major", "writes": "row_major"},
    {"epilogue": False},
    {"decline": True},
    {"kinds": ()},
]


class Grower:
    """Grows a graph of 4-D tensors. Each move takes a tensor and its shape, and gives another."""

    def __init__(self, seed):
        self.g, self.random = Builder(seed=seed), random.Random(seed)
        self.sizes, self.tensors = {}, []
        self.fed([self.random.randint(1, 4) for _ in range(4)])

    def fed(self, shape):
        name = f"x{len(self.g.inputs)}"
        stated = [self.random.choice([dim, f"{name}_{axis}"]) for axis, dim in enumerate(shape)]
        self.sizes |= dict(zip(stated, shape, strict=True))
        self.tensors.append((self.g.input(name, stated), list(shape)))
        return name

    def operand(self, shape):
        """Something of this shape: an earlier tensor, a constant or an input."""
        earlier = [name for name, other in self.tensors if other == list(shape)]
        if earlier and self.random.random() < 0.7:
            return self.random.choice(earlier)
        return self.g.weight(*shape) if self.random.random() < 0.5 else self.fed(shape)

    def unary(self, x, shape):
        return self.g.node(self.random.choice(["Relu", "Tanh", "Neg", "Erf"]), x), shape

    def binary(self, x, shape):
        other = self.operand([self.random.choice([dim, dim, dim, 1]) for dim in shape])
        sides = self.random.sample([x, other], 2)
        return self.g.node(self.random.choice(["Add", "Mul", "Sub", "Max"]), *sides), shape

    def convolve(self, x, shape):
        groups = self.random.choice([1, shape[1]])
        filters, taps = groups * self.random.randint(1, 2), self.random.choice([1, 3])
        weights = self.operand([filters, shape[1] // groups, taps, taps])
        y = self.g.Conv(x, weights, self.g.weight(filters), group=groups, pads=[taps // 2] * 4)
        return y, [shape[0], filters, *shape[2:]]

    def pool(self, x, shape):
        op = self.random.choice(["MaxPool", "AveragePool"])
        return self.g.node(op, x, kernel_shape=[2, 2], pads=[1, 0, 0, 1]), shape

    def multiply(self, x, shape):
        columns = self.random.choice([shape[3], 2])
        batch = [self.random.choice([dim, 1]) for dim in shape[:2]]
        plain = self.random.random() < 0.5
        right = (
            self.g.weight(shape[3], columns) if plain else self.operand([*batch, shape[3], columns])
        )
        return self.g.MatMul(x, right), [*shape[:3], columns]

    def softmax(self, x, shape):
        return self.g.Softmax(x, axis=self.random.randrange(4)), shape

    def normalise(self, x, shape):
        gain = self.g.weight(*self.random.choice([shape[3:], shape[2:]]))
        return self.g.LayerNormalization(x, gain, epsilon=0.1), shape

    def transpose(self, x, shape):
        axes = self.random.sample(range(4), 4)
        return self.g.Transpose(x, perm=axes), [shape[axis] for axis in axes]

    def reshape(self, x, shape):
        shape = self.random.sample(shape, 4)
        return self.g.Reshape(x, shape), shape

    def cut(self, x, shape):
        axis, step = self.random.randrange(4), self.random.choice([1, 2, -1])
        start, end = (shape[axis] // 2, 99) if step > 0 else (-1, -99)
        length = len(range(shape[axis])[start:end:step])
        y = self.g.Slice(x, [start], [end], [axis], [step])
        return y, [*shape[:axis], length, *shape[axis + 1 :]]

    def expand(self, x, shape):
        shape = [2 if dim == 1 else dim for dim in shape]
        return self.g.Expand(x, shape), shape

    def join(self, x, shape):
        axis = self.random.choice([0, 1, 1, 1, 2, 3])
        parts = self.random.sample([x, self.operand(shape)], 2)
        return self.g.Concat(*parts, axis=axis), [
            *shape[:axis],
            2 * shape[axis],
            *shape[axis + 1 :],
        ]

    def reduce(self, x, shape):
        axes = self.random.sample(range(4), 2)
        y = self.g.ReduceMean(x, axes=axes)
        return y, [1 if axis in axes else dim for axis, dim in enumerate(shape)]

    def model(self):
        moves = [self.unary, self.binary, self.binary, self.convolve, self.convolve, self.pool]
        moves += [self.multiply, self.softmax, self.normalise, self.transpose, self.reshape]
        moves += [self.cut, self.expand, self.join, self.join, self.reduce]
        for _ in range(10):
            source = self.random.choice(self.tensors[-2:])
            self.tensors.append(self.random.choice(moves)(*source))
        outputs = {name for name, _ in (*self.tensors[-2:], self.random.choice(self.tensors))}
        return self.g.model(*sorted(outputs))


@pytest.mark.parametrize(
    "seed", [*range(105), *(pytest.param(n, marks=pytest.mark.full) for n in range(105, 700))]
)
def test_a_random_graph_agrees_with_onnxruntime(trial, seed):
    grower = Grower(seed)
    model = grower.model()
    sizes = {name: size for name, size in grower.sizes.items() if isinstance(name, str)}
    feeds = random_feeds(model, **sizes)
    results = trial(model, **SETTINGS[seed % len(SETTINGS)]).network.run(feeds)
    for name, expected in oracle(model, feeds).items():
        # Inputs are near 1, so a result that cancels to nothing keeps errors of that size.
        margin = 1e-4 * max(np.abs(expected).max(), 0.1)
        np.testing.assert_allclose(results[name], expected, 0, margin, strict=True)


@pytest.mark.parametrize(
    "seed", [*range(20), *(pytest.param(n, marks=pytest.mark.full) for n in range(20, 200))]
)
def test_a_random_graph_whose_results_are_rounded_stays_close(trial, seed):
    grower = Grower(seed)
    model = grower.model()
    feeds = random_feeds(model, **{k: n for k, n in grower.sizes.items() if isinstance(k, str)})
    terms = {"rounds_output": True, "reads_float16": seed % 3 > 0, "wide_output": seed % 2 > 0}
    results = trial(model, epilogue_dtypes={"float16"}, **terms).network.run(feeds)
    for name, expected in oracle(model, feeds).items():
        margin = 0.02 * max(np.abs(expected).max(), 0.1)
        np.testing.assert_allclose(results[name], expected, 0, margin, strict=True)
