"""What the Linux kernel says about file descriptors that hold memory."""

import ctypes
import errno
import fcntl
import os
import struct
import sys
import threading
import weakref
from collections.abc import Hashable
from pathlib import Path

from moorage._fork import watch_forks
from moorage.errors import FileError

_DMA_BUF_MAGIC = 0x444D4142
_ANONYMOUS_NAME = "anon_inode:dmabuf"
_IOCTL_SYNC = 0x40086200
_ACCESS = {"r": 1, "w": 2, "rw": 3}
_END = 4
_WRITE_SEALS = 0x08 | 0x10  # F_SEAL_WRITE and F_SEAL_FUTURE_WRITE


def is_dma_buf(fd: int) -> bool:
    return sys.platform == "linux" and (_file_system(fd) == _DMA_BUF_MAGIC or _is_anonymous(fd))


def identity(fd: int) -> Hashable:
    """What the descriptors of one file or dma-buf have in common, and no others."""
    if _is_anonymous(fd):
        return _ANONYMOUS.find(fd)
    status = os.fstat(fd)
    return status.st_dev, status.st_ino


def size_of(fd: int) -> int:
    """Of a file or a dma-buf. Before Linux 5.3, only seeking tells a dma-buf's."""
    return os.fstat(fd).st_size or (os.lseek(fd, 0, os.SEEK_END) if is_dma_buf(fd) else 0)


def _file_system(fd: int) -> int:
    status = (ctypes.c_long * 32)()  # more than a `struct statfs`, whose first field is the type
    if ctypes.CDLL(None, use_errno=True).fstatfs(fd, status) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(status[0])


def _is_anonymous(fd: int) -> bool:
    """Whether it is a dma-buf of Linux before 5.3, where they all have one anonymous inode."""
    try:
        return str(Path(f"/proc/self/fd/{fd}").readlink()) == _ANONYMOUS_NAME
    except OSError:
        return False


class _AnonymousFile:
    """Stands for one open file, for as long as a block refers to it."""

    def __init__(self, fd: int) -> None:
        self._fd = os.dup(fd)
        weakref.finalize(self, os.close, self._fd)

    def is_behind(self, fd: int) -> bool:
        """Descriptors of one file share its status flags, and a dma-buf ignores this flag."""
        blocking = os.get_blocking(fd)
        try:
            return self._follows(fd, not blocking) and self._follows(fd, blocking)
        finally:
            os.set_blocking(fd, blocking)

    def _follows(self, fd: int, blocking: bool) -> bool:
        os.set_blocking(fd, blocking)
        return os.get_blocking(self._fd) == blocking


class _AnonymousFiles:
    """The `_AnonymousFile`s of this process, by the open file that each stands for."""

    def __init__(self) -> None:
        self._known: weakref.WeakSet[_AnonymousFile] = weakref.WeakSet()
        self._after_fork()
        watch_forks(self)

    def find(self, fd: int) -> _AnonymousFile:
        with self._lock:
            file = next((known for known in list(self._known) if known.is_behind(fd)), None)
            self._known.add(file := file or _AnonymousFile(fd))
            return file

    def _after_fork(self) -> None:
        self._lock = threading.Lock()


_ANONYMOUS = _AnonymousFiles()


def is_read_only(fd: int) -> bool:
    if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        return True
    try:
        return bool(fcntl.fcntl(fd, fcntl.F_GET_SEALS) & _WRITE_SEALS)
    except (OSError, AttributeError):  # only a memfd has seals
        return False


def sync(fd: int, mode: str, *, end: bool) -> None:
    """One side of the bracket that every CPU access to a dma-buf needs."""
    request = struct.pack("Q", _ACCESS[mode] | (_END if end else 0))
    while True:
        try:
            fcntl.ioctl(fd, _IOCTL_SYNC, request)
            return
        except OSError as error:
            if error.errno == errno.ENOTTY:  # before Linux 4.6, the exporter's mapping sees to it
                return
            if error.errno not in (errno.EINTR, errno.EAGAIN):
                raise FileError(f"Cannot synchronise a dma-buf with the CPU: {error}.") from None
