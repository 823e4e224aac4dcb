"""An input that has a default value is a constant, unless the load opens it up."""

import numpy as np
import pytest

import moorage
from moorage.errors import InputError
from tests.support.models import Builder, assert_close, oracle

X = {"x": np.float32([[1, 2, 3], [4, 5, 6]])}


@pytest.fixture(scope="module")
def runtime():
    with moorage.Runtime() as runtime:
        yield runtime


@pytest.fixture
def model():
    graph = Builder()
    x, gain, shape = graph.input("x", (2, 3)), graph.input("gain", ("n",)), "shape"
    graph.input(shape, (2,), np.int64)
    graph.constant([2.0], gain)
    graph.constant([3, 2], shape)
    return graph.model(y=graph.Reshape(graph.Mul(x, gain), shape))


def test_a_default_holds_until_a_run_overrides_it(runtime, backend, model):
    network = runtime.load(model, backends=[backend], overridable=True)
    assert network.inputs["gain"].default.tolist() == [2]
    for more in ({}, {"gain": np.float32([1, 0, -1])}, {"shape": np.int64([1, 6])}, {}):
        assert_close(network.run(X | more), oracle(model, X | more))
    with pytest.raises(InputError, match=r"No value was given for input 'x'\."):
        network.run({})


def test_a_binding_has_a_tensor_of_its_own_for_a_default(runtime, backend, model):
    binding = runtime.load(model, backends=[backend], overridable=["gain"]).bind(X)
    for gain in (2, 5):
        binding.run()
        with binding.outputs["y"].map("r") as y:
            assert_close(y, X["x"].reshape(3, 2) * gain)
        with binding.inputs["gain"].map("w") as mapped:
            mapped[...] = 5


def test_only_what_the_load_names_is_an_input(runtime, model):
    assert list(runtime.load(model, backends=["cpu"]).inputs) == ["x"]
    assert list(runtime.load(model, backends=["cpu"], overridable=["gain"]).inputs) == ["x", "gain"]
    for wrong in (["x"], "gain", 1):
        with pytest.raises(InputError, match=r"default value|`overridable`"):
            runtime.load(model, overridable=wrong)
