"""Compiled kernels are kept on disk and in memory, and no fault of the cache reaches a run."""

import logging
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from moorage.plugins.compiler import CodeCache, _cache
from moorage_cl import _library
from moorage_cl._library import KernelLibrary
from tests.cl.devices import agree, backend_of, cl_runtime
from tests.support import ROOT
from tests.support.models import Builder, single

NEGATE = single("Neg", np.arange(5, dtype=np.float32))


def compilations(folder):
    """How many kernels a new runtime compiles to run a model of one."""
    spy = mock.patch.object(
        KernelLibrary, "_compile", autospec=True, side_effect=KernelLibrary._compile
    )
    with spy as compile_, cl_runtime(cache_dir=folder) as runtime:
        agree(runtime, *NEGATE)
    return compile_.call_count


def test_a_second_runtime_compiles_nothing(tmp_path):
    assert [compilations(tmp_path), compilations(tmp_path)] == [1, 0]


def test_an_empty_option_keeps_no_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MOORAGE_CACHE_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert [compilations(""), compilations("")] == [1, 1]
    assert not list(tmp_path.iterdir())


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    "spoil",
    [
        flip_a_bit,
        lambda file: file.write_bytes(file.read_bytes()[:-1]),
        lambda file: file.write_bytes(b""),
        lambda file: (file.unlink(), os.mkfifo(file)),
    ],
    ids=["flipped", "truncated", "empty", "pipe"],
)
def test_a_damaged_file_is_replaced(spoil, tmp_path):
    compilations(tmp_path)
    (file,) = tmp_path.iterdir()
    spoil(file)
    assert [compilations(tmp_path), compilations(tmp_path)] == [1, 0]


def test_a_folder_in_a_files_place_is_passed_over(tmp_path):
    compilations(tmp_path)
    (file,) = tmp_path.iterdir()
    file.unlink()
    file.mkdir()
    with pytest.warns(UserWarning, match="not kept"):
        assert compilations(tmp_path) == 1


def test_a_binary_that_the_driver_refuses_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setattr(CodeCache, "read", lambda cache, source: b"run_0\nnot a program" * 9)
    assert compilations(tmp_path) == 1


def test_a_folder_that_cannot_be_made_only_costs_time(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="not kept"):
        assert compilations(tmp_path / "file" / "cache") == 1


def test_another_devices_file_is_not_used_even_under_our_name(tmp_path):
    ours, theirs = (CodeCache("cl", device, tmp_path) for device in ("one device", "another"))
    ours.write("source", b"ours")
    (our_file,) = tmp_path.iterdir()
    assert (ours.read("source"), ours.read("other"), theirs.read("source")) == (b"ours", None, None)
    theirs.write("source", b"theirs")
    (their_file,) = set(tmp_path.iterdir()) - {our_file}
    their_file.replace(our_file)
    assert ours.read("source") is None


def test_the_oldest_files_go_when_there_are_too_many(tmp_path, monkeypatch):
    monkeypatch.setattr(_cache, "_MAX_FILES", 3)
    for age, source in enumerate("abcd"):
        cache = CodeCache("cl", "device", tmp_path)
        cache.write(source, b"binary")
        os.utime(_cache._path(tmp_path, cache._key(source)), (age, age))
    assert [source for source in "abcd" if cache.read(source)] == ["c", "d"]


@pytest.mark.full
def test_processes_fill_one_cache_at_once(tmp_path):
    script = "import sys; from tests.cl.test_cache import compilations; compilations(sys.argv[1])"
    command = [sys.executable, "-c", script, tmp_path]
    workers = [subprocess.Popen(command, cwd=ROOT) for _ in range(4)]
    assert [worker.wait() for worker in workers] == [0] * 4
    assert (len(list(tmp_path.iterdir())), compilations(tmp_path)) == (1, 0)


def test_compiling_shows_progress(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "moorage.progress"):
        compilations(tmp_path)
    assert "Compiling OpenCL kernels: 1 of 1" in caplog.messages


def test_programs_are_released_with_the_last_network():
    with cl_runtime() as runtime:
        first, second = (runtime.load(NEGATE[0], backends=["cl"]) for _ in range(2))
        library = backend_of(runtime).linker.library
        first.unload()
        assert len(library) == 1
        second.unload()
        assert len(library) == 0


def test_a_network_outlives_the_eviction_of_its_programs(monkeypatch):
    monkeypatch.setattr(_library, "_MAX_PROGRAMS", 1)
    model, feeds = NEGATE
    with cl_runtime() as runtime:
        network = runtime.load(model, backends=["cl"])
        agree(runtime, *single("Abs", np.float32([-1, 2])))
        assert len(backend_of(runtime).linker.library) == 1
        (negated,) = network.run(feeds).values()
    assert negated.tolist() == [0, -1, -2, -3, -4]


def test_kernels_are_built_together_and_found_one_by_one(tmp_path):
    graph = Builder()
    x = graph.input("x", (5,))
    with (
        cl_runtime(cache_dir=tmp_path) as runtime,
        mock.patch.object(
            KernelLibrary, "_compile", autospec=True, side_effect=KernelLibrary._compile
        ) as spy,
    ):
        agree(runtime, graph.model(graph.Abs(x), graph.Neg(x), graph.Exp(x)))
    assert [len(call.args[1]) for call in spy.call_args_list] == [3]
    assert compilations(tmp_path) == 0
