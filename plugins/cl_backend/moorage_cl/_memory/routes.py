"""The handle factories of "cl": one for each way that a block can reach a device."""

import mmap
from abc import ABC, abstractmethod
from contextlib import closing
from functools import partial

import numpy as np
import pyopencl as cl

from moorage.errors import MoorageError, UnsupportedError
from moorage.memory import Block, HostRegion, MemorySource, Region, Span
from moorage_cl._device import Device
from moorage_cl._memory import extensions, imports, regions, sharing, trials
from moorage_cl._memory.imports import Import
from moorage_cl._memory.regions import BufferRegion
from moorage_cl._memory.transfers import Transfers

HOST, DMA_BUF, OPAQUE_FD = MemorySource.HOST, MemorySource.DMA_BUF, MemorySource.OPAQUE_FD
PROTECTED = MemorySource.DMA_BUF_PROTECTED
_NO_TRIAL = "this user can make no dma-buf to try it with"


class Route(ABC):
    """A handle factory that knows which sources it can open on its device, and why."""

    name: str
    in_place = True
    alignment = 1
    """At which it is sure to take host memory."""

    def __init__(self, transfers: Transfers) -> None:
        self._transfers, self._buffers = transfers, transfers.buffers
        self._device = transfers.buffers.device
        self.sources: frozenset[MemorySource] = frozenset()
        self.reasons: list[str] = []
        with self._buffers.calling(f"look for the route {self.name!r}"):
            self._detect()

    def open(self, block: Block, *, imported: bool) -> Region:
        if block.source not in self.sources:
            raise UnsupportedError(f"it does not take {block.source.name} memory")
        if self.in_place and block.size > self._device.largest_buffer:
            raise UnsupportedError(f"a buffer holds {self._device.largest_buffer} bytes at most")
        with self._buffers.calling(f"open {block!r}"):
            if block.size == 0:  # OpenCL has no empty buffer
                return regions.DeviceRegion(block, self._transfers, self._buffers.create(0))
            return self._open(block, imported)

    @abstractmethod
    def _detect(self) -> None:
        """Find the sources, and the reasons for those that it has and those that it lacks."""

    @abstractmethod
    def _open(self, block: Block, imported: bool) -> BufferRegion: ...

    def _offer(self, reason: str, *sources: MemorySource) -> None:
        self.sources |= frozenset(sources)
        self.reasons.append(f"{' and '.join(source.name for source in sources)}: {reason}")

    def _lack(self, reason: str, source: MemorySource | None = None) -> None:
        self.reasons.append(f"no {source.name}: {reason}" if source else f"no: {reason}")

    def _offer_if_listed(self, extension: str, source: MemorySource) -> None:
        if extension in self._device.extensions:
            self._offer(f"the driver lists {extension}", source)
        else:
            self._lack(f"the driver does not list {extension}", source)

    def _offer_if_shared(self, block: Block) -> None:
        with closing(block):
            try:
                trials.check_shared(block, partial(self._open, imported=True), self._transfers)
            except (MoorageError, cl.Error) as error:
                self._lack(f"a trial import failed ({str(error).rstrip('.')})", block.source)
            else:
                self._offer("a trial import worked", block.source)


class DeviceRoute(Route):
    """Buffers of the backend's own context."""

    name = "device"

    def _detect(self) -> None:
        self._offer("every device has it", MemorySource.DEVICE)

    def _open(self, block: Block, imported: bool) -> BufferRegion:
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

    def _detect(self) -> None:
        # Never without a string: some drivers report success for imports that they ignore.
        kinds = {HOST: f"{self.name}_host", DMA_BUF: f"{self.name}_dma_buf"}
        if not self._device.extensions & {self.name, *kinds.values()}:
            self._lack("the driver does not list it")
        elif not extensions.has_arm_import(self._device):
            self._lack("the driver lists it, but has no clImportMemoryARM")
        elif self._device.extensions.intersection(kinds.values()):
            for source, extension in kinds.items():
                self._offer_if_listed(extension, source)
        else:  # older drivers do not say which kinds
            self._offer_if_shared(trials.host_block())
            if block := trials.dma_buf_block():
                self._offer_if_shared(block)
            else:
                self._offer(f"presumed from {self.name}, as {_NO_TRIAL}", DMA_BUF)
        if DMA_BUF in self.sources:
            self._offer_if_listed(f"{self.name}_protected", PROTECTED)
        if HOST in self.sources:
            self.alignment = mmap.PAGESIZE  # two imports may not share a page

    def _open(self, block: Block, imported: bool) -> BufferRegion:
        if block.source is HOST:
            line = self._device.handle.global_mem_cacheline_size or 64
            _check_multiples(block, line, "the cache line")
            return regions.SharedRegion(HostRegion(block), self._transfers, self._import(block))
        whole = imports.of_dma_buf(self._buffers, block, self._import)
        if block.source is PROTECTED:
            return regions.ProtectedRegion(block, self._transfers, whole, block.offset)
        return regions.ConsistentRegion(HostRegion(block), self._transfers, whole, block.offset)

    def _import(self, block: Block) -> Import:
        return Import(self._buffers, extensions.import_arm(self._device, block))


