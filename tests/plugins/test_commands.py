"""The command line, with one broken package of each kind installed."""

import json

import numpy as np
import pytest

from moorage.cli import main
from tests.support import ROOT
from tests.support.packages import install, install_broken, listing

MODEL = str(ROOT / "framework/moorage/cli/assets/digits.onnx")


@pytest.fixture
def broken(site, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("digit.npy", np.zeros((1, 1, 8, 8), np.float32))
    return install_broken(site)


@pytest.fixture
def moorage(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main(list(arguments))
        return ending.value.code or 0, *capsys.readouterr()

    return run


def test_plugins_explains_each_breakage(broken, moorage):
    listed = {entry["name"]: entry for entry in json.loads(moorage("plugins", "--json")[1])}
    code, text, _ = moorage("plugins")
    assert (code, listed["cpu"]["state"]) == (0, "loaded")
    for name, (distribution, reason) in broken.items():
        assert (listed[name]["state"], listed[name]["distribution"]) == ("failed", distribution)
        assert reason in listed[name]["reason"]
        assert reason in text


@pytest.mark.parametrize(
    "command",
    [
        ["demo"],
        ["backends"],
        ["backends", "--model", MODEL],
        ["run", MODEL, "--backend", "cpu", "--input", "input=digit.npy", "--output", "out.npz"],
        ["bench", MODEL, "--backend", "cpu", "--shape", "input=1x1x8x8", "--seconds", "0.01"],
        ["plan", MODEL, "--shape", "input=1x1x8x8"],
        ["check", "cpu", "--only", "handles,swaps"],
    ],
    ids=lambda command: command[0],
)
def test_every_command_still_works(broken, moorage, command):
    code, out, err = moorage(*command, "--json")
    assert code == 0, err
    assert json.loads(out)


def test_what_a_plugin_prints_on_import_does_not_spoil_a_result(site, moorage):
    install(site, "chatty", "print('Hello!')\n" + listing("[backend('chatty')]"))
    assert "chatty" in [entry["name"] for entry in json.loads(moorage("plugins", "--json")[1])]


@pytest.mark.full
def test_check_exits_with_one_and_names_the_fault(site, moorage):
    wrong = "type('Wrong', (NumPyBackend,), {'id': 'wrong', 'operators': {'Add': np.subtract}})()"
    install(site, "wrong", listing(f"[{wrong}]"))
    code, out, _ = moorage("check", "wrong", "--only", "operators", "--only", "allocators")
    assert code == 1
    assert "a chain of Add: output 'add2' differs from onnx.reference" in out
    assert out.endswith("Backend 'wrong': 1 failed, 1 passed.\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cpuu"], "Did you mean 'cpu'?"),
        (["cpu", "--only", "thread"], "Did you mean 'threads'?"),
        (["cpu", "--only", ","], "Name at least one check"),
        (["cpu", "-O", "cpu.thread=1"], "Did you mean 'threads'?"),
    ],
)
def test_a_mistake_in_check_gets_one_message(moorage, arguments, message):
    code, out, err = moorage("check", *arguments)
    assert (code, out) == (1, "")
    assert message in err


def test_check_reports_a_crash_as_the_failure_of_its_case(site, moorage):
    crash = "lambda a, b, out: __import__('ctypes').string_at(0)"
    backend = f"type('C', (NumPyBackend,), {{'id': 'crashing', 'operators': {{'Add': {crash}}}}})()"
    install(site, "crashing", listing(f"[{backend}]"))
    code, out, _ = moorage("check", "crashing", "--only", "imports,allocators", "--json")
    verdict = json.loads(out)
    assert (code, verdict["passed"], verdict["complete"]) == (1, False, False)
    failures = verdict["results"][0]["failures"]
    assert [each["case"] for each in failures] == ["a chain of Add", "Add, broadcast both ways"]
    assert all("crashed with SIGSEGV" in each["detail"] for each in failures)
    assert verdict["results"][1]["state"] == "passed"


def test_check_takes_a_model_with_its_inputs(moorage, tmp_path):
    np.savez(tmp_path / "inputs.npz", input=np.ones((2, 1, 8, 8), np.float32))
    given = f"{MODEL}={tmp_path / 'inputs.npz'}"
    code, out, _ = moorage("check", "cpu", "--only", "models", "--model", given)
    assert code == 0
    assert "passed   models  model 1, digits.onnx" in out
    assert "INCOMPLETE: These checks did not run" in out
