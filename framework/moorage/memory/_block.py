"""Blocks: bytes from an allocator, or from a caller."""

from __future__ import annotations

import enum
import mmap
import numbers
import os
import stat
from collections.abc import Hashable
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray

from moorage.errors import FileError, InputError, ProtectedError, StateError, UnsupportedError
from moorage.memory import _dmabuf
from moorage.memory._sizes import format_size


class MemorySource(enum.Enum):
    """What kind of memory a block is."""

    HOST = "host"
    DMA_BUF = "dma_buf"
    DMA_BUF_PROTECTED = "dma_buf_protected"
    OPAQUE_FD = "opaque_fd"
    DEVICE = "device"


HOST_ADDRESSABLE = frozenset({MemorySource.HOST, MemorySource.DMA_BUF})
DMA_BUFS = frozenset({MemorySource.DMA_BUF, MemorySource.DMA_BUF_PROTECTED})


class Allocator(Protocol):
    """Where a backend's memory comes from. Moorage never makes two calls into one at a time."""

    @property
    def source(self) -> MemorySource: ...

    def allocate(self, size: int, alignment: int) -> Block:
        """A writable block of at least `size` bytes. Raise `MemoryError` when there is none."""

    def free(self, block: Block) -> None:
        """Take back the very object that `allocate` returned."""


class Extent(NamedTuple):
    """A range of bytes in one address space, file or device buffer."""

    space: Hashable
    start: int
    end: int

    def overlaps(self, other: Extent) -> bool:
        return self.space == other.space and max(self.start, other.start) < min(self.end, other.end)


class Block:
    """Some bytes. Make one with `from_buffer`, `from_fd` or `from_device`."""

    owner: Any = None
    """The buffer or the device object that it was made from."""
    fd: int | None = None
    """The block's own duplicate of the file descriptor, closed with the block."""
    offset = 0
    """Where the block starts in `fd`."""
    device: Any = None
    readonly = False
    _mapping: NDArray[np.uint8] | None = None
    _address: int | None = None
    _file: Hashable = None

    def __init__(self, source: MemorySource, size: int) -> None:
        self.source = source
        self.size = size

    @classmethod
    def from_buffer(cls, buffer: Any) -> Block:
        """Host memory: anything contiguous with the buffer protocol. The block keeps it alive."""
        view = _bytes_of(buffer)
        block = cls(MemorySource.HOST, view.size)
        block.owner, block.readonly = buffer, not view.flags.writeable
        return block

    @classmethod
    def from_fd(cls, fd: int, size: int, source: MemorySource, offset: int = 0) -> Block:
        """`size` bytes at `offset` of a dma-buf, a memfd (which is `HOST`) or a driver's fd."""
        if not isinstance(source, MemorySource) or source is MemorySource.DEVICE:
            raise InputError(f"The source of an fd is a MemorySource but DEVICE, not {source!r}.")
        block = cls(source, _count("size", size))
        block.offset = _count("offset", offset)
        try:
            block.fd = os.dup(fd)
            _check_fd(block.fd, fd, source, block.offset + block.size)
            block.readonly = source is not MemorySource.OPAQUE_FD and _dmabuf.is_read_only(block.fd)
        except (OSError, TypeError, OverflowError) as error:
            block.close()
            raise FileError(f"Cannot use file descriptor {fd!r}: {error}.") from None
        except InputError:
            block.close()
            raise
        return block

    @classmethod
    def from_device(cls, memory: Any, size: int, device: Any = None) -> Block:
        """Memory that only one device can address. Its backend says what the two objects are."""
        block = cls(MemorySource.DEVICE, _count("size", size))
        block.owner, block.device = memory, device
        return block

    def view(self) -> NDArray[np.uint8]:
        """The bytes, as an array that keeps them mapped. A dma-buf is not synchronised."""
        if self.source is MemorySource.DMA_BUF_PROTECTED:
            raise ProtectedError("Protected memory cannot be mapped.")
        if self.source not in HOST_ADDRESSABLE:
            raise UnsupportedError(f"The host cannot address {self.source.name} memory.")
        self._check_open()
        if self.fd is not None:
            if self._mapping is None:
                self._mapping = self._map_fd(self.fd)
            return self._mapping[:]
        view = _bytes_of(self.owner)
        if view.size < self.size:
            raise StateError(f"The buffer under {self!r} has shrunk to {view.size} bytes.")
        return view[: self.size]

    @property
    def address(self) -> int:
        """Of the first byte, for memory that the host can address."""
        return self._address if self._address is not None else self.view().ctypes.data

    @property
    def file(self) -> Hashable:
        """Equal for blocks whose fds lead to the same file or dma-buf. None without an fd."""
        if self._file is None and self.fd is not None:
            self._file = _file_behind(self.fd, self.source)
        return self._file

    def close(self) -> None:
        """Let go of the fd or the owner now, not when the block is collected."""
        fd, self.fd, self.owner, self._mapping = self.fd, None, None, None
        self._file = None
        if fd is not None:
            os.close(fd)

    def _check_open(self) -> None:
        if self.owner is None and self.fd is None:
            raise StateError(f"{self!r} is null: it was closed, or never held memory.")

    def _map_fd(self, fd: int) -> NDArray[np.uint8]:
        if self.size == 0:
            return np.empty(0, np.uint8)
        lead = self.offset % mmap.ALLOCATIONGRANULARITY
        access = mmap.ACCESS_READ if self.readonly else mmap.ACCESS_WRITE
        try:
            pages = mmap.mmap(fd, lead + self.size, access=access, offset=self.offset - lead)
        except (OSError, ValueError) as error:
            raise FileError(f"Cannot map {self!r}: {error}.") from None
        return np.frombuffer(pages, np.uint8)[lead:]

    def _extent(self) -> Extent:
        self._check_open()
        if self.fd is not None:
            return Extent(self.file, self.offset, self.offset + self.size)
        if self.source is MemorySource.DEVICE:
            return Extent(id(self.owner), 0, self.size)
        return Extent("host", self.address, self.address + self.size)

    def _duplicate(self) -> Block:
        """The same bytes, in a block that does not mind if this one is closed."""
        self._check_open()
        twin = Block(self.source, self.size)
        twin.owner, twin.device, twin.readonly = self.owner, self.device, self.readonly
        twin.fd, twin.offset = None if self.fd is None else duplicate_fd(self.fd), self.offset
        twin._file = self.file
        return twin

    def _part(self, start: int, size: int) -> Block:
        """Some of the bytes of a block that the host can address."""
        if self.fd is None:
            return Block.from_buffer(self.view()[start : start + size])
        part = self._duplicate()
        part.offset, part.size = self.offset + start, size
        return part

    def __del__(self) -> None:
        if self.fd is not None:
            self.close()

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("A block cannot be pickled or copied. Pass its fd on instead.")

    def __repr__(self) -> str:
        return f"<Block of {format_size(self.size)}, {self.source.name}>"


