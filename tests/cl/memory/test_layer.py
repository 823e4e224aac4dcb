"""Runs the tests in layered/ in a process whose OpenCL calls go through the layer in layer/."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cl.memory.rig import Rig
from tests.support import ROOT, require
from tests.support.fds import REAL

HERE = Path(__file__).parent


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "marks",
    [
        pytest.param("dmabuf" if REAL else "not full", marks=pytest.mark.dmabuf),
        pytest.param("full", marks=pytest.mark.full),
    ],
)
def test_imports_keep_to_the_specifications(tmp_path, marks):
    require(shutil.which("gcc"), "gcc")
    require(Path("/usr/include/CL/cl_layer.h").exists(), "the package opencl-headers")
    if not any(route.name == "host pointer" for route in Rig().memory.routes):
        pytest.skip("the layer imitates other hardware on a driver that shares host pointers")
    layer = tmp_path / "layer.so"
    build = ["gcc", "-shared", "-fPIC", "-Wall", "-Werror", "-o", layer]
    subprocess.run([*build, HERE / "layer" / "layer.c"], check=True)
    tests = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "layered"]
    result = subprocess.run(
        [*tests, "-m", marks],
        env=os.environ | {"OPENCL_LAYERS": str(layer), "MOORAGE_TEST_LAYER": str(layer)},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
