"""Whole networks on each imitated device, as a user runs them."""

import mmap
import os
from functools import partial

import numpy as np
import pytest

from moorage.errors import InputError, MoorageError, ProtectedError, UnsupportedError
from moorage.memory import Block, MemfdAllocator, MemorySource, Track
from moorage.testing import check_backend
from moorage_cl import PinnedAllocator
from tests.cl.memory.layered.profiles import PROFILES
from tests.support.docs import run_sketch
from tests.support.fds import behind_the_back, block_of, memfd
from tests.support.frames import opencv_rgb, padded_frame, random_planes
from tests.support.models import Builder, assert_close, oracle, single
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

pytestmark = pytest.mark.sample(3)

HOST, DMA_BUF, PROTECTED, OPAQUE_FD, _ = MemorySource
DEVICES = ["shadow", "integrated", "khronos discrete", *PROFILES]


def pages():
    return Block.from_buffer(mmap.mmap(-1, 8 * 4096, flags=mmap.MAP_PRIVATE))


@pytest.mark.parametrize("traits", DEVICES)
@pytest.mark.parametrize("source", [HOST, DMA_BUF])
def test_bound_memory_is_live_and_each_copy_is_reported(runtime_like, dma_bufs, traits, source):
    runtime = runtime_like(traits)
    shared = source in runtime.backends["cl"].capabilities.shared_sources
    x, y = (pages() if source is HOST else dma_bufs.block(4096) for _ in range(2))
    network = runtime.load(model(), backends=["cl"])
    binding = network.bind({"x": x}, {"y": y})
    check_live(binding, floats(x, SHAPE), floats(y, OUT_SHAPE))
    copies = [(copy.tensor, copy.nbytes) for copy in network.report().copies]
    assert copies == ([] if shared else [("x", NBYTES), ("y", OUT_NBYTES)])
    if not shared:
        with pytest.raises(InputError, match="without a copy"):
            network.bind({"x": x}, {"y": y}, copy=False)


@pytest.mark.parametrize("traits", DEVICES)
@pytest.mark.sample(1)
def test_a_network_moves_through_every_kind_of_memory(runtime_like, dma_bufs, traits):
    runtime = runtime_like(traits)
    network = runtime.load(model(), backends=["cl"])
    pinned = PinnedAllocator(runtime.backends["cl"])
    for seed, allocator in enumerate([MemfdAllocator(), dma_bufs.allocator(), pinned, None]):
        runtime.set_allocator("cl", allocator)
        check(network.run({"x": sample(seed)})["y"], sample(seed))


@pytest.mark.parametrize("traits", DEVICES)
@pytest.mark.sample(1)
def test_a_bad_index_is_reported_from_any_memory(runtime_like, traits):
    table, index = np.zeros((2000, 4), np.float32), np.array([2000] * 100)
    gather, feeds = single("Gather", table, index)
    network = runtime_like(traits).load(gather, allocators={"cl": MemfdAllocator()})
    with pytest.raises(MoorageError, match="index"):
        network.run(feeds)


def test_the_fd_of_an_allocated_tensor_shows_what_a_shadow_copy_holds(runtime_like):
    network = runtime_like("shadow").load(model(), allocators={"cl": MemfdAllocator()})
    binding = network.bind({"x": (x := sample())})
    fd = binding.outputs["y"].export_fd()
    check_live(binding, x, behind_the_back(fd, OUT_SHAPE, np.float32))
    os.close(fd)


def test_a_shadow_copy_leaves_the_rest_of_its_block_alone(runtime_like):
    graph = Builder()
    x = graph.input("x", SHAPE)
    twins, feeds = graph.model(a=graph.Neg(x), b=graph.Exp(x)), {"x": sample()}
    memory = np.zeros((2, *SHAPE), np.float32)
    outputs = {"a": Block.from_buffer(memory), "b": Block.from_buffer(memory[1])}
    runtime_like("shadow").load(twins, backends=["cl"]).bind(feeds, outputs).run()
    assert_close(dict(zip("ab", memory, strict=True)), oracle(twins, feeds))


