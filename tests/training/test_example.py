import re
import runpy
import subprocess
import sys

import numpy as np
import pytest

from tests.support import ROOT
from tests.support.models import assert_close, oracle

EXAMPLE = ROOT / "examples" / "train_digits.py"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cl", marks=pytest.mark.full)])
def test_the_example_learns_digits_and_onnxruntime_agrees(runtime, tmp_path, device):
    command = [sys.executable, EXAMPLE, "--backend", device]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    _, (images, labels) = runpy.run_path(EXAMPLE)["digits"](np.random.default_rng(0))
    model, feeds = tmp_path / "trained.onnx", {"input": images}
    expected = oracle(model, feeds)
    accuracy = np.mean(expected["logits"].argmax(axis=1) == labels)
    assert accuracy >= 0.97
    assert re.search(rf"{accuracy:.1%} of 357", printed)
    assert_close(runtime.load(model).run(feeds), expected)
