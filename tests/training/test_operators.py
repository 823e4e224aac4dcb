"""The private operators are open to any model file, and the manual lists the gradients."""

import random
import re

import numpy as np
import pytest

from moorage import MoorageError
from moorage.graph.operators import members, training
from moorage.graph.values import PRIVATE_DOMAIN
from moorage.training._rules import RULES, SPELT_OUT
from tests.support import ROOT
from tests.support.generator import generator_plugin
from tests.support.models import Builder, random_feeds

OPERATORS = [each for each in members(training) if each not in training.TABLE]


def arbitrary_node(operator, chance):
    g, rank = Builder(), chance.choice([1, 3, 3, 3, 3, 4])

    def numbers(count, choices=(1, 1, 1, 1, 2, 2, 2, 0, -1)):
        return [chance.choice(choices) for _ in range(max(count, 1))]

    inputs = [
        g.input(
            f"x{place}",
            numbers(rank, (1, 1, 1, 2, 2, 0)),
            np.uint8 if each.variable == "I" else "f",
        )
        for place, each in enumerate(operator.parameters)
    ]
    spatial = {name: numbers(rank - 2) for name in ("kernel_shape", "strides", "dilations")}
    others = {"shape": numbers(rank), "phases": numbers(1, (0, 0, 1, -1)), "group": numbers(1)[0]}
    return g.model(g.node(operator.name, *inputs, domain=PRIVATE_DOMAIN, **spatial, **others))


@pytest.mark.parametrize("operator", OPERATORS, ids=lambda each: each.name)
def test_an_arbitrary_node_is_refused_or_stays_inside_its_tensors(runtime, operator):
    """NumPy raises an IndexError for a stray access, which the runtime would report."""
    runtime.register(generator_plugin(), "numpy")
    for seed in range(60):
        model = arbitrary_node(operator, random.Random(seed))
        try:
            with runtime.load(model, backends=["numpy"]) as network:
                network.run(random_feeds(model))
        except MoorageError as error:
            assert isinstance(error, ValueError | NotImplementedError), (seed, error)


def test_the_manual_lists_exactly_the_operators_with_gradients():
    page = (ROOT / "docs" / "training.md").read_text()
    rows = page.partition("| Family | Operators |\n|---|---|\n")[2].partition("\n\n")[0]
    listed = {op for row in rows.splitlines() for op in re.findall(r"[A-Z]\w+", row.split("|")[2])}
    assert listed == {*RULES, *SPELT_OUT}
