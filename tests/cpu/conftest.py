import pytest

import moorage
from moorage_cpu._jit import targets
from tests.support.models import assert_close, oracle, random_feeds

HERE = [target.name for target in targets.supported()]
USUAL = {HERE[0], "avx2" if "avx2" in HERE[1:] else HERE[:2][-1]}
TARGETS = [pytest.param(name, marks=[] if name in USUAL else [pytest.mark.full]) for name in HERE]


@pytest.fixture(scope="session", params=TARGETS)
def runtime(request):
    """One for each instruction set of this machine. Three threads cut work unevenly."""
    options = {"cpu": {"target": request.param, "threads": 3}}
    with moorage.Runtime(plugins=["cpu", "ort_operators"], options=options) as runtime:
        yield runtime


@pytest.fixture(scope="session")
def run(runtime):
    def run(model, feeds, **options):
        with runtime.load(model, backends=["cpu"], options={"cpu": options}) as network:
            return network.run(feeds)

    return run


@pytest.fixture(scope="session")
def agrees(runtime):
    """Checks a model against onnxruntime, and that the named kernel did some of the work."""

    def agrees(model, kernel="", feeds=None, tolerance=2e-5):
        feeds = random_feeds(model) if feeds is None else feeds
        with runtime.load(model, backends=["cpu"]) as network:
            assert_close(network.run(feeds), oracle(model, feeds), tolerance)
            assert any(kernel in step.label for step in network.profile(feeds).steps)

    return agrees
