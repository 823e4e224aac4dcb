"""Runs that were submitted, and wait for a thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from moorage._fork import watch_forks
from moorage._interrupts import POLL_SECONDS, allow_interrupt, uninterrupted
from moorage.errors import StateError
from moorage.memory._ledger import refuse_inside_allocator

MAX_WAITING = 64
"""Past this many unfinished runs for each worker, `submit` blocks."""

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")


class _Thread(threading.local):
    """Whether the present thread is one that serves a queue."""

    is_worker = False


_thread = _Thread()


def on_worker() -> bool:
    """Whether this thread runs submitted work, and therefore also futures' callbacks."""
    return _thread.is_worker


def _become_worker() -> None:
    _thread.is_worker = True


class RunQueue:
    """A bounded queue with a thread for each workspace. Threads start with the first run."""

    _executor: ThreadPoolExecutor | None

    def __init__(self, name: str, workers: int) -> None:
        self._name, self._workers = name, workers
        self.refusal = f"Network {name!r} was unloaded. Load it again to use it."
        """What a caller is told once the network is gone."""
        self._closed = False
        self._after_fork()
        watch_forks(self)

    @uninterrupted
    def submit(
        self, work: Callable[[*_Arguments], _Result], *arguments: *_Arguments
    ) -> Future[_Result]:
        refuse_inside_allocator("submit a run")
        with self._changed:
            if on_worker() and self._unfinished >= MAX_WAITING * self._workers:
                raise StateError("The queue is full, and a callback cannot wait for it to drain.")
            self._wait_until_fewer_than(MAX_WAITING * self._workers)
            try:
                future = self._open_executor().submit(work, *arguments)
            except RuntimeError as error:
                if type(error) is not RuntimeError:
                    raise
                # The interpreter is exiting, or has no thread to give.
                raise StateError(f"Cannot submit to network {self._name!r}: {error}.") from None
            self._unfinished += 1
        future.add_done_callback(self._finished)
        return future

    def close(self) -> None:
        """Refuse new work, and wait for what was submitted. The caller must be `uninterrupted`."""
        with self._changed:
            self._closed = True
            self._wait_until_fewer_than(1)
            executor, self._executor = self._executor, None
        if executor is not None:
            executor.shutdown()

    def reopen(self) -> None:
        self._closed = False

    def _wait_until_fewer_than(self, count: int) -> None:
        while self._unfinished >= count:
            self._changed.wait(POLL_SECONDS)
            allow_interrupt()

    @uninterrupted
    def _finished(self, _: object) -> None:
        with self._changed:
            self._unfinished -= 1
            self._changed.notify_all()

    def _open_executor(self) -> ThreadPoolExecutor:
        if self._closed:
            raise StateError(self.refusal)
        if self._executor is None:
            self._executor = ThreadPoolExecutor(self._workers, "moorage-run", _become_worker)
        return self._executor

    def _after_fork(self) -> None:
        self._changed = threading.Condition()
        self._unfinished = 0
        self._executor = None
