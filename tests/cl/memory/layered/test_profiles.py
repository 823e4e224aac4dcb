"""What each real device's profile gets, and what becomes of drivers that mislead."""

import json
import os
import runpy
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from moorage.cli.listing import backends
from moorage.errors import BackendError, UnsupportedError
from moorage.memory import Block, MemfdAllocator, MemorySource
from moorage_cl._memory import extensions, trials
from tests.cl.memory.layered.profiles import CLOVER, PROFILES, profile_of
from tests.cl.memory.rig import contents
from tests.memory.test_camera import EXAMPLE, MULTI_PLANAR, check_faces, check_v4l2
from tests.support import DIGITS, shared_file
from tests.support.fds import block_of, held, memfd, real_only
from tests.support.models import Builder, assert_close, oracle
from tests.support.zero_copy import check, floats, model, sample

HOST, DMA_BUF, PROTECTED, OPAQUE_FD, DEVICE = MemorySource
ROUTES = {
    "mali-t860": ({HOST, DMA_BUF}, ["cl_arm_import_memory"]),
    "mali-g52": ({HOST, DMA_BUF}, ["cl_arm_import_memory"]),
    "mali-g610": ({HOST, DMA_BUF, PROTECTED}, ["cl_arm_import_memory"]),
    "intel": ({HOST, DMA_BUF}, ["cl_khr_external_memory", "host pointer"]),
    "adreno": ({DMA_BUF}, ["cl_qcom_dmabuf_host_ptr"]),
}


def why(rig, route):
    return "; ".join(rig.capabilities.extras["why_these_routes"][route])


@pytest.mark.dmabuf
@pytest.mark.parametrize("name", PROFILES)
def test_each_device_gets_its_routes(rig_like, name):
    capabilities, (shared, routes) = rig_like(name).capabilities, ROUTES[name]
    assert capabilities.shared_sources == shared | {DEVICE}
    assert capabilities.extras["memory_routes"] == ["device", *routes, "shadow copy"]
    assert capabilities.max_buffer_bytes == PROFILES[name].hardware.largest_buffer


def test_the_command_says_why_each_route_is_or_is_not_there(layer, capsys):
    layer.imitate("intel")
    backends()
    said = " ".join(capsys.readouterr().out.split())
    assert "cl_arm_import_memory no: the driver does not list it" in said
    assert "cl_khr_external_memory DMA_BUF: a trial import worked no OPAQUE_FD: it is not" in said
    assert "HOST: a trial found it shared in multiples of 64 bytes" in said
    backends(as_json=True)
    (cl,) = (each for each in json.loads(capsys.readouterr().out) if each["id"] == "cl")
    assert len(cl["capabilities"]["extras"]["why_these_routes"]) == 6


@pytest.mark.parametrize("name", ["mali-g52", "intel", "adreno"])
def test_a_driver_that_only_pretends_to_share_loses_the_route(rig_like, dma_bufs, name):
    rig = rig_like(PROFILES[name].plus("copies-dma-bufs"))
    assert DMA_BUF not in rig.capabilities.shared_sources
    assert "no DMA_BUF: a trial import failed (the device worked on" in why(rig, ROUTES[name][1][0])
    block = dma_bufs.block(4096)
    rig.check_coherent(rig.adopt(block, shadow=True), block.view())


@pytest.mark.parametrize(
    ("device", "offered", "reason"),
    [
        (PROFILES["mali-t860"], True, "presumed from cl_arm_import_memory"),
        (PROFILES["intel"], True, "among the driver's handle types, though no import was tried"),
        (PROFILES["intel"].plus("no-acquire"), False, "failed to acquire external memory"),
        (PROFILES["adreno"], False, "can make no dma-buf"),
    ],
)
def test_a_kernel_that_makes_no_dma_buf_for_a_trial(rig_like, monkeypatch, device, offered, reason):
    monkeypatch.setattr(trials, "dma_buf_block", lambda: None)
    capabilities = rig_like(device).capabilities
    assert (DMA_BUF in capabilities.shared_sources) == offered
    assert reason in str(capabilities.extras["why_these_routes"])


def test_a_driver_that_names_its_kinds_of_import_is_taken_at_its_word(rig_like):
    extensions = "cl_arm_import_memory cl_arm_import_memory_host"
    rig = rig_like(replace(PROFILES["mali-g610"], extensions=extensions))
    assert rig.capabilities.shared_sources == {HOST, DEVICE}
    assert "does not list cl_arm_import_memory_dma_buf" in why(rig, "cl_arm_import_memory")


@pytest.mark.parametrize("source", [DMA_BUF, OPAQUE_FD])
@pytest.mark.parametrize("habit", ["", "closes-at-once", "never-closes"])
def test_each_fd_is_closed_once_whoever_closes_it(rig_like, dma_bufs, layer, habit, source):
    rig = rig_like(f"khronos discrete {habit}")
    block = dma_bufs.block(4096) if source is DMA_BUF else block_of(memfd(4096), 4096, source)
    before = held()
    for _ in range(20):
        contents(rig.adopt(block))
        bystanders = [os.dup(block.fd) for _ in range(3)]  # one may take the import's old number
        rig.close()
        for fd in bystanders:
            os.close(fd)
    layer.settle()
    assert held() <= before


