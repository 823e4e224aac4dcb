"""MiniLM over random shapes: what a new one costs, and whether memory stays flat.

    python -m benchmarks.shapes [--json] [--backend ID] [--count N]

The largest shape comes first. The exit status is 1 if a figure is over its limit.
"""

import argparse
import json
import statistics
import sys
import time

import numpy as np

import moorage
from benchmarks import models
from benchmarks.soak import resources
from moorage.memory import Track
from moorage_cpu import HostAllocator

BATCH, LENGTH = 8, 256
WARM_RUNS_LIMIT = 3
SLACK_MIB = 32
"""The cache of plans fills, and a few more kernels may be compiled."""


def seconds(network, batch, length):
    ones = np.ones((batch, length), np.int64)
    feeds = {"input_ids": 2000 * ones, "attention_mask": ones, "token_type_ids": 0 * ones}
    start = time.perf_counter()
    network.run(feeds)
    return time.perf_counter() - start


def measure(runtime, backend, count):
    tracked = Track(HostAllocator())
    network = runtime.load(models.path("minilm"), allocators={backend: tracked})
    seconds(network, BATCH, LENGTH)
    held, resident = tracked.stats.live_bytes, [resources()["resident MiB"]]
    added, warm = [], []
    order = np.random.default_rng(0).permutation(BATCH * LENGTH)[:count]
    for turn, number in enumerate(order.tolist(), 1):
        shape = 1 + number // LENGTH, 1 + number % LENGTH
        added.append(seconds(network, *shape) - seconds(network, *shape))
        if turn % 10 == 0:
            warm += [seconds(network, 1, 128) for _ in range(3)][1:]
        if turn in (count // 5, count):
            resident.append(resources()["resident MiB"])
    return {
        "count": count,
        "new_shape_ms": 1e3 * statistics.median(added),
        "warm_run_ms": 1e3 * statistics.median(warm),
        "ratio": statistics.median(added) / statistics.median(warm),
        "allocator_growth": tracked.stats.peak_bytes - held,
        "early_growth_mib": resident[1] - resident[0],
        "late_growth_mib": resident[2] - resident[1],
    }


def main():
    flags = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flags.add_argument("--backend", default="cpu")
    flags.add_argument("--count", type=int, default=500)
    flags.add_argument("--json", action="store_true")
    given = flags.parse_args()
    with moorage.Runtime(options={"cpu": {"threads": 2}}) as runtime:
        found = measure(runtime, given.backend, max(given.count, 10))
    lines = (f"{name}: {value:.4g}" for name, value in found.items())
    print(json.dumps(found, indent=2) if given.json else "\n".join(lines))
    grown = found["early_growth_mib"] + found["late_growth_mib"]
    slow = given.backend == "cpu" and found["ratio"] > WARM_RUNS_LIMIT
    return int(slow or found["allocator_growth"] > 0 or grown > SLACK_MIB)


if __name__ == "__main__":
    sys.exit(main())
