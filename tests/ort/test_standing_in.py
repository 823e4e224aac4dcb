"""What only `moorage.ort` has: `install`, its command, and errors for what it leaves out."""

import copy
import gc
import importlib
import importlib.metadata
import importlib.util
import pickle
import subprocess
import sys

import numpy as np
import pytest

from moorage import ort
from moorage.errors import InputError, UnsupportedError
from moorage.memory import Track
from moorage_cpu import HostAllocator
from tests.support import DIGITS

pytestmark = pytest.mark.filterwarnings("ignore:onnxruntime was imported before")
FEED = {"input": np.zeros((1, 1, 8, 8), np.float32)}


@pytest.fixture(autouse=True)
def uninstalled():
    yield
    ort.uninstall()


def test_install_replaces_the_package_until_uninstall():
    real = importlib.import_module("onnxruntime")
    assert real is not ort
    with pytest.warns(UserWarning, match="imported before"):
        ort.install()
    ort.install()
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

    assert importlib.import_module("onnxruntime") is ort
    assert InvalidArgument is ort.capi._pybind_state.InvalidArgument
    assert importlib.util.find_spec("onnxruntime")
    assert importlib.metadata.distribution("onnxruntime").files is None
    assert importlib.metadata.version("onnxruntime") == ort.__version__
    ort.uninstall()
    assert importlib.import_module("onnxruntime") is real
    assert importlib.metadata.distribution("onnxruntime").files


def test_install_chooses_backends_and_allocators():
    tracked = Track(HostAllocator())
    ort.install(backends=["reference"], allocators={"reference": tracked})
    with pytest.warns(UserWarning, match="fallback"):
        session = ort.InferenceSession(DIGITS)
    session.run(None, FEED)
    assert session.moorage_network.backends == ("reference",)
    assert tracked.stats.live_bytes > 0
    del session
    gc.collect()
    assert tracked.stats.live_bytes == 0


@pytest.mark.parametrize(("options", "threads"), [(None, 3), ({"cpu": {"threads": 5}}, 5)])
def test_a_sessions_thread_count_holds_unless_the_user_gave_one(options, threads):
    ort.install(backends=["cpu"], options=options)
    session = ort.InferenceSession(DIGITS, ort.SessionOptions(intra_op_num_threads=3))
    backend = session.moorage_network._executor.backends["cpu"]
    assert backend.capabilities.extras["threads"] == threads


def test_a_library_that_logs_at_info_gets_no_progress(caplog):
    ort.install()
    with caplog.at_level("INFO"):
        ort.InferenceSession(DIGITS)
    assert {record.name for record in caplog.records} == {"moorage"}


def test_a_wrong_choice_installs_nothing():
    with pytest.raises(InputError, match="Did you mean 'cpu'"):
        ort.install(backends=["cpuu"])
    assert sys.modules.get("onnxruntime") is not ort


def test_what_is_not_supported_says_so():
    ort.install()
    assert not hasattr(ort, "SparseTensor")
    with pytest.raises(UnsupportedError, match=r"onnxruntime\.SparseTensor is not supported"):
        _ = ort.SparseTensor
    with pytest.raises(ImportError, match=r"onnxruntime\.quantization is not supported"):
        importlib.import_module("onnxruntime.quantization")
    with pytest.raises(UnsupportedError, match="custom operators"):
        ort.SessionOptions().register_custom_ops_library("ops.so")
    with pytest.raises(UnsupportedError, match="tensors on 'cuda'"):
        ort.InferenceSession(DIGITS).io_binding().bind_output("logits", "cuda")
    with pytest.warns(UserWarning, match="no optimised model"):
        ort.InferenceSession(DIGITS, ort.SessionOptions(optimized_model_filepath="fast.onnx"))


def test_a_null_pointer_is_refused():
    binding = ort.InferenceSession(DIGITS).io_binding()
    with pytest.raises(RuntimeError, match="cannot lie at 0"):
        binding.bind_input("input", "cpu", 0, np.float32, [1, 1, 8, 8], 0)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_session_is_pickled_with_its_options(clone):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("batch", 1)
    session = ort.InferenceSession(DIGITS.read_bytes(), options)
    again = clone(session)
    assert again.get_inputs()[0].shape == [1, 1, 8, 8]
    assert again.run(None, FEED)[0].tolist() == session.run(None, FEED)[0].tolist()


def test_tensors_that_stay_bound_are_used_in_place():
    session = ort.InferenceSession(DIGITS)
    binding, logits = session.io_binding(), np.zeros((1, 10), np.float32)
    binding.bind_cpu_input("input", FEED["input"])
    binding.bind_ortvalue_output("logits", ort.OrtValue.ortvalue_from_numpy(logits))
    for _ in range(2):
        session.run_with_iobinding(binding)
    with binding._binding.outputs["logits"].map("r") as mapped:
        assert np.shares_memory(mapped, logits)


SCRIPT = """
import multiprocessing, sys
import onnxruntime, neighbour

def backends(path):
    return onnxruntime.InferenceSession(path).moorage_network.backends

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(onnxruntime.__name__, sys.argv[2:], pool.apply(backends, sys.argv[1:2]))
    sys.exit(7)
"""


def test_the_command_runs_a_script_and_its_workers(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").touch()
    command = ["-m", "moorage.ort", "-b", "reference", tmp_path / "script.py", DIGITS, "-b", "x"]
    ended = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert ended.stdout == "moorage.ort ['-b', 'x'] ('reference',)\n", ended.stderr
    assert ended.returncode == 7
