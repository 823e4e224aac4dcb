import gc
import subprocess
import sys

import numpy as np
import pyopencl as cl
import pytest

from moorage.errors import (
    AllocatorError,
    BackendError,
    InputError,
    OutOfMemoryError,
    StateError,
    UnsupportedError,
)
from moorage.memory import Block, HostRegion, MemfdAllocator, MemorySource, Pool
from moorage_cl import DeviceAllocator, PinnedAllocator
from tests.cl.memory.rig import Rig, contents, noise
from tests.support.backends import VaultAllocator
from tests.support.forks import in_child

ALLOCATORS = {
    "device": DeviceAllocator,
    "pinned": PinnedAllocator,
    "memfd": lambda _: MemfdAllocator(),
}


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig


def test_importing_the_package_loads_no_opencl():
    code = "import sys, moorage_cl; sys.exit('pyopencl' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("target", ALLOCATORS)
@pytest.mark.parametrize("source", ALLOCATORS)
def test_bytes_survive_a_write_a_copy_and_a_map_at_odd_offsets(rig, source, target):
    first, second = (rig.allocate(1100, ALLOCATORS[name](rig)) for name in (source, target))
    host, data = HostRegion(Block.from_buffer(bytearray(1001))), noise(1001)
    first.write(3, data)
    first.copy_to(3, second, 7, data.size)
    mapped = second.map(7, 5, "rw")
    mapped += 1
    second.unmap(7, mapped, "rw")
    second.copy_to(7, host, 0, data.size)
    data[:5] += 1
    np.testing.assert_array_equal(contents(host), data)


@pytest.mark.parametrize("lead", [0, 1, 4, 64])
def test_imported_host_memory_is_coherent_at_any_alignment(rig, lead):
    memory = np.zeros(2000, np.uint8)[lead : lead + 1001]
    rig.check_coherent(rig.adopt(Block.from_buffer(memory), shadow=True), memory)


def test_read_only_and_empty_memory_can_be_imported(rig):
    source, target = rig.adopt(Block.from_buffer(b"abc"), shadow=True), rig.allocate(3)
    rig.run(source, target, 3)
    assert bytes(contents(target, 3)) == b"abc"
    assert contents(rig.adopt(Block.from_buffer(b""))).size == 0


@pytest.mark.dmabuf
def test_each_run_on_a_mapped_dma_buf_is_bracketed(rig, dma_bufs):
    if not rig.memory.device.handle.type & cl.device_type.CPU:
        pytest.skip("needs an OpenCL device that is the CPU")
    block = dma_bufs.block(100)
    rig.check_coherent(rig.adopt(block), block.view())
    assert dma_bufs.syncs == ["begin r", "end r", "begin w", "end w"] * 2


def test_a_callers_buffer_is_used_in_place_and_outlives_their_release(rig):
    flags = cl.mem_flags.COPY_HOST_PTR
    buffer = cl.Buffer(rig.memory.device.context, flags, hostbuf=noise(64))
    with pytest.raises(UnsupportedError, match="holds 64 of its 65 bytes"):
        rig.adopt(Block.from_device(buffer, 65))
    region = rig.adopt(Block.from_device(buffer, 64))
    buffer.release()
    np.testing.assert_array_equal(contents(region), noise(64))


def test_memory_of_another_device_is_refused(rig):
    with pytest.raises(AllocatorError, match="belongs to another device"):
        rig.allocate(1, DeviceAllocator(Rig()))
    with pytest.raises(AllocatorError, match="not a pyopencl Buffer"):
        rig.allocate(1, VaultAllocator("vault"))


def test_a_device_without_protection_says_so(rig, dma_bufs):
    if rig.capabilities.protected_content:
        pytest.skip("needs a device without protected memory")
    with pytest.raises(AllocatorError, match="lacks cl_arm_import_memory_protected"):
        rig.allocate(1, dma_bufs.allocator(MemorySource.DMA_BUF_PROTECTED))


@pytest.mark.parametrize("allocator", [DeviceAllocator, PinnedAllocator])
def test_an_allocator_needs_its_backend_and_knows_its_limit(rig, allocator):
    with pytest.raises(InputError, match=r"Pass runtime.backends\['cl'\]"):
        allocator("cl")
    with pytest.raises(OutOfMemoryError, match="at most"):
        rig.allocate(1 << 50, allocator(rig))


def test_pinned_memory_is_aligned_and_outlives_its_free_while_viewed(rig):
    allocator = PinnedAllocator(rig)
    block = allocator.allocate(1 << 20, 4096)
    assert block.address % 4096 == 0
    view = block.view()
    allocator.free(block)
    rig.memory.device.queue.finish()
    view[:] = 1
    assert view.sum() == 1 << 20


def test_a_closed_region_holds_nothing_and_refuses_use():
    with Rig() as rig:
        regions = [rig.allocate(1, make(rig)) for make in ALLOCATORS.values()]
    assert not rig.memory.buffers._held
    for region in regions:
        with pytest.raises(StateError, match="closed"):
            region.place(0)


def test_a_forked_child_gets_an_error_and_releases_nothing():
    rig = Rig()
    pool = Pool(DeviceAllocator(rig))
    regions = [rig.allocate(64, make(rig)) for make in ALLOCATORS.values()]
    regions[0].write(0, noise(64))
    pool.free(pool.allocate(64, 1))
    buffer = cl.Buffer.from_int_ptr(regions[0].buffer.int_ptr)
    owned = [rig, pool, regions]
    del rig, pool, regions

    def child():
        references = buffer.reference_count
        for index in range(len(ALLOCATORS)):
            with pytest.raises(BackendError, match="does not survive a fork"):
                contents(owned[2][index])
        with pytest.raises(BackendError, match="does not survive a fork"):
            DeviceAllocator(owned[0]).allocate(1, 1)
        owned[0].close()
        owned.clear()
        gc.collect()
        assert buffer.reference_count == references

    in_child(child)
    np.testing.assert_array_equal(contents(owned[2][0], 64), noise(64))
    owned[0].close()
