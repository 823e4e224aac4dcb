"""A damaged node is refused by name, or else its formulas stay inside their tensors."""

import contextlib
import math
from dataclasses import replace

import numpy as np
import pytest

from moorage.errors import InputError, ModelError
from moorage.formats.load import load
from moorage.graph import meaning
from moorage.graph.interpreter import interpret
from moorage.graph.values import Tensor
from tests.support.dice import Dice
from tests.support.formulas import run_formulas
from tests.support.models import single
from tests.support.operator_cases import CASES, draw

ODD = (0, 0, 1, 1, -1, -1, 2, 3, -2, 5, -7, 2**31, 2**63 - 1, -(2**63))


def odd_value(d, value):
    if isinstance(value, tuple):
        changed = tuple(d.pick(item, item, odd_value(d, item)) for item in value)
        return d.pick(changed, changed, changed, value[1:], value + value[:1])
    if isinstance(value, float):
        return d.pick(0.0, -1.0, 1e-30, 1e30, math.inf, math.nan)
    return d.choice(ODD) if isinstance(value, int) else d.pick("", value[1:], value)


def odd_array(d, array):
    if d.random() < 0.5 and array.size:
        odd = odd_value(d, 1.0 if array.dtype.kind == "f" else 1)
        array = array.copy()
        with np.errstate(all="ignore"):
            array.flat[d.randrange(array.size)] = np.array(odd).astype(array.dtype)
        return array
    shape = [d.pick(dim, dim, dim, 0, 1, dim + 1) for dim in array.shape]
    return np.resize(array, d.pick(shape, shape, shape, shape[1:], [*shape, 1], []))


def damaged(d, node, feeds):
    arrays = [t and (t.value() if t.constant else feeds[t.name]) for t in node.inputs]
    attributes = dict(node.attributes)
    for _ in range(d.randint(1, 2)):
        key = d.choice([*attributes, *range(len(arrays))])
        if isinstance(key, str):
            attributes[key] = odd_value(d, attributes[key])
        elif arrays[key] is not None:
            arrays[key] = odd_array(d, arrays[key])
    inputs = tuple(t and Tensor.of(t.name, a) for t, a in zip(node.inputs, arrays, strict=True))
    return replace(node, inputs=inputs, attributes=attributes)


def run_if_small(node):
    """The interpreter raises IndexError for any access outside a tensor."""
    outputs, lowered = meaning.infer(node), meaning.lower(node)
    written = [*filter(None, outputs), *lowered.temporaries]
    kernel = node.attributes.get("kernel_shape", ())
    if sum(tensor.nbytes for tensor in written) < 2**20 and math.prod(kernel) < 2**20:
        values = {tensor.name: tensor.value() for tensor in node.reads}
        values |= {tensor.name: np.zeros(tensor.dims, tensor.dtype) for tensor in written}
        with contextlib.suppress(InputError):
            interpret(lowered.formulas, values)


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 60), marks=pytest.mark.full)])
@pytest.mark.parametrize("op", CASES)
def test_damaged_nodes_are_refused_or_safe(op, seeds):
    for seed in seeds:
        model, feeds = draw(op, seed)
        (whole,), d = load(model, simplify=False).nodes, Dice(seed)
        for node in (damaged(d, whole, feeds) for _ in range(10)):
            try:
                if meaning.undefined(node) is None:
                    run_if_small(node)
            except ModelError as error:
                assert str(node) in str(error)


@pytest.mark.parametrize("index", [3, -4, 2**62])
@pytest.mark.parametrize("op", ["Gather", "GatherElements", "GatherND", "ScatterElements"])
def test_an_index_out_of_range_is_an_error(op, index):
    arrays = [np.ones(3, np.float32), np.array([index]), np.ones(1, np.float32)]
    arrays = arrays if op.startswith("Scatter") else arrays[:2]
    model, feeds = single(op, *arrays)
    graph = load(model)
    with pytest.raises(InputError, match="out of range for an axis of size 3"):
        run_formulas(graph, feeds)
    with pytest.raises(InputError, match=f"{op} node"):
        meaning.evaluate(graph.nodes[0], arrays)


def test_a_pool_cannot_ask_for_endless_work():
    x = np.ones((1, 1, 2, 2), np.float32)
    model, _ = single("MaxPool", x, kernel_shape=[2**20] * 2, auto_pad="SAME_UPPER")
    with pytest.raises(ModelError, match="far larger than its input"):
        load(model)
