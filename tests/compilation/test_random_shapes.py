"""A network with open sizes gives, for every shape, what a load with that shape fixed gives."""

import pytest

from tests.compilation.shape_streams import Stream, with_settings_fed
from tests.models import random_graphs
from tests.support import operator_cases
from tests.support.models import oracle

QUICK = {"cpu": 12, "cl": 2}
THOROUGH = {"cpu": 300, "cl": 30}


def check_graphs(runtime, backend, seeds):
    ran = 0
    for seed in seeds:
        try:
            ran += Stream(runtime, backend, *random_graphs.draw(seed), seed).check(6)
        except Exception as error:
            error.add_note(f"The graph is tests.models.random_graphs.draw({seed}).")
            raise
    assert ran > 2 * len(seeds)


def check_operator(runtime, op, seeds):
    for seed in seeds:
        model, feeds = operator_cases.draw(op, seed)
        if op == "TopK" and not next(iter(oracle(model, feeds).values())).size:
            continue  # onnx's own inference refuses k = 0 when a size is open
        if seed % 2:
            model, feeds = with_settings_fed(model, feeds)
        assert Stream(runtime, "cpu", model, feeds, seed).check(4)


def test_some_graphs(runtime, backend):
    check_graphs(runtime, backend, range(QUICK[backend]))


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_many_graphs(runtime, backend):
    check_graphs(runtime, backend, range(QUICK[backend], THOROUGH[backend]))


@pytest.mark.parametrize("op", ["Concat", "Expand", "MaxPool", "Pad", "Reshape", "Resize", "Slice"])
def test_the_operators_that_work_on_sizes(runtime, op):
    check_operator(runtime, op, range(2))


@pytest.mark.full
@pytest.mark.parametrize("op", operator_cases.CASES)
def test_every_operator(runtime, op):
    check_operator(runtime, op, range(6))
