"""Operators with no tuned kernel, in each way that a nest is vectorised and cut."""

import numpy as np
import pytest
from onnx import helper

from moorage.errors import InputError
from tests.support.models import Builder, single

RANDOM = np.random.default_rng(0)
DTYPES = ["bool", "uint8", "int16", "int32", "uint32", "int64", "uint64", "float16", "float64"]


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


CASES = {
    "one long row": ("Add", floats(300_001), floats(300_001), {}),
    "broadcast": ("Mul", floats(5, 1, 37), floats(401, 1), {}),
    "gathered": ("Transpose", floats(3, 211, 190), {"perm": [2, 0, 1]}),
    "fold along rows": ("ReduceMax", floats(301, 1001), {"axes": [1]}),
    "fold across rows": ("ReduceMean", floats(7, 301, 101), {"axes": [1]}),
    "fold of everything": ("ReduceL2", floats(33, 35), {}),
    "fold of nothing": ("ReduceProd", floats(3, 0), {"axes": [1]}),
    "two folds": ("InstanceNormalization", floats(2, 3, 19, 5), floats(3), floats(3), {}),
    "arg fold": ("ArgMax", floats(9, 37), {"axis": 1}),
    "clamped": ("Pad", floats(3, 5, 19), [0, 1, 2, 0, 2, 3], {"mode": "reflect"}),
    "resampled": ("Resize", floats(1, 2, 9, 11), None, [1.0, 1.0, 1.7, 2.3], {"mode": "linear"}),
    "indexed": ("Gather", floats(50, 3), RANDOM.integers(-50, 50, 23), {}),
    "serial": ("CumSum", floats(3, 41), 1, {}),
    "scattered": ("DepthToSpace", floats(1, 8, 3, 19), {"blocksize": 2}),
    "by lane": ("Pow", np.abs(floats(21)), floats(21), {}),
    "doubles": ("Exp", floats(21).astype(np.float64), {}),
    "halves": ("Sub", floats(21).astype(np.float16), floats(21).astype(np.float16), {}),
    "bools": ("Where", floats(21) > 0, floats(21), floats(1), {}),
    "remainders": ("Mod", RANDOM.integers(-99, 99, 21), RANDOM.integers(1, 9, 21), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_nest_agrees_with_onnxruntime(agrees, case):
    op, *inputs, attributes = CASES[case]
    model, feeds = single(op, *inputs, **attributes)
    agrees(model, feeds=feeds)


@pytest.mark.parametrize("dtype", DTYPES)
def test_casts_to_and_from_float32_agree_with_numpy(run, dtype):
    graph = Builder()
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    there = graph.Cast(graph.input("x", (37,)), to=element_type)
    back = graph.Cast(graph.input("y", (37,), dtype), to=1)
    x = np.linspace(0, 250, 37, dtype=np.float32)
    outputs = run(graph.model(there=there, back=back), {"x": x, "y": x.astype(dtype)})
    np.testing.assert_array_equal(outputs["there"], x.astype(dtype), strict=True)
    np.testing.assert_array_equal(outputs["back"], x.astype(dtype).astype(np.float32))


def test_an_index_out_of_range_fails_one_run_only(runtime):
    model, feeds = single("Gather", floats(5), np.arange(19) % 5)
    with runtime.load(model, backends=["cpu"]) as network:
        with pytest.raises(InputError, match="Gather"):
            network.run(feeds | {"x1": np.array([*[0] * 18, 2**40])})
        (actual,) = network.run(feeds).values()
    np.testing.assert_array_equal(actual, feeds["x0"][feeds["x1"]])
