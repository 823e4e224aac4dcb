"""Random small graphs agree with onnxruntime."""

import pytest

from tests.models.random_graphs import draw
from tests.support.models import assert_close, oracle

QUICK = {"reference": 60, "cpu": 40, "cl": 6}
THOROUGH = {"cpu": 1000, "cl": 150}


def check(runtime, backend, seeds):
    for seed in seeds:
        model, feeds = draw(seed)
        try:
            with runtime.load(model, backends=[backend]) as network:
                assert_close(network.run(feeds), oracle(model, feeds))
        except Exception as error:
            error.add_note(f"The graph is tests.models.random_graphs.draw({seed}).")
            raise


def test_some_graphs(runtime, backend):
    check(runtime, backend, range(QUICK[backend]))


@pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning")
def test_some_graphs_on_the_reference(runtime):
    check(runtime, "reference", range(QUICK["reference"]))


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_many_graphs(runtime, backend):
    check(runtime, backend, range(QUICK[backend], THOROUGH[backend]))
