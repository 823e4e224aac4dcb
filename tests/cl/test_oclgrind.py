"""The GPU's kernels touch no memory that is not theirs, and have no races."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.cl import tensor_cores
from tests.cl.cases import CASES
from tests.support import ROOT, require

CHECK = """
import sys
from unittest import mock
from moorage_cl import _winograd
from tests.cl.cases import case
from tests.cl.devices import agree, backend_of, cl_runtime

pose, *names = sys.argv[1:]
with cl_runtime(pose, device="oclgrind", cache_dir="") as runtime:
    for name in names:
        agree(runtime, *case(name))
    with mock.patch.object(_winograd, "pays", lambda task, limits: True):
        agree(runtime, *case("residual 3x3"), tolerance=3e-5)
"""
CHECK_NARROW = """
import sys
from tests.cl.devices import cl_runtime
from tests.cl.narrow_cases import CASES

with cl_runtime(sys.argv[1], device="oclgrind", cache_dir="") as runtime:
    for case in CASES.values():
        case().check(runtime)
"""
CHECK_CORES = """
import sys
from tests.cl import tensor_cores

with tensor_cores.emulated() as runtime:
    tensor_cores.check(runtime, sys.argv[1])
"""
STRAY_WRITE = """
import numpy as np
import pyopencl as cl
from moorage_cl._device import open_device
from moorage_cl._driver import Entry, Executable, Kernel, launch_all

device = open_device("oclgrind")
executable = Executable(device, "kernel void run(global int *to, long at) { to[at] = 1; }", "")
kernel = Kernel(Entry(executable), [cl.Buffer(device.context, 0, 16)], np.int64([4]))
kernel.resize(1)
launch_all(device.queue, [kernel])
device.queue.finish()
"""


def complaints(folder, script, *arguments):
    """Oclgrind exits with 0 whatever it finds, so this is its log."""
    require(shutil.which("oclgrind"), "oclgrind")
    log = folder / "oclgrind.log"
    command = ["oclgrind", "--data-races", "--uniform-writes", "--local-mem-size", "65536"]
    done = subprocess.run(
        [*command, "--log", log, sys.executable, "-c", script, *arguments],
        cwd=ROOT,
        env=os.environ | {"OCLGRIND_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return log.read_text()


def test_oclgrind_sees_a_stray_write(tmp_path):
    assert "Invalid write" in complaints(tmp_path, STRAY_WRITE)


@pytest.mark.full
@pytest.mark.parametrize("pose", ["gpu", "small gpu", "neon"])
def test_kernels_are_clean(pose, tmp_path):
    assert complaints(tmp_path, CHECK, pose, *CASES) == ""


@pytest.mark.full
@pytest.mark.parametrize("pose", ["gpu with dot", "cpu with dot"])
def test_kernels_for_narrow_types_are_clean(pose, tmp_path):
    assert complaints(tmp_path, CHECK_NARROW, pose) == ""


@pytest.mark.full
@pytest.mark.parametrize("name", [*tensor_cores.CASES, *tensor_cores.TILES])
def test_kernels_on_emulated_tensor_cores_are_right_and_clean(name, tmp_path):
    assert complaints(tmp_path, CHECK_CORES, name) == ""