class KhronosRoute(Route):
    """dma-bufs, and memory that Vulkan or CUDA exported."""

    name = "cl_khr_external_memory"

    def _detect(self) -> None:
        if not any(extension.startswith(self.name) for extension in self._device.extensions):
            self._lack("the driver does not list it")
            return
        try:
            self._ownership = extensions.Ownership(self._device)
        except UnsupportedError as refusal:
            self._lack(str(refusal))
            return
        self._import = imports.KhronosImporter(self._buffers)
        reported = extensions.khronos_handle_types(self._device)
        for source in (DMA_BUF, OPAQUE_FD):
            extension = f"{self.name}_{source.value}"
            listed = extension in self._device.extensions
            in_doubt = listed != (source in reported)
            if in_doubt and source is DMA_BUF and (block := trials.dma_buf_block()):
                self._offer_if_shared(block)
            elif listed:
                self._offer(f"the driver lists {extension}", source)
            elif source in reported:
                self._offer_if_acquires(source)
            else:
                self._lack("it is not among the driver's handle types", source)

    def _offer_if_acquires(self, source: MemorySource) -> None:
        try:
            self._ownership.acquire()
            self._ownership.release()
        except MoorageError as error:
            self._lack(str(error).rstrip("."), source)
        else:
            self._offer("it is among the driver's handle types, though no import was tried", source)

    def _open(self, block: Block, imported: bool) -> BufferRegion:
        if block.source is DMA_BUF:
            whole = imports.of_dma_buf(self._buffers, block, self._import)
        else:
            whole = self._import(block)
        return regions.ExternalRegion(block, self._transfers, whole, self._ownership)


class QualcommRoute(Route):
    """dma-bufs on an Adreno GPU."""

    name = "cl_qcom_dmabuf_host_ptr"

    def _detect(self) -> None:
        # Only after a trial: a driver that ignored the flag would read our struct as the tensor.
        if self.name not in self._device.extensions:
            self._lack("the driver does not list it")
        elif block := trials.dma_buf_block():
            self._offer_if_shared(block)
        else:
            self._lack(_NO_TRIAL)

    def _open(self, block: Block, imported: bool) -> BufferRegion:
        padding = extensions.qualcomm_padding(self._device)
        whole = imports.of_dma_buf(self._buffers, block, self._import, padding=padding)
        return regions.UnifiedRegion(HostRegion(block), self._transfers, whole, block.offset)

    def _import(self, block: Block) -> Import:
        return Import(self._buffers, extensions.import_qualcomm(self._device, block))


class PointerRoute(Route):
    """`CL_MEM_USE_HOST_PTR`, where the driver was seen to share it."""

    name = "host pointer"

    def _detect(self) -> None:
        self._on_cpu = sharing.is_cpu(self._device)
        if sharing.is_discrete(self._device):
            self._lack("the device has memory of its own")
        elif alignment := sharing.pointer_alignment(self._device):
            self.alignment = alignment
            # What a GPU makes of a dma-buf's CPU mapping is undefined.
            takes = (HOST, DMA_BUF) if self._on_cpu else (HOST,)
            where = "at any address" if alignment == 1 else f"in multiples of {alignment} bytes"
            self._offer(f"a trial found it shared {where}", *takes)
        else:
            self._lack("a trial found that the driver copies it")

    def _open(self, block: Block, imported: bool) -> BufferRegion:
        _check_multiples(block, self.alignment, "what the driver shares")
        host = HostRegion(block)
        flags = extensions.access_flags(block) | cl.mem_flags.USE_HOST_PTR
        pointer = Span(host, 0, block.size).array((block.size,), np.uint8)
        buffer = cl.Buffer(self._device.context, flags, hostbuf=pointer)
        if self._on_cpu:
            return regions.CpuRegion(host, self._transfers, self._buffers.hold(buffer))
        return regions.UnifiedRegion(host, self._transfers, Import(self._buffers, buffer))


class ShadowRoute(Route):
    """A copy on the device, for whatever the host can address."""

    name = "shadow copy"
    in_place = False

    def _detect(self) -> None:
        self._offer("copied, if no route above takes it", HOST, DMA_BUF)

    def _open(self, block: Block, imported: bool) -> BufferRegion:
        kind = regions.MirroredRegion if imported else regions.ResidentRegion
        return kind(block, self._transfers)


def _check_multiples(block: Block, unit: int, what: str) -> None:
    if block.address % unit or block.size % unit:
        raise UnsupportedError(
            f"its address and size must be multiples of {unit}, {what}; see tensor_requirements"
        )
