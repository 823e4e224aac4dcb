"""Making tensor handles: from a backend's allocator, or over a caller's memory."""

import math
import operator
import sys
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from moorage._arguments import items_of
from moorage.errors import InputError, ProtectedError, UnsupportedError
from moorage.memory._aliases import true_extent
from moorage.memory._block import HOST_ADDRESSABLE, Block, Extent, MemorySource
from moorage.memory._dlpack import from_dlpack
from moorage.memory._handle import TensorHandle, bytes_of
from moorage.memory._host import HostFactory
from moorage.memory._lease import Lease
from moorage.memory._padding import with_padding
from moorage.memory._region import Bytes, Region, at_address
from moorage.memory._supply import Opener, Supply
from moorage.memory._transfers import Array, put

_NUMBERS = (int, float, list, tuple)
_UNREADABLE = (TypeError, ValueError, BufferError, RuntimeError, OverflowError)


class Requirements(NamedTuple):
    """Memory of this size, at this alignment, suits a tensor on a backend."""

    size: int
    alignment: int


class Importer(NamedTuple):
    """A backend, as far as importing a caller's memory needs to know it."""

    id: str
    opener: Opener
    protected_content: bool


def tensor_type(shape: Any, dtype: DTypeLike | None) -> tuple[tuple[int, ...], np.dtype[Any], int]:
    """A caller's shape and dtype, checked, and the bytes that they come to."""
    sizes = items_of(shape)
    try:
        dims = tuple(map(operator.index, [shape] if sizes is None else sizes))
        element = np.dtype(dtype)
    except (TypeError, ValueError) as error:
        raise InputError(f"{shape!r} and {dtype!r} are not a shape and a dtype: {error}.") from None
    if min(dims, default=0) < 0 or len(dims) > 64:
        raise InputError(f"The shape {list(dims)} has a negative size, or over 64 dimensions.")
    if dtype is None or not _holds_numbers(element):
        raise InputError(f"A tensor holds numbers, not {dtype!r}.")
    if math.prod(filter(None, dims)) * element.itemsize > sys.maxsize:
        raise InputError(f"The shape {list(dims)} is larger than any memory.")
    return dims, element, math.prod(dims) * element.itemsize


def _holds_numbers(dtype: np.dtype[Any]) -> bool:
    """NumPy's extensions, such as bfloat16, are of the kind "V" but not of the type `void`."""
    return dtype.kind in "biufcV" and dtype.type is not np.void


def has_memory(value: Any) -> bool:
    """Whether `as_array` gives the object's own memory, and not a passing copy of its values."""
    if isinstance(value, (*_NUMBERS, np.generic)):
        return False
    if isinstance(value, np.ndarray) or hasattr(value, "__dlpack__") or not _converts(value):
        return True
    try:
        return np.may_share_memory(np.asarray(value), np.asarray(value))
    except _UNREADABLE:
        return True  # for `as_array` to explain


def _converts(value: Any) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "__array_interface__")


def as_array(value: Any, what: str, dtype: np.dtype[Any] | None) -> Array:
    """An array over a caller's object. Only Python's own numbers are converted to `dtype`."""
    if type(value) is np.ndarray:
        return value
    try:
        if isinstance(value, np.ndarray | np.generic):
            return np.asarray(value)
        if isinstance(value, _NUMBERS):
            return _from_python(value, dtype)
        if hasattr(value, "__dlpack__"):
            return from_dlpack(value)
        return np.asarray(value if _converts(value) else memoryview(value))
    except _UNREADABLE as error:
        raise InputError(
            f"{what} is a {type(value).__name__} that cannot be read as an array: {error}."
        ) from None


def _from_python(value: Any, dtype: np.dtype[Any] | None) -> Array:
    array = np.array(value)
    fits = dtype is not None and (dtype.kind == "f" or array.dtype.kind in "biu" or not array.size)
    return np.array(value, dtype) if fits and array.dtype.kind in "biuf" else array


def allocate(supply: Supply, shape: Any, dtype: DTypeLike | None) -> TensorHandle:
    dims, element, size = tensor_type(shape, dtype)
    if not element.isnative:
        raise InputError(f"A backend cannot hold the byte-swapped dtype {element.str!r}.")
    lease = supply.lease(size, f"a tensor {element}{list(dims)}", public=True)
    return TensorHandle(supply.opener.backend, lease, dims, element, supply.opener)


def snapshot(supply: Supply, handle: TensorHandle) -> TensorHandle:
    """A copy, in the backend's own memory."""
    with ExitStack() as undo:
        copy = undo.enter_context(allocate(supply, handle.shape, handle.dtype))
        source, target = (each._held("copy").span(0, handle.nbytes) for each in (handle, copy))
        put(source, target, handle.nbytes)
        undo.pop_all()
    return copy


def adopt(
    backend: Importer,
    source: Any,
    shape: Any,
    dtype: DTypeLike | None,
    copy: bool | None,
    what: str,
) -> TensorHandle:
    """A handle over a caller's memory. Where that takes a copy, each run makes it afresh."""
    if isinstance(source, TensorHandle):
        raise InputError(f"{source!r} is a handle already. Bind it, or import its export_fd().")
    if isinstance(source, Block):
        if shape is None or dtype is None:
            raise InputError("A block is only bytes. Say what it holds with shape= and dtype=.")
        return _adopt_block(backend, source, shape, dtype, copy, what)
    array = as_array(source, what, None if dtype is None else tensor_type((), dtype)[1])
    if copy is False and not has_memory(source):
        raise _needs_copy(backend, what, f"a {type(source).__name__} does not lend its memory")
    given, array = array, _viewed(array, shape, dtype, what)
    if (obstacle := _obstacle(array)) is None:
        block = with_padding(array, given, backend.opener.alignment)
        return _adopt_block(backend, block, array.shape, array.dtype, copy, what)
    if copy is False:
        raise _needs_copy(backend, what, obstacle)
    return _StagedHandle(
        backend.id, _StridedRegion.lease(array), array.shape, array.dtype, obstacle
    )


