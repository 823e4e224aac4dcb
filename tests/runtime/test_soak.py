import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.parametrize(
    ("runs", "cycles"), [(3000, 40), pytest.param(100_000, 1000, marks=pytest.mark.full)]
)
def test_memory_descriptors_and_threads_stay_flat(backend, runs, cycles):
    flags = ["--backend", backend, "--runs", str(runs), "--cycles", str(cycles)]
    command = [sys.executable, "-m", "benchmarks.soak", *flags]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert f"{cycles} load cycles" in ended.stdout
