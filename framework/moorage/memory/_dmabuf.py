"""What the Linux kernel says about file descriptors that hold memory."""

import ctypes
import errno
import fcntl
import os
import struct
import sys

from moorage.errors import FileError

_DMA_BUF_MAGIC = 0x444D4142
_IOCTL_SYNC = 0x40086200
_ACCESS = {"r": 1, "w": 2, "rw": 3}
_END = 4
_WRITE_SEALS = 0x08 | 0x10  # F_SEAL_WRITE and F_SEAL_FUTURE_WRITE


def is_dma_buf(fd: int) -> bool:
    if sys.platform != "linux":
        return False
    status = (ctypes.c_long * 32)()  # more than a `struct statfs`, whose first field is the type
    if ctypes.CDLL(None, use_errno=True).fstatfs(fd, status) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return bool(status[0] == _DMA_BUF_MAGIC)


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
            if error.errno not in (errno.EINTR, errno.EAGAIN):
                raise FileError(f"Cannot synchronise a dma-buf with the CPU: {error}.") from None
