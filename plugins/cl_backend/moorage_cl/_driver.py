"""Programs, kernels and launches, straight through the ICD loader that pyopencl uses.

pyopencl's own classes keep caches on disk that take locks and fail where they cannot write, and
make an event for every launch, which costs as much as the launch.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray
from pyopencl import _cl

from moorage.errors import BackendError, MoorageError, OutOfMemoryError
from moorage_cl._device import NO_MEMORY, Device

_COMPILER = threading.Lock()
"""A driver's compiler belongs to the process, and some crash if two threads enter it."""
_STATUS = POINTER(c_int)
_QUERY = (c_uint, c_size_t, c_void_p, POINTER(c_size_t))
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result's type, then the parameters'
    "clCreateProgramWithSource": (c_void_p, c_void_p, c_uint, c_void_p, c_void_p, _STATUS),
    "clCreateProgramWithBinary": (c_void_p, c_void_p, c_uint, *[c_void_p] * 4, _STATUS),
    "clBuildProgram": (c_int, c_void_p, c_uint, c_void_p, c_char_p, c_void_p, c_void_p),
    "clGetProgramInfo": (c_int, c_void_p, *_QUERY),
    "clGetProgramBuildInfo": (c_int, c_void_p, c_void_p, *_QUERY),
    "clReleaseProgram": (c_int, c_void_p),
    "clCreateKernel": (c_void_p, c_void_p, c_char_p, _STATUS),
    "clGetKernelWorkGroupInfo": (c_int, c_void_p, c_void_p, *_QUERY),
    "clSetKernelArg": (c_int, c_void_p, c_uint, c_size_t, c_void_p),
    "clReleaseKernel": (c_int, c_void_p),
    "clCreateBuffer": (c_void_p, c_void_p, c_uint64, c_size_t, c_void_p, _STATUS),
    "clReleaseMemObject": (c_int, c_void_p),
}


def builds_in_parallel(device: Device) -> bool:
    """Whether the driver is known to be safe, and quicker, with builds on several threads."""
    return device.driver.startswith("NVIDIA")


class Executable:
    """A built program. Making one raises `BackendError` if the build fails."""

    def __init__(self, device: Device, code: str | bytes, options: str) -> None:
        self.device = device
        create = _from_source if isinstance(code, str) else _from_binary
        self.handle = create(device, code if isinstance(code, bytes) else code.encode())
        _release_with(self, _api().clReleaseProgram, self.handle)
        with nullcontext() if builds_in_parallel(device) else _COMPILER:
            status = _api().clBuildProgram(self.handle, 0, None, options.encode(), None, None)
        if status:
            raise _failure(status, "build a kernel", self._log())

    def binary(self) -> bytes:
        size, query = c_size_t(), _api().clGetProgramInfo
        width = ctypes.sizeof(size)
        _check(query(self.handle, cl.program_info.BINARY_SIZES, width, byref(size), None), "save")
        content = ctypes.create_string_buffer(size.value)
        target = c_void_p(ctypes.addressof(content))
        _check(query(self.handle, cl.program_info.BINARIES, width, byref(target), None), "save")
        return content.raw

    def _log(self) -> str:
        about = (self.handle, self.device.handle.int_ptr, cl.program_build_info.LOG)
        size = c_size_t()
        _api().clGetProgramBuildInfo(*about, 0, None, byref(size))
        text = ctypes.create_string_buffer(size.value + 1)
        _api().clGetProgramBuildInfo(*about, size, text, None)
        return text.value.decode(errors="replace").strip()[:4000]


class Entry(NamedTuple):
    """One kernel of a built program."""

    executable: Executable
    name: str = "run"


class Table:
    """A buffer of 64-bit words, for a kernel that has too many to take them as an argument."""

    def __init__(self, device: Device, words: NDArray[np.int64]) -> None:
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        create, context = _api().clCreateBuffer, device.context.int_ptr
        self.int_ptr = _create(create, context, flags, words.nbytes, words.ctypes.data)
        _release_with(self, _api().clReleaseMemObject, self.int_ptr)


