"""ONNX's own operator tests, on formulas alone."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from moorage.formats.load import load
from moorage.graph import meaning
from tests.support.formulas import run_formulas


def array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def check(case, graph):
    for inputs, outputs in case.data_sets:
        feeds = {tensor.name: array(x) for tensor, x in zip(graph.inputs, inputs, strict=True)}
        results = run_formulas(graph, feeds).values()
        for actual, expected in zip(results, map(array, outputs), strict=True):
            np.testing.assert_allclose(
                actual, expected, case.rtol, case.atol, err_msg=case.name, strict=True
            )


@pytest.mark.full
def test_each_case_passes_or_is_undefined():
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    passed = 0
    for case in cases:
        graph = load(case.model)
        if not any(map(meaning.undefined, graph.nodes)):
            check(case, graph)
            passed += 1
    assert passed >= 1600
