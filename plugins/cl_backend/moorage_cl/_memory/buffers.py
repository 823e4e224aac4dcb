"""The driver's objects of one device, held in one place so that a forked child releases none."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from moorage.errors import OutOfMemoryError
from moorage_cl._device import Device, driver_errors, forked

Bytes: TypeAlias = NDArray[np.uint8]
_Held = TypeVar("_Held")
_Leak: TypeAlias = Callable[[object], None]
_leak: _Leak = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


class Buffers:
    """Makes and releases buffers. It takes no lock, since finalisers call it."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._process = os.getpid()
        self._held: dict[int, object] = {}
        self._pinned: dict[int, range] = {}

    @property
    def inherited(self) -> bool:
        return self._process != os.getpid()

    def refuse_fork(self) -> None:
        if self.inherited:
            raise forked()

    @contextmanager
    def calling(self, action: str) -> Iterator[None]:
        """Wraps every call into the driver."""
        self.refuse_fork()
        with driver_errors(action):
            yield

    def hold(self, driver_object: _Held) -> _Held:
        self._held[id(driver_object)] = driver_object
        return driver_object

    def create(self, size: int) -> cl.Buffer:
        """Device memory that is really there: drivers put off allocating until the first use."""
        with self.calling(f"allocate {size} bytes"):
            buffer = self._new(cl.mem_flags.READ_WRITE, size)
            cl.enqueue_copy(self.device.queue, buffer, np.zeros(1, np.uint8)).wait()
        return self.hold(buffer)

    def release(self, buffer: cl.Buffer) -> None:
        """Give a buffer back now, whoever still refers to its wrapper."""
        if not self.inherited and self._held.pop(id(buffer), None) is not None:
            buffer.release()

    def pin(self, size: int, alignment: int) -> Bytes:
        """Page-locked host memory. After `drop` it lasts as long as any view of it."""
        with self.calling(f"pin {size} bytes"):
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
            buffer = self._new(flags, size + alignment)
            mapped = self.map(buffer, cl.map_flags.READ | cl.map_flags.WRITE)
        lead = -mapped.ctypes.data % alignment
        pinned: Bytes = mapped[lead : lead + size]
        self._pinned[id(pinned)] = range(pinned.ctypes.data, pinned.ctypes.data + size)
        return self.hold(pinned)

    def map(self, buffer: cl.Buffer, flags: Any) -> Any:
        """An array of a buffer's bytes, whose base is the map."""
        shape, dtype = (buffer.size,), np.dtype(np.uint8)
        return cl.enqueue_map_buffer(self.device.queue, buffer, flags, 0, shape, dtype)[0]

    def drop(self, memory: cl.Buffer | Bytes) -> None:
        """Let go of what a user was given, and may still hold."""
        if not self.inherited:
            self._pinned.pop(id(memory), None)
            self._held.pop(id(memory), None)

    def is_pinned(self, data: Bytes) -> bool:
        address = data.ctypes.data
        return any(address in addresses for addresses in self._pinned.copy().values())

    def _new(self, flags: int, size: int) -> cl.Buffer:
        if size > self.device.largest_buffer:
            raise OutOfMemoryError(
                f"A buffer of {self.device.name} holds {self.device.largest_buffer} bytes at most."
            )
        return cl.Buffer(self.device.context, flags, max(size, 1))

    def __del__(self, getpid: Callable[[], int] = os.getpid, leak: _Leak = _leak) -> None:
        # Defaults, because a module's globals may be gone when the interpreter exits.
        if self._process != getpid():
            leak((self.device, self._held))
