"""The three managers, warm steps, and allocator swaps."""

import gc

import numpy as np
import pytest

import moorage
from moorage.errors import InputError, OutOfMemoryError, StateError
from moorage.memory import Guard, Limit, Track
from moorage.planning import STRATEGIES
from moorage.training import SGD, Adam
from moorage_cpu import HostAllocator
from tests.support import require
from tests.training.small import assert_same, batch, trainer_of


@pytest.fixture
def tracked(runtime):
    allocator = Track(HostAllocator())
    runtime.set_allocator("cpu", allocator)
    return allocator


def arenas(trainer):
    return {arena.pool: arena for arena in trainer.report().arenas}


def test_warm_steps_take_nothing_and_closing_returns_everything(runtime, tracked):
    with trainer_of(runtime) as trainer:
        for size in (4, 3):
            trainer.step(*batch(size=size))
        before = tracked.stats.allocations
        for seed in range(10):
            trainer.step(*batch(seed, size=3 + seed % 2))
        assert tracked.stats.allocations == before
        memory = trainer.report().memory["cpu"]
        assert memory.weight_bytes + memory.working_bytes <= tracked.stats.live_bytes
    assert tracked.stats.live_bytes == 0


def test_shapes_reserve_memory_before_the_first_step(runtime, tracked):
    with trainer_of(runtime, shapes={"x": (4, 2, 6, 6)}) as trainer:
        before = tracked.stats.allocations
        trainer.step(*batch())
        assert tracked.stats.allocations == before


def test_many_batch_sizes_hold_memory_flat(runtime, tracked):
    with trainer_of(runtime) as trainer:
        held = []
        for size in range(9, 1, -1):
            trainer.step(*batch(size=size))
            held.append(tracked.stats.live_bytes)
    assert max(held) == held[3]


def test_a_forgotten_trainer_gives_its_memory_back(runtime, tracked):
    trainer_of(runtime).step(*batch())
    gc.collect()
    assert tracked.stats.live_bytes == 0


def test_no_step_writes_outside_its_blocks(runtime):
    runtime.set_allocator("cpu", guard := Guard(HostAllocator()))
    with trainer_of(runtime) as trainer:
        assert np.isfinite(trainer.step(*batch(size=3)))
        guard.check()


@pytest.mark.parametrize(("optimizer", "regions"), [(SGD(0.1), 1), (SGD(0.1, 0.9), 2), (Adam(), 3)])
def test_each_optimiser_variable_has_a_region_like_the_weights(runtime, optimizer, regions):
    with trainer_of(runtime, optimizer=optimizer) as trainer:
        offsets = arenas(trainer)["trainable"].plan.offsets
    rows = np.reshape(list(offsets.values()), (regions, 5))
    capacity = rows[-1, 0] // max(regions - 1, 1)
    np.testing.assert_array_equal(rows, rows[0] + capacity * np.arange(regions)[:, None])


def test_each_manager_takes_its_own_planner(runtime):
    seen = {}

    def spy(manager):
        def strategy(buffers):
            seen[manager] = len(buffers)
            return STRATEGIES["first-fit"](buffers)

        return strategy

    managers = ("trainable", "disposable", "layer_scope", "activations")
    planners = {manager: spy(manager) for manager in managers}
    with trainer_of(runtime, planners=planners, optimizer=SGD(0.1)) as trainer:
        trainer.step(*batch())
        assert seen == {pool: len(arena.buffers) for pool, arena in arenas(trainer).items()}
        assert all(f"{manager}: " in str(trainer.report()) for manager in managers)


@pytest.mark.parametrize("planner", ["bump", "wic", "blob"])
def test_planners_change_no_result(runtime, planner):
    planners = dict.fromkeys(("trainable", "disposable", "layer_scope", "activations"), planner)
    with trainer_of(runtime) as usual, trainer_of(runtime, planners=planners) as other:
        for seed in range(2):
            assert usual.step(*batch(seed)) == other.step(*batch(seed))
        assert_same(usual.weights(), other.weights())


@pytest.mark.parametrize("planners", [{"trainble": "wic"}, {"trainable": "wick"}])
def test_a_misspelt_planner_gets_a_hint(runtime, planners):
    with pytest.raises(InputError, match="Did you mean"):
        trainer_of(runtime, planners=planners)


def test_frozen_layers_cost_no_gradient_memory(runtime):
    with trainer_of(runtime, trainable=["head.*"]) as trainer:
        trainer.step(*batch())
        assert list(trainer.weights()) == ["head.weight", "head.bias"]
        assert {b.id.split(":")[0] for b in arenas(trainer)["disposable"].buffers} == {
            "head.weight",
            "head.bias",
        }
        assert [placed.op for placed in trainer.report().placement].count("Conv") == 2


def test_a_swap_between_steps_moves_everything_and_changes_nothing(runtime, tracked):
    with trainer_of(runtime) as trainer:
        losses = [trainer.step(*batch(seed)) for seed in range(4)]
        expected = trainer.weights()
    with trainer_of(runtime) as trainer:
        assert [trainer.step(*batch(seed)) for seed in range(2)] == losses[:2]
        runtime.set_allocator("cpu", other := Track(HostAllocator()))
        assert tracked.stats.live_bytes == 0
        allocations = other.stats.allocations
        assert [trainer.step(*batch(seed)) for seed in (2, 3)] == losses[2:]
        assert other.stats.allocations == allocations
        assert_same(trainer.weights(), expected)


@pytest.mark.full
def test_a_swap_on_cl_keeps_the_training():
    with moorage.Runtime() as runtime:
        require("cl" in runtime.backends, "an OpenCL driver")
        with trainer_of(runtime, backends=["cl"]) as trainer:
            losses = [trainer.step(*batch(seed)) for seed in range(3)]
        with trainer_of(runtime, backends=["cl"]) as trainer:
            trainer.step(*batch(0))
            runtime.set_allocator("cl", HostAllocator())
            assert [trainer.step(*batch(seed)) for seed in (1, 2)] == losses[1:]


def test_a_swap_that_runs_out_of_memory_changes_nothing(runtime, tracked):
    with trainer_of(runtime) as trainer:
        trainer.step(*batch())
        weights, small = trainer.weights(), Track(HostAllocator())
        with pytest.raises(OutOfMemoryError, match="trainable"):
            runtime.set_allocator("cpu", Limit(small, tracked.stats.live_bytes - 1))
        assert small.stats.live_bytes == 0
        assert_same(trainer.weights(), weights)
        assert np.isfinite(trainer.step(*batch()))


@pytest.mark.parametrize("ending", ["close", "runtime", "deregister"])
def test_a_trainer_that_has_ended_says_so(runtime, tracked, ending):
    trainer = trainer_of(runtime)
    trainer.step(*batch())
    endings = {"close": trainer.close, "runtime": runtime.close}
    endings.get(ending, lambda: runtime.deregister("cpu", force=True))()
    with pytest.raises(StateError, match=r"closed|deregistered"):
        trainer.step(*batch())
    trainer.close()
    assert tracked.stats.live_bytes == 0
