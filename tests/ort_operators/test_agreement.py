"""Each operator agrees with onnxruntime, over random attributes and shapes."""

import numpy as np
import pytest

from tests.ort_operators.cases import MAKERS, build
from tests.support.models import assert_close, oracle

SAMPLED_ON_CL = ("FusedConv", "GatherBlockQuantized", "QLinearAdd")


def agree(runtime, backend, name, seed):
    model, feeds, tolerance = build(name, seed)
    expected = oracle(model, feeds)
    with runtime.load(model, backends=[backend], strict=backend != "reference") as network:
        actual = network.run(feeds)
    for key, array in expected.items():
        what = f"{key} of seed {seed}"
        if array.dtype.kind in "iu" and array.itemsize < 4:  # a tie may be rounded either way
            assert (actual[key].dtype, actual[key].shape) == (array.dtype, array.shape), what
            np.testing.assert_allclose(actual[key].astype(int), array, 0, 1, err_msg=what)
        else:
            assert_close(actual[key], array, tolerance, what)


@pytest.mark.parametrize("name", MAKERS)
def test_one_node_on_cpu(runtime, name):
    agree(runtime, "cpu", name, 1)


@pytest.mark.parametrize("backend", ["cl"], indirect=True)
@pytest.mark.parametrize("name", SAMPLED_ON_CL)
def test_one_node_on_cl(runtime, backend, name):
    agree(runtime, backend, name, 1)


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning")
def test_many_nodes_in_numpy(runtime, name):
    for seed in range(6):
        agree(runtime, "reference", name, seed)


@pytest.mark.full
@pytest.mark.parametrize("name", MAKERS)
def test_many_nodes(runtime, backend, name):
    for seed in range(40 if backend == "cpu" else 10):
        agree(runtime, backend, name, seed)
