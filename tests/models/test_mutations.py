"""A damaged model runs or gets a MoorageError: no crash, no hang, no stray exception."""

import subprocess
import sys
from collections import Counter

import pytest

from tests.support import ROOT


@pytest.mark.parametrize(
    "seeds", [range(150), pytest.param(range(150, 1000), marks=pytest.mark.full)]
)
def test_mutants_run_or_are_refused(seeds):
    arguments = [str(seeds.start), str(seeds.stop), "cpu,reference"]
    command = [sys.executable, "-m", "tests.models.mutations", *arguments]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    lines = child.stdout.splitlines()
    assert child.returncode == 0, f"seed {seeds.start + len(lines)} ended it: {child.stderr}"
    assert [line for line in lines if "stray" in line] == []
    outcomes = Counter(line.split()[1] for line in lines)
    assert outcomes.total() == len(seeds)
    assert min(outcomes["ran"], outcomes["refused"]) > len(seeds) / 10
