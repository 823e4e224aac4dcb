"""One file holds builds for several processors, and a load takes the best that fits."""

import shutil
import subprocess

import pytest

import moorage
from moorage.errors import RecompileWarning, UnsupportedError
from moorage.runtime.stored import CompiledFile
from moorage_cpu._jit import targets
from tests.storage import kinds
from tests.storage.files import index_of
from tests.support import ROOT, require
from tests.support.models import Builder
from tests.support.networks import Case, mlp

FOREIGN = next(each.name for each in targets.TARGETS if each not in targets.supported())


def cpu(**options):
    return moorage.Runtime(plugins=["cpu"], options={"cpu": options})


def chosen(runtime, file):
    build = CompiledFile(file, runtime._backends, strict=True).best_build()
    return tuple(build._entry["machines"]["cpu"].values())


def test_the_best_instruction_set_that_is_allowed_is_taken(runtime, file):
    names = [target.name for target in targets.supported()]
    options = {"cpu": {"target": [FOREIGN, *reversed(names)], "threads": 1}}
    runtime.compile(mlp().model, file, backends=["cpu"], options=options)
    for name in names:
        with cpu(target=name) as other:
            assert chosen(other, file) == (name, 1)
            mlp().check(other.load_compiled(file, strict=True))


def test_builds_share_equal_weights(runtime, file):
    runtime.compile(mlp().model, file, backends=["cpu"], options={"cpu": {"threads": [1, 3]}})
    first, second = index_of(file)["builds"]
    assert first["weights"] == second["weights"]


def test_the_smallest_team_that_uses_every_thread_is_taken(runtime, file):
    graph = Builder()
    x = graph.input("x", (1, 32, 40, 40))
    case = Case(graph.model(y=graph.Relu(graph.Conv(x, graph.weight(32, 32, 3, 3)))))
    runtime.compile(case.model, file, backends=["cpu"], options={"cpu": {"threads": [4, 16]}})
    for threads, team in ((1, 4), (4, 4), (5, 16), (17, 16)):
        with cpu(threads=threads) as other:
            assert chosen(other, file)[1] == team
            case.check(other.load_compiled(file, strict=True))


def test_a_file_for_another_processor_is_compiled_again(runtime, file):
    options = {"cpu": {"target": FOREIGN, "threads": 1}}
    runtime.compile(mlp().model, file, backends=["cpu"], options=options)
    with pytest.raises(UnsupportedError, match=f"code for {FOREIGN}.*strict=True"):
        runtime.load_compiled(file, strict=True)
    with pytest.warns(RecompileWarning, match=f"code for {FOREIGN}") as caught:
        mlp().check(runtime.load_compiled(file))
    assert caught[0].filename == __file__


@pytest.mark.full
@pytest.mark.parametrize("target", ["neon", "neon-dot"])
def test_files_compiled_here_for_arm_run_under_qemu(runtime, tmp_path, target):
    require(shutil.which("qemu-aarch64"), "qemu-user")
    options = {"cpu": {"target": ["avx2", target], "threads": 2}}
    expected = kinds.write_all(runtime, tmp_path, ["cpu"], options)
    script = f"import platform; assert platform.machine() == 'aarch64'\n{kinds.RUN_ALL}"
    subprocess.run([ROOT / "scripts/test-aarch64", "--python", "-c", script, tmp_path], check=True)
    kinds.check_all(expected, tolerance=1e-4)
