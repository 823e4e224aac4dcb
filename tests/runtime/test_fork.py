import multiprocessing
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from moorage.errors import BackendError
from moorage.memory import MemfdAllocator, Pool, Track
from moorage_cpu import HostAllocator
from tests.support import require
from tests.support.forks import in_child
from tests.support.models import Builder, assert_close
from tests.support.networks import Case, mlp, until

WEIGHT_BYTES = 4 * 2048 * 2048


def proportional_bytes(address):
    """This process's share of the mapping around an address."""
    inside = False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        head = line.split()[0]
        if not head.endswith(":"):
            low, high = (int(end, 16) for end in head.split("-"))
            inside = low <= address < high
        elif inside and head == "Pss:":
            return int(line.split()[1]) * 1024
    raise LookupError(address)


@pytest.mark.parametrize("make", [HostAllocator, MemfdAllocator, lambda: Pool(MemfdAllocator())])
def test_four_workers_run_at_once_over_one_copy_of_the_weights(runtime, make):
    graph = Builder()
    hidden = graph.Tanh(graph.MatMul(graph.input("x", (8, 2048)), graph.weight(2048, 2048)))
    model = graph.model(y=graph.ReduceSum(hidden, [1]))
    cases = [Case(model, seed=seed) for seed in range(4)]
    runtime.set_allocator("cpu", tracked := Track(make()))
    network = runtime.load(model, backends=["cpu"])
    network.submit(cases[0].feeds).result()
    address = network._executor.memory.weights["cpu"].leases[0].region.block.address
    context = multiprocessing.get_context("fork")
    together, shares = context.Barrier(4, timeout=60), context.Array("q", 4)

    def worker(number):
        together.wait()
        for _ in range(30):
            cases[number].check(network)
        assert_close(network.submit(cases[number].feeds).result(), cases[number].expected)
        together.wait()
        shares[number] = proportional_bytes(address)
        together.wait()
        runtime.close()

    workers = [context.Process(target=worker, args=(number,)) for number in range(4)]
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        for each in workers:
            each.start()
    for each in workers:
        each.join(120)
        each.kill()
    assert [each.exitcode for each in workers] == [0] * 4
    assert 0.5 * WEIGHT_BYTES < sum(shares) < 1.25 * WEIGHT_BYTES  # and not four times
    cases[0].check(network)
    assert tracked.stats.frees == 0


def test_a_child_is_not_held_up_by_the_runs_of_its_parent(runtime):
    network = runtime.load(mlp().model, backends=["cpu"])
    binding, workspaces = network.bind(mlp().feeds), network._executor.group

    def child():
        mlp().check_binding(binding)
        runtime.set_allocator("cpu", None)
        mlp().check(network)

    with ThreadPoolExecutor(1) as other:
        long_run = threading.Event()
        other.submit(workspaces.lend, lambda workspace: long_run.wait(60))
        until(lambda: workspaces._holders)
        in_child(child)
        long_run.set()


def test_opencl_refuses_in_a_child_and_the_cpu_takes_over(runtime):
    require("cl" in runtime.backends, "an OpenCL driver")
    network = runtime.load(mlp().model, backends=["cl"])

    def child():
        with pytest.raises(BackendError, match="fork"):
            mlp().check(network)
        mlp().check(runtime.load(mlp().model))
        runtime.close()

    in_child(child)
    mlp().check(network)