def why_copied(handle: TensorHandle) -> str:
    return (
        handle.obstacle if isinstance(handle, _StagedHandle) else "the driver keeps a shadow copy"
    )


def _adopt_block(
    backend: Importer,
    block: Block,
    shape: Any,
    dtype: DTypeLike | None,
    copy: bool | None,
    what: str,
) -> TensorHandle:
    dims, element, size = tensor_type(shape, dtype)
    if block.size < size:
        raise InputError(f"{what} has {block.size} bytes, but {element}{list(dims)} takes {size}.")
    protected = block.source is MemorySource.DMA_BUF_PROTECTED
    if protected and (copy or not backend.protected_content):
        cause = "cannot be copied" if copy else f"backend {backend.id!r} has no protected_content"
        raise ProtectedError(f"{what} is protected, and {cause}.")
    if not element.isnative:
        raise InputError(f"{what} is byte-swapped. Only an array can be converted on the way.")
    reachable = block.source in HOST_ADDRESSABLE
    if copy and reachable:
        obstacle = "a copy was asked for"
    elif size == 0 and reachable:
        obstacle = "it is empty"
    elif block._extent().start % element.itemsize:
        obstacle = f"it is not aligned to its {element.itemsize}-byte elements"
    else:
        try:
            lease = backend.opener.adopt(block, shadow=copy is not False, used=size)
            return TensorHandle(backend.id, lease, dims, element, backend.opener)
        except UnsupportedError as refusal:
            obstacle = str(refusal)
    if not reachable:
        raise UnsupportedError(f"Backend {backend.id!r} cannot import {block!r} ({obstacle}).")
    if copy is False and size:
        raise _needs_copy(backend, what, obstacle)
    lease = Opener("host", [HostFactory()]).adopt(block, shadow=False)
    return _StagedHandle(backend.id, lease, dims, element, obstacle)


def _viewed(array: Array, shape: Any, dtype: DTypeLike | None, what: str) -> Array:
    """The array as `shape` and `dtype`. Only raw bytes may change their type, or be cut short."""
    _, element, _ = tensor_type((), array.dtype if dtype is None else dtype)
    raw = array.dtype == np.uint8 and array.flags.c_contiguous
    if shape is None:
        shape = array.shape if element == array.dtype or not raw else array.size // element.itemsize
    dims, _, size = tensor_type(shape, element)
    if raw and array.size >= size:
        return bytes_of(array)[:size].view(element).reshape(dims)
    if raw or array.dtype.newbyteorder("=") != element.newbyteorder("=") or array.nbytes != size:
        raise InputError(
            f"{what} is {array.dtype}{list(array.shape)} ({array.nbytes} bytes), "
            f"which does not hold {element}{list(dims)} ({size} bytes)."
        )
    try:
        return array.reshape(dims, copy=False)
    except ValueError:
        raise InputError(f"{what} is strided, and has no view of shape {list(dims)}.") from None


def _obstacle(array: Array) -> str | None:
    if not array.flags.c_contiguous:
        return "it is Fortran-ordered" if array.flags.f_contiguous else "it is strided"
    return None if array.dtype.isnative else "it is byte-swapped"


def _needs_copy(backend: Importer, what: str, obstacle: str) -> InputError:
    return InputError(
        f"{what} cannot be used on {backend.id!r} without a copy ({obstacle}). "
        "Pass copy=None to allow one, or use memory from allocate_tensor."
    )


class _StagedHandle(TensorHandle):
    """Memory that only the host can use as it is. Each run copies it to or from an arena."""

    def __init__(
        self,
        backend: str,
        lease: Lease,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        obstacle: str,
    ) -> None:
        super().__init__(backend, lease, shape, dtype.newbyteorder("="), None)
        self._zero_copy = self.nbytes == 0
        self.obstacle = obstacle

    def _extent(self) -> Extent:
        region = self._held("bind").region
        strided = isinstance(region, _StridedRegion)
        return true_extent(region.block) if strided else super()._extent()


class _StridedRegion(Region):
    """An array in any layout, presented as dense bytes. Its block spans all that it touches."""

    zero_copy = False

    def __init__(self, block: Block, array: Array) -> None:
        super().__init__(block)
        self._array, self._dtype = array.view(), array.dtype.newbyteorder("=")

    @classmethod
    def lease(cls, array: Array) -> Lease:
        low, high = np.lib.array_utils.byte_bounds(array)
        reach = at_address(low, high - low, array, readonly=not array.flags.writeable)
        block = Block.from_buffer(reach)
        return Lease.open(block, lambda opened: cls(opened, array), block.close)

    def read(self, offset: int, out: Bytes) -> None:
        if out.size == self._array.nbytes:
            np.ndarray(self._array.shape, self._dtype, out)[...] = self._array
        else:  # a frame may be longer than its layout
            out[:] = bytes_of(np.ascontiguousarray(self._array, self._dtype))[offset:][: out.size]

    def write(self, offset: int, data: Bytes) -> None:
        self._array[...] = np.ndarray(self._array.shape, self._dtype, data)

    def close(self) -> None:
        self._array = np.empty(0)
