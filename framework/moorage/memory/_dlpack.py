"""Arrays over DLPack objects, writable unless their producer says otherwise.

`np.from_dlpack` alone will not do. Before NumPy 2.2.5 all its arrays are read-only, and since then
those from a producer older than DLPack 1.0 still are. So the producer's flags are read here.
"""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moorage.errors import InputError
from moorage.memory._region import _Anchor

READ_ONLY, IS_COPIED = 1, 2  # DLPACK_FLAG_BITMASK_*
_VERSIONED = b"dltensor_versioned"


class CopyNeededError(InputError, BufferError):
    """An export with `copy=False` takes a copy. DLPack's consumers expect a `BufferError`."""


class _Header(ctypes.Structure):
    """The start of `DLManagedTensorVersioned`, which every version of DLPack keeps."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


def _capsule_function(name: str, result: Any) -> Any:
    """A prototype of our own, as other libraries set the types of those in `ctypes.pythonapi`."""
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))


_is_named = _capsule_function("PyCapsule_IsValid", ctypes.c_int)
_pointer = _capsule_function("PyCapsule_GetPointer", ctypes.c_void_p)


def flags_of(capsule: object) -> int:
    """The flags of a capsule that nobody has consumed. Before DLPack 1.0 there were none."""
    if not _is_named(capsule, _VERSIONED):
        return 0
    return int(_Header.from_address(_pointer(capsule, _VERSIONED)).flags)


class _Relay:
    """Stands between a producer and NumPy, and notes the flags of the capsule that passes."""

    def __init__(self, producer: Any) -> None:
        self._producer, self.flags = producer, 0

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._producer.__dlpack__(**options)
        self.flags = flags_of(capsule)
        return capsule


def from_dlpack(producer: Any) -> NDArray[Any]:
    """The producer's memory. A copy is read-only, as what is written to it would reach nobody."""
    relay: Any = _Relay(producer)
    array: NDArray[Any] = np.from_dlpack(relay)
    if relay.flags & (READ_ONLY | IS_COPIED):
        array.flags.writeable = False
    elif not array.flags.writeable:
        interface = array.__array_interface__
        return np.asarray(_Anchor(interface | {"data": (interface["data"][0], False)}, array))
    return array
