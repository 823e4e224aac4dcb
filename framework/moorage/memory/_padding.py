"""The padding behind a tensor, which drivers that import only whole cache lines need."""

import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moorage.memory import _dmabuf
from moorage.memory._block import Block, MemorySource
from moorage.memory._sizes import round_up


def with_padding(tensor: NDArray[Any], given: NDArray[Any], alignment: int) -> Block:
    """The block of a dense tensor at the start of what a caller gave, with its padding if given."""
    padded = round_up(tensor.nbytes, alignment)
    if given.nbytes < padded or padded == tensor.nbytes:
        return Block.from_buffer(tensor)
    return Block.from_buffer(given.reshape(-1)[:padded])  # only raw bytes may be longer


def resized(block: Block, size: int) -> Block | None:
    """Host memory from the same first byte, but `size` bytes long; None if there is no other such.

    A block grows only where its buffer or file ends exactly there. That memory was sized for this
    tensor, whereas the rest of a longer one may be in use.
    """
    if block.source is not MemorySource.HOST or block.size == size:
        return None
    if block.size > size:
        return block._part(0, size)
    if block.fd is not None:
        return block._part(0, size) if _dmabuf.size_of(block.fd) == block.offset + size else None
    if (whole := _whole_buffer(block.owner)) is None:
        return None
    start = block.address - whole.address
    if start < 0 or whole.size != start + size:
        return None
    grown = whole._part(start, size)
    grown.readonly = block.readonly
    return grown


def _whole_buffer(owner: object) -> Block | None:
    """What an array, or a memoryview, is a view of."""
    while True:
        if isinstance(owner, np.ndarray) and owner.base is not None:
            owner = owner.base
        elif isinstance(owner, memoryview):
            owner = owner.obj
        else:
            break
    dense = isinstance(owner, np.ndarray) and owner.flags.c_contiguous
    known = dense or isinstance(owner, mmap.mmap | bytes | bytearray)
    return Block.from_buffer(owner) if known else None
