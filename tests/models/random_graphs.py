"""Seeded small graphs, full of the corners where fusion, layout and planning go wrong."""

import random
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from tests.support.models import Builder


class Value(NamedTuple):
    name: str
    shape: tuple[int, ...]


def draw(seed):
    """A model and its feeds. One in four has NaNs and infinities, and one in eight is empty."""
    return _Growth(seed).finished()


class _Growth:
    """Each step adds a node or a few, on any earlier value; None if it does not apply."""

    def __init__(self, seed):
        self.dice = random.Random(seed)
        self.graph = Builder(self.dice.choice([13, 17]), seed)
        self.wild, self.feeds = seed % 4 == 1, {}
        shape = [self.pick(1, 1, 2, 3, 5, 7, 9, 17) for _ in range(self.pick(1, 2, 3, 4, 4, 4))]
        if seed % 8 == 2:
            shape[self.dice.randrange(len(shape))] = 0
        self.values = [self.fed(tuple(shape), symbolic=seed % 3 == 0)]

    def pick(self, *options):
        return self.dice.choice(options)

    def fed(self, shape, symbolic=False):
        array = np.asarray(self.graph.random.standard_normal(shape), np.float32)
        if self.wild and array.size:
            array.flat[self.dice.randrange(array.size)] = self.pick(np.nan, np.inf, -np.inf)
        name = f"x{len(self.feeds)}"
        self.feeds[name] = array
        return Value(self.graph.input(name, ("n", *shape[1:]) if symbolic else shape), shape)

    def finished(self):
        steps = [self.unary, self.binary, self.binary, self.choose, self.transpose, self.reshape]
        steps += [self.concat, self.slice, self.pad, self.gather, self.sum, self.split]
        steps += [self.convolve, self.convolve, self.convolve, self.multiply, self.average]
        if not self.wild:  # onnxruntime's maxima keep or drop a NaN according to its position
            steps += [self.maximum, self.softmax, self.normalise]
        count = self.dice.randint(3, 10)
        while len(self.values) < count:
            source = self.pick(*self.values, *self.values[-1:] * len(self.values))
            if value := self.pick(*steps)(source):
                self.values.append(value)
        outputs = {self.values[-1].name: None, self.pick(*self.values).name: None}
        return self.graph.model(*outputs), self.feeds

    def operand(self, x):
        """An earlier value, `x` itself included, or a new one that broadcasts to it."""
        kept = x.shape[self.dice.randint(0, len(x.shape)) :]
        shape = tuple(self.pick(size, 1) for size in kept)
        source = self.pick("earlier", "earlier", "weight", "input")
        if source == "earlier":
            return self.pick(*(value for value in self.values if value.shape == x.shape)).name
        return self.graph.weight(*shape) if source == "weight" else self.fed(shape).name

    def axis(self, x):
        return self.dice.randrange(len(x.shape))

    def unary(self, x):
        op = self.pick("Neg", "Abs", "LeakyRelu", "Identity", "Relu", "Tanh", "Sigmoid", "Erf")
        return Value(self.graph.node(op, x.name), x.shape)

    def binary(self, x):
        operands = self.dice.sample([x.name, self.operand(x)], 2)
        return Value(self.graph.node(self.pick("Add", "Add", "Sub", "Mul"), *operands), x.shape)

    def choose(self, x):
        mask = self.graph.Less(x.name, 0.3)
        if self.pick(True, False):
            return Value(self.graph.Cast(mask, to=TensorProto.FLOAT), x.shape)
        return Value(self.graph.Where(mask, self.operand(x), x.name), x.shape)

    def transpose(self, x):
        order = self.dice.sample(range(len(x.shape)), len(x.shape))
        return Value(self.graph.Transpose(x.name, perm=order), tuple(x.shape[i] for i in order))

    def reshape(self, x):
        if len(x.shape) < 4 and self.pick(True, False):
            axis = self.axis(x)
            return Value(
                self.graph.Unsqueeze(x.name, [axis]), (*x.shape[:axis], 1, *x.shape[axis:])
            )
        axis = self.axis(x)
        shape = int(np.prod(x.shape[:axis])), int(np.prod(x.shape[axis:]))
        return Value(self.graph.Flatten(x.name, axis=axis), shape)

    def concat(self, x):
        axis = self.axis(x)
        fitting = [v for v in self.values if _sized(v, axis, 0) == _sized(x, axis, 0)]
        parts = [x, *self.dice.choices(fitting, k=self.pick(1, 2))]
        name = self.graph.Concat(*(part.name for part in parts), axis=axis)
        return Value(name, _sized(x, axis, sum(part.shape[axis] for part in parts)))

    def slice(self, x):
        axis, step = self.axis(x), self.pick(1, 1, 2, -1)
        start, end = self.pick((0, 99), (1, 99), (0, -1)) if step > 0 else (-1, -99)
        size = len(range(x.shape[axis])[start:end:step])
        return Value(
            self.graph.Slice(x.name, [start], [end], [axis], [step]), _sized(x, axis, size)
        )

    def split(self, x):
        axis = self.axis(x)
        sizes = [x.shape[axis] // 2, x.shape[axis] - x.shape[axis] // 2]
        names = self.graph.Split(x.name, sizes, axis=axis, outputs=2)
        self.values.append(Value(names[0], _sized(x, axis, sizes[0])))
        return Value(names[1], _sized(x, axis, sizes[1]))

    def pad(self, x):
        pads = [self.pick(0, 0, 0, 1, 2) for _ in x.shape * 2]
        shape = tuple(size + sum(pads[i :: len(x.shape)]) for i, size in enumerate(x.shape))
        return Value(self.graph.Pad(x.name, pads, self.pick(None, 1.5)), shape)

    def gather(self, x):
        axis = self.axis(x)
        if not (size := x.shape[axis]):
            return None
        indices = [self.dice.randrange(-size, size) for _ in range(3)]
        return Value(self.graph.Gather(x.name, indices, axis=axis), _sized(x, axis, 3))

    def sum(self, x):
        axis = self.axis(x)
        return Value(self.graph.ReduceSum(x.name, [axis]), _sized(x, axis, 1))

    def softmax(self, x):
        return Value(self.graph.Softmax(x.name, axis=self.axis(x)), x.shape)

    def normalise(self, x):
        if len(x.shape) < 2 or not all(x.shape):
            return None
        parameters = [self.graph.weight(x.shape[1]) for _ in range(3)]
        variance = self.graph.random.uniform(0.5, 2, x.shape[1]).astype(np.float32)
        return Value(self.graph.BatchNormalization(x.name, *parameters, variance), x.shape)

    def multiply(self, x):
        if not all(x.shape):
            return None
        shape = x.shape[-1], self.pick(1, 3, 16, 19)
        weight = self.graph.weight(*shape) if self.pick(True, True, False) else self.fed(shape).name
        if len(x.shape) < 2:
            return Value(self.graph.MatMul(x.name, weight), shape[1:])
        return Value(self.graph.MatMul(x.name, weight), (*x.shape[:-1], shape[1]))

    def window(self, x):
        """Attributes with uneven padding, and the sizes that they give."""
        if len(x.shape) not in (3, 4) or not all(x.shape[1:]):
            return None, ()
        sides = x.shape[2:]
        kernel = [min(size, self.pick(1, 2, 3, 3)) for size in sides]
        strides = [self.pick(1, 1, 2) for _ in sides]
        pads = [self.dice.randrange(size) for size in kernel * 2]
        spans = (size + sum(pads[i :: len(sides)]) - kernel[i] for i, size in enumerate(sides))
        sizes = tuple(span // stride + 1 for span, stride in zip(spans, strides, strict=True))
        return {"kernel_shape": kernel, "strides": strides, "pads": pads}, sizes

    def convolve(self, x):
        window, sizes = self.window(x)
        if not window:
            return None
        group = self.pick(1, 1, x.shape[1])
        channels = self.pick(1, 3, 8, 17) if group == 1 else group * self.pick(1, 1, 2)
        weight = self.graph.weight(channels, x.shape[1] // group, *window["kernel_shape"])
        bias = [self.graph.weight(channels)] * self.pick(0, 1)
        name = self.graph.Conv(x.name, weight, *bias, group=group, **window)
        return Value(name, (x.shape[0], channels, *sizes))

    def average(self, x):
        return self.pool("AveragePool", x, count_include_pad=self.pick(0, 1))

    def maximum(self, x):
        return self.pool("MaxPool", x)

    def pool(self, op, x, **attributes):
        window, sizes = self.window(x)
        if not window:
            return None
        return Value(self.graph.node(op, x.name, **window, **attributes), (*x.shape[:2], *sizes))


def _sized(value, axis, size):
    """The value's shape with another size along one axis."""
    if axis >= len(value.shape):
        return None
    return (*value.shape[:axis], size, *value.shape[axis + 1 :])
