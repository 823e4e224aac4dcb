"""Checks of what shows only under threads, or after many rounds."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from moorage.memory import Track
from moorage.runtime.network import Network
from moorage.testing._allocator import open_descriptors
from moorage.testing._case import Case
from moorage.testing._memory import default_allocator
from moorage.testing._subject import Trial
from moorage.testing._verdict import during, expect

_THREADS = 4
_RUNS = 15
_ROUNDS = 6
_PATIENCE = 2.0
"""Seconds for threads that were told to stop to be gone."""


def threads(trial: Trial) -> str:
    """Threads that share networks get their own results; runs overlap if `async_execution`."""
    case = trial.probe(rows=509)
    networks = [trial.load(case, concurrency=_THREADS // 2) for _ in range(2)]
    turns = [case.shuffled(seed) for seed in range(_THREADS)]
    for turn in turns:
        with during(f"{case.name}, on one thread"):
            turn.verify(networks[0].run(turn.inputs))
    start = threading.Barrier(_THREADS)

    def work(network: Network, turn: Case) -> None:
        start.wait()
        for _ in range(_RUNS):
            turn.verify(network.run(turn.inputs))

    overlap = trial.capabilities.async_execution
    manner = "at once, as `async_execution` claims they can" if overlap else "in turn"
    with ThreadPoolExecutor(_THREADS) as pool, during(f"With {_THREADS} threads running {manner}"):
        list(pool.map(work, networks * (_THREADS // 2), turns))
    return f"{_THREADS} threads on two networks, running {'at once' if overlap else 'in turn'}"


def leaks(trial: Trial) -> str:
    """Neither a network nor the backend itself leaves a block, a descriptor or a thread behind."""
    case = trial.probe()
    _cycle(trial, case)  # a driver may start threads that stay for the life of the process
    before = _held()
    for _ in range(_ROUNDS):
        _cycle(trial, case)
    _expect_no_growth(before, "loading, running and unloading a network")
    before = _held()
    for _ in range(_ROUNDS):
        with trial.subject.started() as other:
            _cycle(other, case)
    _expect_no_growth(before, "opening, using and closing the backend")
    return f"{_ROUNDS} loads, and {_ROUNDS} runtimes"


def _cycle(trial: Trial, case: Case) -> None:
    tracked = Track(default_allocator(trial))
    network = trial.load(case, allocators={trial.id: tracked})
    network.run(case.inputs)
    warm = tracked.stats.allocations
    network.run(case.inputs)
    expect(tracked.stats.allocations == warm, f"A warm run of {case.name} took new blocks.")
    network.unload()
    left = tracked.stats.live_bytes
    expect(not left, f"After {case.name} was unloaded, {left} bytes were not given back.")


def _held() -> dict[str, int]:
    tasks = Path("/proc/self/task")  # has the threads of native code too
    count = sum(1 for _ in tasks.iterdir()) if tasks.is_dir() else threading.active_count()
    return {"file descriptors": open_descriptors(), "threads": count}


def _expect_no_growth(before: dict[str, int], activity: str) -> None:
    """A leak grows with each round; one or two more may be a pool that filled late."""
    deadline = time.monotonic() + _PATIENCE
    while leaked := [f"{n} {kind}" for kind, n in _growth(before).items() if n >= _ROUNDS - 1]:
        fault = f"{_ROUNDS} rounds of {activity} left {' and '.join(leaked)} behind."
        expect(time.monotonic() < deadline, fault)
        gc.collect()
        time.sleep(0.1)


def _growth(before: dict[str, int]) -> dict[str, int]:
    return {kind: count - before[kind] for kind, count in _held().items()}
