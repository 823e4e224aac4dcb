"""Importing and binding a caller's memory, on `cpu` and on an OpenCL device that shares it.

tests/cl/memory/layered runs these again on the profiles of other devices.
"""

import gc
import mmap
import os
from functools import partial

import numpy as np
import pytest

import moorage
from moorage.errors import InputError, MoorageError, ProtectedError, StateError
from moorage.memory import (
    Block,
    DmaHeapAllocator,
    Guard,
    HostRegion,
    MemfdAllocator,
    MemorySource,
    Track,
    UdmabufAllocator,
)
from tests.support import require
from tests.support.fds import behind_the_back, block_of, held, memfd, real_only
from tests.support.frames import opencv_rgb, random_planes
from tests.support.models import Builder
from tests.support.zero_copy import (
    NBYTES,
    OUT_NBYTES,
    OUT_SHAPE,
    SHAPE,
    check,
    check_live,
    floats,
    model,
    sample,
)

HOST, DMA_BUF = MemorySource.HOST, MemorySource.DMA_BUF


@pytest.fixture(scope="module", params=["cpu", "cl"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def runtime(backend):
    with moorage.Runtime(plugins=[backend]) as runtime:
        require(backend in runtime.backends, "an OpenCL driver")
        if DMA_BUF not in runtime.backends[backend].capabilities.shared_sources:
            pytest.skip("needs a device that shares the host's memory")
        yield runtime


@pytest.fixture(scope="module")
def network(runtime, backend):
    return runtime.load(model(), backends=[backend])


@pytest.fixture
def imports():
    return 10_000


@pytest.fixture
def host_is_shared(runtime, backend):
    skip_unless_shared(runtime, backend, HOST)


def skip_unless_shared(runtime, backend, source):
    if source not in runtime.backends[backend].capabilities.shared_sources:
        pytest.skip(f"the device copies {source.name} memory")


def on_pages(values):
    """Some devices share only memory that is aligned."""
    array = np.ndarray(values.shape, values.dtype, mmap.mmap(-1, values.nbytes))
    array[...] = values
    return array


def output():
    return on_pages(np.zeros(OUT_SHAPE, np.float32))


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.usefixtures("host_is_shared")
@pytest.mark.parametrize("wrap", [np.asarray, memoryview, OnlyDLPack, Block.from_buffer])
def test_runs_read_and_write_the_callers_memory(runtime, backend, network, wrap):
    x, y = on_pages(sample()), output()
    source = runtime.import_tensor(backend, wrap(x), shape=SHAPE, dtype="float32")
    binding = network.bind({"x": source}, {"y": wrap(y)}, copy=False)
    check_live(binding, x, y)
    assert source.zero_copy
    assert network.report().copies == ()


@pytest.mark.parametrize("offset", [0, 4, 4092, 5000])
@pytest.mark.parametrize("source", [HOST, pytest.param(DMA_BUF, marks=pytest.mark.dmabuf)])
def test_one_fd_holds_both_ends_at_any_offset(runtime, backend, network, dma_bufs, source, offset):
    skip_unless_shared(runtime, backend, source)
    on_cpu = runtime.backends[backend].capabilities.extras.get("device_kind", "cpu") == "cpu"
    if source is HOST and not on_cpu:  # a GPU wants alignment, and Mali a page for each import
        offset += -offset % mmap.PAGESIZE
    whole = (
        dma_bufs.block(1 << 17) if source is DMA_BUF else block_of(memfd(1 << 17), 1 << 17, HOST)
    )
    x = Block.from_fd(whole.fd, NBYTES, source, offset)
    y = Block.from_fd(whole.fd, OUT_NBYTES, source, offset + NBYTES)
    check_live(network.bind({"x": x}, {"y": y}, copy=False), floats(x, SHAPE), floats(y, OUT_SHAPE))
    assert not whole.view()[offset + NBYTES + OUT_NBYTES :].any()
    by_the_cpu = ["begin r", "begin rw", "end rw", "end r"] * 2
    assert dma_bufs.syncs == (by_the_cpu if on_cpu and source is DMA_BUF else [])


ODD = (3, 337)
"""Its bytes end within a cache line."""


def odd_floats(memory):
    return np.frombuffer(memory, np.float32, np.prod(ODD)).reshape(ODD)


def inside_a_larger_array(size, alignment):
    room = np.zeros(size + 2 * alignment, np.uint8)
    part = room[-room.ctypes.data % alignment :][:size]
    return part, part


def in_a_memfd(size, used):
    block = block_of(memfd(size), size, HOST)
    return Block.from_fd(block.fd, used, HOST), block.view()


def of_an_mmap(wrap):
    return lambda size, _: (wrap(pages := mmap.mmap(-1, size)), pages)


PADDED = {
    "mmap": of_an_mmap(lambda pages: pages),
    "memoryview": of_an_mmap(memoryview),
    "block": of_an_mmap(Block.from_buffer),
    "typed view": of_an_mmap(odd_floats),
    "bytes of an array": inside_a_larger_array,
    "longer mmap": lambda size, _: (pages := mmap.mmap(-1, size + 5), pages),
    "memfd": lambda size, _: in_a_memfd(size, size),
    "longer memfd": lambda size, _: in_a_memfd(size + 5, size + 5),
    "tensor's bytes of a memfd": lambda size, _: in_a_memfd(size, 4 * np.prod(ODD)),
}


@pytest.mark.usefixtures("host_is_shared")
def test_memory_of_the_required_size_is_used_in_place_however_it_is_given(runtime, backend):
    graph = Builder()
    network = runtime.load(graph.model(y=graph.Neg(graph.input("x", ODD))), backends=[backend])
    needs = runtime.tensor_requirements(backend, ODD, "float32")
    for kind, make in PADDED.items():
        (x, under_x), (y, under_y) = make(*needs), make(*needs)
        x, y = (runtime.import_tensor(backend, end, shape=ODD, dtype="f4") for end in (x, y))
        binding = network.bind({"x": x}, {"y": y}, copy=False)
        odd_floats(under_x)[...] = values = np.arange(np.prod(ODD)).reshape(ODD)
        binding.run()
        np.testing.assert_array_equal(odd_floats(under_y), -values, kind)


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("source", [HOST, DMA_BUF])
def test_a_cameras_ring_is_read_in_place(runtime, backend, dma_bufs, source, separate):
    skip_unless_shared(runtime, backend, source)
    graph, frame = Builder(), moorage.Frame("nv12", 18, 10, separate=separate)
    negate = graph.model(y=graph.Neg(graph.input("x", (1, 10, 18, 3))))
    network = runtime.load(negate, backends=[backend], frames={"x": frame})
    sizes = [runtime.tensor_requirements(backend, [n], "uint8").size for n in frame.buffer_sizes]
    alignment = runtime.backends[backend].capabilities.alignment
    on_host = [partial(mmap.mmap, -1), lambda size: inside_a_larger_array(size, alignment)[0]]
    makers = [dma_bufs.block] * 2 if source is DMA_BUF else on_host
    ring = [tuple(map(make, sizes)) for make in makers]
    bindings = [network.bind({"x": one if separate else one[0]}, copy=False) for one in ring]
    for turn in range(4):
        planes = [np.roll(plane, turn) for plane in random_planes("nv12", 18, 10)]
        parts = planes if separate else [np.concatenate(planes)]
        for buffer, part in zip(ring[turn % 2], parts, strict=True):
            block = buffer if source is DMA_BUF else Block.from_buffer(buffer)
            HostRegion(block).write(0, part.ravel())
        bindings[turn % 2].run()
        picture = -np.asarray(bindings[turn % 2].outputs["y"])[0]
        np.testing.assert_allclose(picture, opencv_rgb("nv12", 18, planes), atol=1)
    assert network.report().copies == ()


def misaligned(shape):
    return np.zeros(4 * np.prod(shape) + 1, np.uint8)[1:].view(np.float32).reshape(shape)


AWKWARD = {
    "strided": lambda shape: np.zeros((*shape, 2), np.float32)[..., 0],
    "strided backwards": lambda shape: np.zeros(shape, np.float32)[::-1],
    "Fortran-ordered": lambda shape: np.zeros(shape, np.float32, order="F"),
    "byte-swapped": lambda shape: np.zeros(shape, np.dtype(np.float32).newbyteorder()),
    "not aligned": misaligned,
}


@pytest.mark.parametrize("kind", AWKWARD)
def test_an_awkward_array_is_refused_or_copied_in_each_run(runtime, backend, network, kind):
    x, y, reason = AWKWARD[kind](SHAPE), AWKWARD[kind](OUT_SHAPE), kind.removesuffix(" backwards")
    with pytest.raises(InputError, match=reason):
        runtime.import_tensor(backend, x)
    with pytest.raises(InputError, match=reason):
        network.bind(
            {"x": runtime.import_tensor(backend, sample(), copy=True)}, {"y": y}, copy=False
        )
    binding = network.bind({"x": x}, {"y": y})
    check_live(binding, x, y)
    check(network.run({"x": x})["y"], x)
    assert not binding.inputs["x"].zero_copy
    copies = [(copy.tensor, copy.nbytes, reason in copy.reason) for copy in network.report().copies]
    assert copies == [("x", NBYTES, True), ("y", OUT_NBYTES, True)]
    del binding
    gc.collect()


@pytest.mark.usefixtures("host_is_shared")
def test_read_only_memory_is_an_input_but_no_output(network, tmp_path):
    sample().tofile(tmp_path / "x")
    on_disk = block_of(os.open(tmp_path / "x", os.O_RDONLY), NBYTES, HOST)
    for x in (on_disk, memoryview(on_pages(sample())).cast("B").toreadonly()):
        binding = network.bind({"x": x}, copy=False)
        binding.run()
        check(binding.outputs["y"], sample())
        with pytest.raises(InputError, match="read-only"):
            network.bind({"x": sample()}, {"y": x})


@pytest.mark.parametrize("size", [0, OUT_NBYTES - 1])
@pytest.mark.parametrize("wrap", [bytearray, lambda size: Block.from_buffer(bytearray(size))])
def test_memory_that_is_too_small_is_refused(network, size, wrap):
    with pytest.raises(InputError, match=f"{size} bytes"):
        network.bind({"x": wrap(size)})
    with pytest.raises(InputError, match=f"{size} bytes"):
        network.bind({"x": sample()}, {"y": wrap(size)})


def test_an_empty_tensor_can_be_imported_and_allocated(runtime, backend):
    empty = np.zeros((0, 3), np.float32)
    handles = [
        runtime.import_tensor(backend, empty),
        runtime.allocate_tensor(backend, (0, 3), "float32"),
    ]
    assert [np.asarray(handle).shape for handle in handles] == [(0, 3), (0, 3)]


def test_an_output_may_not_overlap_an_input_however_it_is_reached(network):
    fd = memfd(4096)
    first, second = mmap.mmap(fd, 4096), mmap.mmap(fd, 4096)
    array = np.zeros(80, np.float32)
    pairs = [
        (array[:64].reshape(SHAPE), array[48:].reshape(OUT_SHAPE)),
        (Block.from_fd(fd, NBYTES, HOST), Block.from_fd(fd, OUT_NBYTES, HOST, NBYTES - 4)),
        (first, second),
        (first, Block.from_fd(fd, OUT_NBYTES, HOST)),
        (np.ndarray(SHAPE, np.float32, first, order="F"), second),
    ]
    os.close(fd)
    for x, y in pairs:
        with pytest.raises(InputError, match="overlaps 'x'"):
            network.bind({"x": x}, {"y": y})


def test_a_run_does_not_touch_a_mapped_or_released_tensor(network):
    binding = network.bind({"x": sample()})
    for handle in (binding.inputs["x"], binding.outputs["y"]):
        with handle.map(), pytest.raises(StateError, match="mapped"):
            binding.run()
    binding.run()
    binding.inputs["x"].release()
    with pytest.raises(StateError, match="released"):
        binding.run()
    check(binding.outputs["y"], sample())


def test_an_input_may_be_dropped_while_its_run_is_in_flight(runtime, backend, network):
    futures = []
    for seed in range(20):
        pages, y = mmap.mmap(-1, NBYTES), output()
        pages.write(sample(seed).tobytes())
        x = runtime.import_tensor(backend, pages, shape=SHAPE, dtype="float32", copy=None)
        futures.append((network.bind({"x": x}, {"y": y}).submit(), y))
        if seed % 2:
            x.release()
        del pages, x
        gc.collect(0)
    for seed, (future, y) in enumerate(futures):
        future.result()
        check(y, sample(seed))


def test_a_tensor_outlives_its_runtime(backend, runtime):
    with moorage.Runtime(plugins=[backend]) as brief:
        handle = brief.import_tensor(backend, sample(), copy=True)
    np.testing.assert_array_equal(handle, sample())
    handle.release()


@pytest.mark.usefixtures("host_is_shared")
@pytest.mark.full_on_cl
def test_many_imports_leak_no_fd_and_no_mapping(runtime, backend, imports):
    fd = memfd(4096)
    before = held()
    for _ in range(imports):
        block = Block.from_fd(fd, 4096, HOST)
        with runtime.import_tensor(backend, block, shape=(), dtype="int32") as x, x.map("rw") as n:
            n += 1
    del block, n
    assert held() <= before
    assert behind_the_back(fd, (), np.int32) == imports
    os.close(fd)


@pytest.mark.parametrize(
    "make",
    [
        MemfdAllocator,
        pytest.param(UdmabufAllocator, marks=[real_only, pytest.mark.dmabuf]),
        pytest.param(DmaHeapAllocator, marks=[real_only, pytest.mark.dmabuf]),
    ],
)
def test_a_whole_network_lives_in_fds(runtime, backend, dma_bufs, make):
    tracked = Track(Guard(make()))
    skip_unless_shared(runtime, backend, tracked.source)
    x = make().allocate(NBYTES, 64)
    with runtime.load(model(), allocators={backend: tracked}) as network:
        binding = network.bind({"x": x}, copy=False)
        with binding.outputs["y"] as y:
            fd = y.export_fd()
            check_live(binding, floats(x, SHAPE), behind_the_back(fd, OUT_SHAPE, "f4", y.fd_offset))
            os.close(fd)
        assert network.report().copies == ()
        assert {why.split()[1] for why, _ in tracked.live} == {"weights", "working"}
    assert tracked.stats.live_bytes == 0
    assert bool(dma_bufs.syncs) == (tracked.source is DMA_BUF)


def test_a_backend_without_protection_refuses_protected_memory(runtime, backend, network, dma_bufs):
    protected = MemorySource.DMA_BUF_PROTECTED
    if runtime.backends[backend].capabilities.protected_content:
        pytest.skip("the device has protected memory")
    with pytest.raises(ProtectedError, match="no protected_content"):
        network.bind({"x": dma_bufs.block(NBYTES, protected)})
    with pytest.raises(MoorageError, match=r"(?i)refuses.*protected"):
        runtime.load(model(), allocators={backend: dma_bufs.allocator(protected)})


def test_the_padded_size_of_a_tensor_is_what_its_allocator_is_asked_for(runtime, backend):
    tracked = Track(MemfdAllocator())
    with moorage.Runtime(plugins=[backend], allocators={backend: tracked}) as tracking:
        size, alignment = runtime.tensor_requirements(backend, (3, 1001), "float32")
        assert size % alignment == 0
        assert 0 <= size - 3 * 1001 * 4 < alignment
        with tracking.allocate_tensor(backend, (3, 1001), "float32"):
            assert size <= tracked.stats.live_bytes < size + mmap.PAGESIZE
