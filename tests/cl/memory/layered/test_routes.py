import mmap
import os

import numpy as np
import pyopencl as cl
import pytest

from moorage.errors import BackendError, ProtectedError, UnsupportedError
from moorage.memory import Block, HostRegion, MemfdAllocator, MemorySource
from moorage_cl import PinnedAllocator
from moorage_cl._memory.transfers import BufferOffset
from tests.cl.memory.rig import contents, noise
from tests.support.fds import behind_the_back, block_of, held, memfd

HOST, DMA_BUF, PROTECTED, OPAQUE_FD, DEVICE = MemorySource
SHARED = {
    "": {HOST, DMA_BUF},
    "shadow": set(),
    "discrete": set(),
    "integrated": {HOST},
    "arm shadow": {HOST, DMA_BUF},
    "arm old shadow": {HOST, DMA_BUF},
    "arm protected shadow": {HOST, DMA_BUF, PROTECTED},
    "khronos discrete": {DMA_BUF, OPAQUE_FD},
    "intel": {HOST, DMA_BUF},
    "adreno": {DMA_BUF},
}
SIZE = 8 * 4096


def pages(size=SIZE):
    return np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.uint8)


@pytest.mark.parametrize("traits", SHARED)
def test_capabilities_tell_the_truth(rig_like, traits):
    capabilities = rig_like(traits).capabilities
    assert capabilities.shared_sources == SHARED[traits] | {DEVICE}
    assert capabilities.sources == SHARED[traits] | {DEVICE, HOST, DMA_BUF}
    assert capabilities.protected_content == ("protected" in traits)


@pytest.mark.parametrize("traits", SHARED)
@pytest.mark.parametrize("source", [HOST, pytest.param(DMA_BUF, marks=pytest.mark.dmabuf)])
def test_an_import_is_coherent_and_a_shadow_copy_is_owned_up_to(rig_like, dma_bufs, traits, source):
    rig = rig_like(traits)
    block = Block.from_buffer(pages()) if source is HOST else dma_bufs.block(SIZE)
    region = rig.adopt(block, shadow=True)
    assert region.zero_copy == (source in SHARED[traits])
    rig.check_coherent(region, block.view())
    if not region.zero_copy:
        with pytest.raises(UnsupportedError, match="would work on a copy"):
            rig.adopt(block, shadow=False)


@pytest.mark.parametrize("traits", SHARED)
@pytest.mark.parametrize("source", [HOST, DMA_BUF])
def test_an_allocators_block_is_written_run_on_mapped_and_copied(
    rig_like, dma_bufs, traits, source
):
    rig, data = rig_like(traits), noise(SIZE)
    allocator = MemfdAllocator() if source is HOST else dma_bufs.allocator()
    first, second = (rig.allocate(SIZE, allocator) for _ in range(2))
    first.write(0, data)
    mapped = first.map(5, 1, "rw")
    mapped[0] = data[5] = ~mapped[0]
    first.unmap(5, mapped, "rw")
    rig.run(first, second, SIZE)
    second.copy_to(0, last := rig.allocate(SIZE), 0, SIZE)
    np.testing.assert_array_equal(contents(last), data)


@pytest.mark.dmabuf
@pytest.mark.parametrize("traits", ["arm shadow", "arm old shadow", "intel", "adreno"])
def test_a_dma_buf_is_imported_in_place_at_any_offset(rig_like, dma_bufs, traits):
    rig, whole = rig_like(traits), dma_bufs.block(SIZE)
    rig.check_coherent(
        rig.adopt(Block.from_fd(whole.fd, 999, DMA_BUF, 4100)), whole.view()[4100:5099]
    )
    assert not whole.view()[:4100].any()
    assert dma_bufs.syncs == []  # the CPU had no part in it


def test_host_memory_that_arm_cannot_take_is_copied(rig_like):
    rig, memory = rig_like("arm shadow"), pages()
    for part in (memory[4:68], memory[:100]):
        with pytest.raises(UnsupportedError, match="cache line"):
            rig.adopt(Block.from_buffer(part))
    assert rig.adopt(Block.from_buffer(memory[64:128])).zero_copy
    with pytest.raises(UnsupportedError, match="refused the import with INVALID_OPERATION"):
        rig.adopt(Block.from_buffer(memory[128:192]))
    rig.check_coherent(rig.adopt(Block.from_buffer(memory[128:192]), shadow=True), memory[128:192])


def test_an_integrated_gpu_shares_only_whole_pages(rig_like):
    rig = rig_like("integrated")
    assert rig.capabilities.alignment == 4096
    with pytest.raises(UnsupportedError, match="multiples of 4096"):
        rig.adopt(Block.from_buffer(pages()[64:]))


