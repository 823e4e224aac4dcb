"""The built-in backends, the examples and the test backends pass the kit."""

import math
import re

import onnx
import pytest

import moorage
from moorage.testing import BackendSuite, _onnx_cases, check_backend
from tests.support import require
from tests.support.backends import device_plugin, example_plugin


class TestTheFirstExample(BackendSuite):
    backend = "dinghy"
    plugin = example_plugin("plugin/moorage_dinghy.py")


def assert_passes(verdict, *, skipping):
    assert verdict.passed, str(verdict)
    assert {result.check for result in verdict.results if result.state == "skipped"} == skipping


UNMANAGED = {"protected_content", "managed_memory"}


def test_a_device_that_the_host_cannot_address_passes():
    plugin = device_plugin(rejects=["Softmax"])
    assert_passes(check_backend("vault", plugin=plugin), skipping=UNMANAGED)


def test_an_engine_that_is_not_ours_passes():
    plugin = example_plugin("plugin-onnxruntime/moorage_onnxruntime.py")
    assert_passes(check_backend("onnxruntime", plugin=plugin), skipping=UNMANAGED)


@pytest.mark.parametrize(
    ("backend", "depth"),
    [
        ("cpu", {"time_limit": math.inf}),
        ("reference", {"time_limit": math.inf}),
        ("cl", {"time_limit": 2}),
        pytest.param("cpu", {"full": True}, marks=pytest.mark.full),
        pytest.param("cl", {"time_limit": math.inf}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_a_built_in_backend_passes(backend, depth):
    with moorage.Runtime() as runtime:
        require(backend in runtime.backends, f"a device for {backend}")
    skipping = UNMANAGED if backend == "reference" else {"protected_content"}
    assert_passes(check_backend(backend, **depth), skipping=skipping)


def test_a_check_that_runs_out_of_time_says_how_much_it_did_not_reach():
    (result,) = check_backend("reference", only=["operators"], time_limit=0).results
    assert re.fullmatch(r"1 cases of 3 operators; \d+ NOT REACHED in the time limit", result.detail)


@pytest.mark.parametrize(("version", "kept"), [("1.23.1", False), ("1.24.0", True)])
def test_cases_that_an_older_onnx_has_wrong_are_left_out(monkeypatch, version, kept):
    monkeypatch.setattr(onnx, "__version__", version)
    names = {case.name for case in _onnx_cases.by_operator.__wrapped__()["MaxUnpool"]}
    assert "test_maxunpool_export_without_output_shape" in names
    assert ("test_maxunpool_export_with_output_shape" in names) == kept
