import subprocess
import sys

import numpy as np

import moorage
from tests.support import DIGITS, ROOT, require
from tests.support.models import assert_close, oracle


def example(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def test_one_neuron_gives_ten_on_opencl():
    with moorage.Runtime() as runtime:
        require("cl" in runtime.backends, "an OpenCL driver")
    printed = example("01_one_neuron.py")
    assert printed.endswith("output: 10.0\n")
    assert printed.count("allocating") == 4  # the weight, the arena, the input and the output


def test_a_swap_under_running_work_empties_the_first_allocator():
    printed = example("02_swap_allocators.py", DIGITS)
    assert "after: 0 private bytes" in printed
    assert printed.endswith("the same: True\n")


def test_dask_workers_give_the_answers_in_order(tmp_path):
    images = np.random.default_rng(0).random((150, 1, 8, 8), np.float32)
    np.save(tmp_path / "in.npy", images)
    printed = example("dask_batches.py", DIGITS, tmp_path / "in.npy", tmp_path / "out.npy")
    assert printed == "5 batches on 2 workers\n"
    assert_close(np.load(tmp_path / "out.npy"), oracle(DIGITS, {"input": images})["logits"])
