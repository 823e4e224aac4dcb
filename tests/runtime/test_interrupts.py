"""Ctrl-C may strike at any point of a run or a change, and must leave nothing held."""

import contextlib
import gc
import itertools
import sys
from functools import partial

import pytest

from moorage.errors import StateError
from tests.support.networks import Audited, mlp

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def interrupted(action, point, within="moorage"):
    """Raise at the n-th place where Python looks for signals. False if there are not so many."""
    points = itertools.count()

    def strike(frame, event, argument):
        ours = frame.f_globals.get("__name__", "").startswith(within)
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


@pytest.mark.parametrize("change", ["swap", "unload"])
def test_an_interrupted_change_happens_whole_or_not_at_all(runtime, change):
    case, allocators = mlp(), []
    for point in itertools.count():
        allocators += (old := Audited(), new := Audited())
        runtime.set_allocator("cpu", old)
        networks = [runtime.load(case.model, backends=["cpu"]) for _ in range(2)]
        swap = partial(runtime.set_allocator, "cpu", new)
        action = swap if change == "swap" else networks[0].unload
        struck = interrupted(action, point, within="moorage.runtime.changes")
        assert (
            len({network._executor.memory.supplies["cpu"] for network in runtime._fleet.networks})
            == 1
        )
        for network in networks:
            with (
                contextlib.suppress(StateError) if change == "unload" else contextlib.nullcontext()
            ):
                case.check(network)
            network.unload()
        if not struck:
            break
    del networks, network, action
    gc.collect()
    for allocator in allocators:
        allocator.assert_empty()
