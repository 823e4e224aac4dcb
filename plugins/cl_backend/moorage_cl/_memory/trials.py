"""Small imports that show, when a device opens, whether a route really shares memory."""

import mmap
from collections.abc import Callable
from contextlib import closing, suppress

import numpy as np

from moorage.errors import MoorageError, UnsupportedError
from moorage.memory import Block, DmaHeapAllocator, HostRegion, UdmabufAllocator, bracket
from moorage_cl._memory.extensions import fd_of
from moorage_cl._memory.regions import BufferRegion
from moorage_cl._memory.sharing import fresh_pages
from moorage_cl._memory.transfers import Transfers

_BYTES = 64


def host_block() -> Block:
    return Block.from_buffer(fresh_pages(1))


def dma_buf_block() -> Block | None:
    """None where the kernel gives this user no way to make one."""
    for heap in ("system", "qcom,system", None):
        with suppress(MoorageError):
            allocator = DmaHeapAllocator(heap) if heap else UdmabufAllocator()
            with closing(allocator.allocate(2 * mmap.PAGESIZE, 1)) as padded:
                return Block.from_fd(fd_of(padded), mmap.PAGESIZE, padded.source)
    return None


def check_shared(block: Block, opener: Callable[[Block], BufferRegion], copies: Transfers) -> None:
    """Raise unless the host and a kernel see each other's writes. A copy passes once at most."""
    seen = np.empty(_BYTES, np.uint8)
    with closing(HostRegion(block)) as host, closing(opener(block)) as region:
        for value in (1, 2):
            host.write(0, np.full(_BYTES, value, np.uint8))
            with bracket({region: "rw"}):
                copies.copy_by_kernel(region.place(0), region.place(_BYTES), _BYTES)
            host.read(_BYTES, seen)
            if (seen != value).any():
                raise UnsupportedError("the device worked on a copy")