def test_a_tensor_at_the_start_of_a_block_larger_than_a_buffer_is_in_place(runtime_like):
    block = block_of(memfd(1 << 30), 1 << 30, HOST)
    assert runtime_like("mali-g52").import_tensor("cl", block, shape=(9,), dtype="f4").zero_copy


def test_an_import_leaves_qualcomms_padding_free(rig_like, dma_bufs):
    rig, whole = rig_like(replace(PROFILES["adreno"], padding=256)), dma_bufs.block(4096)
    rig.check_coherent(rig.adopt(Block.from_fd(whole.fd, 3840, DMA_BUF)), whole.view()[:3840])
    with pytest.raises(UnsupportedError, match="the device reaches 3840"):
        rig.adopt(whole)


def test_the_layer_notices_an_import_without_consistency(rig_like, dma_bufs, monkeypatch):
    monkeypatch.setitem(
        extensions._ARM_PROPERTIES, DMA_BUF, extensions._ARM_PROPERTIES[DMA_BUF][1:]
    )
    rig, block = rig_like("mali-g610"), dma_bufs.block(4096)
    with pytest.raises(AssertionError):
        rig.check_coherent(rig.adopt(block), block.view())


def test_the_layer_notices_an_import_of_part_of_a_cache_line(rig_like, layer):
    rig, block = rig_like("mali-g52"), Block.from_buffer(trials.host_block().view()[:100])
    with pytest.raises(UnsupportedError):
        extensions.import_arm(rig.memory.device, block)
    assert layer.take_violation() == "an import is not whole cache lines"


@pytest.mark.parametrize(
    ("device", "reason"),
    [
        (CLOVER, "has OpenCL 1.1, and the kernels need OpenCL 1.2"),
        (profile_of("mali-g52").plus("no-compiler"), "(?s)trial kernel.*compiler builds nothing"),
    ],
)
def test_a_load_passes_over_a_device_that_cannot_run_kernels(runtime_like, device, reason):
    runtime = runtime_like(device)
    with pytest.raises(BackendError, match=reason):
        runtime.load(model(), backends=["cl"])
    network = runtime.load(model())
    check(network.run({"x": sample()})["y"], sample())
    assert {node.backend for node in network.report().placement} == {"cpu"}


@pytest.mark.parametrize("name", PROFILES)
@pytest.mark.sample(1)
def test_a_trained_model_runs_in_each_kind_of_memory(runtime_like, dma_bufs, name):
    runtime, shape = runtime_like(name), (3, 1, 8, 8)
    network = runtime.load(DIGITS, shapes={"input": shape})
    assert {node.backend for node in network.report().placement} == {"cl"}
    block = dma_bufs.block(4 * np.prod(shape))
    binding, images = network.bind({"input": block}, copy=False), floats(block, shape)
    for seed, allocator in enumerate([None, MemfdAllocator(), dma_bufs.allocator()]):
        runtime.set_allocator("cl", allocator)
        images[...] = np.random.default_rng(seed).random(shape)
        binding.run()
        expected = oracle(DIGITS.read_bytes(), {"input": np.array(images)})
        assert_close({"logits": np.asarray(binding.outputs["logits"])}, expected)


def test_nearest_resize_picks_the_same_pixels_without_exact_division(runtime_like):
    graph = Builder()
    sizes = graph.constant(np.array([1, 1, 1, 416]))
    x = graph.input("x", (1, 1, 1, 640))
    rule = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    resize = graph.model(y=graph.Resize(x, "", "", sizes, mode="nearest", **rule))
    network = runtime_like("mali-g610").load(resize, backends=["cl"])
    picked = network.run({"x": np.arange(640, dtype=np.float32).reshape(1, 1, 1, 640)})["y"]
    np.testing.assert_array_equal(picked.ravel(), np.arange(416) * 640 // 416)


def test_the_layer_divides_inexactly(runtime_like):
    graph = Builder()
    quotient = graph.model(y=graph.Div(graph.input("a", (999,)), graph.input("b", (999,))))
    a, b = np.random.default_rng(0).uniform(1, 2, (2, 999)).astype(np.float32)
    y = runtime_like("mali-g610").load(quotient, backends=["cl"]).run({"a": a, "b": b})["y"]
    assert np.testing.assert_array_max_ulp(y, a / b, 2).max() > 0


@pytest.mark.full
@pytest.mark.parametrize("name", PROFILES)
def test_the_camera_example_finds_a_face_with_no_copy(layer, dma_bufs, tmp_path, capsys, name):
    layer.imitate(name)
    serve = runpy.run_path(EXAMPLE / "producer.py")["serve"]
    serve.__globals__["ring_allocator"] = dma_bufs.allocator
    detect = runpy.run_path(EXAMPLE / "detect.py")["main"]

    def produce():
        with listener.accept()[0] as consumer:
            serve(consumer, 5)

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(path := str(tmp_path / "socket"))
        listener.settimeout(60)
        listener.listen()
        with ThreadPoolExecutor(1) as pool:
            producer = pool.submit(produce)
            detect(path, shared_file("models/yunet.onnx"), "cl")
        producer.result()
    printed = capsys.readouterr()
    check_faces(printed.out, printed.err, 5)
    assert "The frames were DMA_BUF memory" in printed.err


@real_only
@pytest.mark.dmabuf
def test_a_mali_reads_a_multi_planar_cameras_buffers_in_place(runtime_like):
    check_v4l2(runtime_like("mali-g52"), "cl", MULTI_PLANAR, "NM12")
