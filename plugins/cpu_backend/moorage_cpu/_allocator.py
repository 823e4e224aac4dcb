"""The reference allocator: each block is a mapping of its own."""

import mmap
from contextlib import suppress

import numpy as np

from moorage.errors import InputError, OutOfMemoryError
from moorage.memory import Block, MemorySource

_HUGE_PAGE = 2 << 20


class HostAllocator:
    """Host memory straight from the kernel, to which `free` returns it.

    Mappings are private, so a forked child shares a block's pages until it writes to them.
    With `huge_pages`, blocks of 2 MiB or more ask for transparent huge pages, which make large
    networks load and run faster. Where the kernel has none to give, they get ordinary pages.
    """

    source = MemorySource.HOST

    def __init__(self, *, huge_pages: bool = True) -> None:
        self._huge_pages = huge_pages

    def __repr__(self) -> str:
        return "HostAllocator()" if self._huge_pages else "HostAllocator(huge_pages=False)"

    def allocate(self, size: int, alignment: int) -> Block:
        if size < 0 or alignment < 1 or alignment & (alignment - 1):
            raise InputError(
                f"Cannot allocate {size} bytes at alignment {alignment}. A size is not negative, "
                "and an alignment is a power of two."
            )
        huge = self._huge_pages and size >= _HUGE_PAGE
        alignment = max(alignment, _HUGE_PAGE if huge else mmap.PAGESIZE)
        # The pages that aligning skips are never touched, so they cost addresses only.
        pages = _map(max(size, 1) + alignment - mmap.PAGESIZE, size)
        whole = np.frombuffer(pages, np.uint8)
        start = -whole.ctypes.data % alignment
        if huge:
            with suppress(OSError, AttributeError):
                pages.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
        return Block.from_buffer(whole[start : start + size])

    def free(self, block: Block) -> None:
        """The pages go at once, or with the last array that still shows them."""
        block.close()


def _map(length: int, wanted: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise OutOfMemoryError(f"The system cannot give {wanted} bytes: {error}.") from None
