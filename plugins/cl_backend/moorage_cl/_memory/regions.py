"""Blocks as kernels see them. The kinds differ in where the bytes are and who may touch them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Literal, NoReturn, TypeAlias

import pyopencl as cl

from moorage.errors import ProtectedError, StateError, UnsupportedError
from moorage.memory import Block, HostRegion, MemorySource, Region, Span, bracket
from moorage_cl._memory.buffers import Bytes
from moorage_cl._memory.extensions import Ownership
from moorage_cl._memory.imports import Import
from moorage_cl._memory.transfers import BufferOffset, Transfers

Mode: TypeAlias = Literal["r", "w", "rw"]
MAPPABLE = frozenset({MemorySource.HOST, MemorySource.DMA_BUF})


def locate(span: Span) -> BufferOffset:
    """The buffer that a kernel takes for a span, and the span's first byte in it."""
    if not isinstance(span.region, BufferRegion):
        raise UnsupportedError(f"{span.region.block!r} was not opened for an OpenCL backend.")
    return span.region.place(span.offset)


def _commands(modes: Mapping[Region, Mode]) -> AbstractContextManager[None]:
    """Around the driver's commands on these regions, outside a run."""
    return bracket(modes) if any(region.bracketed for region in modes) else nullcontext()


class BufferRegion(Region):
    """A block that starts at byte `origin` of `buffer`, which the region releases or shares."""

    def __init__(
        self, block: Block, transfers: Transfers, buffer: cl.Buffer | Import, origin: int = 0
    ) -> None:
        super().__init__(block)
        self.origin = origin
        self._transfers, self._buffers = transfers, transfers.buffers
        self._buffer: cl.Buffer | Import | None = buffer

    @property
    def buffer(self) -> cl.Buffer:
        self._buffers.refuse_fork()
        if self._buffer is None:
            raise StateError(f"The region of {self.block!r} is closed.")
        return self._buffer.buffer if isinstance(self._buffer, Import) else self._buffer

    def place(self, offset: int) -> BufferOffset:
        return BufferOffset(self.buffer, self.origin + offset)

    def close(self) -> None:
        buffer, self._buffer = self._buffer, None
        if isinstance(buffer, cl.Buffer):
            self._buffers.release(buffer)


class DeviceRegion(BufferRegion):
    """The bytes are on the device, and the driver's commands reach them."""

    def read(self, offset: int, out: Bytes) -> None:
        with _commands({self: "r"}):
            self._transfers.download(self.place(offset), out)

    def write(self, offset: int, data: Bytes) -> None:
        with _commands({self: "w"}):
            self._transfers.upload(data, self.place(offset))

    def copy_to(self, offset: int, target: Region, target_offset: int, size: int) -> None:
        if isinstance(target, DeviceRegion) and target._transfers is self._transfers:
            with _commands({self: "r", target: "rw"}):
                self._transfers.copy(self.place(offset), target.place(target_offset), size)
        elif target.block.source in MAPPABLE:
            mapped = target.map(target_offset, size, "w")
            try:
                self.read(offset, mapped)
            finally:
                target.unmap(target_offset, mapped, "w")
        else:
            super().copy_to(offset, target, target_offset, size)


class ResidentRegion(DeviceRegion):
    """A shadow copy of a block that nobody else touches. The block is where a map shows it."""

    zero_copy = False

    def __init__(self, block: Block, transfers: Transfers) -> None:
        self._host = HostRegion(block)
        super().__init__(block, transfers, transfers.buffers.create(block.size))

    def map(self, offset: int, size: int, mode: Mode) -> Bytes:
        mapped = self._host.map(offset, size, "rw")
        try:
            self.read(offset, mapped)
        except BaseException:
            self._host.unmap(offset, mapped, "rw")
            raise
        return mapped

    def unmap(self, offset: int, mapped: Bytes, mode: Mode) -> None:
        try:
            super().unmap(offset, mapped, mode)
        finally:
            self._host.unmap(offset, mapped, "rw")

    def close(self) -> None:
        super().close()
        self._host.close()


class ExternalRegion(DeviceRegion):
    """Another API's memory, which the device must acquire before each use."""

    bracketed = True
    tolerates = "device reads"

    def __init__(
        self, block: Block, transfers: Transfers, whole: Import, ownership: Ownership
    ) -> None:
        super().__init__(block, transfers, whole, block.offset)
        self._ownership, self._uses = ownership, whole.uses
        self._host: HostRegion | None = None

    def begin(self, mode: Mode) -> None:
        with self._buffers.calling("acquire external memory"):
            self._uses.enter(partial(self._ownership.acquire, self.buffer), writes=mode != "r")

    def end(self, mode: Mode) -> None:
        with self._buffers.calling("release external memory"):
            self._uses.leave(lambda _: self._ownership.release(self.buffer))

    def map(self, offset: int, size: int, mode: Mode) -> Bytes:
        if self.block.source not in MAPPABLE:
            return super().map(offset, size, mode)
        self._host = self._host or HostRegion(self.block)  # only now, as some cannot be mapped
        return self._host.map(offset, size, mode)

    def unmap(self, offset: int, mapped: Bytes, mode: Mode) -> None:
        if self._host is None:
            super().unmap(offset, mapped, mode)
        else:
            self._host.unmap(offset, mapped, mode)

    def close(self) -> None:
        super().close()
        if self._host is not None:
            self._host.close()


