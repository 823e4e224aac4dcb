"""The threads that all networks of a runtime share. They are native, and never hold the GIL."""

import ctypes
import os
import signal
import threading
import weakref
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from moorage_cpu._jit.board import LANES, LINE, SIZE
from moorage_cpu._jit.linker import Code

_Native = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


class ThreadPool:
    """A runtime's helper threads.

    Helpers start with the first program that can use them. Without them, programs still run.
    """

    def __init__(self, size: int) -> None:
        self._codes: list[Sequence[Code]] = []
        self._size = size
        self._closed = False
        self._renew()

    def set_scheduler(self, codes: Sequence[Code]) -> None:
        """Each program offers the scheduler's three kernels, and the first offer holds."""
        if not self._codes:
            self._codes.append(codes)  # two threads may get here, and must agree
        leader, self._helper, self._shutdown = self._codes[0]
        self._lead = _Native(leader.address)

    def _renew(self) -> None:
        self._board = np.zeros(LANES + self._size * LINE, np.int64)
        self._board[SIZE] = self._size
        self._address = self._board.ctypes.data
        self._lock = threading.Lock()
        self._stop: weakref.finalize[[], ThreadPool] | None = None

    def run(self, table: int, steps: int, shared: bool, times: int) -> None:
        """Run a table in one native call, which not even a KeyboardInterrupt cuts short."""
        if shared and self._stop is None:
            self._start()
        self._lead(self._address, table, steps, times)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._stop:
                self._stop()

    def after_fork(self) -> None:
        """The child has none of the threads, and the board may show a run that was under way."""
        self._renew()

    def _start(self) -> None:
        with self._lock:
            if self._stop is None and not self._closed:
                helpers = _Helpers(self._board, self._helper, self._shutdown)
                self._stop = weakref.finalize(self, helpers.stop)
                helpers.start(range(1, self._size))


class _Helpers:
    """Holds all that the threads use, until they have ended."""

    def __init__(self, board: NDArray[np.int64], life: Code, shutdown: Code) -> None:
        self._board, self._life, self._shutdown = board, life, shutdown
        self._libc = ctypes.CDLL(None)
        self._process = os.getpid()
        self._threads: list[tuple[ctypes.c_ulong, ctypes.Array[ctypes.c_int64]]] = []

    def start(self, numbers: Sequence[int]) -> None:
        # Threads inherit the mask. Signals must reach Python's threads, which can act on them.
        faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
            for number in numbers:
                self._start(number)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _start(self, number: int) -> None:
        """If the system refuses a thread, the others take its lane."""
        thread, note = ctypes.c_ulong(), (ctypes.c_int64 * 2)(self._board.ctypes.data, number)
        self._threads.append((thread, note))
        life = ctypes.c_void_p(self._life.address)
        if self._libc.pthread_create(ctypes.byref(thread), None, life, note):
            self._threads.pop()
        else:
            self._libc.pthread_setname_np(thread, b"moorage-cpu")

    def stop(self) -> None:
        if os.getpid() != self._process:
            return
        _Native(self._shutdown.address)(self._board.ctypes.data, None, 0, None)
        # A KeyboardInterrupt must not free the code under a thread: `map` runs no bytecode.
        threads = [thread for thread, _ in self._threads if thread.value]
        list(map(self._libc.pthread_join, threads, [None] * len(threads)))
