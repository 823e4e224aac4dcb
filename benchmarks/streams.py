"""How a stream of shapes is measured: its times beside onnxruntime's, and its memory plans.

A *work* is a generator function. It is given `run`, which maps feeds to outputs by name, and yields
after each step what the two sides should agree on. Each measure here loads the model afresh, so the
network has seen none of the work's shapes.
"""

import itertools
import math
import statistics
import time
from collections import Counter, deque

import numpy as np
import onnxruntime

from benchmarks import models
from benchmarks.cpu import PAUSE_SECONDS

THREADS = 2
BLOCK = 10
"""The steps that one side takes before the other has its turn."""
TOLERANCE = 1e-4
PLAN_LIMIT, ARENA_LIMIT = 1.15, 1.5


class Side:
    """One runtime's `run`, which notes the milliseconds of each call."""

    def __init__(self, run, names=None):
        self._run, self._names, self._last = run, names, None
        self.times = []

    def __call__(self, feeds):
        start = time.perf_counter()
        outputs = self._run(feeds)
        self.times.append(1e3 * (time.perf_counter() - start))
        self._last = feeds
        return outputs if self._names is None else dict(zip(self._names, outputs, strict=True))

    def wake(self):
        """Wait out the other side's spinning threads, and start its own with an untimed repeat."""
        time.sleep(PAUSE_SECONDS)
        if self._last is not None:
            self._run(self._last)


def peer(model):
    """For a benchmark model's name, or any model's bytes."""
    source = model if isinstance(model, bytes) else models.path(model)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return Side(lambda feeds: session.run(None, feeds), names)


def in_turns(sides, work):
    """Each side does the work, a block at a time. Yields the last result of each in a block."""
    streams = [work(side) for side in sides]
    while True:
        results = []
        for side, stream in zip(sides, streams, strict=True):
            side.wake()
            results += deque(itertools.islice(stream, BLOCK), maxlen=1)
        if not results:
            return
        yield results


def compared(ours, theirs, limit):
    """The figures of two lists of milliseconds. The ratio is one of totals, so every run counts."""

    def figures(times):
        return {
            "mean_ms": statistics.mean(times),
            "median_ms": statistics.median(times),
            "first_ms": times[0],
            "worst_later_ms": max(times[1:]),
        }

    return {
        "runs": len(ours),
        "moorage": figures(ours),
        "onnxruntime": figures(theirs),
        "ratio": sum(ours) / sum(theirs),
        "ratio_after_first": sum(ours[1:]) / sum(theirs[1:]),
        "limit": limit,
    }


def row(work, ours, theirs, limit, error):
    """For the report: the mean milliseconds of the runs after the first, which compiles."""
    mean, peer_mean = (statistics.mean(times[1:]) for times in (ours, theirs))
    return {
        "work": work,
        "unit": "ms",
        "moorage": mean,
        "peer": peer_mean,
        "peer_name": "onnxruntime",
        "ratio": mean / peer_mean,
        "limit": limit,
        "first_run": ours[0],
        "error": float(error),
        "missed": bool((limit and mean > limit * peer_mean) or not error < TOLERANCE),
    }


def added(load, model, feeds, shapes, limit):
    """What a new shape adds to a run, in milliseconds.

    That is far less than a long run varies by, so the shapes should make short runs. Each is run
    three times in a row. The figure is the median of the first time less the second, with its 95 %
    confidence interval. The third less the second is a control, which should come out near zero.
    """

    def work(run):
        for shape in shapes:
            given = feeds(*shape)
            for _ in range(3):
                run(given)
            yield shape

    def figures(times):
        first, second, third = np.reshape(times, (-1, 3)).T
        extra = np.sort(first - second)
        rank = max(0, math.floor(len(extra) / 2 - 0.98 * math.sqrt(len(extra))) - 1)
        return {
            "added_ms": float(np.median(extra)),
            "low_ms": float(extra[rank]),
            "high_ms": float(extra[-1 - rank]),
            "control_ms": float(np.median(third - second)),
            "run_ms": float(np.median(second)),
        }

    with load(model) as network:
        sides = Side(network.run), peer(model)
        deque(in_turns(sides, work), maxlen=0)
    ours, theirs = (figures(side.times) for side in sides)
    return {
        "kind": "added",
        "model": model,
        "shapes": len(shapes),
        "moorage": ours,
        "onnxruntime": theirs,
        "limit_ms": limit,
        "missed": ours["added_ms"] > limit,
    }


def plans(load, model, work):
    """The worst plan over its lower bound, and the worst arena over the largest plan so far.

    It is a pass of its own, since a report between two timed runs would disturb them.
    """
    over_bound, over_largest, largest = [1.0], [], Counter()
    with load(model) as network:
        for _ in work(network.run):
            report = network.report()
            for arena in report.arenas:
                key = arena.backend, arena.pool
                largest[key] = max(largest[key], arena.plan.size)
                if arena.plan.lower_bound:
                    over_bound.append(arena.plan.size / arena.plan.lower_bound)
            held = sum(memory.working_bytes for memory in report.memory.values())
            over_largest.append(held / largest.total())
    return {
        "kind": "plans",
        "model": model,
        "runs": len(over_largest),
        "plan_over_bound": max(over_bound),
        "plan_limit": PLAN_LIMIT,
        "arena_over_plan": max(over_largest),
        "arena_limit": ARENA_LIMIT,
        "missed": max(over_bound) > PLAN_LIMIT or max(over_largest) > ARENA_LIMIT,
    }
