"""Runs: in threads, interrupted, warm and profiled."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pyopencl as cl
import pytest

from moorage_cl import _driver, _queues
from tests.cl.cases import case, product
from tests.cl.devices import backend_of, cl_runtime
from tests.runtime.test_interrupts import traced
from tests.support.models import assert_close, oracle, random_feeds


@pytest.fixture(scope="module")
def runtime():
    with cl_runtime() as runtime:
        yield runtime


def test_arenas_run_at_once_and_keep_their_results_apart(runtime):
    model, _ = case("residual 3x3")
    network = runtime.load(model, backends=["cl"], concurrency=4)
    feeds = [random_feeds(model, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(network.run, feeds * 10))
    for result, expected in zip(results, [oracle(model, feed) for feed in feeds] * 10, strict=True):
        assert_close(result, expected)


def test_a_warm_run_makes_no_kernel_and_sets_no_argument(runtime):
    model, feeds = case("residual 3x3")
    network = runtime.load(model, backends=["cl"])
    network.run(feeds)
    with (
        mock.patch.object(_driver, "_api", side_effect=AssertionError),
        mock.patch.object(_driver.Kernel, "resize", side_effect=AssertionError),
    ):
        assert_close(network.run(feeds), oracle(model, feeds))


def test_an_interrupted_run_returns_only_when_its_kernels_have_ended(runtime):
    model, events = product((512, 512), (512, 512)), []
    network, feeds = runtime.load(model, backends=["cl"]), random_feeds(model)

    def interrupted(queue, kernels):
        events.extend(kernel.timed(queue) for kernel in kernels * 5)
        raise KeyboardInterrupt

    with mock.patch.object(_queues, "launch_all", interrupted), pytest.raises(KeyboardInterrupt):
        network.run(feeds)
    assert events[-1].command_execution_status == cl.command_execution_status.COMPLETE
    assert_close(network.run(feeds), oracle(model, feeds))


def test_a_profile_has_the_devices_time_for_each_step(runtime):
    model, feeds = case("residual 3x3")
    profile = runtime.load(model, backends=["cl"]).profile(feeds)
    assert sum("product" in step.label for step in profile.steps) == 2
    assert all(0 < step.seconds < 60 for step in profile.steps)


def test_an_interrupt_at_any_line_of_a_queue_leaves_it_idle_and_free(runtime):
    model, events = product((256, 256), (256, 256)), []
    network, feeds = runtime.load(model, backends=["cl"]), random_feeds(model)
    queues = backend_of(runtime).linker.queues

    def launch(queue, kernels):
        events.extend(kernel.timed(queue) for kernel in kernels * 3)

    def run(turn):
        lines = itertools.count()

        def at_line(line):
            if line[0].co_filename == _queues.__file__ and next(lines) == turn:
                raise KeyboardInterrupt

        try:
            traced(lambda: network.run(feeds), at_line)
        except KeyboardInterrupt:
            return False
        return True

    with mock.patch.object(_queues, "launch_all", launch):
        for turn in itertools.count():
            finished = run(turn)
            assert not any(event.command_execution_status for event in events)
            assert not queues._borrowers
            if finished:
                break
    assert turn > 10
