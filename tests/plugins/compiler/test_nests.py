"""The form of nests, and the status word."""

import os
import subprocess
import sys

import numpy as np
import pytest

from moorage.errors import InputError
from moorage.plugins import compiler as c
from tests.support import ROOT
from tests.support.models import Builder


def scaled_rows():
    g = Builder()
    x = g.input("x", ("n", "rows", 6))
    return g.model(y=g.Mul(g.Sub(x, g.ReduceMax(x, axes=[1])), g.weight(6)))


def test_new_sizes_change_the_arguments_and_not_the_structure(trial):
    model = trial(scaled_rows())
    programs = [model.run(n=n, rows=rows) for n, rows in [(2, 3), (6, 6), (5, 70)]]
    assert len({tuple(step.data.kernel for step in each.steps) for each in programs}) == 1
    assert len({tuple(step.data.arguments for step in each.steps) for each in programs}) == 3


def test_axes_are_merged_where_every_access_allows(trial):
    g = Builder()
    (step,) = trial(g.model(y=g.Add(g.input("x", (2, 3, 4, 5)), g.weight(4, 5)))).run().steps
    nest = step.data.kernel
    assert step.data.arguments[: nest.rank] == (6, 20)
    bias = [each for each in nest.body if isinstance(each, c.Read)][1]
    assert bias.address == c.Address(strides=((1, None),))


def test_a_digest_is_the_same_in_another_process(trial):
    script = (
        "import moorage\n"
        "from tests.plugins.compiler import conftest, test_nests\n"
        "trial = conftest.Trial(moorage.Runtime(plugins=[]), test_nests.scaled_rows())\n"
        "print(*(step.data.kernel.digest for step in trial.run(n=2, rows=3).steps))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment)
    steps = trial(scaled_rows()).run(n=4, rows=5).steps
    assert printed.decode().split() == [step.data.kernel.digest for step in steps]


def test_no_name_reaches_a_nest(trial):
    g = Builder()
    (step,) = trial(g.model(y=g.Neg(g.input("secret", (3,))))).run().steps
    assert "secret" not in repr(step.data.kernel)


def test_a_bad_index_names_its_node_and_spoils_no_later_run(trial):
    g = Builder()
    good, bad = (g.input(name, (2,), np.int64) for name in ("good", "bad"))
    rows = g.Add(g.Gather(g.weight(5, 3), good), g.Gather(g.weight(4, 3), bad, name="culprit"))
    model = trial(g.model(y=g.Reshape(rows, [6])))
    with pytest.raises(InputError, match=r"Gather node 'culprit'.*out of range"):
        model.network.run({"good": np.array([0, 4]), "bad": np.array([0, 4])})
    assert model.run({"good": np.array([0, 4]), "bad": np.array([-4, 3])}).reads_back
