"""examples/camera, as two processes. Under scripts/test-dmabuf its frames are real dma-bufs."""

import json
import subprocess
import sys

import numpy as np
import pytest

import moorage
from tests.support import ROOT, require, shared_file
from tests.support.fds import REAL

EXAMPLE = ROOT / "examples" / "camera"
RING, PAN = 4, 16
FRAMES = 2 if REAL else 6  # emulation is slow


@pytest.fixture(scope="module")
def face():
    """Where OpenCV's own YuNet finds the face in the portrait: left, top, right and bottom."""
    import cv2
    from skimage.data import astronaut

    detector = cv2.FaceDetectorYN.create(str(shared_file("models/yunet.onnx")), "", (320, 320))
    _, (found,) = detector.detect(cv2.resize(astronaut()[..., ::-1], (320, 320)))
    return np.array([*found[:2], *found[:2] + found[2:4]]) * 512 / 320


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "backend",
    [pytest.param("cpu", marks=pytest.mark.dmabuf), pytest.param("cl", marks=pytest.mark.full)],
)
def test_a_face_is_found_in_each_lent_frame_with_no_copy(backend, face, tmp_path):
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
    found = [json.loads(line) for line in result.stdout.splitlines()]
    assert [each["buffer"] for each in found] == [number % RING for number in range(FRAMES)]
    for number, each in enumerate(found):
        assert each["score"] > 0.8
        np.testing.assert_allclose(each["box"], face + np.tile([number * PAN, 0], 2), atol=12)
    assert "Copies: none" in result.stderr
    assert not REAL or "The frames were DMA_BUF memory" in result.stderr
