"""The default check finds nine in ten of the faults that are planted in the C example."""

import pytest

from moorage.testing import check_backend
from tests.support import ROOT
from tests.testing.c_example import SOURCE, c_plugin
from tests.testing.mutants import MUTANTS

MISSED = {
    "an empty loop runs once",
    "offsets have 32 bits",
    "value 0 is taken for none",
    "a long sum drifts",
    "blocks are never freed",
    "it opens another device's blocks",
}


def test_each_mutant_still_changes_the_example():
    assert len(MUTANTS) >= 50
    for file, old, new in MUTANTS.values():
        text = (SOURCE / file).read_text()
        assert old in text
        compile(text.replace(old, new, 1), file, "exec")


def test_few_are_missed():
    assert MUTANTS.keys() >= MISSED
    assert len(MISSED) <= len(MUTANTS) / 10
    told = f"plants {len(MUTANTS)} faults in"
    assert told in (text := (ROOT / "docs" / "checking.md").read_text())
    assert f"finds {len(MUTANTS) - len(MISSED)}." in text


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """It also leaves the kit's cases in this process, for each mutant's child to inherit."""
    with c_plugin(tmp_path_factory.mktemp("sound")) as plugin:
        verdict = check_backend("c", plugin=plugin)
    assert verdict.passed and verdict.complete, str(verdict)


@pytest.mark.full
@pytest.mark.parametrize("fault", MUTANTS)
def test_the_default_check_finds(fault, sound, tmp_path):
    with c_plugin(tmp_path, *MUTANTS[fault]) as plugin:
        verdict = check_backend("c", plugin=plugin, isolate=True, fail_fast=True)
    print(fault, "=>", *(f"{each.check}: {each.failures[0]}" for each in verdict.failures))
    assert verdict.passed == (fault in MISSED)
    assert "cc failed" not in str(verdict)
