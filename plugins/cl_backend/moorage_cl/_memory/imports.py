"""Buffers of the driver's over file descriptors, and who closes those.

A dma-buf is imported once, whole, however many tensors lie in it. Imports of its parts would
overlap, since each must start at its first byte, and the driver would look after each alone.
"""

from __future__ import annotations

import fcntl
import os
import resource
import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress

import pyopencl as cl

from moorage.errors import UnsupportedError
from moorage.memory import Block, MemorySource
from moorage_cl._memory import extensions
from moorage_cl._memory.buffers import Buffers


class Uses:
    """Counts the uses of a buffer that overlap, so that it changes hands once for them all."""

    def __init__(self) -> None:
        self.count = 0
        self._written = False
        self._lock = threading.Lock()

    def enter(self, if_first: Callable[[], None], *, writes: bool) -> None:
        with self._lock:
            if self.count == 0:
                if_first()
                self._written = False
            self.count += 1
            self._written |= writes

    def leave(self, if_last: Callable[[bool], None]) -> None:
        """`if_last` is told whether any of the uses wrote."""
        with self._lock:
            self.count -= 1
            if self.count == 0:
                if_last(self._written)


class Import:
    """A buffer that regions share. It is released when the last of them drops this object."""

    def __init__(self, buffers: Buffers, buffer: cl.Buffer) -> None:
        self.buffer = buffers.hold(buffer)
        self.uses = Uses()
        self.afterwards = ExitStack()
        """What to close once the buffer has gone."""
        weakref.finalize(self, _release, buffers, buffer, self.afterwards).atexit = False


def _release(buffers: Buffers, buffer: cl.Buffer, afterwards: ExitStack) -> None:
    with afterwards:
        buffers.release(buffer)


_dma_bufs: weakref.WeakValueDictionary[Hashable, Import] = weakref.WeakValueDictionary()


def of_dma_buf(
    buffers: Buffers, block: Block, make: Callable[[Block], Import], *, padding: int = 0
) -> Import:
    """The import of the dma-buf that a block lies in, but for `padding` bytes at its end."""
    fd, end = extensions.fd_of(block), block.offset + block.size
    size = min(os.lseek(fd, 0, os.SEEK_END) - padding, buffers.device.largest_buffer)
    if end > size:
        raise UnsupportedError(f"it ends at byte {end} of a dma-buf, and the device reaches {size}")
    key = (buffers.device.context.int_ptr, block.file, block.source, block.readonly)
    if known := _dma_bufs.get(key):
        return known
    with ExitStack() as undo:
        whole = Block.from_fd(fd, size, block.source)
        undo.callback(whole.close)
        made = make(whole)
        made.afterwards.push(undo.pop_all())
    return _dma_bufs.setdefault(key, made)


class KhronosImporter:
    """Imports with `cl_khr_external_memory`, and closes the fds that the driver will not.

    The specification gives the fd to the driver, but many releases of Intel's never close it.
    """

    _learning = threading.Lock()

    def __init__(self, buffers: Buffers) -> None:
        self._buffers, self._device = buffers, buffers.device
        self._ours_to_close: dict[MemorySource, bool] = {}

    def __call__(self, block: Block) -> Import:
        if block.source not in self._ours_to_close:
            with self._learning:
                self._ours_to_close[block.source] = self._leaves_fd_open(block)
        fd = os.dup(extensions.fd_of(block))
        made = Import(self._buffers, extensions.import_khronos(self._device, block, fd))
        if self._ours_to_close[block.source]:
            made.afterwards.callback(os.close, fd)
        return made

    def _leaves_fd_open(self, block: Block) -> bool:
        """Import and release at once: no command then keeps the buffer, or its fd, for later."""
        original = extensions.fd_of(block)
        # New fds take the lowest free number, so no other thread reuses a high one meanwhile.
        high = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 1024) * 3 // 4
        fd = fcntl.fcntl(original, fcntl.F_DUPFD_CLOEXEC, high)
        extensions.import_khronos(self._device, block, fd).release()
        with suppress(OSError):
            if os.path.sameopenfile(fd, original):
                os.close(fd)
                return True
        return False
