import subprocess
import sys

import pytest

from tests.support import ROOT, shared_file


@pytest.mark.parametrize(
    ("runs", "cycles"), [(3000, 40), pytest.param(100_000, 1000, marks=pytest.mark.full)]
)
@pytest.mark.full_on_cl
def test_memory_descriptors_and_threads_stay_flat(backend, runs, cycles):
    flags = ["--backend", backend, "--runs", str(runs), "--cycles", str(cycles)]
    command = [sys.executable, "-m", "benchmarks.soak", *flags]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert f"{cycles} load cycles" in ended.stdout


SMALL = """
import sys, numpy, moorage
from benchmarks.soak import resources
with moorage.Runtime() as runtime:
    network = runtime.load(sys.argv[1], backends=["cpu"])
    for samples in range(576, 640):
        feeds = {"input": numpy.zeros((1, samples), "f"), "state": numpy.zeros((2, 1, 128), "f")}
        network.run(feeds | {"sr": 16000})
    print(resources()["resident MiB"])
"""


def test_a_small_model_takes_little_resident_memory():
    command = [sys.executable, "-c", SMALL, shared_file("models/silero_vad.onnx")]
    resident = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    assert float(resident) < 300  # the interpreter, NumPy, onnx and LLVM are most of it
