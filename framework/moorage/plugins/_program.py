"""What a backend declares. All of it is plain data, with no address in it."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, slots=True, kw_only=True)
class Constant:
    """Memory that is written once, at load. Within a network, one name means one content."""

    name: str
    source: str
    """What `Backend.pack` makes it from: a constant of the subgraph, or one in its `origin`."""
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    packing: Hashable = None
    """The backend's own note of how to pack it."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, slots=True, kw_only=True)
class Prepared:
    """A subgraph after `prepare`. Once the load ends, only small weights can still be read."""

    constants: tuple[Constant, ...] = ()
    data: Any = None
    movable: bool = True
    """False if the constants cannot be copied elsewhere and bound again; swaps are then refused."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Copy:
    """A run of bytes that goes from one buffer to another, unchanged."""

    source: str
    target: str
    size: int
    source_offset: int = 0
    target_offset: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """One piece of work. It starts after the step before it has ended."""

    label: str
    nodes: tuple[str, ...] = ()
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    scratch: tuple[str, ...] = ()
    """Buffers that hold nothing before the step or after it."""
    in_place: tuple[tuple[str, str], ...] = ()
    """Pairs (written, read) that may start at one address, if nothing needs the read one later."""
    copy: Copy | None = None
    """Set if the step does only this. The plan may lay one buffer in the other, and drop it."""
    dtype: str | None = None
    """For reports: NumPy's name of the narrowest type that it multiplies, or else of its result."""
    data: Any = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Program:
    """A subgraph for one set of shapes. Its inputs and outputs are dense and row-major."""

    steps: tuple[Step, ...]
    buffers: Mapping[str, int]
    """The bytes of everything that a step names, except constants.

    Inputs and outputs go by their tensors' names. Other names are private to the program. A
    buffer holds junk until a step writes it, in every run.
    """
    alignment: int = 64
    """Of each buffer and constant that the framework places."""
    reads_back: bool = False
    """Whether a run lets the host see something that was computed. Protected networks refuse it."""
    data: Any = None
