"""Timed runs for `moorage bench`: of one set of inputs, or of a stream of random shapes."""

from __future__ import annotations

import math
import random
import statistics
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from moorage._progress import progress
from moorage.cli import files
from moorage.cli.sizes import Sizes, sized
from moorage.errors import InputError

if TYPE_CHECKING:
    from moorage import Network
    from moorage.graph.values import Array

_WARM_RUNS = 3
_FIRST_TRIES = 1000


class SameInputs:
    """The same inputs in every run. The first few runs warm it up, and do not count."""

    def __init__(self, network: Network, sizes: Sizes, given: Mapping[str, Array]) -> None:
        self._network = network
        self.feeds = {**given, **files.random_inputs(sizes.largest(network.inputs, given))}

    def measure(self, seconds: float, concurrency: int) -> dict[str, Any]:
        first = self._once()
        times, elapsed = _keep_running(self._once, seconds, concurrency, _WARM_RUNS)
        return _figures(first, times, len(times) / elapsed) | {"stream": None}

    def draw(self) -> Mapping[str, Array]:
        return self.feeds

    def _once(self) -> float:
        return _timed(self._network, self.feeds)


class RandomShapes:
    """Seeded random shapes within the ranges. Every run counts, since any may meet a new shape."""

    def __init__(self, network: Network, sizes: Sizes, given: Mapping[str, Array]) -> None:
        self._network, self._given = network, given
        self._choices = sizes.choices(network.inputs, given)
        self._values = files.random_inputs(sizes.largest(network.inputs, given))
        self._random, self._lock = random.Random(0), threading.Lock()
        self._seen: set[tuple[tuple[int, ...], ...]] = set()
        self._refused, self._reason = 0, ""
        self.feeds: Mapping[str, Array] = {}
        """Those of the last run that the model took."""

    def measure(self, seconds: float, concurrency: int) -> dict[str, Any]:
        while (first := self._once()) is None:
            if self._refused == _FIRST_TRIES:
                raise InputError(
                    f"The model refused the first {_FIRST_TRIES:,} random shapes. Narrow the "
                    f"ranges, or give them a step. The last one failed so: {self._reason}"
                )
        times, elapsed = _keep_running(self._once, seconds, concurrency, 0)
        counts = {
            "shapes": len(self._seen),
            "refused": self._refused,
            "delayed_runs": self._network.report().delayed_runs,
        }
        return _figures(first, [first, *times], len(times) / elapsed) | {"stream": counts}

    def _once(self) -> float | None:
        """None if the model refuses the shapes."""
        feeds = self.draw()
        try:
            taken = _timed(self._network, feeds)
        except InputError as error:
            with self._lock:
                self._refused, self._reason = self._refused + 1, str(error)
            return None
        self._seen.add(tuple(array.shape for array in feeds.values()))
        self.feeds = feeds
        return taken

    def draw(self) -> Mapping[str, Array]:
        """Each array is the start of the largest one, so that making it takes no time."""
        with self._lock:
            chosen = {axis: self._random.choice(sizes) for axis, sizes in self._choices.items()}
        feeds = dict(self._given)
        for name, values in self._values.items():
            pairs = zip(sized(self._network.inputs[name], chosen).dims, values.shape, strict=True)
            shape = [size if isinstance(size, int) else usual for size, usual in pairs]
            feeds[name] = values.reshape(-1)[: math.prod(shape)].reshape(shape)
        return feeds


def _timed(network: Network, feeds: Mapping[str, Array]) -> float:
    start = time.perf_counter()
    network.run(feeds)
    return time.perf_counter() - start


def _keep_running(
    once: Callable[[], float | None], seconds: float, concurrency: int, warm_runs: int
) -> tuple[list[float], float]:
    """The seconds of each run that took place, and of them all."""

    def until(deadline: float) -> list[float | None]:
        times = [once()]
        while (left := deadline - time.perf_counter()) > 0 and not stopped:
            progress("Measuring", seconds - left, seconds)
            times.append(once())
        return times

    stopped = False
    with ThreadPoolExecutor(concurrency) as pool:
        try:
            list(pool.map(lambda _: once(), range(warm_runs * concurrency)))
            start = time.perf_counter()
            shares = pool.map(until, [start + seconds] * concurrency)
            times = [each for share in shares for each in share if each is not None]
            return times, time.perf_counter() - start
        finally:
            stopped = True


def _figures(first: float, times: list[float], rate: float) -> dict[str, Any]:
    times = sorted(times)
    latency = {
        "min": times[0],
        "median": statistics.median(times),
        "p99": times[len(times) * 99 // 100],
        "max": times[-1],
    }
    return {
        "first_run_seconds": first,
        "runs": len(times),
        "latency_ms": {name: value * 1e3 for name, value in latency.items()},
        "runs_per_second": rate,
    }
