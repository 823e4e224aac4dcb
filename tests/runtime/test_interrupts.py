"""Ctrl-C may strike at any point of a run, and must leave nothing held."""

import itertools
import sys

import pytest

from tests.support.networks import mlp


def interrupted(action, point):
    """Raise at the n-th place where Python looks for signals. False if there are not so many."""
    points = itertools.count()

    def strike(frame, event, argument):
        ours = "moorage" in frame.f_globals["__name__"]
        if ours and event in ("call", "c_return") and next(points) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(strike)
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("kind", ["run", "run on a handle", "binding", "submit", "release"])
def test_an_interrupt_anywhere_leaves_the_network_and_its_tensors_free(runtime, kind):
    case = mlp()
    network = runtime.load(case.model, backends=["cpu"])
    x = runtime.import_tensor("cpu", case.feeds["x"])
    binding = network.bind({"x": x})
    action = {
        "run": lambda: network.run(case.feeds),
        "run on a handle": lambda: network.run({"x": x}),
        "binding": binding.run,
        "submit": binding.submit,
        "release": network.release_memory,
    }[kind]
    for point in itertools.count():
        case.check(network)
        if not interrupted(action, point):
            break
        network.submit(case.feeds).result(60)
        case.check_binding(binding)
        with x.map():
            pass
    assert point > 10
