"""The `cpu` backend beside onnxruntime, on the same threads, in one run.

    python -m benchmarks.cpu [--json] [--threads N] [--target NAME] [WORK...]

WORK is a model of `benchmarks.models`, one of the small public models, or "startup". Each figure
is a ratio of medians, Moorage's over onnxruntime's. The exit status is 1 if one is over its limit.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import onnxruntime

import moorage
from benchmarks import models

PUBLIC = Path(__file__).resolve().parents[2] / "shared" / "data" / "models"
PUBLIC_MODELS = ("mnist", "ultraface", "yunet")
TIME_LIMITS = {"resnet50": 0.9, "mobilenetv2": 0.95, "minilm": 0.9, "mnist": 1.0}
WORK = (*TIME_LIMITS, "startup", "efficientnet", "densenet", "vit", "unet", "ultraface", "yunet")

BLOCK_SECONDS = 0.15
PAUSE_SECONDS = 0.1
"""onnxruntime's threads spin for a while after a run, and would slow the next block."""

FIRST_RESULT = """
import sys, numpy
path, threads, cache = sys.argv[1], int(sys.argv[2]), sys.argv[3]
feeds = {{"input": numpy.ones((1, 3, 224, 224), numpy.float32)}}
{run}
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1], flush=True)
"""
OURS = """
import moorage
runtime = moorage.Runtime(options={"cpu": {"threads": threads, "cache_dir": cache}})
runtime.load(path, backends=["cpu"]).run(feeds)
"""
THEIRS = """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = threads
onnxruntime.InferenceSession(path, options).run(None, feeds)
"""


@dataclass(frozen=True)
class Result:
    work: str
    unit: str
    moorage: float
    onnxruntime: float
    limit: float | None
    working_mib: float | None = None
    error: float | None = None
    """The largest difference between the outputs, as a share of the largest output."""

    @property
    def ratio(self):
        return self.moorage / self.onnxruntime

    @property
    def missed(self):
        return (self.limit is not None and self.ratio > self.limit) or not (self.error or 0) < 1e-4

    def __str__(self):
        line = f"{self.work:<22}{self.moorage:9.3f}{self.onnxruntime:9.3f} {self.unit:<4}"
        line += f"{self.ratio:5.2f}×" + (f" of at most {self.limit}" if self.limit else "")
        if self.error is not None:
            line = f"{line:<68}{self.working_mib:6.2f} MiB, error {self.error:.0e}"
        return line + "  MISSED" * self.missed


def latency(name, runtime, threads, rounds):
    path = PUBLIC / f"{name}.onnx" if name in PUBLIC_MODELS else models.path(name)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    peer = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feeds = public_feeds(peer) if name in PUBLIC_MODELS else models.inputs(name)
    network = runtime.load(path, backends=["cpu"], shapes={k: v.shape for k, v in feeds.items()})
    ours = network.bind(feeds).run if name == "mnist" else lambda: network.run(feeds)

    error = difference(network.run(feeds).values(), peer.run(None, feeds))
    times = interleaved([ours, lambda: peer.run(None, feeds)], rounds)
    working = network.report().memory["cpu"].working_bytes / 2**20
    network.unload()
    return Result(name, "ms", *(1e3 * t for t in times), TIME_LIMITS.get(name), working, error)


def public_feeds(session):
    random = np.random.default_rng(0)
    return {put.name: random.random(put.shape, np.float32) for put in session.get_inputs()}


def difference(actual, expected):
    pairs = zip(actual, expected, strict=True)
    worst = np.max([np.abs(ours - theirs).max() for ours, theirs in pairs])
    return float(worst / max(np.abs(output).max() for output in expected))


def interleaved(contenders, rounds):
    """The median seconds of each. They take turns, so that both meet the same machine."""
    samples = [[] for _ in contenders]
    for _ in range(rounds):
        for run, times in zip(contenders, samples, strict=True):
            time.sleep(PAUSE_SECONDS)
            run()
            end = time.perf_counter() + BLOCK_SECONDS
            while (start := time.perf_counter()) < end:
                run()
                times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in samples]


def startup(threads, rounds):
    samples = {"cold": [], "warm": [], "peer": []}
    for _ in range(min(rounds, 3)):
        with tempfile.TemporaryDirectory() as cache:
            for kind, run in (("cold", OURS), ("warm", OURS), ("peer", THEIRS)):
                samples[kind].append(first_result(run, threads, cache))
    cold, warm, peer = (np.median(pairs, axis=0).tolist() for pairs in samples.values())
    yield Result("resnet50, warm start", "s", warm[0], peer[0], 3)
    yield Result("resnet50, cold start", "s", cold[0], peer[0], 8)
    yield Result("resnet50, resident", "MiB", warm[1], peer[1], 0.9)


def first_result(run, threads, cache):
    """The seconds from a process's start to its first result, and its peak resident MiB."""
    script, path = FIRST_RESULT.format(run=run), models.path("resnet50")
    start = time.perf_counter()
    command = [sys.executable, "-c", script, path, str(threads), cache]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        peak_kib = int(process.stdout.readline())
        return time.perf_counter() - start, peak_kib / 1024


def measure(arguments):
    options = {"cpu": {"threads": arguments.threads, "target": arguments.target}}
    with moorage.Runtime(options=options) as runtime:
        for work in arguments.work or WORK:
            if work == "startup":
                yield from startup(arguments.threads, arguments.rounds)
            elif work in PUBLIC_MODELS and not PUBLIC.exists():
                print(f"{work}: left out, for want of {PUBLIC}", file=sys.stderr)
            else:
                yield latency(work, runtime, arguments.threads, arguments.rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", nargs="*", help=f"by default: {' '.join(WORK)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--target", help="Moorage's instruction set; onnxruntime uses its best")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    results = []
    for result in measure(arguments):
        print(result, file=sys.stderr if arguments.json else sys.stdout, flush=True)
        results.append(result)
    if arguments.json:
        rows = [asdict(r) | {"ratio": r.ratio, "missed": r.missed} for r in results]
        print(json.dumps(rows, indent=2))
    return int(any(result.missed for result in results))


if __name__ == "__main__":
    sys.exit(main())
