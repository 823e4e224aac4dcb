import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import moorage
from moorage.errors import BackendError
from moorage.plugins.compiler import _cache
from moorage_cpu._jit import library, targets
from tests.support.models import single

MODEL, FEEDS = single("Neg", np.arange(5, dtype=np.float32))


def run_with(folder, **options):
    options = {"cpu": {"cache_dir": folder, **options}}
    with moorage.Runtime(plugins=["cpu"], options=options) as runtime:
        (y,) = runtime.load(MODEL, backends=["cpu"]).run(FEEDS).values()
    assert y.tolist() == [0, -1, -2, -3, -4]


@pytest.fixture
def compiles(caplog):
    """Whether a run with this cache compiles anything."""
    caplog.set_level("INFO", "moorage.progress")

    def compiles(folder, **options):
        caplog.clear()
        run_with(folder, **options)
        return "Compiling" in caplog.text

    return compiles


def test_a_warm_process_never_loads_llvm(tmp_path):
    script = """if True:
        import sys, moorage
        runtime = moorage.Runtime(options={"cpu": {"cache_dir": sys.argv[1]}})
        assert "onnx" not in sys.modules and "llvmlite" not in sys.modules
        runtime.load(sys.argv[1] + "/model.onnx", backends=["cpu"])
        assert "llvmlite.binding" not in sys.modules
    """
    (tmp_path / "model.onnx").write_bytes(MODEL.SerializeToString())
    run_with(tmp_path)
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def flip_a_bit(file, other):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


DAMAGE = {
    "truncated": lambda file, other: os.truncate(file, 200),
    "empty": lambda file, other: os.truncate(file, 0),
    "changed": flip_a_bit,
    "another kernel's": lambda file, other: file.write_bytes(other.read_bytes()),
    "writable by others": lambda file, other: file.chmod(0o666),
    "a pipe": lambda file, other: (file.unlink(), os.mkfifo(file)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_is_replaced(tmp_path, compiles, damage):
    run_with(tmp_path)
    DAMAGE[damage](*sorted(tmp_path.iterdir())[:2])
    assert compiles(tmp_path)
    assert not compiles(tmp_path)


def test_a_folder_that_cannot_be_written_only_costs_time(tmp_path, compiles):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="not kept"):
        assert compiles(tmp_path / "file" / "cache")


def test_several_runtimes_fill_one_cache_at_once(tmp_path, compiles):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run_with, [tmp_path] * 3))
    assert not compiles(tmp_path)


def test_code_for_one_instruction_set_is_not_used_for_another(tmp_path, compiles):
    assert all(compiles(tmp_path, target=target.name) for target in targets.supported())


def test_an_instruction_set_that_the_processor_lacks_is_refused():
    foreign = next(target for target in targets.TARGETS if target not in targets.supported())
    with pytest.raises(BackendError, match=f"lacks {foreign.name}"):
        run_with("", target=foreign.name)


def test_the_oldest_files_go_when_there_are_too_many(tmp_path, monkeypatch, compiles):
    monkeypatch.setattr(_cache, "_MAX_FILES", 16)
    for number in range(20):
        (tmp_path / f"{number}.kernel").touch()
        os.utime(tmp_path / f"{number}.kernel", (number, number))
    run_with(tmp_path)
    assert len(list(tmp_path.iterdir())) <= 16
    assert not compiles(tmp_path)


def test_a_bound_program_keeps_code_that_the_library_has_dropped(monkeypatch):
    monkeypatch.setattr(library, "_CACHED_KERNELS", 0)
    run_with("")
