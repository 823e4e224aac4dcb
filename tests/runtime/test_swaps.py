import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import moorage
from moorage.errors import (
    AllocatorError,
    BackendError,
    InputError,
    OutOfMemoryError,
    StateError,
    UnsupportedError,
)
from moorage.memory import Block, MemoryManager, MemorySource
from tests.support.backends import EvaluatingBackend, HostPlugin
from tests.support.models import Builder
from tests.support.networks import Audited, Case, fails_at, mlp, until

FAILURES = [
    (MemoryError, OutOfMemoryError),
    (ValueError, AllocatorError),
    (KeyboardInterrupt, KeyboardInterrupt),
]


def test_four_threads_run_through_two_hundred_swaps(runtime, backend):
    case, stop, finished = mlp(), threading.Event(), []
    network = runtime.load(case.model, backends=[backend], concurrency=2)
    bindings = [network.bind(case.feeds) for _ in range(2)]

    def work(number):
        while not stop.is_set():
            case.check_binding(bindings[number]) if number < 2 else case.check(network)
            finished.append(number)

    with ThreadPoolExecutor(4) as pool:
        workers, retired = [pool.submit(work, number) for number in range(4)], Audited()
        try:
            for _ in range(200):
                runtime.set_allocator(backend, current := Audited())
                retired.assert_empty()
                retired, before = current, len(finished)
                until(lambda: len(finished) > before + 4 or any(w.done() for w in workers))  # noqa: B023
        finally:
            stop.set()
        for worker in workers:
            worker.result()
    assert set(finished) == {0, 1, 2, 3}


def test_a_swap_compiles_nothing_and_leaves_handles_and_own_allocators_put(runtime, host):
    following = runtime.load(mlp().model, backends=["host"])
    first, own = host.allocator, Audited()
    staying = runtime.load(mlp().model, allocators={"host": own})
    handle = runtime.allocate_tensor("host", (3,), "float32")
    before, held = host.backend.calls.copy(), dict(own.live)
    runtime.set_allocator("host", Audited())
    mlp().check(following)
    mlp().check(staying)
    assert set(host.backend.calls - before) == {"bind", "run"}
    assert (len(first.live), own.live) == (1, held)
    handle.release()
    assert not first.live


@pytest.mark.parametrize(("raised", "seen"), FAILURES)
def test_failing_any_allocation_of_a_load_loses_nothing(runtime, backend, raised, seen):
    runtime.set_allocator(backend, allocator := Audited())
    earlier = runtime.load(mlp().model, backends=[backend], concurrency=2)
    held = dict(allocator.live)
    for k in itertools.count(1):
        allocator.before = fails_at(allocator.allocations + k, raised())
        try:
            later = runtime.load(mlp(64).model, backends=[backend], share_memory_with=earlier)
            break
        except seen:
            assert allocator.live == held  # while the traceback still lives
        mlp().check(earlier)
    assert k == 4
    mlp(64).check(later)
    runtime.close()
    allocator.assert_empty()


@pytest.mark.parametrize(("raised", "seen"), FAILURES)
def test_failing_any_allocation_of_a_swap_changes_nothing(runtime, backend, raised, seen):
    runtime.set_allocator(backend, old := Audited())
    cases = [mlp(), mlp(seed=1)]
    networks = [runtime.load(case.model, backends=[backend], concurrency=2) for case in cases]
    held = dict(old.live)
    for k in itertools.count(1):
        try:
            runtime.set_allocator(backend, new := Audited(fails_at(k, raised())))
            break
        except seen:
            new.assert_empty()
        assert old.live == held
        for case, network in zip(cases, networks, strict=True):
            case.check(network)
    assert k == 7
    old.assert_empty()


@pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning")
@pytest.mark.parametrize(("raised", "seen"), FAILURES)
def test_failing_any_allocation_of_a_run_loses_nothing(runtime, backend, raised, seen):
    graph = Builder()
    model = graph.model(y=graph.Neg(graph.Unique(graph.Relu(graph.input("x", ("n",))))))
    small, large = Case(model, n=4), Case(model, n=4000)
    for k in itertools.count(1):
        allocator = Audited()
        with runtime.load(
            model, allocators={backend: allocator, "reference": allocator}
        ) as network:
            small.check(network)
            allocator.before = fails_at(allocator.allocations + k, raised())
            try:
                large.check(network)
                break
            except seen:
                small.check(network)
                large.check(network)
        allocator.assert_empty()
    assert k > 2


def test_a_failure_to_bind_again_undoes_the_swap(runtime, host):
    network = runtime.load(mlp().model, backends=["host"])
    host.backend.bind = lambda program, memory: 1 / 0
    with pytest.raises(BackendError, match="'host'.*failed to bind"):  # noqa: RUF043
        runtime.set_allocator("host", new := Audited())
    new.assert_empty()
    mlp().check(network)


def test_a_swap_is_refused_with_its_reason(runtime, host):
    prepare = host.backend.prepare
    host.backend.prepare = lambda *arguments: replace(prepare(*arguments), movable=False)
    network = runtime.load(mlp().model, backends=["host"])
    with pytest.raises(UnsupportedError, match="cannot move network 'model'"):
        runtime.set_allocator("host", Audited())
    with pytest.raises(InputError, match="Unknown backend 'hots'"):
        runtime.set_allocator("hots", Audited())
    opaque = Audited()
    opaque.source = MemorySource.OPAQUE_FD
    with pytest.raises(AllocatorError, match="OPAQUE_FD"):
        runtime.set_allocator("cpu", opaque)
    mlp().check(network)


def test_an_allocator_that_fails_to_free_is_named_and_gets_every_other_block(runtime, backend):
    class Leaky(Audited):
        def free(self, block):
            super().free(block)
            raise OSError("stuck")

    network = runtime.load(mlp().model, allocators={backend: (allocator := Leaky())})
    with pytest.raises(AllocatorError, match="Leaky failed to free"):
        network.unload()
    allocator.assert_empty()
    runtime.deregister("cl" if backend == "cl" else "cpu")


def test_networks_that_share_memory_use_that_of_the_largest_alone(runtime, backend):
    cases = [mlp(4), mlp(256), mlp(64)]
    with runtime.load(cases[1].model, backends=[backend]) as alone:
        largest = alone.report().memory[backend].working_bytes
    runtime.set_allocator(backend, Audited())
    networks = [runtime.load(cases[0].model, backends=[backend])]
    networks += [
        runtime.load(c.model, backends=[backend], share_memory_with=networks[0]) for c in cases[1:]
    ]
    runtime.set_allocator(backend, allocator := Audited())
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda turn: cases[turn % 3].check(networks[turn % 3]), range(60)))
    weights = sum(network.report().memory[backend].weight_bytes for network in networks)
    assert allocator.held == weights + largest
    networks[0].unload()
    cases[1].check(networks[1])
    with pytest.raises(InputError, match="share its allocators"):
        runtime.load(cases[0].model, share_memory_with=networks[1], allocators={backend: Audited()})


def test_a_collected_network_leaves_no_shared_arena_on_a_retired_allocator(runtime, host):
    staying = runtime.load(mlp().model, backends=["cpu"])
    runtime.load(mlp().model, backends=["host"], share_memory_with=staying)
    first = host.allocator
    runtime.set_allocator("host", Audited())
    assert not first.live


def test_concurrency_gives_arenas_over_one_copy_of_the_weights(runtime, backend):
    one, three = (
        runtime.load(mlp().model, backends=[backend], concurrency=n).report().memory[backend]
        for n in (1, 3)
    )
    assert (three.weight_bytes, three.working_bytes) == (one.weight_bytes, 3 * one.working_bytes)