def duplicate_fd(fd: int) -> int:
    try:
        return os.dup(fd)
    except OSError as error:
        raise FileError(
            f"Cannot duplicate fd {fd}: {error}. Release tensors, or raise `ulimit -n`."
        ) from None


def check_request(size: int, alignment: int) -> None:
    _count("size", size)
    if _count("alignment", alignment) == 0 or alignment & (alignment - 1):
        raise InputError(f"A block's alignment is a power of two, not {alignment}.")


def _bytes_of(buffer: Any) -> NDArray[np.uint8]:
    try:
        if isinstance(buffer, np.ndarray):  # the buffer protocol lacks bfloat16 and its kin
            if not buffer.flags.c_contiguous or buffer.dtype.hasobject:
                raise ValueError("it is not contiguous, row-major data")
            return np.asarray(buffer).reshape(-1).view(np.uint8)
        return np.frombuffer(memoryview(buffer), np.uint8)
    except (TypeError, ValueError, BufferError) as error:
        raise InputError(f"A {type(buffer).__name__} cannot be a block: {error}.") from None


def _count(what: str, value: object) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < 0:
        raise InputError(f"A block's {what} is a number of bytes, not {value!r}.")
    return int(value)


def _file_behind(fd: int, source: MemorySource) -> Hashable:
    # A driver's exports may all share one inode: its device file's, or an anonymous one.
    nameless = source is MemorySource.OPAQUE_FD and not stat.S_ISREG(os.fstat(fd).st_mode)
    return object() if nameless else _dmabuf.identity(fd)


def _check_fd(fd: int, given: int, source: MemorySource, end: int) -> None:
    if source is MemorySource.OPAQUE_FD:
        return  # only its driver can tell
    dma_buf = _dmabuf.is_dma_buf(fd)
    if source is not MemorySource.HOST and not dma_buf:
        raise InputError(
            f"File descriptor {given} is not a dma-buf. A memfd or a file is MemorySource.HOST."
        )
    if source is MemorySource.HOST and dma_buf:
        raise InputError(f"File descriptor {given} is a dma-buf. Pass MemorySource.DMA_BUF.")
    if not dma_buf and not stat.S_ISREG(os.fstat(fd).st_mode):
        raise InputError(f"File descriptor {given} is neither a memfd nor a file.")
    if (held := _dmabuf.size_of(fd)) < end:
        raise InputError(f"File descriptor {given} holds {held} bytes; the block ends at {end}.")