class SharedRegion(BufferRegion):
    """The bytes are in the block, where the host reaches them with no help from the driver.

    So this also serves the drivers that allow nothing but kernels on imported memory.
    """

    def __init__(
        self, host: HostRegion, transfers: Transfers, buffer: cl.Buffer | Import, origin: int = 0
    ) -> None:
        super().__init__(host.block, transfers, buffer, origin)
        self._host = host

    def read(self, offset: int, out: Bytes) -> None:
        self._buffers.refuse_fork()
        self._host.read(offset, out)

    def write(self, offset: int, data: Bytes) -> None:
        self._buffers.refuse_fork()
        self._host.write(offset, data)

    def map(self, offset: int, size: int, mode: Mode) -> Bytes:
        self._buffers.refuse_fork()
        return self._host.map(offset, size, mode)

    def unmap(self, offset: int, mapped: Bytes, mode: Mode) -> None:
        self._host.unmap(offset, mapped, mode)

    def close(self) -> None:
        super().close()
        self._host.close()


class ConsistentRegion(SharedRegion):
    """A dma-buf whose caches the driver keeps right, if nobody writes while somebody reads."""

    bracketed = True
    tolerates = "reads"


class CpuRegion(SharedRegion):
    """A host pointer on a device that is the CPU, so that a run is a CPU access like any other."""

    def __init__(self, host: HostRegion, transfers: Transfers, buffer: cl.Buffer) -> None:
        super().__init__(host, transfers, buffer)
        self.bracketed = host.bracketed

    def begin(self, mode: Mode) -> None:
        self._host.begin(mode)

    def end(self, mode: Mode) -> None:
        self._host.end(mode)


class UnifiedRegion(SharedRegion):
    """A host pointer on an integrated GPU. Maps copy nothing there, but keep the caches right."""

    bracketed = True
    tolerates = "device reads"

    def __init__(
        self, host: HostRegion, transfers: Transfers, whole: Import, origin: int = 0
    ) -> None:
        super().__init__(host, transfers, whole, origin)
        self._uses = whole.uses

    def begin(self, mode: Mode) -> None:
        with self._buffers.calling("hand host memory to the device"):
            self._uses.enter(self._to_device, writes=mode != "r")

    def end(self, mode: Mode) -> None:
        with self._buffers.calling("hand memory back to the host"):
            self._uses.leave(lambda written: self._to_host() if written else None)

    def read(self, offset: int, out: Bytes) -> None:
        if self._uses.count:  # a program reads its own status before its run has ended
            with _commands({self: "r"}):
                self._transfers.download(self.place(offset), out)
        else:
            super().read(offset, out)

    def _to_device(self) -> None:
        self._buffers.map(self.buffer, cl.map_flags.WRITE_INVALIDATE_REGION).base.release().wait()

    def _to_host(self) -> None:
        self._buffers.map(self.buffer, cl.map_flags.READ).base.release().wait()


class MirroredRegion(SharedRegion):
    """A shadow copy of a caller's block: sent before each run, fetched after one that writes."""

    zero_copy = False
    bracketed = True

    def __init__(self, block: Block, transfers: Transfers) -> None:
        super().__init__(HostRegion(block), transfers, transfers.buffers.create(block.size))

    def begin(self, mode: Mode) -> None:
        # For an output too: the bytes that the run leaves alone must come back unchanged.
        with self._mapped("r") as mapped:
            self._transfers.upload(mapped, self.place(0))

    def end(self, mode: Mode) -> None:
        if mode != "r":
            with self._mapped("w") as mapped:
                self._transfers.download(self.place(0), mapped)

    @contextmanager
    def _mapped(self, mode: Mode) -> Iterator[Bytes]:
        mapped = self.map(0, self.block.size, mode)
        try:
            yield mapped
        finally:
            self.unmap(0, mapped, mode)


class ProtectedRegion(BufferRegion):
    """Memory that only kernels touch. Bytes go in, and move on only to other protected memory."""

    bracketed = True
    tolerates = "reads"

    def write(self, offset: int, data: Bytes) -> None:
        plain = self._buffers.create(data.size)
        try:
            self._transfers.upload(data, BufferOffset(plain, 0))
            with _commands({self: "w"}):
                self._transfers.copy_by_kernel(
                    BufferOffset(plain, 0), self.place(offset), data.size
                )
        finally:
            self._buffers.release(plain)

    def copy_to(self, offset: int, target: Region, target_offset: int, size: int) -> None:
        if not isinstance(target, ProtectedRegion) or target._transfers is not self._transfers:
            raise ProtectedError("Protected memory is copied only to its like on the same device.")
        with _commands({self: "r", target: "rw"}):
            self._transfers.copy_by_kernel(self.place(offset), target.place(target_offset), size)

    def read(self, offset: int, out: Bytes) -> NoReturn:
        raise ProtectedError("Protected memory cannot be read by the host.")
