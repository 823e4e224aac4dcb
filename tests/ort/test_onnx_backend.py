"""`moorage.onnx_backend`, by hand and under ONNX's own runner."""

import unittest
import warnings

import numpy as np
import onnx
import pytest

from moorage import onnx_backend
from moorage.errors import InputError, UnsupportedError
from tests.support import DIGITS

IMAGE = np.zeros((1, 1, 8, 8), np.float32)


@pytest.mark.parametrize("inputs", [IMAGE, [IMAGE], {"input": IMAGE}], ids=type)
def test_outputs_come_by_position_and_by_name(inputs):
    outputs = onnx_backend.run_model(onnx.load(DIGITS), inputs, backends=["cpu"])
    assert outputs[0] is outputs["logits"]
    assert outputs[0].shape == (1, 10)


def test_a_node_runs_alone():
    node = onnx.helper.make_node("Clip", ["x", "", "most"], ["y"])
    assert onnx_backend.run_node(node, [np.float32([1, 5]), np.float32(2)]).y.tolist() == [1, 2]
    with pytest.raises(InputError, match="takes the 2 inputs"):
        onnx_backend.run_node(node, [np.float32(1)])


def test_what_is_not_supported_is_declined():
    model = onnx.load(DIGITS)
    assert onnx_backend.is_compatible(model)
    assert not onnx_backend.is_compatible(model, "CUDA")
    with pytest.raises(UnsupportedError, match="CUDA"):
        onnx_backend.prepare(model, "CUDA")


@pytest.mark.full
def test_the_runner_of_onnx_drives_it():
    from onnx.backend.test import BackendTest

    with warnings.catch_warnings(action="ignore"):
        runner = BackendTest(onnx_backend, __name__)
        runner.include(r"^test_(add|gemm|softmax|topk|top_k|if|Conv2d|operator_add|string_concat)")
        result = runner.test_suite.run(unittest.TestResult())
    assert (result.errors, result.failures) == ([], [])
    assert result.testsRun - len(result.skipped) > 40
    assert any("strings" in reason for _, reason in result.skipped)
