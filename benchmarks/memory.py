"""What a user's allocator sees of the benchmark models on `cpu`, and what a swap costs.

    python -m benchmarks.memory [--json]

The exit status is 1 if a figure is over its limit.
"""

import json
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
RUNS, SWAPS = 100, 9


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
    tracked = Track(PageAllocator())
    with load(runtime, name, allocators={"cpu": tracked}) as network:
        network.run(models.inputs(name))
        report = network.report()
    mib = (tracked.stats.peak_bytes - report.memory["cpu"].weight_bytes) / MIB
    waste, limit = max(arena.plan.waste for arena in report.arenas), WORKING_LIMITS.get(name)
    met = waste <= 0.01 and mib <= (limit or mib)
    return {"model": name, "mib": mib, "waste": waste, "limit": limit, "met": met}


def taken(runtime, winograd):
    stored = onnx.load(models.path("resnet50")).graph.initializer
    weights = sum(onnx.numpy_helper.to_array(tensor).nbytes for tensor in stored) / MIB
    tracked, feeds = Track(PageAllocator()), models.inputs("resnet50")
    options = {"cpu": {"winograd": winograd}}
    with load(runtime, "resnet50", allocators={"cpu": tracked}, options=options) as network:
        loaded, working = tracked.stats.allocations, network.report().memory["cpu"].working_bytes
        for _ in range(RUNS):
            network.run(feeds)
    extra, later = tracked.stats.peak_bytes / MIB - weights, tracked.stats.allocations - loaded
    allowed = working / MIB + 0.2 * weights if winograd else 10
    met = extra <= allowed and later == tracked.stats.live_bytes == 0
    figures = {"weights_mib": weights, "extra_mib": extra, "allocations": later}
    return {"winograd": winograd, **figures, "bytes_left": tracked.stats.live_bytes, "met": met}


def swap_cost(runtime, make):
    """The copy goes into fresh memory of the same allocator, as page faults are most of it."""
    runtime.set_allocator("cpu", make())
    with load(runtime, "resnet50") as network:
        source = np.ones(network.report().memory["cpu"].weight_bytes, np.uint8)
        swaps, copies = [], []
        for _ in range(SWAPS):
            start = time.perf_counter()
            runtime.set_allocator("cpu", make())
            swapped = time.perf_counter()
            fresh = make().allocate(source.size, 64).view()
            fresh[: source.size] = source
            swaps.append(swapped - start)
            copies.append(time.perf_counter() - swapped)
            del fresh
    swap, copy = 1e3 * statistics.median(swaps), 1e3 * statistics.median(copies)
    figures = {"swap_ms": swap, "copy_ms": copy, "ratio": swap / copy}
    return {"allocator": make.__name__, **figures, "met": swap <= 2 * copy}


def main():
    with moorage.Runtime(options={"cpu": {"threads": 2}}) as runtime:
        results = {
            "working": [working_memory(runtime, name) for name in (*WORKING_LIMITS, *OTHERS)],
            "taken": [taken(runtime, winograd) for winograd in (False, True)],
            "swaps": [swap_cost(runtime, make) for make in (HostAllocator, PageAllocator)],
        }
    rows = [row for group in results.values() for row in group]
    print(json.dumps(results, indent=2) if "--json" in sys.argv else "\n".join(map(line, rows)))
    return int(not all(row["met"] for row in rows))


def line(row):
    shown = {key: round(value, 3) if type(value) is float else value for key, value in row.items()}
    return ", ".join(f"{key} {value}" for key, value in shown.items())


if __name__ == "__main__":
    sys.exit(main())
