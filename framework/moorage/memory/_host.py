"""The defaults for a backend that works on memory that the host can address."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from moorage.errors import FileError, UnsupportedError
from moorage.memory import _dmabuf
from moorage.memory._block import HOST_ADDRESSABLE, Block, MemorySource
from moorage.memory._region import Bytes, Mode, Region, at_address
from moorage.memory._turns import Turn, Use


class HostRegion(Region):
    """Host memory, or a mapped dma-buf with each access bracketed as the kernel asks."""

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        if block.fd is not None:
            self._bytes = block.view()  # it keeps the pages mapped, whatever befalls the block
        else:
            self._bytes = at_address(block.address, block.size, block, readonly=block.readonly)
        self.bracketed = block.source is MemorySource.DMA_BUF
        self._maps: dict[int, tuple[Turn, Mode]] = {}

    def read(self, offset: int, out: Bytes) -> None:
        with self._access("r"):
            out[:] = self._bytes[offset : offset + out.size]

    def write(self, offset: int, data: Bytes) -> None:
        with self._access("w"):
            self._bytes[offset : offset + data.size] = data

    def map(self, offset: int, size: int, mode: Mode) -> Bytes:
        mapped = self._bytes[offset : offset + size]
        turn = self._turn(mode, is_map=True)
        turn.begin()
        try:
            self.begin(mode)
        except BaseException:
            turn.end()
            raise
        if turn.uses:
            self._maps[id(mapped)] = turn, mode
        return mapped

    def unmap(self, offset: int, mapped: Bytes, mode: Mode) -> None:
        try:
            self.end(mode)
        finally:
            if open_map := self._maps.pop(id(mapped), None):
                open_map[0].end()

    def begin(self, mode: Mode) -> None:
        self._sync(mode, end=False)

    def end(self, mode: Mode) -> None:
        self._sync(mode, end=True)

    def close(self) -> None:
        self._bytes = np.empty(0, np.uint8)
        while self._maps:  # of a handle that was collected while mapped; their turns drop out
            _turn, mode = self._maps.popitem()[1]
            with suppress(FileError):
                self.end(mode)

    def _turn(self, mode: Mode, *, is_map: bool = False) -> Turn:
        use = Use.of(self, mode)
        return Turn([use] if use else [], is_map=is_map)

    def _sync(self, mode: Mode, *, end: bool) -> None:
        if self.block.source is MemorySource.DMA_BUF and self.block.fd is not None:
            _dmabuf.sync(self.block.fd, mode, end=end)

    @contextmanager
    def _access(self, mode: Mode) -> Iterator[None]:
        if self.block.source is not MemorySource.DMA_BUF:
            yield
            return
        with self._turn(mode):
            self._sync(mode, end=False)
            try:
                yield
            finally:
                self._sync(mode, end=True)


class HostFactory:
    """Opens whatever the host can address, in place."""

    name = "host"

    def open(self, block: Block, *, imported: bool) -> Region:
        if block.source not in HOST_ADDRESSABLE:
            raise UnsupportedError(f"the host cannot address {block.source.name} memory")
        return HostRegion(block)


class PageAllocator:
    """Whole private pages, for a plugin that brings no allocator of its own."""

    source = MemorySource.HOST

    def allocate(self, size: int, alignment: int) -> Block:
        return Block.from_buffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))

    def free(self, block: Block) -> None:
        block.close()

    def __repr__(self) -> str:
        return "PageAllocator()"
