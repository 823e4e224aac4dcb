"""What a user's allocator sees of the benchmark models on `cpu`, and what a swap costs.

python -m benchmarks.memory
"""

import mmap
import statistics
import sys
import time

import numpy as np
import onnx

import moorage
from benchmarks import models
from moorage.memory import Block, MemorySource, Track
from moorage_cpu import HostAllocator

MIB = 1 << 20
WORKING_LIMITS = {"resnet50": 7.0, "mobilenetv2": 6.0, "minilm": 2.0}
OTHERS = ("resnet18", "efficientnet", "densenet", "vit", "unet")


class PageAllocator:
    source = MemorySource.HOST

    def allocate(self, size, alignment):
        return Block.from_buffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))

    def free(self, block):
        block.owner.close()


def load(runtime, name, **arguments):
    shapes = {key: array.shape for key, array in models.inputs(name).items()}
    return runtime.load(models.path(name), backends=["cpu"], shapes=shapes, **arguments)


def working_memory(runtime, name):
    with load(runtime, name) as network:
        report = network.report()
    (arena,) = report.arenas
    working, waste = (
        report.memory["cpu"].working_bytes / MIB,
        arena.plan.size / arena.plan.lower_bound - 1,
    )
    print(f"{name:<14}working memory {working:6.2f} MiB, {waste:.2%} over its lower bound")
    return waste <= 0.01 and working <= WORKING_LIMITS.get(name, working)


def allocator_view(runtime, winograd, runs):
    stored = onnx.load(models.path("resnet50")).graph.initializer
    weights = sum(onnx.numpy_helper.to_array(tensor).nbytes for tensor in stored) / MIB
    tracked, feeds = Track(PageAllocator()), models.inputs("resnet50")
    options = {"cpu": {"winograd": winograd}}
    with load(runtime, "resnet50", allocators={"cpu": tracked}, options=options) as network:
        loaded, working = (
            tracked.stats.allocations,
            network.report().memory["cpu"].working_bytes / MIB,
        )
        for _ in range(runs):
            network.run(feeds)
    extra, later = tracked.stats.peak_bytes / MIB - weights, tracked.stats.allocations - loaded
    print(
        f"resnet50, winograd={winograd}: {weights:.1f} MiB of weights + {extra:.1f} MiB at most, "
        f"{later} allocations in {runs} runs, {tracked.stats.live_bytes} bytes left when unloaded"
    )
    allowed = working + 0.2 * weights if winograd else 10
    return extra <= allowed and later == tracked.stats.live_bytes == 0


def swap_cost(runtime, make, rounds=9):
    """Beside a copy into fresh memory of the same allocator, whose page faults are most of it."""
    runtime.set_allocator("cpu", make())
    with load(runtime, "resnet50") as network:
        source = np.ones(network.report().memory["cpu"].weight_bytes, np.uint8)
        swaps, copies = [], []
        for _ in range(rounds):
            start = time.perf_counter()
            runtime.set_allocator("cpu", make())
            swapped = time.perf_counter()
            fresh = make().allocate(source.size, 64).view()
            fresh[: source.size] = source
            swaps.append(swapped - start)
            copies.append(time.perf_counter() - swapped)
            del fresh
    swap, copy = statistics.median(swaps), statistics.median(copies)
    print(
        f"swap to {make.__name__}: {swap * 1e3:.0f} ms, "
        f"a plain copy {copy * 1e3:.0f} ms, {swap / copy:.2f}×"
    )
    return swap <= 2 * copy


def main():
    with moorage.Runtime(options={"cpu": {"threads": 2}}) as runtime:
        met = [working_memory(runtime, name) for name in (*WORKING_LIMITS, *OTHERS)]
        met += [allocator_view(runtime, winograd, 100) for winograd in (False, True)]
        met += [swap_cost(runtime, make) for make in (HostAllocator, PageAllocator)]
    sys.exit(0 if all(met) else "A limit was missed.")


if __name__ == "__main__":
    main()
