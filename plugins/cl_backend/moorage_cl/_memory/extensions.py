"""The calls of Arm's, Khronos's and Qualcomm's extensions for imports, which pyopencl lacks."""

import ctypes
import os
from contextlib import suppress
from ctypes import POINTER, byref, c_int32, c_size_t, c_ssize_t, c_uint32, c_uint64, c_void_p
from typing import Any, cast

import pyopencl as cl

from moorage.errors import BackendError, UnsupportedError
from moorage.memory import Block, MemorySource
from moorage_cl._device import Device

_ARM_TYPE, _ARM_HOST, _ARM_DMA_BUF, _ARM_PROTECTED = 0x40B2, 0x40B3, 0x40B4, 0x40B5
_ARM_CONSISTENT_WITH_HOST = 0x41E3
# To try in turn: older drivers always keep consistency, and lack its property.
_ARM_PROPERTIES: dict[MemorySource, list[tuple[int, ...]]] = {
    MemorySource.HOST: [(_ARM_TYPE, _ARM_HOST)],
    MemorySource.DMA_BUF: [
        (_ARM_TYPE, _ARM_DMA_BUF, _ARM_CONSISTENT_WITH_HOST, 1),
        (_ARM_TYPE, _ARM_DMA_BUF),
    ],
    MemorySource.DMA_BUF_PROTECTED: [(_ARM_TYPE, _ARM_DMA_BUF, _ARM_PROTECTED, 1)],
}
_UNKNOWN_PROPERTY = (-64, -30)  # CL_INVALID_PROPERTY; in the first revisions, CL_INVALID_VALUE

_KHRONOS_HANDLE_TYPES = 0x204F
_KHRONOS_HANDLES = {MemorySource.DMA_BUF: 0x2067, MemorySource.OPAQUE_FD: 0x2060}

_QUALCOMM_EXTERNAL, _QUALCOMM_DMA_BUF = 1 << 29, 0x411D
_QUALCOMM_PADDING, _QUALCOMM_UNCACHED, _QUALCOMM_COHERENT = 0x40A0, 0x40A4, 0x40A9

_STATUS = POINTER(c_int32)
_FIND = ctypes.CFUNCTYPE(c_void_p, c_void_p, ctypes.c_char_p)
_QUERY = ctypes.CFUNCTYPE(c_int32, c_void_p, c_uint32, c_size_t, c_void_p, POINTER(c_size_t))
_IMPORT = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_uint64, c_void_p, c_void_p, c_size_t, _STATUS)
_CREATE = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_uint64, c_size_t, c_void_p, _STATUS)
_CREATE_WITH = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_uint64, c_size_t, c_void_p, _STATUS)
_HAND_OVER = ctypes.CFUNCTYPE(c_int32, c_void_p, c_uint32, c_void_p, c_uint32, c_void_p, c_void_p)


def access_flags(block: Block) -> int:
    return cl.mem_flags.READ_ONLY if block.readonly else cl.mem_flags.READ_WRITE


def has_arm_import(device: Device) -> bool:
    with suppress(UnsupportedError):
        return bool(_find(device, "clImportMemoryARM"))
    return False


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
        memory, size = byref(c_int32(fd_of(block))), block.offset + block.size
    for properties in _ARM_PROPERTIES[block.source]:
        listed = (c_ssize_t * (len(properties) + 1))(*properties)
        if handle := call(device.context.int_ptr, flags, listed, memory, size, byref(status)):
            return wrap(handle, retain=False)
        if status.value not in _UNKNOWN_PROPERTY:
            break
    raise _refusal(status.value)


def khronos_handle_types(device: Device) -> frozenset[MemorySource]:
    """The kinds of fd that the driver says it imports."""
    reported = memoryview(_query(device, _KHRONOS_HANDLE_TYPES)).cast("I")
    return frozenset(source for source, code in _KHRONOS_HANDLES.items() if code in reported)


def import_khronos(device: Device, block: Block, fd: int) -> cl.Buffer:
    """A buffer from the first byte of `fd`, a duplicate of the block's. A refusal closes it."""
    call = _CREATE_WITH(("clCreateBufferWithProperties", _loader()))
    listed, status = (c_uint64 * 3)(_KHRONOS_HANDLES[block.source], fd), c_int32()
    size = block.offset + block.size
    handle = call(device.context.int_ptr, listed, access_flags(block), size, None, byref(status))
    if not handle:
        os.close(fd)
        raise _refusal(status.value)
    return wrap(handle, retain=False)


