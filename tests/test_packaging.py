"""Moorage works when it is installed outside the checkout, by whichever route."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile

import pytest

from tests.support import ROOT, require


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


def demo(site, **environment):
    """With -S, Python reads no .pth file, and so cannot find the checkout."""
    path = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    script = f"import moorage.cli; assert moorage.cli.__file__.startswith({str(site)!r})\n"
    script += "moorage.cli.main(['demo', '--json'])"
    environment = os.environ | {"PYTHONPATH": path} | environment
    result = json.loads(call(sys.executable, "-S", "-c", script, cwd=site, env=environment))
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
def test_the_demo_runs_from_an_installed_copy(built, site, route):
    if route == "git":
        require(shutil.which("git") and (ROOT / ".git").exists(), "a git checkout")
    install(built.get(route) or f"git+{ROOT.as_uri()}", site)
    labels, backends = demo(site)
    assert backends["cpu"]["digits"] == backends["reference"]["digits"]
    assert sum(map(int.__eq__, backends["cpu"]["digits"], labels)) >= 0.9 * len(labels)


def test_the_demo_needs_no_home_driver_or_compiler(built, site):
    install(built["wheel"], site)
    nothing = {"PATH": str(site / "empty"), "OCL_ICD_VENDORS": str(site / "empty")}
    unwritable = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "MOORAGE_CACHE_DIR"), "/proc/none")
    _, backends = demo(site, **nothing, **unwritable)
    assert backends["cpu"]["digits"] == backends["reference"]["digits"]
    assert "install" in backends["cl"]["reason"].lower()
