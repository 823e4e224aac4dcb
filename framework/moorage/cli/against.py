"""`moorage bench --against`: the same runs on Moorage and on another runtime, in turns."""

from __future__ import annotations

import importlib.util
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from moorage import Network
from moorage._progress import progress
from moorage.cli.compare import difference
from moorage.cli.files import as_arrays
from moorage.errors import InputError, UnsupportedError, unknown
from moorage.graph.values import Array

Feeds: TypeAlias = Mapping[str, Array]

_PEERS = ("onnxruntime",)
_TURN_SECONDS = 0.1
_PAUSE_SECONDS = 0.05
"""Both sides' threads spin for a while after a run, which would slow the other side."""


def check_peer(name: str) -> None:
    """Refuse a peer that is not here, without the cost of importing it."""
    if name not in _PEERS:
        raise unknown("runtime", name, _PEERS)
    if (found := importlib.util.find_spec(name)) is None:
        raise UnsupportedError(f"{name} is not installed. Get it with `pip install {name}`.")
    if found.name != name:
        raise InputError(f"Moorage stands in for {name} in this process, so it cannot be the peer.")


class Comparison:
    """A network, and the same model on onnxruntime's CPU provider with as many threads."""

    def __init__(self, model: Path, network: Network, threads: int) -> None:
        peer = importlib.import_module("onnxruntime")
        self._peer, self._network = peer, network
        options = peer.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        start = time.perf_counter()
        try:
            self._session = peer.InferenceSession(model, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise UnsupportedError(f"onnxruntime cannot load this model: {error}") from None
        self._load_seconds = time.perf_counter() - start

    def measure(self, first: Feeds, draw: Callable[[], Feeds], seconds: float) -> dict[str, Any]:
        """`first` warms the peer up and checks its outputs. The ratio is one of total times."""
        ours, theirs = as_arrays(self._network.run(first)), as_arrays(self._run_peer(first))
        error = max(difference(ours[name], theirs[name]) for name in ours)
        own: list[float] = []
        other: list[float] = []
        while not own or sum(own) + sum(other) < seconds:
            progress("Comparing", sum(own) + sum(other), seconds)
            taken = self._our_turn(draw, min(seconds, _TURN_SECONDS)) or [
                (first, self._time(first))
            ]
            own += (each for _, each in taken)
            time.sleep(_PAUSE_SECONDS)
            other += (_timed(self._run_peer, feeds) for feeds, _ in taken)
        return {
            "name": f"onnxruntime {self._peer.__version__}",
            "load_seconds": self._load_seconds,
            "runs": len(own),
            "mean_ms": statistics.fmean(other) * 1e3,
            "own_mean_ms": statistics.fmean(own) * 1e3,
            "ratio": sum(own) / sum(other),
            "difference": error,
        }

    def _our_turn(self, draw: Callable[[], Feeds], seconds: float) -> list[tuple[Feeds, float]]:
        time.sleep(_PAUSE_SECONDS)
        taken, end = [], time.perf_counter() + seconds
        while time.perf_counter() < end:
            with suppress(InputError):  # a shape that the model refuses
                taken.append((feeds := draw(), self._time(feeds)))
        return taken

    def _time(self, feeds: Feeds) -> float:
        return _timed(self._network.run, feeds)

    def _run_peer(self, feeds: Feeds) -> dict[str, Any]:
        names = list(self._network.outputs)
        try:
            return dict(zip(names, self._session.run(names, feeds), strict=True))
        except Exception as error:
            raise UnsupportedError(f"onnxruntime cannot run these inputs: {error}") from None


def _timed(run: Callable[[Feeds], object], feeds: Feeds) -> float:
    start = time.perf_counter()
    run(feeds)
    return time.perf_counter() - start
