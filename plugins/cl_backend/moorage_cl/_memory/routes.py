"""The handle factories of "cl": one for each way that a block can reach a device."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
import pyopencl as cl

from moorage.errors import UnsupportedError
from moorage.memory import Block, HostRegion, MemorySource, Region, Span
from moorage_cl._device import Device
from moorage_cl._memory import extensions, regions, sharing
from moorage_cl._memory.transfers import Transfers


class Route(ABC):
    """A handle factory that knows which sources it can open on its device."""

    name: str
    sources: frozenset[MemorySource]
    in_place = True
    alignment = 1
    """At which it is sure to take host memory."""

    def __init__(self, transfers: Transfers) -> None:
        self._transfers, self._buffers = transfers, transfers.buffers
        self._device = transfers.buffers.device

    def open(self, block: Block, *, imported: bool) -> Region:
        if block.source not in self.sources:
            raise UnsupportedError(f"it does not take {block.source.name} memory")
        with self._buffers.calling(f"open {block!r}"):
            if block.size == 0:  # OpenCL has no empty buffer
                return regions.DeviceRegion(block, self._transfers, self._buffers.create(0))
            return self._open(block, imported)

    @abstractmethod
    def _open(self, block: Block, imported: bool) -> Region: ...


class DeviceRoute(Route):
    """Buffers of the backend's own context."""

    name = "device"
    sources = frozenset({MemorySource.DEVICE})

    def _open(self, block: Block, imported: bool) -> Region:
        buffer = block.owner
        if not isinstance(buffer, cl.Buffer):
            raise UnsupportedError(f"it holds a {type(buffer).__name__}, not a pyopencl Buffer")
        foreign = isinstance(block.device, Device) and block.device is not self._device
        if foreign or buffer.context != self._device.context:
            raise UnsupportedError("it belongs to another device, or to another runtime")
        if buffer.size < block.size:
            raise UnsupportedError(f"its buffer holds {buffer.size} of its {block.size} bytes")
        own = extensions.wrap(buffer.int_ptr, retain=True)  # the caller may release theirs
        return regions.DeviceRegion(block, self._transfers, self._buffers.hold(own))


class ArmRoute(Route):
    """Host memory, dma-bufs and protected dma-bufs on a Mali GPU."""

    name = "cl_arm_import_memory"

    def __init__(self, transfers: Transfers) -> None:
        super().__init__(transfers)
        self.sources = extensions.arm_sources(self._device)
        if MemorySource.HOST in self.sources:
            self.alignment = 4096  # two imports may not share a page

    def _open(self, block: Block, imported: bool) -> Region:
        if block.source is MemorySource.DMA_BUF_PROTECTED:
            return regions.ProtectedRegion(
                block, self._transfers, self._import(block), block.offset
            )
        host = HostRegion(block)
        if block.source is MemorySource.DMA_BUF:
            return regions.SharedRegion(host, self._transfers, self._import(block), block.offset)
        line = self._device.handle.global_mem_cacheline_size or 64
        if block.address % line:
            raise UnsupportedError(f"the memory does not start on a cache line of {line} bytes")
        return regions.SharedRegion(host, self._transfers, self._import(block))

    def _import(self, block: Block) -> cl.Buffer:
        return self._buffers.hold(extensions.import_arm(self._device, block))


class KhronosRoute(Route):
    """dma-bufs, and memory that Vulkan or CUDA exported."""

    name = "cl_khr_external_memory"

    def __init__(self, transfers: Transfers) -> None:
        super().__init__(transfers)
        self.sources = extensions.khronos_sources(self._device)

    def _open(self, block: Block, imported: bool) -> Region:
        ownership = self._ownership
        buffer = self._buffers.hold(extensions.import_khronos(self._device, block))
        return regions.ExternalRegion(block, self._transfers, buffer, ownership)

    @cached_property
    def _ownership(self) -> extensions.Ownership:
        return extensions.Ownership(self._device)


class PointerRoute(Route):
    """`CL_MEM_USE_HOST_PTR`, where the driver was seen to share it."""

    name = "host pointer"

    def __init__(self, transfers: Transfers) -> None:
        super().__init__(transfers)
        alignment = sharing.pointer_alignment(self._device)
        self._on_cpu = sharing.is_cpu(self._device)
        # What a GPU makes of a dma-buf's CPU mapping is undefined.
        takes = regions.MAPPABLE if self._on_cpu else frozenset({MemorySource.HOST})
        self.sources = takes if alignment else frozenset()
        self.alignment = alignment or 1

    def _open(self, block: Block, imported: bool) -> Region:
        if block.address % self.alignment or block.size % self.alignment:
            raise UnsupportedError(f"its address and size must be multiples of {self.alignment}")
        host = HostRegion(block)
        flags = extensions.access_flags(block) | cl.mem_flags.USE_HOST_PTR
        pointer = Span(host, 0, block.size).array((block.size,), np.uint8)
        buffer = self._buffers.hold(cl.Buffer(self._device.context, flags, hostbuf=pointer))
        kind = regions.CpuRegion if self._on_cpu else regions.UnifiedRegion
        return kind(host, self._transfers, buffer)


class ShadowRoute(Route):
    """A copy on the device, for whatever the host can address."""

    name = "shadow copy"
    sources = regions.MAPPABLE
    in_place = False

    def _open(self, block: Block, imported: bool) -> Region:
        kind = regions.MirroredRegion if imported else regions.ResidentRegion
        return kind(block, self._transfers)