def test_an_opaque_fd_is_read_and_written_in_place(runtime_like, layer):
    x, y = (block_of(memfd(4096), 4096, OPAQUE_FD) for _ in range(2))
    network = runtime_like("khronos discrete").load(model(), backends=["cl"])
    binding = network.bind({"x": x}, {"y": y}, copy=False)
    check_live(binding, behind_the_back(x.fd, SHAPE, "f4"), behind_the_back(y.fd, OUT_SHAPE, "f4"))
    assert layer.acquires == 4
    check(binding.outputs["y"], sample(2))


def test_an_opaque_fd_is_refused_where_no_route_takes_it(runtime_like):
    block = block_of(memfd(4096), 4096, OPAQUE_FD)
    for backend in ("cl", "cpu"):
        with pytest.raises(UnsupportedError, match="OPAQUE_FD"):
            runtime_like("").import_tensor(backend, block, shape=(1,), dtype="u1", copy=None)


@pytest.mark.parametrize("traits", ["khronos discrete", "integrated", *PROFILES])
@pytest.mark.sample(1)
def test_the_conformance_kit_passes(layer, dma_bufs, traits):
    layer.imitate(traits)
    sources = [DMA_BUF, PROTECTED] if traits == "mali-g610" else [DMA_BUF]
    allocators = [dma_bufs.allocator(source) for source in sources]
    checks = ["sources", "protected_content", "handles", "allocators"]
    verdict = check_backend("cl", allocators=allocators, only=checks)
    assert verdict.passed, str(verdict)


def mixed():
    """Only `reference` has Det, so a tensor crosses from `cl` and another crosses back."""
    graph = Builder()
    x = graph.Tanh(graph.input("x", (8, 2, 2)))
    return graph.model(y=graph.Neg(graph.Det(x))), {"x": sample()[:2].reshape(8, 2, 2)}


@pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning")
@pytest.mark.parametrize("traits", DEVICES)
@pytest.mark.sample(1)
def test_a_crossing_is_a_copy_only_where_memory_is_not_shared(runtime_like, traits):
    runtime, (graph, feeds) = runtime_like(traits), mixed()
    runtime.set_allocator("cl", MemfdAllocator())
    network = runtime.load(graph, backends=["cl", "reference"])
    assert_close(network.run(feeds), oracle(graph, feeds))
    shared = HOST in runtime.backends["cl"].capabilities.shared_sources
    routes = [crossing.route for crossing in network.report().crossings]
    assert routes == ["import" if shared else "copy"] * 2


