"""A node case passes or is refused. It never gets a wrong answer."""

import pytest

from tests.models.node_suite import cases, tally

LEAST_PASSED = {"cpu": 900, "cl": 700}


def sample(count):
    """The same few on every run, spread over the alphabet of operators."""
    return cases()[:: len(cases()) // count]


def test_a_sample_is_right_or_refused(runtime, backend):
    chosen = sample(120 if backend == "cpu" else 15)
    counts, faults = tally(chosen, runtime, [backend])
    assert not faults
    assert counts["passed"] > len(chosen) / 2


def test_a_sample_runs_on_the_reference(runtime):
    counts, faults = tally(sample(200), runtime, ["reference"])
    assert counts["passed"] >= 0.95 * counts.total(), faults


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_every_case_is_right_or_refused(runtime, backend):
    counts, faults = tally(cases(), runtime, [backend])
    assert not faults
    assert counts["passed"] >= LEAST_PASSED[backend]


@pytest.mark.full
@pytest.mark.parametrize("backends", [["reference"], ["cpu", "reference"]], ids=",".join)
def test_nearly_every_case_passes_with_the_reference(runtime, backends):
    counts, faults = tally(cases(), runtime, backends)
    assert counts["passed"] >= 0.95 * len(cases()), faults
