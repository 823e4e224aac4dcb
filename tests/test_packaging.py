"""Moorage works when it is installed outside the checkout, by whichever route."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile

import numpy as np
import pytest

from tests.support import ROOT, require
from tests.tflite_format.files import File

TFLITE_AND_COMPILED = """
import numpy as np

with moorage.Runtime() as runtime:
    runtime.compile("relu.tflite", "relu.moorage", backends=["cpu"])
    for network in runtime.load("relu.tflite"), runtime.load_compiled("relu.moorage", strict=True):
        print(*network.run({"t0": np.float32([-1, 2, -3, 4])}).values())
"""


def call(*command, **settings):
    ended = subprocess.run(list(map(str, command)), capture_output=True, text=True, **settings)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "hatchling", "build", "--directory", folder, cwd=ROOT)
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz"))}


@pytest.fixture
def site(tmp_path):
    return tmp_path / "site"


def install(source, site):
    offline = ("--no-deps", "--no-index", "--no-build-isolation")
    call(sys.executable, "-m", "pip", "install", *offline, "--target", site, source)


def python(site, code, **environment):
    """With -S, Python reads no .pth file, and so cannot find the checkout."""
    path = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    script = f"import moorage; assert moorage.__file__.startswith({str(site)!r})\n{code}"
    environment = os.environ | {"PYTHONPATH": path} | environment
    return call(sys.executable, "-S", "-c", script, cwd=site, env=environment)


def demo(site, **environment):
    code = "import moorage.cli; moorage.cli.main(['demo', '--json'])"
    result = json.loads(python(site, code, **environment))
    return result["labels"], {each["backend"]: each for each in result["backends"]}


def test_the_archives_hold_the_product_and_nothing_stray(built):
    names = zipfile.ZipFile(built["wheel"]).namelist()
    tops = {name.split("/")[0] for name in names if ".dist-info" not in name}
    assert tops == {
        "moorage",
        "moorage_cpu",
        "moorage_cl",
        "moorage_ort_operators",
        "moorage_tflite_format",
    }
    assert {f"{top}/py.typed" for top in tops} <= set(names)
    with tarfile.open(built["sdist"]) as archive:
        assert sum(member.size for member in archive) < 5 << 20


@pytest.mark.parametrize(
    "route",
    ["wheel", *(pytest.param(route, marks=pytest.mark.full) for route in ("sdist", "git"))],
)
def test_each_kind_of_file_runs_from_an_installed_copy(built, site, route):
    if route == "git":
        require(shutil.which("git") and (ROOT / ".git").exists(), "a git checkout")
    install(built.get(route) or f"git+{ROOT.as_uri()}", site)
    labels, backends = demo(site)
    assert backends["cpu"]["digits"] == backends["reference"]["digits"]
    assert sum(map(int.__eq__, backends["cpu"]["digits"], labels)) >= 0.9 * len(labels)

    file = File()
    relu = file.op("RELU", file.feed(np.zeros(4, np.float32)))
    (site / "relu.tflite").write_bytes(file.give(relu).content())
    assert python(site, TFLITE_AND_COMPILED).splitlines() == ["[0. 2. 0. 4.]"] * 2


def test_the_demo_needs_no_home_driver_or_compiler(built, site):
    install(built["wheel"], site)
    nothing = {"PATH": str(site / "empty"), "OCL_ICD_VENDORS": str(site / "empty")}
    unwritable = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "MOORAGE_CACHE_DIR"), "/proc/none")
    _, backends = demo(site, **nothing, **unwritable)
    assert backends["cpu"]["digits"] == backends["reference"]["digits"]
    assert "install" in backends["cl"]["reason"].lower()
