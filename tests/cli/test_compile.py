"""`moorage compile`."""

import onnx

import moorage
from tests.compilation.networks import decoder
from tests.support import DIGITS
from tests.support.networks import Case


def test_it_writes_a_file_for_each_target_and_team(cli):
    flags = ("--dim", "batch=1:4", "--target", "neon,auto", "-O", "cpu.threads=1")
    result = cli("compile", DIGITS, "--backend", "cpu", "--output", "d.bin", *flags, "--json").json
    with moorage.Runtime(plugins=["cpu"]) as runtime:
        own = runtime.backends["cpu"].capabilities.extras["target"]
        Case(DIGITS, batch=3).check(runtime.load_compiled("d.bin", strict=True))
    assert result["builds"] == [{"cpu": {"target": each, "threads": 1}} for each in ("neon", own)]


def test_the_file_is_named_after_the_model_and_no_other_command_runs_it(cli):
    flags = ("-b", "cpu", "--dim", "batch=1", "-O", "cpu.threads=1")
    assert "Wrote digits.moorage" in cli("compile", DIGITS, *flags).out
    refused = cli("run", "digits.moorage")
    assert refused.status == 1
    assert "load_compiled" in refused.err


def test_a_backend_that_cannot_store_is_an_error(cli):
    ended = cli("compile", DIGITS, "-b", "reference")
    assert ended.status == 1
    assert "cannot store" in ended.err


def test_state_is_given_as_pairs(cli):
    onnx.save(decoder(), "decoder.onnx")
    flags = ("-b", "cpu", "--dim", "new=1", "--dim", "old=0:4", "-O", "cpu.threads=1")
    assert cli("compile", "decoder.onnx", *flags, "--state", "present=past").status == 0
    with moorage.Runtime(plugins=["cpu"]) as runtime:
        assert list(runtime.load_compiled("decoder.moorage", strict=True).inputs) == ["x"]
    assert "OUTPUT=INPUT" in cli("compile", "decoder.onnx", "--state", "present").err