@pytest.mark.sample(1)
class TestProtectedNetworks:
    @pytest.fixture(params=["mali-g610", "arm old protected shadow"])
    def runtime(self, request, runtime_like, dma_bufs):
        runtime = runtime_like(request.param)
        runtime.set_allocator("cl", dma_bufs.allocator(PROTECTED))
        return runtime

    @pytest.fixture
    def network(self, runtime):
        return runtime.load(model(), backends=["cl"], options={"cl": {"tuning": "rapid"}})

    @pytest.mark.dmabuf
    def test_they_run_and_move_with_no_access_by_the_host(self, runtime, dma_bufs):
        network, x = runtime.load(model(), backends=["cl"]), dma_bufs.block(NBYTES, PROTECTED)
        binding = network.bind({"x": x}, copy=False)
        fd = binding.outputs["y"].export_fd()
        ends = behind_the_back(x.fd, SHAPE, "f4"), behind_the_back(fd, OUT_SHAPE, "f4")
        os.close(fd)
        check_live(binding, *ends)
        runtime.set_allocator("cl", other := Track(dma_bufs.allocator(PROTECTED)))
        check_live(binding, *ends)
        assert network.report().protected
        assert other.stats.live_bytes > 0
        assert dma_bufs.syncs == []

    def test_the_manuals_example(self, runtime, dma_bufs):
        x = dma_bufs.block(NBYTES, PROTECTED)
        behind_the_back(x.fd, SHAPE, "f4")[:] = sample()
        names = run_sketch(
            "zero-copy.md",
            DmaHeapAllocator=lambda heap, protected: dma_bufs.allocator(PROTECTED),
            runtime=runtime,
            model=model(),
            fd=x.fd,
            size=NBYTES,
        )
        check(behind_the_back(names["result"], OUT_SHAPE, "f4"), sample())
        os.close(names["result"])

    def test_they_read_a_cameras_frame(self, runtime, dma_bufs):
        graph, planes = Builder(), random_planes("nv12", 16, 8)
        negate = graph.model(y=graph.Neg(graph.input("x", (1, 3, 8, 16))))
        frame, data = padded_frame("nv12", 16, planes)
        block = dma_bufs.block(frame.nbytes, PROTECTED)
        behind_the_back(block.fd, data.shape, np.uint8)[:] = data
        network = runtime.load(negate, backends=["cl"], frames={"x": frame})
        binding = network.bind({"x": block}, copy=False)
        binding.run()
        fd = binding.outputs["y"].export_fd()
        picture = -behind_the_back(fd, (3, 8, 16), "f4").transpose(1, 2, 0)
        os.close(fd)
        np.testing.assert_allclose(picture, opencv_rgb("nv12", 16, planes), atol=1)

    def test_their_state_is_protected_too(self, runtime):
        graph = Builder()
        total = graph.Add(graph.input("x", SHAPE), graph.input("sum", SHAPE))
        summing = graph.model(y=graph.Neg(total), total=total)
        network = runtime.load(summing, backends=["cl"], state={"total": "sum"})
        state = network.state()
        binding = state.bind({"x": sample()})
        binding.run()
        binding.run()
        fd = binding.outputs["y"].export_fd()
        assert_close(behind_the_back(fd, SHAPE, "f4"), -2 * sample())
        os.close(fd)
        exposing = partial(network.state, allocator=MemfdAllocator())
        for way in (state.read, partial(state.run, {"x": sample()}), exposing):
            with pytest.raises(ProtectedError):
                way()

    def test_no_result_reaches_the_host(self, runtime, network):
        binding = network.bind({"x": sample()})
        binding.run()
        y = binding.outputs["y"]
        ways = [
            y.map,
            lambda: np.asarray(y),
            lambda: np.from_dlpack(y),
            lambda: network.run({"x": sample()}),
            lambda: network.submit({"x": sample()}).result(),
            lambda: network.profile({"x": sample()}),
            lambda: network.bind({"x": sample()}, {"y": np.zeros(OUT_SHAPE, np.float32)}),
            lambda: runtime.set_allocator("cl", None),
            lambda: runtime.set_allocator("cl", MemfdAllocator()),
        ]
        for way in ways:
            with pytest.raises(ProtectedError):
                way()

    def test_an_unprotected_network_gets_nothing_of_theirs(self, runtime, network, dma_bufs):
        secret = runtime.allocate_tensor("cl", SHAPE, "float32")
        for backend in ("cl", "cpu"):
            plain = runtime.load(model(), allocators={backend: MemfdAllocator()})
            for way in (plain.run, plain.bind, lambda inputs, n=plain: n.bind(inputs, copy=True)):
                with pytest.raises(ProtectedError):
                    way({"x": secret})
        with pytest.raises(ProtectedError):
            block = dma_bufs.block(NBYTES, PROTECTED)
            runtime.import_tensor("cl", block, shape=SHAPE, dtype="float32", copy=True)
        with pytest.raises(ProtectedError):
            runtime.load(model(), backends=["cpu"], share_memory_with=network)

    @pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning")
    def test_nothing_crosses_to_a_backend_without_protection(self, runtime):
        with pytest.raises(MoorageError, match="protected"):
            runtime.load(mixed()[0], backends=["cl", "reference"])

    def test_an_operator_that_needs_a_read_back_is_refused(self, runtime):
        gather, _ = single("Gather", np.zeros((9, 4), np.float32), np.zeros(100, np.int64))
        with pytest.raises(ProtectedError, match="reports to the host"):
            runtime.load(gather, backends=["cl"])