def test_released_working_memory_returns_with_the_next_run(runtime, backend):
    runtime.set_allocator(backend, Audited())
    network = runtime.load(mlp().model, backends=[backend])
    binding, memory = network.bind(mlp().feeds), network.report().memory[backend]
    network.release_memory()
    runtime.set_allocator(backend, allocator := Audited())
    assert allocator.held == memory.weight_bytes
    mlp().check_binding(binding)
    assert allocator.held == memory.weight_bytes + memory.working_bytes


def test_a_plugins_own_manager_plans_and_takes_the_arenas(runtime):
    taken = []

    class Roomy(MemoryManager):
        def plan(self, buffers, strategy):
            return replace(super().plan(buffers, "bump"), size=1 << 16)

        def allocate(self, size, alignment):
            taken.append(size)
            return super().allocate(size, alignment)

    class Plugin(HostPlugin):
        @moorage.hookimpl
        def moorage_memory_manager(self, allocator):
            return Roomy(allocator)

    runtime.register(Plugin(lambda: EvaluatingBackend("roomy")), "roomy")
    mlp().check(runtime.load(mlp().model, backends=["roomy"], concurrency=2))
    assert taken == [1 << 16] * 2


def test_garbage_collected_inside_an_allocator_is_freed_after_it_returns(runtime, backend):
    runtime.set_allocator(backend, allocator := Audited())
    gc.disable()
    try:
        cycle = [runtime.load(mlp().model, backends=[backend])]
        cycle += [cycle, runtime.allocate_tensor(backend, (8,), "float32")]
        del cycle
        allocator.before = lambda count: gc.collect()
        with runtime.load(mlp().model, backends=[backend]) as network:
            mlp().check(network)
    finally:
        gc.enable()
    allocator.assert_empty()


@pytest.mark.parametrize("misdeed", ["swap", "unload", "run", "allocate", "close"])
def test_calling_back_from_an_allocator_is_an_error_and_not_a_deadlock(runtime, backend, misdeed):
    network = runtime.load(mlp("n").model, backends=[backend])
    action = {
        "swap": lambda: runtime.set_allocator(backend, None),
        "unload": network.unload,
        "run": lambda: network.run(mlp("n").feeds),
        "allocate": lambda: runtime.allocate_tensor(backend, (1,), "uint8"),
        "close": runtime.close,
    }[misdeed]
    runtime.set_allocator(backend, allocator := Audited())
    allocator.before = lambda count: action()
    with pytest.raises(AllocatorError, match="inside"):
        network.run(mlp("n").feeds)
    allocator.before = None
    mlp("n").check(network)


def test_a_change_from_inside_a_run_is_an_error(runtime, host):
    network = runtime.load(mlp().model, backends=["host"])
    host.backend.execute = lambda *arguments: runtime.set_allocator("host", None)
    with pytest.raises(StateError, match="inside a run"):
        network.run({"x": np.zeros((4, 40), np.float32)})


def test_a_shared_arena_is_replaced_if_a_newcomer_needs_it_better_aligned(runtime, host):
    class Exact(Audited):
        """Gives no more alignment than it is asked for."""

        def allocate(self, size, alignment):
            whole = np.zeros(size + 3 * alignment, np.uint8)
            start = -whole.ctypes.data % (2 * alignment) + alignment
            return Block.from_buffer(whole[start : start + size])

        def free(self, block):
            pass

    first = runtime.load(mlp(64).model, allocators={"host": Exact()})
    specialise, bind, addresses = host.backend.specialise, host.backend.bind, []

    def noting(program, memory):
        addresses.extend(span.address for name, span in memory.items() if name in program.buffers)
        return bind(program, memory)

    host.backend.specialise = lambda *given: replace(specialise(*given), alignment=256)
    host.backend.bind = noting
    mlp().check(runtime.load(mlp().model, share_memory_with=first))
    assert {address % 256 for address in addresses} == {0}
