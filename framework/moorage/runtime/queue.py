"""Runs that were submitted, and wait for a thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from moorage._fork import watch_forks
from moorage.errors import StateError
from moorage.memory._ledger import refuse_inside_allocator

WAITING = 64
"""Past this many unfinished runs for each worker, `submit` blocks."""

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")


class _Thread(threading.local):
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
        self._closed = False
        self._after_fork()
        watch_forks(self)

    def submit(
        self, work: Callable[[*_Arguments], _Result], *arguments: *_Arguments
    ) -> Future[_Result]:
        refuse_inside_allocator("submit a run")
        room = self._room
        if not room.acquire(blocking=not on_worker()):
            raise StateError("The queue is full, and a callback cannot wait for it to drain.")
        try:
            with self._lock:
                future = self._open_executor().submit(work, *arguments)
        except BaseException as error:
            room.release()
            if type(error) is RuntimeError:  # the interpreter is exiting, or has no thread to give
                raise StateError(f"Cannot submit to network {self._name!r}: {error}.") from None
            raise
        future.add_done_callback(lambda _: room.release())
        return future

    def close(self) -> None:
        """Refuse new work, and wait for what was submitted."""
        with self._lock:
            self._closed = True
            if self._executor is not None:
                self._draining.append(self._executor)
                self._executor = None
        while self._draining:  # one that an interrupt left behind is waited for next time
            self._draining[-1].shutdown()
            self._draining.pop()

    def reopen(self) -> None:
        self._closed = False

    def _open_executor(self) -> ThreadPoolExecutor:
        if self._closed:
            raise StateError(f"Network {self._name!r} was unloaded. Load it again to use it.")
        if self._executor is None:
            self._executor = ThreadPoolExecutor(self._workers, "moorage-run", _become_worker)
        return self._executor

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self._room = threading.Semaphore(WAITING * self._workers)
        self._executor = None
        self._draining: list[ThreadPoolExecutor] = []
