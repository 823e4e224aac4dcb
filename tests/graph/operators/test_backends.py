"""The built-in backends compile formulas to what the oracles give."""

import cv2
import numpy as np
import pytest

import moorage
from moorage.errors import InputError
from moorage.graph.frames import FORMATS
from tests.support import require
from tests.support.frames import opencv_rgb, padded_frame, random_planes
from tests.support.models import Builder, assert_close, oracle
from tests.support.operator_cases import CASES, draw

QUICK = ("RNN", "TopK", "Resize", "CumSum", "ScatterND")


@pytest.fixture(scope="module", params=["cpu", "cl"])
def load(request):
    with moorage.Runtime(plugins=[request.param]) as runtime:
        require(request.param in runtime.backends, "an OpenCL driver")
        yield lambda model, **options: runtime.load(model, backends=[request.param], **options)


def passing(*shape):
    graph = Builder()
    return graph.model(y=graph.Identity(graph.input("x", shape)))


@pytest.mark.parametrize(
    ("op", "seeds"),
    [(op, range(1)) for op in QUICK]
    + [pytest.param(op, range(1, 6), marks=pytest.mark.full) for op in CASES],
)
def test_random_nodes_agree_with_onnxruntime(load, op, seeds):
    for seed in seeds:
        model, feeds = draw(op, seed)
        network = load(model)
        assert_close(network.run(feeds), oracle(model, feeds), 2e-5)
        network.unload()


@pytest.mark.parametrize(
    ("name", "width"),
    [(name, 37) for name in FORMATS]
    + [("nv12", 35), ("yuyv422", 70)]
    + [pytest.param(name, w, marks=pytest.mark.full) for name in FORMATS for w in (20, 28, 140)],
)
def test_padded_frames_match_opencv(load, name, width):
    planes = random_planes(name, 140, 46)
    frame, buffer = padded_frame(name, 140, planes)
    network = load(passing(1, 3, 53, width), frames={"x": frame})
    expected = cv2.resize(opencv_rgb(name, 140, planes), (width, 53)).transpose(2, 0, 1)
    assert np.abs(network.run({"x": buffer})["y"][0] - expected).max() <= 1


def test_a_buffer_that_is_too_small_is_refused(load):
    frame = moorage.Frame("nv12", 16, 16, stride=32)
    network = load(passing(1, 3, 8, 8), frames={"x": frame})
    with pytest.raises(InputError, match="768"):
        network.run({"x": np.zeros(767, np.uint8)})
