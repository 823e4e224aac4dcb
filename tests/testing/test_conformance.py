"""The built-in backends, the examples and the test backends pass the kit."""

import re
from types import SimpleNamespace

import onnx
import pytest
from onnx import numpy_helper

import moorage
from moorage.testing import CHECKS, BackendSuite, _extensions, _onnx_cases, check_backend
from tests.support import DIGITS, require
from tests.support.backends import device_plugin, example_plugin
from tests.testing.c_example import c_plugin


class TestTheFirstExample(BackendSuite):
    backend = "dinghy"
    plugin = example_plugin("plugin/moorage_dinghy.py")


def assert_passes(verdict, *, skipping):
    assert verdict.passed and verdict.complete, str(verdict)
    assert {result.check for result in verdict.results if result.state == "skipped"} == skipping


UNCLAIMED = {"protected_content", "models"}
PLAIN = UNCLAIMED | {"managed_memory", "nests", "symbolic_sizes"}
PLAIN |= {"narrow_types", "loops", "counts", "storable", "caches_in_place"}


def test_a_device_that_the_host_cannot_address_passes():
    plugin = device_plugin(ops={"Add", "And", "Conv", "Gather", "MatMul", "Relu"}, rejects=["Relu"])
    assert_passes(check_backend("vault", plugin=plugin), skipping=PLAIN)


@pytest.mark.full
@pytest.mark.conformance
def test_the_memory_example_passes_under_a_backend():
    slab, dinghy = example_plugin("plugin-memory/moorage_slab.py"), TestTheFirstExample.plugin
    both = SimpleNamespace(**vars(slab) | vars(dinghy))
    both.moorage_default_allocator = moorage.hookimpl(lambda: slab.SlabAllocator())
    assert_passes(
        check_backend("dinghy", plugin=both), skipping=PLAIN - {"managed_memory"} | {"indices"}
    )


@pytest.mark.full
@pytest.mark.conformance
def test_an_engine_that_is_not_ours_passes():
    plugin = example_plugin("plugin-onnxruntime/moorage_onnxruntime.py")
    assert_passes(check_backend("onnxruntime", plugin=plugin), skipping=PLAIN)


@pytest.mark.full
@pytest.mark.conformance
def test_the_example_that_generates_c_passes(tmp_path):
    with c_plugin(tmp_path) as plugin:
        verdict = check_backend("c", plugin=plugin, models=[DIGITS])
    assert_passes(verdict, skipping={"protected_content", "narrow_types"})


@pytest.mark.full
@pytest.mark.parametrize(
    ("backend", "full"),
    [
        pytest.param("reference", False, marks=pytest.mark.conformance),
        pytest.param("cpu", False, marks=pytest.mark.conformance),
        pytest.param("cpu", True, marks=pytest.mark.conformance),
        pytest.param("cl", False, marks=pytest.mark.timeout(3600)),
    ],
)
def test_a_built_in_backend_passes(backend, full):
    with moorage.Runtime() as runtime:
        require(backend in runtime.backends, f"a device for {backend}")
    verdict = check_backend(backend, full=full)
    assert verdict.passed and verdict.complete, str(verdict)
    if backend != "cl":
        assert_passes(verdict, skipping=PLAIN if backend == "reference" else UNCLAIMED)


@pytest.mark.full
def test_cl_passes_as_much_as_a_driver_compiles_in_a_moment():
    with moorage.Runtime() as runtime:
        require("cl" in runtime.backends, "a device for cl")
    verdict = check_backend("cl", only=[each for each in CHECKS if each != "nests"], time_limit=0.5)
    assert verdict.passed, str(verdict)


def test_a_check_that_runs_out_of_time_says_how_much_it_did_not_reach():
    (result,) = check_backend("reference", only=["operators"], time_limit=0).results
    assert re.fullmatch(r"1 case of 3 operators; \d+ NOT REACHED in the time limit", result.detail)


@pytest.mark.parametrize(("version", "kept"), [("1.23.1", False), ("1.24.0", True)])
def test_cases_that_an_older_onnx_has_wrong_are_left_out(monkeypatch, version, kept):
    monkeypatch.setattr(onnx, "__version__", version)
    names = {case.name for case in _onnx_cases.by_operator.__wrapped__()["MaxUnpool"]}
    assert "test_maxunpool_export_without_output_shape" in names
    assert ("test_maxunpool_export_with_output_shape" in names) == kept


@pytest.mark.parametrize(("version", "parity"), [("1.23.1", 0), ("1.24.0", 1)])
def test_a_results_zero_point_is_odd_unless_the_oracle_has_that_wrong(monkeypatch, version, parity):
    """onnx 1.23 adds it before it rounds, which moves ties unless it is even."""
    monkeypatch.setattr(onnx, "__version__", version)
    points = [
        numpy_helper.to_array(tensor)
        for case in _extensions._narrow_cases.__wrapped__()
        for node in case.model.graph.node
        for tensor in case.model.graph.initializer
        if node.op_type in ("QLinearMatMul", "QLinearConv") and tensor.name == node.input[7]
    ]
    assert [point % 2 for point in points] == [parity] * 4
