"""Holding Ctrl-C back while memory changes hands, so that no block or lock is left half taken.

Python raises `KeyboardInterrupt` between any two lines of the main thread. In an `uninterrupted`
function the signal's handler waits instead: until that function returns, or until it does
something `interruptibly`, such as compiling or waiting for another thread.
"""

import _signal  # type: ignore[import-not-found]  # `signal` spends microseconds on enums
import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_SIGNALS = [int(getattr(signal, n)) for n in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, n)]
"""Those whose handlers commonly raise: to stop a program, or to end a time limit."""
POLL_SECONDS = 0.05
"""How often a thread that waits for a lock looks for signals."""
_PATIENCE_SECONDS = 3.0
"""After this many seconds, a second signal gets through, for a plugin may be stuck."""


class _Gate:
    """Stands in for the main thread's signal handlers."""

    def __init__(self) -> None:
        self.thread = threading.main_thread().ident
        self.holding = self.installed = False
        self._handlers: dict[int, Callable[..., Any]] = {}
        self._pending: dict[int, float] = {}

    def __call__(self, number: int, frame: FrameType | None) -> None:
        since = self._pending.setdefault(number, time.monotonic())
        if not self.holding or time.monotonic() - since > _PATIENCE_SECONDS:
            self.deliver(frame)

    def close(self, outermost: bool) -> None:
        self.holding = self.installed = True
        for number in _SIGNALS if outermost else ():
            if callable(handler := _signal.getsignal(number)) and handler is not self:
                self._handlers[number] = handler
                _signal.signal(number, self)

    def open(self, outermost: bool) -> None:
        """It does no harm to call this twice."""
        for number, handler in self._handlers.items() if outermost else ():
            if _signal.getsignal(number) is self:
                _signal.signal(number, handler)
        self.holding, self.installed = False, not outermost
        self.deliver()

    def deliver(self, frame: FrameType | None = None) -> None:
        """Call the real handlers. If one raises, the cleaning up that follows is held again."""
        holding, self.holding = self.holding, self.installed
        while self._pending:
            number, _ = self._pending.popitem()
            self._handlers[number](number, frame)
        self.holding = holding

    def after_fork(self) -> None:
        if self.thread != threading.get_ident():  # the main thread's call will never return here
            self.thread = threading.get_ident()
            self._pending.clear()
            self.open(outermost=True)


_gate = _Gate()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_gate.after_fork)


def uninterrupted(work: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Make signals wait for the end of a function."""

    @functools.wraps(work)
    def held(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if _gate.holding or threading.get_ident() != _gate.thread:
            return work(*args, **kwargs)
        outermost = not _gate.installed
        try:
            try:
                _gate.close(outermost)
                return work(*args, **kwargs)
            finally:
                _gate.open(outermost)
        except BaseException:  # a signal may have come while the gate was opening
            _gate.open(outermost)
            raise

    return held


def interruptibly(work: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call something that is long, and that leaves nothing behind if it is cut short."""
    if not _gate.holding or threading.get_ident() != _gate.thread:
        return work(*arguments)
    try:
        _gate.holding = False
        _gate.deliver()
        return work(*arguments)
    finally:
        _gate.holding = True


def allow_interrupt() -> None:
    """A point in long work at which it may be cut short."""
    interruptibly(lambda: None)


@contextmanager
def waiting_for(lock: "threading.Lock | threading.RLock") -> Iterator[None]:
    """`with lock`, in an `uninterrupted` function whose wait for it may be cut short."""
    while not lock.acquire(timeout=POLL_SECONDS):
        allow_interrupt()
    try:
        yield
    finally:
        lock.release()
