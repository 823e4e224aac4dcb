"""An allocator that never grows, and a memory manager that leaves nothing behind."""

import mmap

import moorage
from moorage.memory import Block, MemoryManager, MemorySource

MOORAGE_API_VERSION = 1


class SlabAllocator:
    """Cuts blocks from one mapping that is reserved at the start, each from the first gap."""

    source = MemorySource.HOST

    def __init__(self, capacity=256 << 20):
        self.slab = memoryview(mmap.mmap(-1, capacity, flags=mmap.MAP_PRIVATE))
        self.taken = {}  # the start and the end of each live block

    def allocate(self, size, alignment):
        start = 0
        for begins, ends in sorted(self.taken.values()):
            if start + size <= begins:
                break
            start = -(-ends // alignment) * alignment
        if start + size > len(self.slab):
            raise MemoryError(f"The slab has no gap of {size} bytes.")
        block = Block.from_buffer(self.slab[start : start + size])
        self.taken[block] = (start, start + size)
        return block

    def free(self, block):
        del self.taken[block]


class WipingManager(MemoryManager):
    """Clears each arena as it goes back, so that the block's next user finds no activations."""

    def free(self, block):
        block.view()[:] = 0
        super().free(block)


@moorage.hookimpl
def moorage_allocators():
    return {"slab": SlabAllocator}


@moorage.hookimpl(wrapper=True)
def moorage_memory_manager(allocator):
    """This plugin has no backend, so it wraps the answer that is given for the others'."""
    manager = yield
    plain = type(manager) is MemoryManager and allocator.source is MemorySource.HOST
    return WipingManager(allocator) if plain else manager
