"""Allocators whose blocks are file descriptors, which another process or a device can be given."""

import errno
import fcntl
import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from moorage.errors import AllocatorError, InputError, OutOfMemoryError, unknown
from moorage.memory._block import Block, MemorySource, check_request
from moorage.memory._sizes import format_size, round_up

_HEAPS = Path("/dev/dma_heap")
_HEAP_ALLOC, _HEAP_REQUEST = 0xC0184800, struct.Struct("QIIQ")  # length, fd, fd flags, heap flags
_UDMABUF = Path("/dev/udmabuf")
_UDMABUF_CREATE, _UDMABUF_REQUEST = 0x40187542, struct.Struct("IIQQ")  # memfd, flags, offset, size
_UDMABUF_CLOEXEC = 1
_UDMABUF_LIMIT = Path("/sys/module/udmabuf/parameters/size_limit_mb")


class _FdAllocator:
    """The base of allocators that make a file descriptor for each block."""

    source: MemorySource

    def allocate(self, size: int, alignment: int) -> Block:
        check_request(size, alignment)
        if alignment > mmap.PAGESIZE:
            raise InputError(f"{self!r} aligns to a page at most, not to {alignment} bytes.")
        size = round_up(max(size, 1), mmap.PAGESIZE)
        try:
            with _closing(self._create(size)) as fd:
                return Block.from_fd(fd, size, self.source)
        except OSError as error:
            exhausted = error.errno in (errno.ENOMEM, errno.ENOSPC, errno.EFBIG)
            kind = OutOfMemoryError if exhausted else AllocatorError
            raise kind(f"The kernel refused {self!r} {format_size(size)}: {error}.") from None

    def free(self, block: Block) -> None:
        block.close()

    def _create(self, size: int) -> int:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class MemfdAllocator(_FdAllocator):
    """Host memory that another process can map. It is sealed, so that nobody can resize it."""

    source = MemorySource.HOST

    def __init__(self) -> None:
        if not hasattr(os, "memfd_create"):
            raise AllocatorError("MemfdAllocator needs Linux.")

    def _create(self, size: int) -> int:
        return _sealed_memfd(size)


class UdmabufAllocator(_FdAllocator):
    """dma-bufs of ordinary pages, from /dev/udmabuf."""

    source = MemorySource.DMA_BUF

    def __init__(self) -> None:
        _check_device(_UDMABUF, "CONFIG_UDMABUF")

    def _create(self, size: int) -> int:
        limit = int(_UDMABUF_LIMIT.read_text()) << 20 if _UDMABUF_LIMIT.exists() else size
        if size > limit:
            raise OutOfMemoryError(
                f"A udmabuf holds {format_size(limit)} at most, not {format_size(size)}. "
                f"Raise {_UDMABUF_LIMIT}, or use DmaHeapAllocator."
            )
        with _closing(_sealed_memfd(size)) as memfd, _closing(_open(_UDMABUF)) as device:
            request = bytearray(_UDMABUF_REQUEST.pack(memfd, _UDMABUF_CLOEXEC, 0, size))
            return int(fcntl.ioctl(device, _UDMABUF_CREATE, request))


class DmaHeapAllocator(_FdAllocator):
    """dma-bufs from a heap in /dev/dma_heap.

    The kernel does not say which heaps the hardware protects: pass `protected=True` for those.
    """

    def __init__(self, heap: str = "system", *, protected: bool = False) -> None:
        heaps = [path.name for path in _HEAPS.glob("*")]
        if heaps and heap not in heaps:
            raise unknown("dma-buf heap", heap, heaps)
        self._device = _HEAPS / str(heap)
        _check_device(self._device, "CONFIG_DMABUF_HEAPS")
        self.source = MemorySource.DMA_BUF_PROTECTED if protected else MemorySource.DMA_BUF

    def _create(self, size: int) -> int:
        request = bytearray(_HEAP_REQUEST.pack(size, 0, os.O_RDWR | os.O_CLOEXEC, 0))
        with _closing(_open(self._device)) as device:
            fcntl.ioctl(device, _HEAP_ALLOC, request)
        return int(_HEAP_REQUEST.unpack(request)[1])

    def __repr__(self) -> str:
        protected = ", protected=True" if self.source is MemorySource.DMA_BUF_PROTECTED else ""
        return f"DmaHeapAllocator({self._device.name!r}{protected})"


def _sealed_memfd(size: int) -> int:
    if size > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:  # trying would wake the OOM killer
        raise OSError(errno.ENOMEM, "It is more than the machine has")
    with _closing(os.memfd_create("moorage", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)) as fd:
        os.posix_fallocate(fd, 0, size)  # so that memory runs out here, and not in a run
        seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
        return os.dup(fd)


def _check_device(device: Path, option: str) -> None:
    try:
        os.close(_open(device))
    except OSError as error:
        raise AllocatorError(
            f"Cannot open {device}: {error.strerror}. It takes a Linux kernel with {option}, "
            "and a user who may read that device."
        ) from None


def _open(device: Path) -> int:
    return os.open(device, os.O_RDONLY | os.O_CLOEXEC)


@contextmanager
def _closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)