def test_external_memory_is_acquired_once_for_runs_that_overlap(rig_like, layer):
    rig, block = rig_like("khronos discrete"), block_of(memfd(SIZE), SIZE, OPAQUE_FD)
    region = rig.adopt(block)
    region.begin("r")
    rig.check_coherent(region, behind_the_back(block.fd, (SIZE,), np.uint8))
    region.end("r")
    assert layer.acquires == 1


def test_an_fd_that_the_driver_refuses_is_not_leaked(rig_like):
    rig, before = rig_like("khronos discrete"), held()
    reading, writing = os.pipe()
    os.close(writing)
    with pytest.raises(UnsupportedError, match="refused the import with INVALID_VALUE"):
        rig.adopt(block_of(reading, 16, OPAQUE_FD))
    assert held() <= before


@pytest.mark.parametrize("traits", ["arm shadow", "khronos discrete", "intel", "adreno"])
def test_imports_leak_no_fd_and_no_mapping(rig_like, dma_bufs, layer, traits):
    rig, block = rig_like(traits), dma_bufs.block(4096)
    before = held()
    for _ in range(200):
        contents(rig.adopt(block))
        rig.close()
    layer.settle()
    assert held() <= before


@pytest.mark.parametrize("size", [128 << 10, (2 << 20) + 1, (6 << 20) + 5])
def test_large_transfers_pass_through_pinned_chunks(rig_like, size):
    rig = rig_like("discrete")
    region, data, back = rig.allocate(size + 3), noise(size), np.empty(size, np.uint8)
    region.write(3, data)
    region.read(3, back)
    np.testing.assert_array_equal(back, data)
    assert "_chunks" in vars(region._transfers)


def test_pinned_memory_is_not_staged_again(rig_like):
    rig = rig_like("discrete")
    region = rig.adopt(PinnedAllocator(rig).allocate(1 << 20, 64), shadow=True)
    region.begin("r")
    region.end("r")
    assert "_chunks" not in vars(region._transfers)


def test_a_shadow_copy_is_not_lent_to_another_backend(rig_like):
    rig = rig_like("discrete")
    lease = rig.opener.adopt(Block.from_buffer(pages()), shadow=True)
    with pytest.raises(UnsupportedError, match="shadow copy of the block"):
        rig.opener.borrow(lease)
    lease.release()


@pytest.mark.dmabuf
def test_bytes_go_into_protected_memory_and_stay_there(rig_like, dma_bufs):
    rig, data = rig_like("arm protected shadow"), noise(1001)
    first, second = (rig.allocate(SIZE, dma_bufs.allocator(PROTECTED)) for _ in range(2))
    first.write(3, data)
    first.copy_to(3, second, 9, data.size)
    np.testing.assert_array_equal(behind_the_back(second.block.fd, (1001,), np.uint8, 9), data)
    for target in (rig.allocate(1), HostRegion(Block.from_buffer(pages()))):
        with pytest.raises(ProtectedError):
            first.copy_to(0, target, 0, 1)
    for way in (lambda: contents(first), lambda: first.map(0, 1, "w")):
        with pytest.raises(ProtectedError):
            way()


class TestTheLayerNoticesFaults:
    """If it did not, the tests above would prove little."""

    def test_a_use_without_an_acquire(self, rig_like, layer):
        rig = rig_like("khronos discrete")
        region = rig.adopt(block_of(memfd(SIZE), SIZE, OPAQUE_FD))
        region.bracketed = False
        with pytest.raises(BackendError):
            rig.run(region, rig.allocate(1), 1)
        assert layer.take_violation() == "memory was not acquired"

    def test_a_missing_map(self, rig_like):
        rig, memory = rig_like("integrated"), pages()
        region = rig.adopt(Block.from_buffer(memory))
        region.bracketed = False
        with pytest.raises(AssertionError):
            rig.check_coherent(region, memory)

    def test_a_command_on_an_old_import(self, rig_like, layer):
        region = rig_like("arm old shadow").adopt(Block.from_buffer(pages()))
        with pytest.raises(BackendError):
            region._transfers.upload(noise(1), BufferOffset(region.buffer, 0))
        assert layer.take_violation() == "only kernels touch imports"

    def test_a_leak_of_protected_content(self, rig_like, dma_bufs, layer):
        rig = rig_like("arm protected shadow")
        secret, plain = rig.allocate(64, dma_bufs.allocator(PROTECTED)), rig.allocate(64)
        secret.write(0, noise(64))
        with pytest.raises(BackendError):
            rig.run(secret, plain, 64)
        assert "wrote to unprotected memory" in layer.take_violation()

    def test_protected_memory_on_a_profiling_queue(self, rig_like, dma_bufs, layer):
        rig = rig_like("arm protected shadow")
        secret = rig.allocate(64, dma_bufs.allocator(PROTECTED))
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        secret._transfers._queue = cl.CommandQueue(rig.memory.device.context, None, profiling)
        with pytest.raises(BackendError):
            secret.write(0, noise(64))
        assert "profiling queue" in layer.take_violation()
