"""The example plugins, built and installed with pip as their users would."""

import importlib.util
import json
import re
import shlex
import shutil
import site
import subprocess
import venv

import numpy as np
import pytest

import moorage
from tests.support import ROOT, require
from tests.support.backends import example_plugin
from tests.support.docs import blocks
from tests.support.models import assert_close, oracle, random_feeds

EXAMPLES = ROOT / "examples"
MODEL = ROOT / "framework/moorage/cli/assets/digits.onnx"

SESSION = """
import json, subprocess, sys
import numpy as np
import moorage

model, feeds, wheel = sys.argv[1:]

def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "-q", *arguments], check=True, stdout=sys.stderr)

def split(runtime, backend):
    network = runtime.load(model, backends=[backend, "cpu"])
    outputs = {name: x.tolist() for name, x in network.run(dict(np.load(feeds))).items()}
    used = sorted({placed.backend for placed in network.report().placement} - {None})
    network.unload()
    return {"used": used, "outputs": outputs}

with moorage.Runtime(options={"onnxruntime": {"leave": "Relu"}}) as runtime:
    seen = {"at first": list(runtime.plugins), "onnxruntime": split(runtime, "onnxruntime")}
    pip("install", "--no-index", wheel)
    seen |= {"discovered": runtime.discover(), "dinghy": split(runtime, "dinghy")}
    pip("uninstall", "--yes", "moorage-dinghy", "moorage-onnxruntime")
    runtime.discover()
    seen["at last"] = list(runtime.plugins)
print(json.dumps(seen))
"""


@pytest.fixture
def python(tmp_path, monkeypatch):
    """Runs Python in a new environment that borrows this one's packages, so needs no network."""
    for tool in ("pip", "hatchling"):
        require(importlib.util.find_spec(tool), tool)
    monkeypatch.delenv("MOORAGE_PLUGINS", raising=False)
    monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    borrowed = (f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
    (packages / "borrowed.pth").write_text("".join(borrowed))

    def run(*arguments):
        command = [tmp_path / "env/bin/python", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_both_examples_install_share_a_model_with_the_cpu_and_uninstall(python, tmp_path):
    sources = (EXAMPLES / "plugin", EXAMPLES / "plugin-onnxruntime")
    python("-m", "pip", "wheel", "--no-index", "--no-deps", "--no-build-isolation", *sources)
    dinghy, onnxruntime = sorted(tmp_path.glob("*.whl"))
    python("-m", "pip", "install", "--no-index", onnxruntime)
    feeds = random_feeds(MODEL, batch=3)
    np.savez(tmp_path / "feeds.npz", **feeds)

    seen = json.loads(python("-c", SESSION, MODEL, "feeds.npz", dinghy))

    assert "onnxruntime" in seen["at first"]
    assert "dinghy" not in seen["at first"]
    assert seen["discovered"] == ["dinghy"]
    for backend in ("dinghy", "onnxruntime"):
        assert seen[backend]["used"] == ["cpu", backend]
        outputs = {name: np.float32(x) for name, x in seen[backend]["outputs"].items()}
        assert_close(outputs, oracle(MODEL, feeds))
    afresh = python("-c", "import moorage; print(*moorage.Runtime().plugins)").split()
    assert not {"dinghy", "onnxruntime"} & {*seen["at last"], *afresh}
    assert "cpu" in afresh


def test_the_tutorial_shows_the_first_example_whole_and_it_is_under_fifty_lines():
    tutorial = (ROOT / "docs/backends.md").read_text()
    source = (EXAMPLES / "plugin/moorage_dinghy.py").read_text()
    assert len(source.splitlines()) < 50
    assert source in tutorial
    assert (EXAMPLES / "plugin/pyproject.toml").read_text() in tutorial


def test_the_operator_example_installs_and_passes_its_check(python):
    offline = ("--no-index", "--no-deps", "--no-build-isolation")
    python("-m", "pip", "install", *offline, EXAMPLES / "plugin-operator")
    verdict = json.loads(python("-m", "moorage", "check", "snake", "--json"))
    assert [(r["check"], r["state"]) for r in verdict["results"]] == [
        ("com.example.Snake", "passed")
    ]


def test_the_operator_tutorial_shows_its_example_whole():
    source = (EXAMPLES / "plugin-operator/moorage_snake.py").read_text()
    assert source in (ROOT / "docs/custom-operators.md").read_text()


TUTORIALS = {"generating-code.md": "plugin-c", "memory-plugins.md": "plugin-memory"}


def files_of(page):
    """Each block of a tutorial that follows the name of a file."""
    text = (ROOT / "docs" / page).read_text()
    return dict(re.findall(r"`([\w/]+\.\w+)`:\n\n```\w+\n(.*?)^```$", text, re.M | re.S))


@pytest.mark.parametrize("page", TUTORIALS)
def test_a_tutorial_shows_its_example_whole(page):
    folder = EXAMPLES / TUTORIALS[page]
    paths = [*folder.rglob("*.py"), folder / "pyproject.toml"]
    assert files_of(page) == {str(path.relative_to(folder)): path.read_text() for path in paths}


@pytest.mark.parametrize("page", TUTORIALS)
def test_a_tutorial_works_as_typed_from_an_empty_folder(python, tmp_path, page):
    require(shutil.which("cc"), "a C compiler")
    for name, text in files_of(page).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    said = ""
    for line in blocks(ROOT / "docs" / page, "console")[0].splitlines():
        command, *arguments = shlex.split(line.removeprefix("$ "))
        offline = ["--no-index", "--no-deps", "--no-build-isolation"] * (command == "pip")
        said += python(*(() if command == "python" else ("-m", command)), *arguments, *offline)
    assert re.search(r"Backend '\w+': [34] passed\.", said), said
    assert page != "memory-plugins.md" or "from SlabAllocator, through WipingManager" in said


def test_the_memory_example_wipes_each_arena_and_reuses_the_slab():
    plugin = example_plugin("plugin-memory/moorage_slab.py")
    slab, feeds = plugin.SlabAllocator(1 << 20), random_feeds(MODEL, batch=3)
    with moorage.Runtime(plugins=["cpu"]) as runtime:
        runtime.register(plugin, "slab")
        runtime.set_allocator("cpu", slab)
        network = runtime.load(MODEL, backends=["cpu"])
        assert_close(network.run(feeds), oracle(MODEL, feeds))
        start, end = max(slab.taken.values())
        assert any(slab.slab[start:end])
        network.release_memory()
        assert not any(slab.slab[start:end])
        network.run(feeds)
        assert max(slab.taken.values())[0] == start
        with pytest.raises(MemoryError, match="no gap"):
            network.run(random_feeds(MODEL, batch=5000))
