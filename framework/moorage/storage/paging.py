"""Faulting fresh memory in, just before a file is read into it.

A huge page is the quickest way, if the kernel has one at hand. If it must first compact memory, or
a hypervisor must find the frames, it is ten times slower, and small pages win. So once a fault has
stalled, the rest of that read does without huge pages. The allocator's advice stays as it was, and
`khugepaged` joins the small pages later.
"""

import ctypes
import mmap
import threading
import time
from typing import Self

from moorage.graph.values import Array

_MADV_POPULATE_WRITE = 23
_PR_SET_THP_DISABLE, _PR_GET_THP_DISABLE = 41, 42
_STALL_SECONDS = 0.002
"""Clearing a huge page takes a tenth of this on a server, and half on a small board."""

_libc = ctypes.CDLL(None)
_switch = threading.Lock()
"""The switch is the whole process's. Whoever holds this has turned huge pages off."""


class Pager:
    """Serves the threads of one read. Huge pages are allowed again when it ends."""

    def __init__(self) -> None:
        self._switched = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._switched:
            _prctl(_PR_SET_THP_DISABLE, 0)
            _switch.release()

    def populate(self, piece: Array) -> None:
        """Before Linux 5.14 this does nothing, and the read itself takes the faults."""
        skipped, start = piece.ctypes.data % mmap.PAGESIZE, time.thread_time()
        address, size = piece.ctypes.data - skipped, piece.size + skipped
        _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), _MADV_POPULATE_WRITE)
        if time.thread_time() - start > _STALL_SECONDS and _switch.acquire(blocking=False):
            if _prctl(_PR_GET_THP_DISABLE, 0) == 0 and _prctl(_PR_SET_THP_DISABLE, 1) == 0:
                self._switched = True
            else:  # the process has a setting of its own
                _switch.release()


def _prctl(option: int, value: int) -> int:
    return int(_libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))
