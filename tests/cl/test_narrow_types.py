"""Narrow weights, 8-bit products and float16 activations, on each kind of device."""

import numpy as np
import pytest

from moorage.errors import InputError
from moorage_cl import _winograd
from tests.cl.devices import cl_runtime
from tests.cl.narrow_cases import CASES, encoder, images
from tests.support.models import Builder, assert_close, oracle, random_feeds

QUICK = {
    "itself": ("tied 4 bits",),
    "gpu": ("4-bit blocks", "float16 residual 3x3"),
    "gpu with dot": ("int8 requantised",),
}


def poses_and_cases():
    for pose in ("itself", "gpu", "small gpu", "cpu with dot", "gpu with dot"):
        for name in CASES:
            if "dot" not in pose or "int" in name:
                quick = name in QUICK.get(pose, ())
                yield pytest.param(pose, name, marks=() if quick else pytest.mark.full)


@pytest.mark.parametrize(("pose", "name"), list(poses_and_cases()))
def test_kernel_agrees_with_its_oracle(pose, name):
    with cl_runtime(pose) as runtime:
        steps = CASES[name]().check(runtime)
    if name.startswith("float16"):
        assert not any("cast" in step.label for step in steps)
    if "dot" in pose and name != "far zero point":
        assert not any("centre" in step.label for step in steps)


@pytest.mark.full
@pytest.mark.parametrize("name", ["4-bit 3x3", "float16 residual 3x3", "rounded images"])
def test_winograd_reads_narrow_types(name, monkeypatch):
    monkeypatch.setattr(_winograd, "pays", lambda task, limits: True)
    with cl_runtime("gpu") as runtime:
        assert any("winograd" in step.label for step in CASES[name]().check(runtime))


def test_float16_precision_halves_the_memory():
    graph = Builder()
    x = graph.input("x", (512, 32))
    for shape in (32, 512), (512, 32):
        x = graph.MatMul(x, graph.weight(*shape))
    model, held = graph.model(y=x), {}
    feeds = random_feeds(model)
    with cl_runtime() as runtime:
        tf32 = 2e-3 if runtime.backends["cl"].capabilities.extras["tensor_cores"] else 1e-5
        for precision, error in (("float32", 1e-5), ("tf32", tf32), ("float16", 3e-3)):
            with runtime.load(model, options={"cl": {"precision": precision}}) as network:
                assert_close(network.run(feeds), oracle(model, feeds), error)
                memory = network.report().memory["cl"]
                held[precision] = np.array([memory.weight_bytes, memory.working_bytes])
        with pytest.raises(InputError, match="precision"):
            runtime.load(model, options={"cl": {"precision": "int3"}})
    assert (held["float16"] <= 0.6 * held["float32"]).all()


@pytest.mark.full
@pytest.mark.parametrize("model", [images, encoder])
def test_the_default_is_strict(model):
    feeds = random_feeds(model())
    with cl_runtime() as runtime, runtime.load(model(), backends=["cl"]) as network:
        assert_close(network.run(feeds), oracle(model(), feeds), 1e-5)
        assert {step.dtype for step in network.profile(feeds).steps} == {"float32"}
