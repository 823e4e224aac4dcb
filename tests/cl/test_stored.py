"""A compiled file brings its kernels' binaries. On a GPU, these tests show it for that driver."""

import json
from contextlib import contextmanager
from unittest import mock

import pytest

import moorage
from benchmarks import models
from moorage.errors import RecompileWarning, UnsupportedError
from moorage_cl import _driver, _tuner
from tests.cl.cases import product
from tests.cl.devices import backend_of, cl_runtime, posing
from tests.compilation.networks import detector
from tests.storage.files import rewrite
from tests.support.models import Builder
from tests.support.networks import Case, mlp


@contextmanager
def fresh(pose="itself"):
    """A runtime with no cache, in which to build any program from source is a failure."""
    refusal = mock.patch.object(_driver, "_from_source", side_effect=AssertionError("built"))
    options = {"cl": {"cache_dir": ""}}
    with refusal, posing(pose), moorage.Runtime(plugins=["cl"], options=options) as runtime:
        yield runtime


def skewed():
    """A product whose input lies 4 bytes into another tensor."""
    graph = Builder()
    x = graph.Neg(graph.input("x", (1, 17)))
    return Case(graph.model(y=graph.MatMul(graph.Slice(x, [1], [17], [1]), graph.weight(16, 16))))


@pytest.mark.parametrize(("pose", "case"), [("itself", mlp), ("gpu", skewed)])
def test_a_load_builds_nothing_from_source(tmp_path, pose, case):
    with cl_runtime(pose) as runtime:
        runtime.compile(case().model, tmp_path / "file")
    with fresh(pose) as runtime:
        case().check(runtime.load_compiled(tmp_path / "file", strict=True))


@pytest.mark.full
@pytest.mark.parametrize("pose", ["gpu", "small gpu"])
def test_no_shape_of_a_range_builds_from_source(tmp_path, pose):
    dims = {"height": (8, 128), "width": (8, 128)}
    with cl_runtime(pose) as runtime:
        runtime.compile(detector(), tmp_path / "file", dims=dims)
    with fresh(pose) as runtime:
        network = runtime.load_compiled(tmp_path / "file", strict=True)
        for height, width in ((8, 8), (12, 100), (128, 128)):
            Case(detector(), height=height, width=width).check(network)


@pytest.mark.full
@pytest.mark.hub
def test_resnet50_builds_nothing_from_source(tmp_path):
    case = Case(models.path("resnet50"), models.inputs("resnet50"))
    with cl_runtime() as runtime:
        runtime.compile(case.model, tmp_path / "file", dims={"batch": 1})
    with fresh() as runtime:
        case.check(runtime.load_compiled(tmp_path / "file", strict=True))


def test_another_driver_compiles_it_again(tmp_path):
    def update(index):
        index["builds"][0]["machines"]["cl"]["driver"] = "OpenCL 9"

    with cl_runtime() as runtime:
        runtime.compile(mlp().model, file := tmp_path / "file")
        rewrite(file, update)
        with pytest.raises(UnsupportedError, match="driver OpenCL 9"):
            runtime.load_compiled(file, strict=True)
        with pytest.warns(RecompileWarning, match="driver OpenCL 9"):
            mlp().check(runtime.load_compiled(file))


def test_binaries_that_the_driver_refuses_are_built_again(tmp_path):
    refusal = _driver._failure(-42, "create a kernel")
    with cl_runtime() as runtime:
        runtime.compile(mlp().model, file := tmp_path / "file")
    refusing = mock.patch.object(_driver, "_from_binary", side_effect=refusal)
    with cl_runtime(cache_dir="") as runtime, refusing:
        with pytest.raises(UnsupportedError, match=r"kernels of .* must be compiled again"):
            runtime.load_compiled(file, strict=True)
        with pytest.warns(RecompileWarning):
            mlp().check(runtime.load_compiled(file))


def test_tuned_tiles_are_kept_and_never_timed_again(tmp_path, monkeypatch):
    case, tuning = Case(product((8, 32), (32, 32))), tmp_path / "tuning.json"
    monkeypatch.setattr(_tuner, "time_kernels", lambda kernels, _: [2, 2, 1] * _tuner._REPEATS)
    with cl_runtime(tuning="rapid", tuning_file=tuning) as runtime:
        runtime.compile(case.model, tmp_path / "file")
    (choices,) = json.loads(tuning.read_text())["devices"].values()
    tuning.unlink()
    monkeypatch.delattr(_tuner, "time_kernels")
    with fresh() as runtime:
        network = runtime.load_compiled(tmp_path / "file", strict=True)
        case.check(network)
        (source,) = backend_of(runtime).linker.library._programs
    assert all(f"#define ROWS {each['tile'][0]}\n" in source for each in choices.values())
