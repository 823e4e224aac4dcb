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
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, TypeAlias

import pyopencl as cl
from pyopencl import _cl

from moorage.errors import BackendError, MoorageError, OutOfMemoryError
from moorage_cl._device import NO_MEMORY, Device

_ENTRY = b"run"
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


class Executable:
    """A built program with one kernel. Making one raises `BackendError` if the build fails."""

    def __init__(self, device: Device, code: str | bytes, options: str) -> None:
        self.device = device
        create = _from_source if isinstance(code, str) else _from_binary
        self.handle = create(device, code if isinstance(code, bytes) else code.encode())
        _release_with(self, _api().clReleaseProgram, self.handle)
        with _COMPILER:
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


class Table:
    """A buffer of 64-bit numbers, for a kernel that has too many to take them as arguments."""

    def __init__(self, device: Device, numbers: Sequence[int]) -> None:
        values = (c_int64 * len(numbers))(*numbers)
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        create, size = _api().clCreateBuffer, ctypes.sizeof(values)
        self.int_ptr = _create(create, device.context.int_ptr, flags, size, values)
        _release_with(self, _api().clReleaseMemObject, self.int_ptr)


Argument: TypeAlias = cl.MemoryObjectHolder | Table | int


class Kernel:
    """A kernel with its arguments and its grid. Only one thread at a time may launch it."""

    def __init__(
        self,
        executable: Executable,
        arguments: Sequence[Argument],
        groups: Sequence[int],
        group_size: int,
    ) -> None:
        self._executable, self._arguments = executable, arguments  # the driver holds neither
        self._handle = _create(_api().clCreateKernel, executable.handle, _ENTRY)
        _release_with(self, _api().clReleaseKernel, self._handle)
        for position, argument in enumerate(arguments):
            self._set(position, argument)
        sizes = c_size_t * len(groups)
        items = sizes(groups[0] * group_size, *groups[1:])
        group = sizes(group_size, *[1] * (len(groups) - 1))
        self.launch = (c_void_p(self._handle), len(groups), None, items, group, 0, None)
        self._group_size = group_size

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
        _check(_enqueue()(c_void_p(queue.int_ptr), *self.launch, byref(event)), "launch")
        return cl.Event.from_int_ptr(event.value or 0, retain=False)

    def _set(self, position: int, argument: Argument) -> None:
        value = c_int64(argument) if isinstance(argument, int) else c_void_p(argument.int_ptr)
        status = _api().clSetKernelArg(self._handle, position, ctypes.sizeof(value), byref(value))
        _check(status, "pass an argument to")

    def _query(self, what: int, answer: c_size_t | c_uint64) -> int:
        about = (self._handle, self._executable.device.handle.int_ptr, what)
        size = ctypes.sizeof(answer)
        _check(_api().clGetKernelWorkGroupInfo(*about, size, byref(answer), None), "query")
        return answer.value


def launch_all(queue: cl.CommandQueue, kernels: Sequence[Kernel]) -> None:
    """Queue the kernels, without waiting for them."""
    enqueue, handle = _enqueue(), c_void_p(queue.int_ptr)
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
def _enqueue() -> Callable[..., int]:
    # It keeps the interpreter's lock, as winning that back would take longer than the call. It has
    # no `argtypes`, as its arguments are converted once and for all.
    return ctypes.PyDLL(_cl.__file__).clEnqueueNDRangeKernel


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
