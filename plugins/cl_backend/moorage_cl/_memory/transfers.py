"""Moving bytes to, from and within a device. Each call returns when its bytes have arrived."""

import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib import resources
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from moorage_cl._driver import Entry, Executable, Kernel, launch_all
from moorage_cl._memory.buffers import Buffers, Bytes

_CHUNK = 2 << 20
"""Two pinned chunks take turns: the host fills or drains one while the other is on the bus."""
_WORTH_STAGING = 128 << 10
_ITEM_BYTES = 16


class BufferOffset(NamedTuple):
    """A byte of a buffer."""

    buffer: cl.Buffer
    offset: int


class Transfers:
    """The copies of one device."""

    def __init__(self, buffers: Buffers, *, discrete: bool) -> None:
        self.buffers = buffers
        self._queue = buffers.device.queue
        self._discrete = discrete
        self._staging_lock = threading.Lock()

    def upload(self, data: Bytes, target: BufferOffset) -> None:
        with self.buffers.calling("write to a buffer"), self._staged(data) as staged:
            if staged:
                self._upload_in_chunks(data, target)
            elif data.size:
                self._start_upload(data, target, 0).wait()

    def download(self, source: BufferOffset, out: Bytes) -> None:
        with self.buffers.calling("read a buffer"), self._staged(out) as staged:
            if staged:
                self._download_in_chunks(source, out)
            elif out.size:
                self._start_download(source, 0, out).wait()

    def copy(self, source: BufferOffset, target: BufferOffset, size: int) -> None:
        if size == 0:
            return
        with self.buffers.calling("copy between buffers"):
            cl.enqueue_copy(
                self._queue,
                target.buffer,
                source.buffer,
                byte_count=size,
                src_offset=source.offset,
                dst_offset=target.offset,
            ).wait()

    def copy_by_kernel(self, source: BufferOffset, target: BufferOffset, size: int) -> None:
        """For memory that no command but a kernel may touch."""
        if size == 0:
            return
        group = min(64, self.buffers.device.limits.group_size)
        words = np.array([source.offset, target.offset, size], np.int64)
        with self.buffers.calling("copy between buffers"):
            kernel = Kernel(Entry(self._copier), (source.buffer, target.buffer), words, group)
            kernel.resize(-(-size // (_ITEM_BYTES * group)))
            try:
                launch_all(self._queue, [kernel])
            finally:
                self._queue.finish()

    @contextmanager
    def _staged(self, data: Bytes) -> Iterator[bool]:
        """Whether to go through the pinned chunks. Nobody waits for them: the driver can stage."""
        wanted = self._discrete and data.size >= _WORTH_STAGING and not self.buffers.is_pinned(data)
        if not wanted or not self._staging_lock.acquire(blocking=False):
            yield False
            return
        try:
            yield True
        finally:
            try:
                self._queue.finish()
            finally:
                self._staging_lock.release()

    def _pieces(self, data: Bytes) -> list[tuple[int, Bytes, Bytes]]:
        """Where each piece starts, the piece, and the chunk that it passes through."""
        pieces = [(start, data[start : start + _CHUNK]) for start in range(0, data.size, _CHUNK)]
        return [
            (start, piece, self._chunks[turn % 2][: piece.size])
            for turn, (start, piece) in enumerate(pieces)
        ]

    def _upload_in_chunks(self, data: Bytes, target: BufferOffset) -> None:
        sent: list[cl.Event] = []
        for start, piece, chunk in self._pieces(data):
            if len(sent) == 2:
                sent.pop(0).wait()
            chunk[:] = piece
            sent.append(self._start_upload(chunk, target, start))
            self._queue.flush()

    def _download_in_chunks(self, source: BufferOffset, out: Bytes) -> None:
        pieces = self._pieces(out)
        coming = [self._start_download(source, start, chunk) for start, _, chunk in pieces[:2]]
        for turn, (start, piece, chunk) in enumerate(pieces):
            coming.pop(0).wait()
            piece[:] = chunk
            if turn + 2 < len(pieces):
                start, _, chunk = pieces[turn + 2]
                coming.append(self._start_download(source, start, chunk))
                self._queue.flush()

    def _start_upload(self, data: Bytes, target: BufferOffset, skip: int) -> cl.Event:
        at = target.offset + skip
        return cl.enqueue_copy(self._queue, target.buffer, data, dst_offset=at, is_blocking=False)

    def _start_download(self, source: BufferOffset, skip: int, out: Bytes) -> cl.Event:
        at = source.offset + skip
        return cl.enqueue_copy(self._queue, out, source.buffer, src_offset=at, is_blocking=False)

    @cached_property
    def _chunks(self) -> tuple[Bytes, Bytes]:
        both = self.buffers.pin(2 * _CHUNK, mmap.PAGESIZE)
        return both[:_CHUNK], both[_CHUNK:]

    @cached_property
    def _copier(self) -> Executable:
        source = resources.files(__package__).joinpath("copy.cl").read_text()
        return Executable(self.buffers.device, source, "")
