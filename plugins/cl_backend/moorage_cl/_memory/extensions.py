"""The calls of `cl_arm_import_memory` and `cl_khr_external_memory`, which pyopencl lacks."""

import ctypes
import os
from ctypes import POINTER, byref, c_int32, c_size_t, c_ssize_t, c_uint32, c_uint64, c_void_p
from typing import Any, cast

import pyopencl as cl

from moorage.errors import BackendError, UnsupportedError
from moorage.memory import Block, MemorySource
from moorage_cl._device import Device

_ARM_TYPE, _ARM_HOST, _ARM_DMA_BUF, _ARM_PROTECTED = 0x40B2, 0x40B3, 0x40B4, 0x40B5
_ARM_CONSISTENT_WITH_HOST = 0x41E3
_ARM_EXTENSIONS = {
    MemorySource.HOST: {"cl_arm_import_memory_host"},
    MemorySource.DMA_BUF: {"cl_arm_import_memory_dma_buf"},
    MemorySource.DMA_BUF_PROTECTED: {
        "cl_arm_import_memory_dma_buf",
        "cl_arm_import_memory_protected",
    },
}
# To try in turn: older drivers always keep consistency, and lack its property.
_ARM_PROPERTIES: dict[MemorySource, list[tuple[int, ...]]] = {
    MemorySource.HOST: [(_ARM_TYPE, _ARM_HOST)],
    MemorySource.DMA_BUF: [
        (_ARM_TYPE, _ARM_DMA_BUF, _ARM_CONSISTENT_WITH_HOST, 1),
        (_ARM_TYPE, _ARM_DMA_BUF),
    ],
    MemorySource.DMA_BUF_PROTECTED: [(_ARM_TYPE, _ARM_DMA_BUF, _ARM_PROTECTED, 1)],
}
_KHRONOS_HANDLES = {
    MemorySource.DMA_BUF: ("cl_khr_external_memory_dma_buf", 0x2067),
    MemorySource.OPAQUE_FD: ("cl_khr_external_memory_opaque_fd", 0x2060),
}

_STATUS = POINTER(c_int32)
_FIND = ctypes.CFUNCTYPE(c_void_p, c_void_p, ctypes.c_char_p)
_IMPORT = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_uint64, c_void_p, c_void_p, c_size_t, _STATUS)
_CREATE = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_uint64, c_size_t, c_void_p, _STATUS)
_HAND_OVER = ctypes.CFUNCTYPE(c_int32, c_void_p, c_uint32, c_void_p, c_uint32, c_void_p, c_void_p)


def arm_sources(device: Device) -> frozenset[MemorySource]:
    """By the extension string alone: some drivers report success for imports that they ignore."""
    return frozenset(s for s, needed in _ARM_EXTENSIONS.items() if needed <= device.extensions)


def khronos_sources(device: Device) -> frozenset[MemorySource]:
    return frozenset(s for s, (name, _) in _KHRONOS_HANDLES.items() if name in device.extensions)


def access_flags(block: Block) -> int:
    return cl.mem_flags.READ_ONLY if block.readonly else cl.mem_flags.READ_WRITE


def import_arm(device: Device, block: Block) -> cl.Buffer:
    """Host memory from its first byte, or a dma-buf from the first byte of its fd."""
    call = _IMPORT(_find(device, "clImportMemoryARM"))
    flags, status = access_flags(block), c_int32()
    if block.source is MemorySource.DMA_BUF_PROTECTED:
        flags |= cl.mem_flags.HOST_NO_ACCESS
    memory: Any
    if block.source is MemorySource.HOST:
        memory, size = block.address, block.size
    else:
        memory, size = byref(c_int32(_fd_of(block))), block.offset + block.size
    for properties in _ARM_PROPERTIES[block.source]:
        listed = (c_ssize_t * (len(properties) + 1))(*properties)
        if handle := call(device.context.int_ptr, flags, listed, memory, size, byref(status)):
            return wrap(handle, retain=False)
    raise _refusal(status.value)


def import_khronos(device: Device, block: Block) -> cl.Buffer:
    """A buffer from the first byte of the block's fd."""
    call = _CREATE(("clCreateBufferWithProperties", _loader()))
    fd, status = os.dup(_fd_of(block)), c_int32()  # the driver owns the fd that it accepts
    listed = (c_uint64 * 3)(_KHRONOS_HANDLES[block.source][1], fd)
    size = block.offset + block.size
    handle = call(device.context.int_ptr, listed, access_flags(block), size, None, byref(status))
    if not handle:
        os.close(fd)
        raise _refusal(status.value)
    return wrap(handle, retain=False)


class Ownership:
    """Passes memory that `import_khronos` opened between the device and its exporter."""

    def __init__(self, device: Device) -> None:
        self._queue = device.queue
        self._acquire = _HAND_OVER(_find(device, "clEnqueueAcquireExternalMemObjectsKHR"))
        self._release = _HAND_OVER(_find(device, "clEnqueueReleaseExternalMemObjectsKHR"))

    def acquire(self, buffer: cl.Buffer) -> None:
        self._hand_over(self._acquire, buffer, "acquire")

    def release(self, buffer: cl.Buffer) -> None:
        self._hand_over(self._release, buffer, "release")

    def _hand_over(self, call: Any, buffer: cl.Buffer, action: str) -> None:
        status = call(self._queue.int_ptr, 1, byref(c_void_p(buffer.int_ptr)), 0, None, None)
        if status:
            raise BackendError(f"OpenCL failed to {action} external memory: {_name(status)}.")
        self._queue.finish()


def _loader() -> ctypes.CDLL:
    """pyopencl may bundle an ICD loader of its own; its extension module leads to the right one."""
    return ctypes.CDLL(cl._cl.__file__)


def _find(device: Device, name: str) -> int:
    find = _FIND(("clGetExtensionFunctionAddressForPlatform", _loader()))
    address: int | None = find(device.handle.platform.int_ptr, name.encode())
    if not address:
        raise UnsupportedError(f"the driver lists the extension but has no {name}")
    return address


def _fd_of(block: Block) -> int:
    if block.fd is None:
        raise UnsupportedError("the block has no file descriptor")
    return block.fd


def wrap(handle: int, *, retain: bool) -> cl.Buffer:
    return cast(cl.Buffer, cl.MemoryObject.from_int_ptr(handle, retain=retain))


def _refusal(status: int) -> UnsupportedError:
    return UnsupportedError(f"the driver refused the import with {_name(status)}")


def _name(status: int) -> str:
    return str(cast(Any, cl.status_code).to_string(status, "status %d"))
