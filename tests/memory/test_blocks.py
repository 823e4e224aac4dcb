import array
import copy
import errno
import fcntl
import mmap
import os
import pickle
import resource
import socket

import numpy as np
import pytest

from moorage.errors import (
    AllocatorError,
    FileError,
    InputError,
    MoorageError,
    OutOfMemoryError,
    ProtectedError,
    StateError,
    UnsupportedError,
)
from moorage.memory import (
    Block,
    DmaHeapAllocator,
    MemfdAllocator,
    MemorySource,
    UdmabufAllocator,
    _dmabuf,
    _fds,
)
from tests.support.fds import behind_the_back, block_of, held, memfd, real_only
from tests.support.forks import in_child

HOST, DMA_BUF = MemorySource.HOST, MemorySource.DMA_BUF


@pytest.mark.parametrize(
    "buffer", [bytearray(8), array.array("f", [0, 0]), np.zeros((2, 2), np.int16), np.zeros(())]
)
def test_a_block_is_the_very_memory_of_its_buffer(buffer):
    Block.from_buffer(buffer).view()[:] = 1
    assert bytes(memoryview(buffer)) == b"\1" * 8


@pytest.mark.parametrize(
    "thing",
    [np.zeros(8)[::2], np.zeros((2, 3), order="F"), np.array([None]), memoryview(bytes(8))[::2], 1],
)
def test_what_is_not_dense_bytes_is_no_block(thing):
    with pytest.raises(InputError, match="cannot be a block"):
        Block.from_buffer(thing)


@pytest.mark.parametrize("offset", [0, 1, 4095, 4096, 5000])
def test_a_block_starts_anywhere_in_its_fd_and_outlives_it(offset):
    fd = memfd(8192)
    os.pwrite(fd, b"here", offset)
    block = Block.from_fd(fd, 4, HOST, offset)
    os.close(fd)
    assert bytes(block.view()) == b"here"


def test_an_fd_that_is_not_what_it_is_said_to_be_is_refused_and_not_leaked(tmp_path):
    (tmp_path / "plain").write_bytes(bytes(4096))
    before = held()
    pipe, plain, memory = os.pipe(), os.open(tmp_path / "plain", os.O_RDWR), memfd(4096)
    with socket.socket(socket.AF_UNIX) as channel:
        for fd in (*pipe, plain, memory, channel.fileno()):
            for source in (DMA_BUF, MemorySource.DMA_BUF_PROTECTED):
                with pytest.raises(InputError, match="not a dma-buf"):
                    Block.from_fd(fd, 16, source)
    with pytest.raises(InputError, match="neither a memfd nor a file"):
        Block.from_fd(pipe[0], 16, HOST)
    with pytest.raises(InputError, match="holds 4096 bytes; the block ends at 4097"):
        Block.from_fd(memory, 4096, HOST, offset=1)
    for fd in (*pipe, plain, memory):
        os.close(fd)
    for fd in (memory, -1, None, 1 << 40):
        with pytest.raises(FileError, match="Cannot use file descriptor"):
            Block.from_fd(fd, 16, HOST)
    assert held() <= before


@pytest.mark.parametrize("arguments", [(-1, HOST), (1, HOST, -1), (1.0, HOST), (1, "host")])
def test_senseless_arguments_are_refused(arguments):
    block = MemfdAllocator().allocate(1, 1)
    with pytest.raises(InputError):
        Block.from_fd(block.fd, *arguments)


def test_running_out_of_fds_is_a_clear_error(handle_on):
    block = MemfdAllocator().allocate(1, 1)
    handle = handle_on(block)

    def starved():
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        for way in (
            lambda: handle_on(block),
            handle.export_fd,
            lambda: MemfdAllocator().allocate(1, 1),
        ):
            with pytest.raises(MoorageError, match="Too many open files"):
                way()

    in_child(starved)


@pytest.fixture
def old_dma_buf(monkeypatch):
    """As before Linux 5.3: one anonymous inode for them all, and a size that only seeking tells."""
    monkeypatch.setattr(_dmabuf, "_ANONYMOUS_NAME", "anon_inode:[eventfd]")
    monkeypatch.setattr(os, "lseek", lambda *_: 8192)
    return lambda: os.eventfd(0)


def test_a_dma_buf_of_an_old_kernel_is_known_by_its_name(old_dma_buf):
    assert block_of(old_dma_buf(), 8192, DMA_BUF).size == 8192
    with pytest.raises(InputError, match="holds 8192 bytes"):
        block_of(old_dma_buf(), 8193, DMA_BUF)
    with pytest.raises(InputError, match="is a dma-buf"):
        block_of(old_dma_buf(), 1, HOST)


def test_dma_bufs_that_share_an_inode_are_told_apart(old_dma_buf):
    before = held()
    first, second = (block_of(old_dma_buf(), 64, DMA_BUF) for _ in range(2))
    again = Block.from_fd(first.fd, 64, DMA_BUF, 32)
    assert os.path.sameopenfile(first.fd, second.fd)
    assert first.file == again.file != second.file
    assert first._extent().overlaps(again._extent())
    assert not first._extent().overlaps(second._extent())
    assert os.get_blocking(first.fd) and os.get_blocking(second.fd)
    for block in (first, second, again):
        block.close()
    assert held() <= before


