"""Formulas, and NumPy's shortcuts, give what onnxruntime gives."""

import numpy as np
import pytest

from moorage.formats.load import load
from moorage.graph import meaning
from tests.support.dice import Dice
from tests.support.formulas import run_formulas
from tests.support.models import assert_close, oracle, single
from tests.support.operator_cases import CASES, draw


def evaluated(graph, feeds):
    values = {**{tensor.name: tensor.value() for tensor in graph.constants}, **feeds}
    for node in graph.nodes:
        results = meaning.evaluate(node, [tensor and values[tensor.name] for tensor in node.inputs])
        values.update(zip((tensor.name for tensor in node.outputs), results, strict=True))
    return {tensor.name: np.asarray(values[tensor.name]) for tensor in graph.outputs}


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 150), marks=pytest.mark.full)])
@pytest.mark.parametrize("op", CASES)
def test_random_nodes_agree_with_onnxruntime(op, seeds):
    for seed in seeds:
        model, feeds = draw(op, seed)
        graph, expected = load(model, simplify=False), oracle(model, feeds)
        assert_close(run_formulas(graph, feeds), expected, 2e-5)
        assert_close(evaluated(graph, feeds), expected, 2e-5)


@pytest.mark.parametrize(
    ("op", "shape", "attributes"),
    [
        ("MaxPool", (1, 1, 2), {"kernel_shape": [3], "strides": [2]}),
        ("AveragePool", (1, 1, 2), {"kernel_shape": [3], "strides": [2]}),
        ("ReduceMean", (2, 0), {"axes": [1]}),
    ],
)
def test_what_onnx_leaves_open_follows_onnxruntime(op, shape, attributes):
    model, feeds = single(op, Dice(0).array(shape), **attributes)
    assert_close(run_formulas(load(model, simplify=False), feeds), oracle(model, feeds))
