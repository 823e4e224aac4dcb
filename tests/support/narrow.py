"""Models whose weights are stored in 16, 8 or 4 bits, each with the floats that they stand for."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from tests.support.models import Builder

LEVELS = {"int4": ml_dtypes.int4, "uint4": ml_dtypes.uint4, "int8": np.int8, "uint8": np.uint8}
HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
SCALES = (np.float32, np.float16, ml_dtypes.bfloat16)
"""What the scales are rounded to. They are always stored as float32."""


class Form(NamedTuple):
    dtype: str
    block: int | str = "channel"
    """A number of weights, "channel" or "tensor"."""
    zeros: bool = False
    scales: type = np.float32

    @property
    def kept(self):
        """The type that steps should report."""
        return self.dtype.removeprefix("u")


def forms(blocks=(16, 24, 32, 128)):
    quantised = st.builds(
        Form,
        st.sampled_from(list(LEVELS)),
        st.sampled_from(["tensor", "channel", *blocks]),
        st.booleans(),
        st.sampled_from(SCALES),
    )
    return st.one_of(quantised, quantised, st.sampled_from([Form(name) for name in HALVES]))


def narrow(graph, form, shape, axis):
    """The name of float32 weights whose output channels lie along `axis`, and their values."""
    random = graph.random
    if form.dtype in HALVES:
        stored = random.normal(0, 0.1, shape).astype(HALVES[form.dtype])
        return graph.Cast(stored, to=1), stored.astype(np.float32)
    dtype, attributes = LEVELS[form.dtype], {"axis": axis}
    low, high = int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)
    if isinstance(form.block, int):
        attributes = {"axis": 1 - axis, "block_size": form.block}
        sizes = [n if at == axis else -(-n // form.block) for at, n in enumerate(shape)]
    else:
        sizes = [shape[axis]] if form.block == "channel" else []

    def spread(given):
        if isinstance(form.block, int):
            return given.take(np.arange(shape[1 - axis]) // form.block, 1 - axis)
        return given.reshape([-1 if at == axis else 1 for at in range(len(shape))])

    levels = random.integers(low, high + 1, shape)
    scales = np.asarray(random.uniform(0.2, 1, sizes) / (high - low))
    scales = scales.astype(form.scales).astype(np.float32)
    zeros = np.asarray(random.integers(low, high + 1, sizes) * form.zeros)
    given = [levels.astype(dtype), scales, *[zeros.astype(dtype)] * form.zeros]
    values = (levels - spread(zeros)).astype(np.float32) * spread(scales)
    return graph.DequantizeLinear(*given, **attributes), values


def product(form, depth, columns, *, turned=False, rows="rows"):
    """`relu(x @ weights + bias)`, and a function that computes it in float64."""
    graph = Builder(21)
    x, bias = graph.input("x", (rows, depth)), graph.random.normal(size=columns).astype(np.float32)
    if turned:
        weights, values = narrow(graph, form, (columns, depth), 0)
        y, values = graph.Gemm(x, weights, bias, transB=1), values.T
    else:
        weights, values = narrow(graph, form, (depth, columns), 1)
        y = graph.Add(graph.MatMul(x, weights), bias)

    def exact(x):
        return np.maximum(x.astype(np.float64) @ values + bias, 0).astype(np.float32)

    return graph.model(y=graph.Relu(y)), exact


def convolution(form, channels, groups):
    """A 3×3 convolution that is then scaled, and the same with float32 weights."""
    graph, plain = Builder(21), Builder(21)
    weights, values = narrow(graph, form, (24, channels // groups, 3, 3), 0)
    gains = graph.random.normal(size=(24, 1, 1)).astype(np.float32)
    for each, filters in ((graph, weights), (plain, values)):
        x = each.Transpose(each.input("x", (2, 9, 7, channels)), perm=[0, 3, 1, 2])
        y = each.Conv(x, filters, pads=[1] * 4, group=groups)
        yield each.model(y=each.Mul(y, gains))


class Blocks:
    """The inputs and attributes of a MatMulNBits, and its weights as [columns, depth]."""

    def __init__(self, graph, depth, columns, bits=4, block=32, zeros=False, extreme=False):
        random, blocks = graph.random, -(-depth // block)
        levels = random.integers(0, 2**bits, (columns, blocks * block), np.uint8)
        levels[: columns // 2 * extreme] = 2**bits - 1
        points = random.integers(0, 2**bits, (columns, -(-blocks // 4) * 4), np.uint8)
        scales = (random.uniform(-1, 1, (columns, blocks)) / 2**bits).astype(np.float32)
        centre = points[:, :blocks].repeat(block, 1) if zeros else 2 ** (bits - 1)
        self.values = ((levels.astype(np.float32) - centre) * scales.repeat(block, 1))[:, :depth]
        self._graph, self._attributes = graph, {"bits": bits, "block_size": block}
        self._levels = graph.constant(_packed(levels, bits).reshape(columns, blocks, -1))
        self._others = [graph.constant(scales)]
        if zeros:
            self._others.append(graph.constant(_packed(points, bits)[:, : -(-blocks * bits // 8)]))

    def multiply(self, x, accuracy_level=0):
        columns, depth = self.values.shape
        given = {"K": depth, "N": columns, "accuracy_level": accuracy_level, **self._attributes}
        inputs = (x, self._levels, *self._others)
        return self._graph.MatMulNBits(*inputs, domain="com.microsoft", **given)

    def gather(self, ids):
        inputs = (self._graph.Reshape(self._levels, [len(self.values), -1]), ids, *self._others)
        return self._graph.GatherBlockQuantized(*inputs, domain="com.microsoft", **self._attributes)


def _packed(levels, bits):
    each = 8 // bits
    return sum(levels[:, at::each] << at * bits for at in range(each)).astype(np.uint8)


def rounded(x, block):
    """Rows as they are once each block has been rounded to 8 bits."""
    blocks = np.pad(x, ((0, 0), (0, -x.shape[1] % block))).reshape(len(x), -1, block)
    largest = np.abs(blocks).max(-1, keepdims=True)
    levels = np.rint(blocks * (np.float32(127) / np.where(largest > 0, largest, 1)))
    return (levels * (largest / 127.0).astype(np.float64)).reshape(len(x), -1)[:, : x.shape[1]]


def decoder(form, vocabulary=200, width=64):
    """Embeds `ids`, and scores them by the same weights. With it, a function that does so too."""
    graph = Builder(21)
    ids = graph.input("ids", ("tokens",), np.int64)
    if form.dtype == "float32":
        values = graph.random.normal(size=(vocabulary, width)).astype(np.float32)
        table, head = graph.constant(values), graph.constant(values.T.copy())
    else:
        table, values = narrow(graph, form, (vocabulary, width), 0)
        head = graph.Transpose(table)
    rows = graph.Gather(table, ids)
    model = graph.model(y=graph.MatMul(graph.Tanh(rows), head))
    return model, lambda ids: np.tanh(values[ids]) @ values.T
