import mmap
import os

import numpy as np
import pytest

from moorage.errors import InputError, ProtectedError, StateError, UnsupportedError
from moorage.memory import Block, HostFactory, MemoryManager, MemorySource, Region, TensorHandle
from moorage.memory._lease import Lease
from moorage.memory._ledger import Ledger
from moorage.memory._supply import Opener, Supply
from tests.support.backends import PageAllocator, VaultAllocator, VaultFactory
from tests.support.fds import block_of, held, memfd

HOST = MemorySource.HOST


@pytest.fixture(params=["host", "device", "dma-buf"])
def allocated(request, dma_bufs):
    """A handle of four floats in each kind of memory, and the ledger of its allocator."""
    allocator, factory = {
        "host": (PageAllocator(), HostFactory()),
        "device": (VaultAllocator("vault"), VaultFactory("vault")),
        "dma-buf": (dma_bufs.allocator(), HostFactory()),
    }[request.param]
    opener, ledger = Opener("b", [factory]), Ledger.of(allocator)
    lease = Supply(ledger, allocator, MemoryManager(allocator), opener, 64).lease(16, "a test")
    return TensorHandle("b", lease, (2, 2), np.dtype(np.float32), opener), ledger


@pytest.fixture
def handle(allocated):
    return allocated[0]


def test_what_is_written_through_a_map_is_read_through_the_next(handle):
    with handle.map("w") as array:
        array[:] = [[1, 2], [3, 4]]
    with handle.map("rw") as array:
        array[0, 0] += 4
    assert np.asarray(handle).tolist() == np.from_dlpack(handle).tolist() == [[5, 2], [3, 4]]


def test_a_mapped_handle_refuses_a_map_a_run_and_a_release(handle):
    with handle.map():
        for action in (handle.map, lambda: handle._begin_run(0), handle.release):
            with pytest.raises(StateError, match="while it is mapped"):
                action()


def test_an_unmap_needs_a_map(handle):
    mapped = handle.map()
    handle.unmap()
    with pytest.raises(StateError, match="not mapped"):
        handle.unmap()
    with pytest.raises(StateError, match="has ended"), mapped:
        pass


def test_a_released_handle_refuses_everything_but_another_release(handle):
    handle.release()
    handle.release()
    for action in (handle.map, lambda: handle._begin_run(0), handle.export_fd, handle.__dlpack__):
        with pytest.raises(StateError, match="released"):
            action()


def test_a_read_map_cannot_be_written(handle):
    with handle.map("r") as array:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.flags.writeable = True


def test_an_unknown_mode_is_refused(handle):
    with pytest.raises(InputError, match="map mode 'x'"):
        handle.map("x")


def test_a_slice_that_outlives_its_map_keeps_the_memory(allocated):
    handle, ledger = allocated
    with handle.map("w") as array:
        row = array[1]
    del array
    handle.release()
    row[:] = 3
    assert (row.sum(), ledger.held) == (6, 64)
    del row
    assert ledger.held == 0


def test_a_run_keeps_maps_and_the_free_away(allocated):
    handle, ledger = allocated
    handle._begin_run(0)
    with pytest.raises(StateError, match="while a run uses it"):
        handle.map()
    handle.release()
    assert ledger.held == 64
    handle._end_run(0)
    assert ledger.held == 0


def test_a_read_only_fd_maps_only_for_reading(handle_on, tmp_path):
    (tmp_path / "frame").write_bytes(b"\1\2")
    handle = handle_on(block_of(os.open(tmp_path / "frame", os.O_RDONLY), 2, HOST))
    assert np.asarray(handle).tolist() == [1, 2]
    with pytest.raises(InputError, match="read-only"):
        handle.map("rw")


def test_a_null_block_cannot_be_opened(handle_on):
    with pytest.raises(StateError, match="null"):
        handle_on(Block(HOST, 16))


def test_an_owner_cannot_close_or_resize_memory_in_use(handle_on):
    pages, growing = mmap.mmap(-1, 16), bytearray(16)
    with handle_on(Block.from_buffer(pages)), handle_on(Block.from_buffer(growing)):
        for action in (pages.close, growing.clear):
            with pytest.raises(BufferError):
                action()
    pages.close()
    growing.clear()


def test_a_handle_outlives_the_block_that_it_was_imported_from(handle_on):
    block = block_of(memfd(4), 4, HOST)
    block.view()[:] = 9
    handle = handle_on(block)
    block.close()
    assert np.asarray(handle).tolist() == [9] * 4


def test_plain_host_memory_is_exported_in_place(handle_on):
    memory = np.zeros(4, np.uint8)
    handle = handle_on(Block.from_buffer(memory))
    assert np.shares_memory(np.from_dlpack(handle), memory)
    assert not np.shares_memory(np.asarray(handle), memory)
    with pytest.raises(UnsupportedError, match="no fd"):
        handle.export_fd()


@pytest.mark.dmabuf
@pytest.mark.parametrize("mode", ["r", "w", "rw"])
def test_a_map_of_a_dma_buf_is_bracketed(mode, dma_bufs, handle_on):
    with handle_on(dma_bufs.block(16)).map(mode):
        assert dma_bufs.syncs == [f"begin {mode}"]
    assert dma_bufs.syncs == [f"begin {mode}", f"end {mode}"]


def test_a_protected_handle_gives_nothing_but_its_fd(dma_bufs):
    class Sealed(Region):
        read = write = None

    block = dma_bufs.block(16, MemorySource.DMA_BUF_PROTECTED)
    lease = Lease.open(block, Sealed, block.close)
    handle = TensorHandle("b", lease, (16,), np.dtype(np.uint8), None)
    for way in (np.asarray, np.from_dlpack, TensorHandle.map, lambda handle: handle.map("w")):
        with pytest.raises(ProtectedError):
            way(handle)
    os.close(handle.export_fd())


def test_overlap_is_seen_through_imports_and_mappings_of_one_fd(handle_on):
    fd, other = memfd(8192), memfd(8192)
    mapped, second_page = mmap.mmap(fd, 8192), mmap.mmap(fd, 4096, offset=4096)
    target = handle_on(Block.from_fd(fd, 100, HOST, 4096))._extent()

    def overlaps(block):
        return handle_on(block)._extent().overlaps(target)

    assert overlaps(Block.from_fd(fd, 4097, HOST))
    assert overlaps(Block.from_buffer(second_page))
    assert overlaps(Block.from_buffer(np.frombuffer(mapped, np.uint8)[4195:]))
    assert not overlaps(Block.from_buffer(np.frombuffer(mapped, np.uint8)[4196:]))
    assert not overlaps(Block.from_fd(fd, 4096, HOST))
    assert not overlaps(Block.from_buffer(mmap.mmap(other, 8192)))
    os.close(fd)
    os.close(other)


@pytest.mark.parametrize("source", [HOST, pytest.param("dma-buf", marks=pytest.mark.dmabuf)])
def test_cycles_of_import_map_and_release_leak_nothing(source, dma_bufs, handle_on):
    block = block_of(memfd(4096), 4096, HOST) if source is HOST else dma_bufs.block(4096)
    before, kept = held(), []
    for _ in range(500):
        with handle_on(block) as handle, handle.map("rw") as array:
            array[0] ^= 1
        kept.append(handle)
    del array
    assert held() <= before