class Kernel:
    """A kernel with its buffers. Only one thread at a time may resize or launch it."""

    def __init__(
        self,
        entry: Entry,
        buffers: Sequence[cl.Buffer],
        words: NDArray[np.int64],
        group_size: int = 1,
        share: tuple[int, int] = (1, 1),
        table: bool = False,
    ) -> None:
        """Each `resize` passes on what `words` then holds, as a `Table` if need be.

        A work-group takes its `share` of the work, as in a `Dispatch`: see `groups_for`.
        """
        self._executable, self._buffers = entry.executable, buffers  # the driver holds neither
        self._handle = _create(_api().clCreateKernel, entry.executable.handle, entry.name.encode())
        _release_with(self, _api().clReleaseKernel, self._handle)
        for position, buffer in enumerate(buffers):
            self._set(position, buffer)
        self._words, self._tabled = words, table
        self._table: Table | None = None
        self.share, self._group_size = share, group_size
        self._items, handle = c_size_t(), c_void_p(self._handle)
        self._last = (handle, len(buffers), c_size_t(words.nbytes), c_void_p(words.ctypes.data))
        self._set_last = _without_conversions("clSetKernelArg")
        self.launch = (
            handle,
            1,
            None,
            byref(self._items),
            byref(c_size_t(group_size)),
            0,
            None,
        )

    def resize(self, groups: int) -> None:
        self._items.value = groups * self._group_size
        if self._tabled:
            table = Table(self._executable.device, self._words)
            self._set(len(self._buffers), table)
            self._table = table
        elif status := self._set_last(*self._last):
            raise _failure(status, "pass an argument to a kernel")

    def fits(self) -> bool:
        """A kernel that needs many registers may be held to smaller groups than its device is."""
        info = cl.kernel_work_group_info
        local_bytes = self._executable.device.limits.local_bytes
        return (
            self._query(info.WORK_GROUP_SIZE, c_size_t()) >= self._group_size
            and self._query(info.LOCAL_MEM_SIZE, c_uint64()) <= local_bytes
        )

    def timed(self, queue: cl.CommandQueue) -> cl.Event:
        """Launch it, with an event."""
        event = c_void_p()
        _check(
            _without_conversions("clEnqueueNDRangeKernel")(
                c_void_p(queue.int_ptr), *self.launch, byref(event)
            ),
            "launch",
        )
        return cl.Event.from_int_ptr(event.value or 0, retain=False)

    def _set(self, position: int, buffer: cl.Buffer | Table) -> None:
        value = c_void_p(buffer.int_ptr)
        status = _api().clSetKernelArg(self._handle, position, ctypes.sizeof(value), byref(value))
        _check(status, "pass an argument to")

    def _query(self, what: int, answer: c_size_t | c_uint64) -> int:
        about = (self._handle, self._executable.device.handle.int_ptr, what)
        size = ctypes.sizeof(answer)
        _check(_api().clGetKernelWorkGroupInfo(*about, size, byref(answer), None), "query")
        return answer.value


def launch_all(queue: cl.CommandQueue, kernels: Sequence[Kernel]) -> None:
    """Queue the kernels, without waiting for them."""
    enqueue, handle = _without_conversions("clEnqueueNDRangeKernel"), c_void_p(queue.int_ptr)
    for kernel in kernels:
        if status := enqueue(handle, *kernel.launch, None):
            raise _failure(status, "launch a kernel")


@functools.cache
def _api() -> ctypes.CDLL:
    library = ctypes.CDLL(_cl.__file__)
    for name, (result, *parameters) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library


@functools.cache
def _without_conversions(name: str) -> Callable[..., int]:
    # It keeps the interpreter's lock, as winning that back would take longer than the call. It has
    # no `argtypes`, as its arguments are converted once and for all.
    function: Callable[..., int] = getattr(ctypes.PyDLL(_cl.__file__), name)
    return function


def _from_source(device: Device, text: bytes) -> int:
    create = _api().clCreateProgramWithSource
    return _create(create, device.context.int_ptr, 1, byref(c_char_p(text)), None)


def _from_binary(device: Device, binary: bytes) -> int:
    lists = (c_void_p(device.handle.int_ptr), c_size_t(len(binary)), c_char_p(binary))
    create = _api().clCreateProgramWithBinary
    return _create(create, device.context.int_ptr, 1, *map(byref, lists), None)


def _create(function: Callable[..., int], *arguments: object) -> int:
    status = c_int()
    handle = function(*arguments, byref(status))
    _check(status.value, "create")
    return handle


def _release_with(owner: object, release: Callable[[int], int], handle: int) -> None:
    weakref.finalize(owner, _release, release, handle, os.getpid()).atexit = False


def _release(release: Callable[[int], int], handle: int, process: int) -> None:
    if os.getpid() == process:  # in a forked child the driver's locks may be held for ever
        release(handle)


def _check(status: int, verb: str) -> None:
    if status:
        raise _failure(status, f"{verb} a kernel")


def _failure(status: int, action: str, log: str = "") -> MoorageError:
    kind = OutOfMemoryError if status in NO_MEMORY else BackendError
    names = (name for name, code in vars(cl.status_code).items() if code == status)
    name = next(names, f"error {status}")
    return kind(f"OpenCL failed to {action}: {name}.\n{log}".strip())
