"""Allocators whose memory comes from the OpenCL driver."""

from __future__ import annotations

from typing import TYPE_CHECKING

from moorage.errors import InputError
from moorage.memory import Block, MemorySource

if TYPE_CHECKING:
    from moorage_cl._memory.device_memory import DeviceMemory


class DeviceAllocator:
    """The device's own memory, and the default of "cl". `backend` is `runtime.backends["cl"]`."""

    source = MemorySource.DEVICE

    def __init__(self, backend: object) -> None:
        self._memory = _memory_of(backend, self)

    def allocate(self, size: int, alignment: int) -> Block:
        return Block.from_device(self._memory.buffers.create(size), size, self._memory.device)

    def free(self, block: Block) -> None:
        self._memory.buffers.drop(block.owner)
        block.close()

    def __repr__(self) -> str:
        return f"DeviceAllocator({self._memory.device.name!r})"


class PinnedAllocator:
    """Host memory that a discrete GPU copies at the full speed of its bus."""

    source = MemorySource.HOST

    def __init__(self, backend: object) -> None:
        self._memory = _memory_of(backend, self)

    def allocate(self, size: int, alignment: int) -> Block:
        return Block.from_buffer(self._memory.buffers.pin(size, alignment))

    def free(self, block: Block) -> None:
        self._memory.buffers.drop(block.owner)
        block.close()

    def __repr__(self) -> str:
        return f"PinnedAllocator({self._memory.device.name!r})"


def _memory_of(backend: object, allocator: object) -> DeviceMemory:
    from moorage_cl._memory.device_memory import DeviceMemory

    memory = getattr(getattr(backend, "backend", backend), "memory", None)
    if not isinstance(memory, DeviceMemory):
        raise InputError(
            f"{type(allocator).__name__} takes an open OpenCL backend, not {backend!r:.60}. "
            "Pass runtime.backends['cl']."
        )
    return memory
