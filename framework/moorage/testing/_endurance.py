"""Checks of what shows only under threads, or after many rounds."""

import gc
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor

from moorage.memory import Track
from moorage.runtime.network import Network
from moorage.testing._case import Case
from moorage.testing._leaks import live_threads, open_descriptors
from moorage.testing._memory import default_allocator
from moorage.testing._networks import networks
from moorage.testing._subject import Trial
from moorage.testing._verdict import during, expect

_THREADS = 4
_RUNS = 15
_ROUNDS = 6
_PATIENCE_SECONDS = 2.0
"""Seconds for threads that were told to stop to be gone."""
_HELD = {"file descriptors": open_descriptors, "threads": live_threads}


def threads(trial: Trial) -> str:
    """Threads that share networks get their own results; runs overlap if `async_execution`."""
    overlap = trial.capabilities.async_execution
    manner = "at once, as `async_execution` claims they can" if overlap else "in turn"
    cases = [trial.probe(rows=509), *trial.taken(networks(1, 24, 24)[:2])]
    trial.attempt(cases, lambda case: _share(trial, case, manner))
    return f"{_THREADS} threads on two networks, running {'at once' if overlap else 'in turn'}"


def _share(trial: Trial, case: Case, manner: str) -> None:
    pair = [trial.load(case, concurrency=_THREADS // 2) for _ in range(2)]
    turns = [case.shuffled(seed) for seed in range(_THREADS)]
    for turn in turns:
        with during("On one thread"):
            turn.verify(pair[0].run(turn.inputs))
    start = threading.Barrier(_THREADS)

    def work(network: Network, turn: Case) -> None:
        start.wait()
        for _ in range(_RUNS):
            turn.verify(network.run(turn.inputs))

    with ThreadPoolExecutor(_THREADS) as pool, during(f"With {_THREADS} threads running {manner}"):
        list(pool.map(work, pair * (_THREADS // 2), turns))


def leaks(trial: Trial) -> str:
    """Neither a network nor the backend itself leaves a block, a descriptor or a thread behind."""
    case = trial.probe()
    _cycle(trial, case)  # a driver may start threads that stay for the life of the process

    def in_a_new_runtime() -> None:
        with trial.subject.started(trial.journal) as other:
            _cycle(other, case)

    _expect_no_leak("loading, running and unloading a network", lambda: _cycle(trial, case))
    _expect_no_leak("opening, using and closing the backend", in_a_new_runtime)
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


def _expect_no_leak(activity: str, act: Callable[[], None]) -> None:
    """A leak leaves something from each round; a pool that fills late, from only one or two."""
    seen = {kind: held() for kind, held in _HELD.items()}
    gains: dict[str, list[set[Hashable]]] = {kind: [] for kind in _HELD}
    for _ in range(_ROUNDS):
        act()
        for kind, held in _HELD.items():
            before, seen[kind] = seen[kind], held()
            gains[kind].append(seen[kind] - before)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while leaked := [f"{n} {kind}" for kind in _HELD if (n := _left(gains[kind], _HELD[kind]()))]:
        fault = f"{_ROUNDS} rounds of {activity} left {' and '.join(leaked)} behind."
        expect(time.monotonic() < deadline, fault)
        gc.collect()
        time.sleep(0.1)


def _left(gains: list[set[Hashable]], held: set[Hashable]) -> int:
    """How many of the rounds' gains are still held, if nearly every round has some; else 0."""
    kept, later = [], set[Hashable]()
    for gain in reversed(gains):  # what was gained twice was given back between
        kept.append(gain & held - later)
        later |= gain
    return sum(map(len, kept)) if sum(map(bool, kept)) >= _ROUNDS - 1 else 0
