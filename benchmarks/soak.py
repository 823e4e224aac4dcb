"""Runs and load cycles without end must leave memory, file descriptors and threads flat.

python -m benchmarks.soak [--backend ID]... [--runs 100000] [--cycles 1000]
"""

import argparse
import gc
import sys
from pathlib import Path

import numpy as np

import moorage

SLACK_MIB = 4
POCL_KIB = 8
"""PoCL 3.1 keeps nearly this much each time that it builds the model's programs from their
binaries. It does so under plain pyopencl too."""
FEEDS = {"input": np.ones((4, 1, 8, 8), np.float32)}


def resources():
    gc.collect()
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return {
        "resident MiB": int(status["VmRSS"].split()[0]) / 1024,
        "fds": len(list(Path("/proc/self/fd").iterdir())),
        "threads": int(status["Threads"]),
    }


def growth(step, count):
    """What `count` steps add, once a tenth as many have warmed the caches."""
    for turn in range(max(count // 10, 20)):
        step(turn)
    before = resources()
    for turn in range(count):
        step(turn)
    return {name: after - before[name] for name, after in resources().items()}


def soak(backend, runs, cycles):
    """Each kind of work, what it added, and the MiB of that which the driver may account for."""
    with moorage.Runtime() as runtime:

        def load():
            return runtime.load(moorage.DEMO_MODEL, backends=[backend])

        def cycle(turn):
            with load() as network:
                network.bind(FEEDS).run()
                network.submit(FEEDS).result()

        with load() as network:
            binding = network.bind(FEEDS)
            ways = (lambda: network.run(FEEDS), binding.run, lambda: binding.submit().result())
            yield f"{runs} runs", growth(lambda turn: ways[turn % 3](), runs), 0
            yield f"{cycles} load cycles beside a loaded network", growth(cycle, cycles), 0
        driver = str(runtime.backends[backend].capabilities.extras.get("driver"))
        allowance = cycles * POCL_KIB / 1024 if "PoCL" in driver else 0
        yield f"{cycles} load cycles alone", growth(cycle, cycles), allowance


def main():
    flags = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flags.add_argument("--backend", action="append")
    flags.add_argument("--runs", type=int, default=100_000)
    flags.add_argument("--cycles", type=int, default=1_000)
    given, flat = flags.parse_args(), True
    for backend in given.backend or ["cpu", "cl"]:
        for work, grown, allowance in soak(backend, given.runs, given.cycles):
            print(f"{backend}, {work}:", ", ".join(f"{v:+.3g} {name}" for name, v in grown.items()))
            flat &= grown["resident MiB"] < SLACK_MIB + allowance
            flat &= max(grown["fds"], grown["threads"]) <= 0
    sys.exit(0 if flat else 1)


if __name__ == "__main__":
    main()