def test_a_kernel_without_the_sync_request_needs_none():
    unknowing = block_of(memfd(1), 1, HOST)
    assert _dmabuf.sync(unknowing.fd, "r", end=False) is None


def test_an_interrupted_sync_is_tried_again_and_a_failed_one_is_reported(monkeypatch):
    codes = [errno.EIO, errno.EAGAIN, errno.EINTR]

    def ioctl(*arguments):
        raise OSError(codes[-1], os.strerror(codes.pop()))

    monkeypatch.setattr(fcntl, "ioctl", ioctl)
    with pytest.raises(FileError, match="Input/output error"):
        _dmabuf.sync(-1, "r", end=False)


def test_a_write_seal_makes_a_block_read_only():
    fd = memfd(4096)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)
    assert block_of(fd, 4096, HOST).readonly


def test_only_live_host_memory_has_a_view(dma_bufs):
    with pytest.raises(ProtectedError):
        dma_bufs.block(1, MemorySource.DMA_BUF_PROTECTED).view()
    with pytest.raises(UnsupportedError, match="cannot address DEVICE"):
        Block.from_device(object(), 1).view()
    with pytest.raises(StateError, match="null"):
        Block(HOST, 1).view()


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy, copy.deepcopy])
def test_blocks_and_handles_refuse_to_be_duplicated(duplicate, handle_on):
    block = Block.from_buffer(bytearray(1))
    for thing in (block, handle_on(block)):
        with pytest.raises(UnsupportedError, match="pickled"):
            duplicate(thing)


def test_another_process_can_write_a_memfd_block_but_not_resize_it():
    block = MemfdAllocator().allocate(5000, 64)

    def other():
        mmap.mmap(block.fd, 5000)[4998:] = b"hi"
        for size in (0, 1 << 20):
            with pytest.raises(PermissionError):
                os.ftruncate(block.fd, size)

    in_child(other)
    assert bytes(block.view()[4998:5000]) == b"hi"


def test_a_memfd_larger_than_the_machine_is_refused_at_once():
    with pytest.raises(OutOfMemoryError, match="more than the machine has"):
        MemfdAllocator().allocate(1 << 60, 64)


@pytest.mark.parametrize("allocator", [DmaHeapAllocator, UdmabufAllocator])
def test_a_kernel_without_the_device_says_what_it_lacks(allocator, monkeypatch, tmp_path):
    monkeypatch.setattr(_fds, "_HEAPS", tmp_path / "dma_heap")
    monkeypatch.setattr(_fds, "_UDMABUF", tmp_path / "udmabuf")
    with pytest.raises(AllocatorError, match="kernel with CONFIG_"):
        allocator()


@real_only
@pytest.mark.dmabuf
class TestRealDmaBufs:
    @pytest.mark.parametrize("make", [DmaHeapAllocator, UdmabufAllocator])
    def test_they_are_shared_mapped_anywhere_and_given_back(self, make, handle_on):
        allocator, before = make(), held()
        block = allocator.allocate(5000, 64)
        assert (block.source, block.size) == (DMA_BUF, 8192)
        with handle_on(Block.from_fd(block.fd, 2, DMA_BUF, 4097)) as part, part.map("w") as mapped:
            mapped[:] = [4, 2]
        assert list(behind_the_back(block.fd, (2,), np.uint8, 4097)) == [4, 2]
        with pytest.raises(InputError, match=r"Pass MemorySource\.DMA_BUF"):
            Block.from_fd(block.fd, 1, HOST)
        with pytest.raises(InputError, match="holds 8192 bytes"):
            Block.from_fd(block.fd, 8193, DMA_BUF)
        del mapped
        allocator.free(block)
        assert held() <= before

    def test_a_read_only_one_maps_only_for_reading(self, handle_on):
        request = bytearray(_fds._HEAP_REQUEST.pack(4096, 0, os.O_RDONLY, 0))
        with (_fds._HEAPS / "system").open("rb") as heap:
            fcntl.ioctl(heap, _fds._HEAP_ALLOC, request)
        handle = handle_on(block_of(_fds._HEAP_REQUEST.unpack(request)[1], 4096, DMA_BUF))
        assert not np.asarray(handle).any()
        with pytest.raises(InputError, match="read-only"):
            handle.map("w")

    def test_the_limit_of_udmabuf_is_explained(self):
        with pytest.raises(OutOfMemoryError, match=r"64 MiB at most.*size_limit_mb"):
            UdmabufAllocator().allocate(65 << 20, 64)

    def test_an_unknown_heap_lists_the_known_ones(self):
        with pytest.raises(InputError, match="Did you mean 'system'"):
            DmaHeapAllocator("sistem")

    def test_a_protected_heap_gives_blocks_that_cannot_be_mapped(self):
        with pytest.raises(ProtectedError):
            DmaHeapAllocator(protected=True).allocate(1, 1).view()
