"""ONNX's node cases pass as often as the manual says, and only those named here may be wrong."""

import re

import pytest

from tests.models.node_suite import cases, tally
from tests.support import ROOT

RANDOM = {
    "test_bernoulli",
    "test_bernoulli_double",
    "test_bernoulli_double_expanded",
    "test_bernoulli_expanded",
    "test_bernoulli_seed",
    "test_bernoulli_seed_expanded",
}
"""They expect the very numbers that one generator drew."""
ROUNDED_AT_EACH_STEP = {"test_attention_4d_causal_fp16", "test_attention_4d_causal_fp16_expanded"}
"""They expect the errors of a softmax that is computed in float16. Two values are 2 ulp away."""
MAY_BE_WRONG = {
    "cpu": RANDOM,
    "cl": RANDOM,
    "reference": RANDOM | ROUNDED_AT_EACH_STEP,
    "cpu,reference": RANDOM,
}


def published():
    """From the manual's table: for each list of backends, the counts that pass and are wrong."""
    section = (ROOT / "docs" / "models.md").read_text().partition("## Conformance")[2]
    rows = re.findall(r"^\| (`.*`) \| ([\d,]+) \| [\d,]+ \| (\d+) \|$", section, re.MULTILINE)
    return {
        ",".join(re.findall(r"`(\w+)`", names)): (int(passed.replace(",", "")), int(wrong))
        for names, passed, wrong in rows
    }


def passes(chosen, runtime, listed):
    counts, faults = tally(chosen, runtime, listed.split(","))
    assert not {name: text for name, text in faults.items() if name not in MAY_BE_WRONG[listed]}
    return counts["passed"]


def test_the_manual_admits_to_each_exception():
    admitted = {listed: wrong for listed, (_, wrong) in published().items()}
    assert admitted == {listed: len(names) for listed, names in MAY_BE_WRONG.items()}


@pytest.mark.full_on_cl
def test_a_sample_is_right_or_refused(runtime, backend):
    """The same few on every run, spread over the alphabet of operators."""
    chosen = cases()[:: len(cases()) // (120 if backend == "cpu" else 15)]
    assert passes(chosen, runtime, backend) > len(chosen) / 2


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_a_tuned_backend_passes_as_many_as_published(runtime, backend):
    assert passes(cases(), runtime, backend) >= published()[backend][0]


@pytest.mark.full
@pytest.mark.parametrize("listed", ["reference", "cpu,reference"])
def test_with_the_reference_as_many_pass_as_published(runtime, listed):
    assert passes(cases(), runtime, listed) >= published()[listed][0]
