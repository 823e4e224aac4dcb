"""What a verdict says of crashes, many failures, what was left out, and one's own models."""

import ctypes
import json
import os
import signal

import numpy as np
import pytest

from moorage.errors import FileError, InputError
from moorage.plugins import NumPyBackend
from moorage.testing import CHECKS, check_backend
from tests.support import DIGITS
from tests.support.backends import EvaluatingBackend, HostPlugin
from tests.support.models import Builder
from tests.testing.faulty import Plugin, Sound, adding, subtracts


def crashes(*_, **__):
    ctypes.string_at(0)


def test_a_crash_is_the_failure_of_its_case_and_the_check_goes_on():
    operators = {"Add": np.add, "MatMul": np.matmul, "Softmax": crashes}
    backend = type("Crashing", (Sound,), {"operators": operators})
    verdict = check_backend(
        "suspect", plugin=Plugin(backend), only=["imports", "leaks"], isolate=True
    )
    (failure,) = verdict.results[0].failures
    assert failure.case == "Softmax, over long rows"
    assert "crashed with SIGSEGV" in failure.detail
    assert [result.state for result in verdict.results] == ["failed", "passed"]
    assert verdict.results[0].detail.startswith("1 of 7 cases fail.")


def test_a_handler_of_the_callers_hides_no_crash():
    def traps(*inputs, **attributes):
        signal.raise_signal(signal.SIGFPE)
        return np.add(*inputs)

    plugin = Plugin(type("Trapping", (Sound,), {"operators": {"Add": traps}}))
    before = signal.signal(signal.SIGFPE, signal.SIG_IGN)
    try:
        verdict = check_backend("suspect", plugin=plugin, only=["imports"], isolate=True)
    finally:
        signal.signal(signal.SIGFPE, before)
    assert "crashed with SIGFPE" in str(verdict)


@pytest.mark.parametrize(
    ("method", "ending", "case", "told"),
    [
        ("why_not", crashes, "a residual perceptron", "When offered"),
        ("open", crashes, None, "While the backend was opened: the process crashed"),
        ("bind", lambda *_: os._exit(3), "a chain of Add", "exited with status 3"),
    ],
)
def test_a_crash_outside_a_run_is_named_too(method, ending, case, told):
    plugin = Plugin(type("Crashing", (Sound,), {method: ending}))
    (result,) = check_backend("suspect", plugin=plugin, only=["handles"], isolate=True).results
    assert result.failures[0].case == case
    assert told in result.detail


def test_a_callers_mistake_is_raised_from_an_isolated_check_too():
    with pytest.raises(InputError, match="Did you mean 'suspect'"):
        check_backend("suspekt", plugin=Plugin(), only=["handles"], isolate=True)


class Zeros(EvaluatingBackend):
    def compute(self, node, values):
        return [np.zeros(tensor.dims, tensor.dtype) for tensor in node.outputs]


def test_the_json_lists_every_failure_and_the_text_ten():
    verdict = check_backend("zeros", plugin=HostPlugin(lambda: Zeros("zeros")), only=["imports"])
    (result,) = json.loads(json.dumps(verdict.to_dict()))["results"]
    assert len({failure["case"] for failure in result["failures"]}) > 20
    assert f"and {len(result['failures']) - 10} more" in str(verdict)


def test_fail_fast_stops_at_the_first_failure():
    verdict = check_backend("suspect", plugin=Plugin(adding(subtracts)), fail_fast=True)
    assert [result.state for result in verdict.results] == ["passed", "failed"]
    assert not verdict.complete


@pytest.mark.parametrize(
    ("settings", "gap"),
    [
        ({"only": ["handles"]}, "These checks did not run: allocators, nests"),
        ({"only": CHECKS, "time_limit": 0}, "operators: The time limit left"),
    ],
)
def test_a_check_that_was_cut_short_passes_and_says_that_it_is_incomplete(settings, gap):
    verdict = check_backend("suspect", plugin=Plugin(), **settings)
    assert verdict.passed
    assert (verdict.complete, verdict.to_dict()["complete"]) == (False, False)
    assert f"INCOMPLETE: {gap}" in str(verdict)


def test_so_does_one_in_which_no_operator_ran():
    own = type("Own", (NumPyBackend,), {"id": "suspect", "operators": {"acme.Blur": print}})
    verdict = check_backend("suspect", plugin=Plugin(own), only=["operators"])
    assert verdict.passed
    assert "None of the backend's operators ran." in verdict.gaps


def test_an_authors_own_models_are_shared_with_the_other_backends():
    def wrong_when_wide(a, b, *, out):
        np.add(a, b + (out.shape[-1] == 300), out=out)

    graph = Builder()
    wide = graph.model(y=graph.Tanh(graph.Add(graph.input("x", ("n", 300)), graph.weight(300))))
    models = [wide, (wide, {"x": np.zeros((2, 300), np.float32)})]
    (sound,) = check_backend("suspect", plugin=Plugin(), only=["models"], models=models).results
    assert (sound.state, sound.detail) == ("passed", "model 1: 1 of 2 nodes; model 2: 1 of 2 nodes")
    plugin = Plugin(adding(wrong_when_wide))
    (result,) = check_backend("suspect", plugin=plugin, only=["models"], models=models).results
    assert [failure.case for failure in result.failures] == ["model 1", "model 2"]
    assert "differs from backend 'reference'" in result.detail


@pytest.mark.parametrize(
    ("models", "error", "message"),
    [
        (["absent.onnx"], FileError, "no model file 'absent.onnx'"),
        (str(DIGITS), InputError, "`models` is a list"),
        ([(DIGITS, [1])], InputError, "inputs of model 1 are a dict"),
    ],
)
def test_a_mistake_in_the_models_is_no_failure_of_the_backend(models, error, message):
    with pytest.raises(error, match=message):
        check_backend("suspect", plugin=Plugin(), models=models)
