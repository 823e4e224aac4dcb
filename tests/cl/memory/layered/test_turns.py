"""Several tensors in one dma-buf, under a layer that holds them to the drivers' rules."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from moorage.errors import StateError
from moorage.memory import Block, MemorySource, _turns
from tests.support.zero_copy import NBYTES, OUT_NBYTES, SHAPE, check, model, sample

DEVICES = ["mali-g52", "mali-g610", "intel", "adreno"]
SLOTS, PITCH = 3, 512
MOMENT = 0.2
"""Long enough for a thread that does not wait its turn to show it."""


@pytest.fixture
def ring_on(runtime_like, dma_bufs):
    """Bindings whose inputs lie in one dma-buf, and their outputs too if `outputs`."""

    def make(device, outputs=False):
        runtime, whole = runtime_like(device), dma_bufs.block(SLOTS * PITCH)
        network = runtime.load(model(), backends=["cl"], concurrency=2)

        def part(start, size):
            return Block.from_fd(whole.fd, size, MemorySource.DMA_BUF, start)

        bindings = [
            network.bind(
                {"x": part(start, NBYTES)},
                {"y": part(start + NBYTES, OUT_NBYTES)} if outputs else {},
                copy=False,
            )
            for start in range(0, SLOTS * PITCH, PITCH)
        ]
        return SimpleNamespace(runtime=runtime, bindings=bindings, part=part)

    return make


def fill(binding, seed=0):
    with binding.inputs["x"].map("w") as x:
        x[...] = sample(seed)


def during_a_run(layer, binding, work):
    """Start `work` while the device is busy, and return whether it ended before the run did."""
    early = []
    with ThreadPoolExecutor(1) as pool:
        ended = threading.Event()

        def start():
            early.append(pool.submit(work))
            early[0].add_done_callback(lambda _: ended.set())
            early.append(ended.wait(MOMENT))

        layer.after_next_launch(start)
        binding.run()
    early[0].result()
    return early[1]


@pytest.mark.parametrize("device", DEVICES)
def test_a_dma_buf_is_imported_once_for_all_its_tensors(ring_on, layer, device):
    ring = ring_on(device, outputs=True)
    assert layer.live_imports == 1
    for seed, binding in enumerate(ring.bindings):
        fill(binding, seed)
        binding.run()
        check(binding.outputs["y"], sample(seed))
        binding.inputs["x"].release()


@pytest.mark.parametrize("device", DEVICES)
def test_a_write_waits_for_a_run_on_another_part(ring_on, layer, device):
    first, second, _ = ring_on(device).bindings
    assert not during_a_run(layer, first, lambda: fill(second))
    second.run()
    check(second.outputs["y"], sample())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.sample(2)
def test_runs_that_write_one_dma_buf_take_turns(ring_on, layer, device):
    first, second, _ = ring_on(device, outputs=True).bindings
    fill(first, 1), fill(second, 2)
    assert not during_a_run(layer, first, second.run)
    check(first.outputs["y"], sample(1)), check(second.outputs["y"], sample(2))


@pytest.mark.parametrize("device", DEVICES)
def test_a_run_on_the_cpu_waits_for_the_device(ring_on, layer, device):
    ring = ring_on(device)
    fill(ring.bindings[1])
    on_cpu = ring.runtime.load(model(), backends=["cpu"])
    other = on_cpu.bind({"x": ring.part(PITCH, NBYTES)}, {"y": ring.part(NBYTES, OUT_NBYTES)})
    assert not during_a_run(layer, ring.bindings[0], other.run)
    check(other.outputs["y"], sample())


@pytest.mark.parametrize("device", DEVICES)
def test_a_run_waits_for_another_threads_map(ring_on, device):
    first, second, _ = ring_on(device).bindings
    with second.inputs["x"].map("w"):
        future = first.submit()
        with pytest.raises(TimeoutError):
            future.result(MOMENT)
    future.result()


@pytest.mark.parametrize("device", DEVICES)
def test_a_run_that_would_wait_for_ever_is_refused(ring_on, monkeypatch, device):
    monkeypatch.setattr(_turns, "PATIENCE", 0.05)
    first, second, _ = ring_on(device).bindings
    with second.inputs["x"].map("w"):
        with pytest.raises(StateError, match="same dma-buf is still mapped in this thread"):
            first.run()
        with pytest.raises(StateError, match="still mapped in another thread"):
            first.submit().result()
    first.run()


def test_reads_overlap_where_the_driver_allows_it(ring_on):
    first, second, _ = ring_on("mali-g610").bindings
    fill(first)
    with second.inputs["x"].map("r"):
        first.run()
    check(first.outputs["y"], sample())


def test_a_map_that_is_dropped_holds_nobody_up(ring_on):
    ring = ring_on("intel")
    ring.runtime.import_tensor("cl", ring.part(PITCH, NBYTES), shape=SHAPE, dtype="f4").map("w")
    gc.collect()
    ring.bindings[0].run()


@pytest.mark.parametrize("device", DEVICES)
def test_threads_share_a_ring_in_one_fd(ring_on, device):
    def work(binding):
        for seed in range(15):
            fill(binding, seed)
            binding.run()
            check(binding.outputs["y"], sample(seed))

    with ThreadPoolExecutor(SLOTS) as pool:
        list(pool.map(work, ring_on(device, outputs=True).bindings))


@pytest.mark.parametrize(
    ("device", "work", "rule"),
    [
        ("mali-g52", fill, "the host wrote to a dma-buf while the device used it"),
        ("mali-g52", lambda other: np.asarray(other.inputs["x"]), "the device wrote to a dma-buf"),
        ("intel", lambda other: np.asarray(other.inputs["x"]), "while it was acquired"),
    ],
)
def test_the_layer_notices_access_out_of_turn(ring_on, layer, monkeypatch, device, work, rule):
    first, second, _ = ring_on(device, outputs=True).bindings
    fill(first)
    monkeypatch.setattr(_turns.Use, "conflicts", lambda *_: False)
    layer.after_next_launch(lambda: work(second))
    first.run()
    assert rule in layer.take_violation()
