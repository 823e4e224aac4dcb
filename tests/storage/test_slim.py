"""A compiled file runs where only Moorage, NumPy and pluggy are installed."""

import importlib.metadata
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import models
from tests.compilation.networks import encoder
from tests.storage import kinds
from tests.storage.files import ONE_BUILD, of_another_release, rewrite
from tests.support.models import assert_close, session
from tests.support.networks import Case, mlp

RUN = """
import json, sys, numpy as np, moorage
from moorage.memory import MemfdAllocator

runtime = moorage.Runtime()
network = runtime.load_compiled("model.moorage", strict=True)
given, results = np.load("feeds.npz"), {}
for case in dict.fromkeys(key.partition(" ")[0] for key in given):
    outputs = network.run({name: given[f"{case} {name}"] for name in network.inputs})
    results |= {f"{case} {name}": value for name, value in outputs.items()}
modules = sorted(sys.modules)
runtime.set_allocator("cpu", MemfdAllocator())
network.bind({name: given[f"{case} {name}"] for name in network.inputs}).run()
np.savez("results.npz", **results)
plugins = {each.state for each in runtime.plugins.values()}
print(json.dumps([modules, list(plugins), network.report().delayed_runs]))
"""
REFUSED = """
import moorage
runtime = moorage.Runtime()
for call in (runtime.load_compiled, runtime.load, lambda path: runtime.compile(path, "other")):
    try:
        call("model.moorage")
    except moorage.errors.UnsupportedError as error:
        print(error)
"""
SLOW_TO_IMPORT = (
    "hashlib",
    "importlib.metadata",
    "moorage.compilation.specialise",
    "moorage.graph.formula",
    "moorage.graph.operators",
    "moorage.memory._adaptors",
    "moorage.planning",
    "moorage.plugins.compiler._nest",
    "moorage.runtime.report",
    "moorage_cl._dispatch",
    "moorage_cpu._jit.builder",
    "moorage_cpu._reference.operators",
)
"""Each takes several milliseconds. Import one of them in the function that needs it."""


@pytest.fixture
def slim(tmp_path):
    """Runs a script in such an install, with no home, cache or other program."""
    (site := tmp_path / "site").mkdir()
    ours = importlib.metadata.distribution("moorage")
    plugins = {entry.module.partition(".")[0] for entry in ours.entry_points}
    for package in ("numpy", "pluggy", *plugins):
        folder = Path(importlib.util.find_spec(package).origin).parent
        (site / package).symlink_to(folder)
        (site / f"{package}.libs").symlink_to(f"{folder}.libs")
    (site / ours._path.name).symlink_to(ours._path)

    def run(script):
        ended = subprocess.run(
            [sys.executable, "-S", "-W", "error", "-c", script, tmp_path],
            cwd=tmp_path,
            env={"PYTHONPATH": str(site), "HOME": "/proc/none", "PYTHONDONTWRITEBYTECODE": "1"},
            capture_output=True,
            text=True,
        )
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    return run


def check_all(slim, folder, feeds, expected):
    np.savez(folder / "feeds.npz", **_flat(feeds))
    modules, states, delayed_runs = json.loads(slim(RUN))
    assert (states, delayed_runs) == (["loaded"], 0)
    assert [name for name in SLOW_TO_IMPORT if name in modules] == []
    assert_close(dict(np.load(folder / "results.npz")), _flat(expected))


def _flat(cases):
    return {f"{n} {name}": value for n, case in enumerate(cases) for name, value in case.items()}


def test_every_length_of_a_range_runs(runtime, slim, file):
    dims = {"batch": 1, "length": (1, 40)}
    runtime.compile(encoder(), file, backends=["cpu"], dims=dims, options=ONE_BUILD)
    cases = [Case(encoder(), length=length) for length in range(1, 41)]
    check_all(slim, file.parent, [c.feeds for c in cases], [c.expected for c in cases])


@pytest.mark.full
@pytest.mark.hub
def test_minilm_runs_every_length_of_its_range(runtime, slim, file):
    dims = {"batch_size": (1, 2), "sequence_length": (1, 128)}
    runtime.compile(path := models.path("minilm"), file, backends=["cpu"], dims=dims)
    feeds, peer = [models.sentences(1 + n % 2, n) for n in range(1, 129)], session(path)
    expected = [{"last_hidden_state": peer.run(None, each)[0]} for each in feeds]
    check_all(slim, file.parent, feeds, expected)


def test_state_loops_counts_narrow_types_and_other_formats_run(runtime, slim, tmp_path):
    expected = kinds.write_all(runtime, tmp_path, ["cpu"], ONE_BUILD)
    slim(kinds.RUN_ALL)
    kinds.check_all(expected)


def test_whatever_needs_the_compilers_names_what_to_install(runtime, slim, file):
    runtime.compile(mlp().model, file, backends=["cpu"], options=ONE_BUILD)
    rewrite(file, of_another_release)
    errors = slim(REFUSED).splitlines()
    assert "another version of Moorage" in errors[0]
    assert ["pip install onnx llvmlite numba" in error for error in errors] == [True] * 3
