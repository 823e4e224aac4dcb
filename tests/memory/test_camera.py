"""examples/camera. Under scripts/test-dmabuf its frames are real dma-bufs, and V4L2 is real."""

import itertools
import json
import runpy
import subprocess
import sys
from contextlib import closing
from functools import cache

import numpy as np
import pytest

import moorage
from moorage.errors import InputError
from moorage.memory import HostRegion
from tests.support import DIGITS, ROOT, require, shared_file
from tests.support.fds import REAL, held, real_only
from tests.support.frames import opencv_rgb, random_planes
from tests.support.models import Builder

EXAMPLE = ROOT / "examples" / "camera"
RING, PAN = 4, 16
FRAMES = 2 if REAL else 6  # emulation is slow


@cache
def face():
    """Where OpenCV's own YuNet finds the face in the portrait: left, top, right and bottom."""
    import cv2
    from skimage.data import astronaut

    detector = cv2.FaceDetectorYN.create(str(shared_file("models/yunet.onnx")), "", (320, 320))
    _, (found,) = detector.detect(cv2.resize(astronaut()[..., ::-1], (320, 320)))
    return np.array([*found[:2], *found[:2] + found[2:4]]) * 512 / 320


def check_faces(stdout, stderr, frames):
    found = [json.loads(line) for line in stdout.splitlines()]
    assert [each["buffer"] for each in found] == [number % RING for number in range(frames)]
    for number, each in enumerate(found):
        assert each["score"] > 0.8
        np.testing.assert_allclose(each["box"], face() + np.tile([number * PAN, 0], 2), atol=12)
    assert "Copies: none" in stderr


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "backend",
    [pytest.param("cpu", marks=pytest.mark.dmabuf), pytest.param("cl", marks=pytest.mark.full)],
)
def test_a_face_is_found_in_each_lent_frame_with_no_copy(backend, tmp_path):
    with moorage.Runtime(plugins=[backend]) as runtime:
        require(backend in runtime.backends, "an OpenCL driver")
        if backend not in [info.id for info in runtime.find(shared_sources="HOST")]:
            pytest.skip("needs a device that shares the host's memory")
    produce = [sys.executable, EXAMPLE / "producer.py", "socket", str(FRAMES)]
    detect = [sys.executable, EXAMPLE / "detect.py", "socket", shared_file("models/yunet.onnx")]
    with subprocess.Popen(produce, cwd=tmp_path, stdout=subprocess.PIPE) as producer:
        try:
            assert b"Waiting" in producer.stdout.readline()
            result = subprocess.run(
                [*detect, backend], cwd=tmp_path, capture_output=True, text=True
            )
            assert result.returncode == 0, result.stderr
            assert producer.wait(60) == 0
        finally:
            producer.kill()
    check_faces(result.stdout, result.stderr, FRAMES)
    assert not REAL or "The frames were DMA_BUF memory" in result.stderr


def negation(height, width):
    graph = Builder()
    return graph.model(y=graph.Neg(graph.input("x", (1, height, width, 3))))


def test_separate_planes_are_given_as_a_tuple_or_by_their_names():
    planes, frame = random_planes("yuv420p", 8, 6), moorage.Frame("yuv420p", 8, 6, separate=True)
    with moorage.Runtime(plugins=["cpu"]) as runtime:
        network = runtime.load(negation(6, 8), frames={"x": frame})
        assert list(network.inputs) == ["x[0]", "x[1]", "x[2]"]
        for inputs in ({"x": planes}, dict(zip(network.inputs, planes, strict=True))):
            for outputs in (network.run(inputs), network.submit(inputs).result()):
                np.testing.assert_allclose(
                    -outputs["y"][0], opencv_rgb("yuv420p", 8, planes), atol=1
                )
        mistakes = {
            "takes a tuple of 3 buffers, not array": {"x": planes[0]},
            "takes a tuple of 3": {"x": planes[:2]},
            "given twice": {"x": planes, "x[1]": planes[1]},
            r"'x\[0\]' has 12 bytes; its layout needs 48": {"x": planes[::-1]},
        }
        for (message, inputs), way in itertools.product(mistakes.items(), ("run", "bind")):
            with pytest.raises(InputError, match=message):
                getattr(network, way)(inputs)


def test_a_bound_frame_that_is_strided_is_read_afresh_in_each_run():
    canvas, frame = np.zeros((7, 20), np.uint8), moorage.Frame("gray", 8, 6)
    with moorage.Runtime(plugins=["cpu"]) as runtime:
        binding = runtime.load(negation(6, 8), frames={"x": frame}).bind({"x": canvas[:, :8]})
        canvas[...] = np.arange(canvas.size).reshape(canvas.shape)
        binding.run()
        np.testing.assert_array_equal(-np.asarray(binding.outputs["y"])[0, ..., 0], canvas[:6, :8])


SINGLE_PLANAR, MULTI_PLANAR = "/dev/video0", "/dev/video1"
BARS = 191 * np.array([[1, 1, 1], [1, 1, 0], [0, 1, 1], [0, 1, 0], [1, 0, 1], [1, 0, 0], [0, 0, 1]])
"""The 75 % colour bars that the driver `vivid` draws first, but for the last, which is black."""


def check_v4l2(runtime, backend, device, fourcc):
    v4l2 = runpy.run_path(EXAMPLE / "v4l2.py")
    with closing(v4l2["Camera"](device, fourcc, 320, 180, count=2)) as camera:
        frame = moorage.Frame(**camera.layout)
        assert (frame.width, frame.height, frame.separate) == (320, 180, fourcc[1] == "M")
        with runtime.load(negation(180, 320), backends=[backend], frames={"x": frame}) as network:
            seen = set()
            for blocks, outputs in itertools.islice(v4l2["results"](camera, network, "x"), 6):
                picture, planes = -np.asarray(outputs["y"])[0], []
                for block, size in zip(blocks, frame.buffer_sizes, strict=True):
                    planes.append(np.empty(size, np.uint8))
                    HostRegion(block).read(0, planes[-1])
                np.testing.assert_allclose(picture, opencv_rgb(frame.format, 320, planes), atol=1)
                np.testing.assert_allclose(picture[-1, 20:280:40], BARS, atol=4)
                seen.add(blocks)
            assert 1 < len(seen) < 6
            assert network.report().copies == ()


@real_only
@pytest.mark.dmabuf
@pytest.mark.parametrize(
    ("device", "fourcc"),
    [
        *((SINGLE_PLANAR, fourcc) for fourcc in ("NV12", "YUYV")),
        *((MULTI_PLANAR, fourcc) for fourcc in ("NV12", "NM12", "YM12", "YUYV")),
    ],
)
def test_a_v4l2_cameras_exported_buffers_are_read_in_place(device, fourcc):
    with moorage.Runtime(plugins=["cpu"]) as runtime:
        check_v4l2(runtime, "cpu", device, fourcc)


@real_only
@pytest.mark.dmabuf
def test_the_v4l2_example_runs_a_model_and_lets_go_of_the_camera(capsys):
    main = runpy.run_path(EXAMPLE / "v4l2.py")["main"]
    main(MULTI_PLANAR, DIGITS, "NM12")
    before = held()
    with pytest.raises(ValueError, match="does not have the format NM12"):
        main(SINGLE_PLANAR, DIGITS, "NM12")
    assert held() <= before
    assert capsys.readouterr().out.count("{'logits': ") == 10