class Ownership:
    """Passes memory that `import_khronos` opened between the device and its exporter."""

    def __init__(self, device: Device) -> None:
        if not hasattr(_loader(), "clCreateBufferWithProperties"):
            raise UnsupportedError("the ICD loader is older than OpenCL 3.0")
        self._queue = device.queue
        self._acquire = _HAND_OVER(_find(device, "clEnqueueAcquireExternalMemObjectsKHR"))
        self._release = _HAND_OVER(_find(device, "clEnqueueReleaseExternalMemObjectsKHR"))

    def acquire(self, *buffers: cl.Buffer) -> None:
        self._hand_over(self._acquire, buffers, "acquire")

    def release(self, *buffers: cl.Buffer) -> None:
        self._hand_over(self._release, buffers, "release")

    def _hand_over(self, call: Any, buffers: tuple[cl.Buffer, ...], action: str) -> None:
        handles = (c_void_p * len(buffers))(*(buffer.int_ptr for buffer in buffers))
        status = call(
            self._queue.int_ptr, len(buffers), handles if buffers else None, 0, None, None
        )
        if status:
            raise BackendError(f"OpenCL failed to {action} external memory: {_name(status)}.")
        self._queue.finish()


class _QualcommDmaBuf(ctypes.Structure):
    """What `cl_qcom_ext_host_ptr` takes in place of a host pointer."""

    _fields_ = (
        ("allocation_type", c_uint32),
        ("host_cache_policy", c_uint32),
        ("fd", c_int32),
        ("host_pointer", c_void_p),
    )


def qualcomm_padding(device: Device) -> int:
    """The bytes at the end of a dma-buf that no buffer may cover."""
    return int.from_bytes(_query(device, _QUALCOMM_PADDING), "little")


def import_qualcomm(device: Device, block: Block) -> cl.Buffer:
    """A block at the start of its dma-buf, which stays mapped for as long as the buffer lives."""
    coherent = "cl_qcom_ext_host_ptr_iocoherent" in device.extensions
    policy = _QUALCOMM_COHERENT if coherent else _QUALCOMM_UNCACHED
    memory = _QualcommDmaBuf(_QUALCOMM_DMA_BUF, policy, fd_of(block), block.address)
    flags, status = access_flags(block) | cl.mem_flags.USE_HOST_PTR | _QUALCOMM_EXTERNAL, c_int32()
    call = _CREATE(("clCreateBuffer", _loader()))
    if handle := call(device.context.int_ptr, flags, block.size, byref(memory), byref(status)):
        return wrap(handle, retain=False)
    raise _refusal(status.value)


def fd_of(block: Block) -> int:
    if block.fd is None:
        raise UnsupportedError("the block has no file descriptor")
    return block.fd


def wrap(handle: int, *, retain: bool) -> cl.Buffer:
    return cast(cl.Buffer, cl.MemoryObject.from_int_ptr(handle, retain=retain))


def _loader() -> ctypes.CDLL:
    """pyopencl may bundle an ICD loader of its own; its extension module leads to the right one."""
    return ctypes.CDLL(cl._cl.__file__)


def _find(device: Device, name: str) -> int:
    find = _FIND(("clGetExtensionFunctionAddressForPlatform", _loader()))
    address: int | None = find(device.handle.platform.int_ptr, name.encode())
    if not address:
        raise UnsupportedError(f"the driver lists the extension but has no {name}")
    return address


def _query(device: Device, what: int) -> bytes:
    """A fact about the device; no bytes if the driver does not know the question."""
    answer, size = ctypes.create_string_buffer(256), c_size_t()
    call = _QUERY(("clGetDeviceInfo", _loader()))
    failed = call(device.handle.int_ptr, what, len(answer), answer, byref(size))
    return b"" if failed else answer.raw[: size.value]


def _refusal(status: int) -> UnsupportedError:
    return UnsupportedError(f"the driver refused the import with {_name(status)}")


def _name(status: int) -> str:
    return str(cast(Any, cl.status_code).to_string(status, "status %d"))
