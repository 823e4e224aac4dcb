"""A block as one backend sees it, and what opens blocks for a backend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from moorage.memory._block import Block

Bytes: TypeAlias = NDArray[np.uint8]
Mode: TypeAlias = Literal["r", "w", "rw"]
Tolerance: TypeAlias = Literal["anything", "reads", "device reads"]


class Region(ABC):
    """A block, opened for one backend. Offsets count from the start of the block.

    The framework checks bounds, protection and the order of calls before it calls any of this, and
    keeps the block alive until `close` has returned. Each call returns when its work is done.
    """

    zero_copy = True
    """False if the backend works on a shadow copy of the block."""
    bracketed = False
    """Whether each run that uses the region must lie between `begin` and `end`."""
    tolerates: Tolerance = "anything"
    """For a bracketed region of a dma-buf: what others may do to any part of it during a run.

    With "reads" or "device reads", a run that writes has the whole dma-buf to itself.
    """

    def __init__(self, block: Block) -> None:
        self.block = block

    @abstractmethod
    def read(self, offset: int, out: Bytes) -> None:
        """Fill `out` from the region."""

    @abstractmethod
    def write(self, offset: int, data: Bytes) -> None:
        """Store `data` in the region."""

    def map(self, offset: int, size: int, mode: Mode) -> Bytes:
        """The bytes, for the host. They stay safe to touch until `close`, even after `unmap`."""
        staged = np.empty(size, np.uint8)
        self.read(offset, staged)
        return staged

    def unmap(self, offset: int, mapped: Bytes, mode: Mode) -> None:
        if mode != "r":
            self.write(offset, mapped)

    def copy_to(self, offset: int, target: Region, target_offset: int, size: int) -> None:
        """Copy into any region. A device overrides this to stay off the host where it can."""
        mapped = self.map(offset, size, "r")
        try:
            target.write(target_offset, mapped)
        finally:
            self.unmap(offset, mapped, "r")

    def begin(self, mode: Mode) -> None:  # noqa: B027
        """Hand the memory to the backend. Runs that only read it may overlap."""

    def end(self, mode: Mode) -> None:  # noqa: B027
        """Hand the memory back to its owner."""

    def close(self) -> None:  # noqa: B027
        """Drop what refers to the block. A finaliser may call this, so it must take no lock."""


class HandleFactory(Protocol):
    """One way to open blocks for a backend. Every tensor handle lies in a region made by one."""

    name: str

    def open(self, block: Block, *, imported: bool) -> Region:
        """Open the block, or raise `UnsupportedError` with the reason.

        Others touch an `imported` block between runs, so a shadow copy of it must be kept
        coherent. Any other block is reached only through its region.
        """


class Span(NamedTuple):
    """Where one buffer of a bound program lies."""

    region: Region
    offset: int
    size: int

    @property
    def address(self) -> int:
        """For memory that the host can address."""
        return self.region.block.address + self.offset

    def array(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """For memory that the host can address. Touch it only during a run."""
        block = self.region.block
        data = at_address(self.address, self.size, block, readonly=block.readonly)
        return np.ndarray(shape, dtype, data)


class _Anchor:
    """The base of an array and of all its slices, so that what it keeps outlives them all."""

    def __init__(self, interface: dict[str, Any], kept: object) -> None:
        self.__array_interface__ = interface
        self._kept = kept


def at_address(address: int, size: int, kept: object, *, readonly: bool) -> Bytes:
    """An array over raw memory. It holds no buffer export, which would block the owner's close."""
    if size == 0:
        return np.empty(0, np.uint8)
    interface = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, readonly)}
    return np.asarray(_Anchor(interface, kept))
