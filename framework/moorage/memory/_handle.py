"""Tensor handles, and the one map state machine that serves every source of memory."""

from __future__ import annotations

import math
import threading
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from moorage._fork import watch_forks
from moorage._interrupts import uninterrupted
from moorage.errors import InputError, ProtectedError, StateError, UnsupportedError, unknown
from moorage.memory._aliases import true_extent
from moorage.memory._block import HOST_ADDRESSABLE, Extent, MemorySource, duplicate_fd
from moorage.memory._dlpack import CopyNeededError
from moorage.memory._lease import Lease
from moorage.memory._region import Bytes, Mode, at_address


def bytes_of(array: NDArray[Any]) -> Bytes:
    """The bytes of a dense, row-major array, without a copy."""
    return array.reshape(-1).view(np.uint8)


class TensorHandle:
    """A dense, row-major tensor in memory that one backend can use.

    Get one from `Runtime.allocate_tensor` or `Runtime.import_tensor`.
    """

    def __init__(
        self,
        backend: str,
        lease: Lease,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        opener: object,
    ) -> None:
        self._backend, self._shape, self._dtype = backend, shape, dtype
        self._source = lease.region.block.source
        self._readonly = lease.region.block.readonly
        self._zero_copy = lease.region.zero_copy
        self._opener = opener
        self._lease: Lease | None = lease
        self._mapped: _Map | None = None
        self._pending_release: Lease | None = None
        self._cached_extent: Extent | None = None
        self._after_fork()
        watch_forks(self)

    @property
    def backend(self) -> str:
        return self._backend

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self._shape) * self._dtype.itemsize

    @property
    def source(self) -> MemorySource:
        return self._source

    @property
    def protected(self) -> bool:
        return self._source is MemorySource.DMA_BUF_PROTECTED

    @property
    def zero_copy(self) -> bool:
        """Whether the backend works on this very memory, and not on a copy of it."""
        return self._zero_copy

    @property
    def fd_offset(self) -> int:
        """Where the tensor starts in the file descriptor that `export_fd` gives."""
        return self._held("export").region.block.offset

    @uninterrupted
    def map(self, mode: Mode = "r") -> MappedTensor:
        """Give the host access until `unmap`, or until the `with` block around this call ends."""
        if mode not in ("r", "w", "rw"):
            raise unknown("map mode", mode, ("r", "w", "rw"))
        if self.protected:
            raise ProtectedError(f"{self!r} is protected: the host can neither read nor write it.")
        if self._readonly and mode != "r":
            raise InputError(f"{self!r} lies in read-only memory, so it maps only with 'r'.")
        with self._lock:
            lease = self._idle("map")
            try:
                self._mapping = True  # before the look at the runs: see `_begin_run`
                if self._runs:
                    raise StateError(f"Cannot map {self!r} while a run uses it. Wait for the run.")
                self._mapped = mapped = _Map(lease, self.nbytes, mode)
            finally:
                self._mapping = False
            return MappedTensor(self, mapped)

    def unmap(self) -> None:
        self._unmap(self._mapped)

    @uninterrupted
    def export_fd(self) -> int:
        """A new file descriptor of the memory, for the caller to pass on and to close."""
        with self._lock:
            fd = self._held("export").region.block.fd
            if fd is None:
                raise UnsupportedError(f"{self!r} has no fd. Take it from an allocator of fds.")
            return duplicate_fd(fd)

    @uninterrupted
    def release(self) -> None:
        """Give the memory up. It is freed once runs in flight and mapped arrays have gone too."""
        with self._lock:
            if self._lease is None:
                return
            self._pending_release, self._lease = self._idle("release"), None
        self._finish_release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    @uninterrupted
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        """A copy of the tensor. Only `map` gives a view, as only it knows when the host is done."""
        with self.map("r") as array:
            if copy is False:
                raise InputError(f"{self!r} becomes an array by a copy. For a view, use map().")
            return np.array(array, dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (1, 0)  # the host

    @uninterrupted
    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """Plain host memory is exported in place; anything else as a copy."""
        region = self._held("export").region
        in_place = self._source in HOST_ADDRESSABLE and self._zero_copy and not region.bracketed
        copied = bool(copy) or not in_place
        with self.map("r" if copied or self._readonly else "rw") as array:
            if copied and copy is False:
                raise CopyNeededError(f"{self!r} is exported by a copy. For a view, use map().")
            return array.__dlpack__(copy=copied, **options)  # NumPy flags its copy with IS_COPIED

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("A tensor handle cannot be pickled or copied. See export_fd().")

    def __repr__(self) -> str:
        state = ", released" if self._lease is None else ", mapped" if self._mapped else ""
        kind = f"{self._dtype}{list(self._shape)}"
        return f"<TensorHandle {kind} on {self._backend!r}, {self._source.name}{state}>"

    def _begin_run(self, run: object) -> None:
        """Keep maps and frees away until `_end_run` is called with the same token, even if
        this raises.

        It takes no lock, which an interrupt could leave held. A run notes itself and then looks
        for a map, and a map does the reverse, so at least one of them sees the other.
        """
        self._runs.add(run)
        if self._mapping or self._mapped is not None or self._lease is None:
            self._refuse_run()

    @uninterrupted
    def _refuse_run(self) -> None:
        with self._lock:  # a map that is under way may yet fail
            self._idle("run with")

    def _end_run(self, run: object) -> None:
        """It does no harm to end a run twice, or one that never began."""
        self._runs.discard(run)
        if self._pending_release is not None:
            self._finish_release()

    @uninterrupted
    def _finish_release(self) -> None:
        """Let go of the memory of a released handle, unless a run still uses it."""
        with self._lock:
            if self._runs or self._pending_release is None:
                return
            lease, self._pending_release = self._pending_release, None
        lease.release()

    def _extent(self) -> Extent:
        block = self._held("bind").region.block
        if self._cached_extent is None:
            whole = true_extent(block)
            self._cached_extent = whole._replace(end=whole.start + self.nbytes)
        return self._cached_extent

    @uninterrupted
    def _unmap(self, mapped: _Map | None) -> None:
        with self._lock:
            if mapped is None or mapped is not self._mapped:
                raise StateError(f"Cannot unmap {self!r}: it is not mapped.")
            self._mapped = None
            mapped.end()

    def _held(self, action: str) -> Lease:
        if self._lease is None:
            raise StateError(f"Cannot {action} {self!r}: it was released.")
        return self._lease

    def _idle(self, action: str) -> Lease:
        if self._mapped is not None:
            raise StateError(f"Cannot {action} {self!r} while it is mapped. Unmap it first.")
        return self._held(action)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()  # a user's finaliser may release this very handle
        self._runs: set[object] = set()
        self._mapping = False
        self._pending_release = None


class _Map:
    """One period of host access."""

    def __init__(self, lease: Lease, size: int, mode: Mode) -> None:
        self._lease, self._mode = lease, mode
        self._bytes = lease.region.map(0, size, mode)

    def anchored(self) -> Bytes:
        """The bytes, in an array whose every slice keeps the memory from being freed."""
        kept = (self._lease.share(), self._bytes)  # a tuple dies from its end: the lease goes last
        address, size = self._bytes.ctypes.data, self._bytes.size
        return at_address(address, size, kept, readonly=self._mode == "r")

    def end(self) -> None:
        mapped, self._bytes = self._bytes, np.empty(0, np.uint8)
        self._lease.region.unmap(0, mapped, self._mode)


class MappedTensor:
    """What `TensorHandle.map` returns: a context manager that gives the array."""

    def __init__(self, handle: TensorHandle, mapped: _Map) -> None:
        self._handle, self._mapped = handle, mapped

    def __enter__(self) -> NDArray[Any]:
        if self._handle._mapped is not self._mapped:
            raise StateError(f"This map of {self._handle!r} has ended. Call map() again.")
        return np.ndarray(self._handle.shape, self._handle.dtype, self._mapped.anchored())

    def __exit__(self, *error: object) -> None:
        if self._handle._mapped is self._mapped:
            self._handle._unmap(self._mapped)
