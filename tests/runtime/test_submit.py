import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from moorage.errors import StateError
from moorage.runtime.queue import MAX_WAITING
from tests.support import ROOT
from tests.support.models import assert_close
from tests.support.networks import Audited, Gate, mlp, until


def test_futures_carry_the_results(runtime, backend):
    case = mlp()
    network = runtime.load(case.model, backends=[backend], concurrency=2)
    futures = [network.submit(case.feeds) for _ in range(200)]
    binding = network.bind(case.feeds)
    assert binding.submit().result() is None
    assert_close(np.asarray(binding.outputs["y"]), case.expected["y"])
    for future in futures:
        assert_close(future.result(), case.expected)


def test_only_queued_work_can_be_cancelled_and_unload_waits_for_the_rest(runtime, host):
    network, gate = runtime.load(mlp().model, backends=["host"]), Gate(host.backend)
    binding = network.bind(mlp().feeds)
    running, cancelled, queued = (
        network.submit(mlp().feeds),
        binding.submit(),
        network.submit(mlp().feeds),
    )
    gate.wait_for(1)
    with pytest.raises(StateError, match="while a run uses it"):
        binding.outputs["y"].map()
    assert (running.cancel(), cancelled.cancel()) == (False, True)
    binding.outputs["y"].map()
    with ThreadPoolExecutor(1) as pool:
        unloading = pool.submit(network.unload)
        until(lambda: network._executor.queue._closed)
        assert not unloading.done()
        gate.opened.set()
    for future in (running, queued):
        assert_close(future.result(0), mlp().expected)


def test_a_full_queue_blocks_until_there_is_room(runtime, host):
    network, gate = runtime.load(mlp().model, backends=["host"]), Gate(host.backend)
    for _ in range(MAX_WAITING):
        network.submit(mlp().feeds)
    with ThreadPoolExecutor(1) as pool:
        blocked = pool.submit(network.submit, mlp().feeds)
        with pytest.raises(TimeoutError):
            blocked.result(0.05)
        gate.opened.set()
    assert_close(blocked.result().result(), mlp().expected)


def test_a_run_waits_for_an_arena_when_none_is_free(runtime, host):
    network = runtime.load(mlp().model, backends=["host"], concurrency=2)
    gate = Gate(host.backend)
    with ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(mlp().check, network) for _ in range(3)]
        until(lambda: network._executor.group._queue and gate.inside >= 2)
        assert gate.inside == 2
        gate.opened.set()
    assert [run.result() for run in runs] == [None] * 3


def test_a_released_input_stays_until_its_run_has_ended(runtime, host):
    network, gate = runtime.load(mlp().model, backends=["host"]), Gate(host.backend)
    runtime.set_allocator("host", allocator := Audited())
    x = runtime.import_tensor("host", mlp().feeds["x"], copy=True)
    runtime.set_allocator("host", None)
    binding = network.bind({"x": x})
    future = binding.submit()
    gate.wait_for(1)
    x.release()
    assert allocator.live
    gate.opened.set()
    future.result()
    allocator.assert_empty()
    assert_close(np.asarray(binding.outputs["y"]), mlp().expected["y"])
    with pytest.raises(StateError, match="released"):
        binding.run()


@pytest.mark.parametrize("change", ["swap", "unload"])
def test_a_change_from_a_callback_is_an_error_and_not_a_deadlock(runtime, host, change):
    network, gate, errors = runtime.load(mlp().model, backends=["host"]), Gate(host.backend), []

    def callback(future):
        try:
            network.unload() if change == "unload" else runtime.set_allocator("host", None)
        except StateError as error:
            errors.append(str(error))

    network.submit(mlp().feeds).add_done_callback(callback)
    gate.opened.set()
    until(lambda: errors)
    assert "from a callback" in errors[0]
    mlp().check(network)


@contextmanager
def interrupted_when(condition):
    def interrupt():
        until(condition)
        threading.Event().wait(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    thread = threading.Thread(target=interrupt)
    with pytest.raises(KeyboardInterrupt):
        thread.start()
        yield
    thread.join()


@pytest.mark.parametrize("wait", ["run", "swap", "release", "unload"])
def test_an_interrupted_wait_leaves_everything_as_it_was(runtime, backend, wait):
    runtime.set_allocator(backend, old := Audited())
    network, new = runtime.load(mlp().model, backends=[backend]), Audited()
    workspaces, held = network._executor.group, dict(old.live)
    waits = {
        "run": lambda: network.run(mlp().feeds),
        "swap": lambda: runtime.set_allocator(backend, new),
        "release": network.release_memory,
        "unload": network.unload,
    }
    long_run = threading.Event()
    with ThreadPoolExecutor(1) as other:
        other.submit(workspaces.lend, lambda workspace: long_run.wait(60))
        until(lambda: workspaces._holders)
        with interrupted_when(lambda: workspaces._queue):
            waits[wait]()
        long_run.set()
    assert (old.live, new.allocations) == (held, 0)
    assert_close(network.submit(mlp().feeds).result(), mlp().expected)
    network.unload()
    old.assert_empty()


EXITING = """
import contextlib, sys, threading, moorage
from tests.support.networks import mlp
case = mlp(256)
network = moorage.Runtime().load(case.model, backends=[sys.argv[1]], concurrency=2)
futures = [network.submit(case.feeds) for _ in range(100)]
futures[-1].add_done_callback(lambda future: print(future.result()["y"].shape, flush=True))
def forever():
    with contextlib.suppress(moorage.MoorageError):
        while True:
            network.run(case.feeds)
threading.Thread(target=forever, daemon=True).start()
"""


def test_exiting_with_work_in_flight_finishes_it(backend):
    ended = subprocess.run(
        [sys.executable, "-c", EXITING, backend],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "(256, 8)\n", "")


def test_a_finished_future_holds_no_memory(runtime):
    runtime.set_allocator("cpu", allocator := Audited())
    with runtime.load(mlp().model, backends=["cpu"]) as network:
        future = network.bind(mlp().feeds).submit()
    assert future.result(0) is None
    allocator.assert_empty()
