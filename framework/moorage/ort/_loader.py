"""Where sessions are loaded: the user's choice of backends, and the runtimes that they share."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from moorage import Network, Runtime
from moorage._arguments import checked_concurrency, mapping_of
from moorage._fork import watch_forks
from moorage.memory import Allocator

_THREADS = "threads"
"""The option through which a backend gets a session's `intra_op_num_threads`."""


class Loader:
    """Loads sessions' models. A runtime has one set of threads, so each count has its runtime."""

    def __init__(
        self,
        backends: Sequence[str] | None = None,
        allocators: Mapping[str, Allocator] | None = None,
        options: Mapping[str, Mapping[str, Any]] | None = None,
        concurrency: int | None = None,
    ) -> None:
        self._backends, self.concurrency = backends, checked_concurrency(concurrency)
        self._allocators, self._options = allocators, dict(mapping_of("options", options))
        self._runtimes: dict[int, Runtime] = {}
        self._after_fork()
        watch_forks(self)

    def check(self) -> None:
        """Refuse a wrong choice now. A library might hide the error of a later load."""
        if self._backends is not None or self._allocators or self._options:
            self._runtime(0)._backends.candidates(self._backends)

    def load(self, model: str | bytes, threads: int, **arguments: Any) -> Network:
        """`threads` is 0 for the backends' own default."""
        runtime = self._runtime(max(threads, 0))
        return runtime.load(
            model, backends=self._backends, concurrency=self.concurrency, **arguments
        )

    def _runtime(self, threads: int) -> Runtime:
        with self._lock:
            if threads not in self._runtimes:
                options = self._with_threads(threads) if threads else self._options
                self._runtimes[threads] = Runtime(allocators=self._allocators, options=options)
            return self._runtimes[threads]

    def _with_threads(self, threads: int) -> dict[str, Mapping[str, Any]]:
        """The user's own option wins over the library's."""
        known = self._runtime(0)._backends.all()
        threaded = (name for name, each in known.items() if _THREADS in each.backend.options)
        counts = {name: {_THREADS: threads, **self._options.get(name, {})} for name in threaded}
        return {**self._options, **counts}

    def _after_fork(self) -> None:
        self._lock = threading.RLock()


current = Loader()
"""That of new sessions. `install` replaces it."""
