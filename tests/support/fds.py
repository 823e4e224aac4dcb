"""Memory behind file descriptors, and counts of what a process holds."""

import gc
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from moorage.memory import Block, DmaHeapAllocator, MemorySource, _dmabuf
from moorage.testing._leaks import open_descriptors
from tests.support import require

REAL = "MOORAGE_TEST_REAL_DMA_BUFS" in os.environ
"""Set by scripts/test-dmabuf, whose kernel has both udmabuf and a dma-buf heap."""

real_only = pytest.mark.skipif(not REAL, reason="needs real dma-bufs: run scripts/test-dmabuf")


def memfd(size, name="test"):
    require(hasattr(os, "memfd_create"), "Linux")
    fd = os.memfd_create(name, os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, size)
    return fd


def block_of(fd, size, source):
    """A block that takes the fd over."""
    try:
        return Block.from_fd(fd, size, source)
    finally:
        os.close(fd)


def held():
    """The open fds, and the mappings of shared memory. Other tests' may go at any time."""
    gc.collect()
    mappings = Path("/proc/self/maps").read_text().splitlines()
    return open_descriptors() | {line for line in mappings if line.split()[1].endswith("s")}


class DmaBufs:
    """Real dma-bufs under scripts/test-dmabuf. Elsewhere, memfds that Moorage takes for them."""

    def __init__(self, monkeypatch):
        self.syncs = []
        """Each DMA_BUF_IOCTL_SYNC, as "begin r" or "end rw"."""
        self.watcher = lambda fd, mode, end: None
        """It is told of each too."""
        self._open = Counter()
        self._ioctl = _dmabuf.sync
        monkeypatch.setattr(_dmabuf, "sync", self._sync)
        if not REAL:
            monkeypatch.setattr(_dmabuf, "is_dma_buf", _is_stand_in)

    def block(self, size, source=MemorySource.DMA_BUF):
        if not REAL:
            return block_of(memfd(-(-size // 4096) * 4096, "dmabuf"), size, source)
        whole = DmaHeapAllocator().allocate(size, 1)
        return Block.from_fd(whole.fd, size, source)

    def allocator(self, source=MemorySource.DMA_BUF):
        return _Allocator(self, source)

    @property
    def balanced(self):
        return not any(self._open.values())

    def _sync(self, fd, mode, *, end):
        self.syncs.append(f"{'end' if end else 'begin'} {mode}")
        self._open[os.fstat(fd).st_ino, mode] += -1 if end else 1
        self.watcher(fd, mode, end)
        if REAL:
            self._ioctl(fd, mode, end=end)


class _Allocator:
    def __init__(self, dma_bufs, source):
        self.dma_bufs, self.source = dma_bufs, source

    def allocate(self, size, alignment):
        return self.dma_bufs.block(size, self.source)

    def free(self, block):
        block.close()


def _is_stand_in(fd):
    return "memfd:dmabuf" in str(Path(f"/proc/self/fd/{fd}").readlink())


def behind_the_back(fd, shape, dtype, offset=0):
    """What a camera or a display sees of an fd. No hardware protects a test's buffers."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    source = MemorySource.DMA_BUF if _dmabuf.is_dma_buf(fd) else MemorySource.HOST
    return Block.from_fd(fd, size, source, offset).view().view(dtype).reshape(shape)


@pytest.fixture
def dma_bufs(monkeypatch):
    made = DmaBufs(monkeypatch)
    yield made
    assert made.balanced, f"a CPU access to a dma-buf was left open: {made.syncs}"
