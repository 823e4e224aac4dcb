"""Frames become tensors as they do in OpenCV."""

import dataclasses

import cv2
import numpy as np
import pytest

from moorage.errors import InputError, ModelError
from moorage.formats.load import load
from moorage.graph import meaning
from moorage.graph.frames import FORMATS, Frame, with_frames
from tests.support.formulas import run_formulas
from tests.support.frames import opencv_rgb, padded_frame, random_planes
from tests.support.models import Builder


def passing(shape, dtype=np.float32):
    graph = Builder()
    return load(graph.model(y=graph.Identity(graph.input("x", shape, dtype))))


def read(frame, buffer, shape, dtype=np.float32):
    graph = with_frames(passing(shape, dtype), {"x": frame})
    assert [(t.name, t.dtype, t.shape) for t in graph.inputs] == [("x", np.uint8, buffer.shape)]
    return run_formulas(graph, {"x": buffer})["y"]


@pytest.mark.parametrize("size", [(36, 24), (17, 11), (50, 61), (9, 7), (18, 8), (12, 4), (1, 1)])
@pytest.mark.parametrize("name", FORMATS)
def test_padded_frames_match_opencv(name, size):
    planes = random_planes(name, 36, 24)
    frame, buffer = padded_frame(name, 36, planes)
    expected = cv2.resize(opencv_rgb(name, 36, planes), size)
    actual = read(frame, buffer, (1, size[1], size[0], 3))[0]
    assert np.abs(actual - expected).max() <= 1


@pytest.mark.parametrize("name", FORMATS)
def test_dense_planes_need_no_description(name):
    planes = random_planes(name, 8, 6)
    buffer = np.concatenate([plane.ravel() for plane in planes])
    actual = read(Frame(name, 8, 6), buffer, ("batch", "height", "width", 3), np.uint8)
    assert np.abs(actual[0].astype(int) - opencv_rgb(name, 8, planes)).max() <= 1


@pytest.mark.parametrize("name", ["nv12", "yuv420p"])
def test_planes_may_lie_in_buffers_of_their_own(name):
    planes = random_planes(name, 36, 24)
    rows = [np.pad(plane, ((0, 0), (0, 3))) for plane in planes]
    buffers = [np.pad(plane.ravel(), (7 * number, 0)) for number, plane in enumerate(rows)]
    layout = {"stride": [plane.shape[1] for plane in rows], "offsets": [0, 7, 14][: len(rows)]}
    frame = Frame(name, 36, 24, separate=True, **layout)
    assert frame.buffer_sizes == tuple(map(len, buffers))
    graph = with_frames(passing((1, 11, 17, 3)), {"x": frame})
    actual = run_formulas(graph, {f"x[{n}]": buffer for n, buffer in enumerate(buffers)})["y"]
    assert np.abs(actual[0] - cv2.resize(opencv_rgb(name, 36, planes), (17, 11))).max() <= 1


def test_separate_planes_start_their_buffers_by_default():
    assert Frame("yuv420p", 8, 6, stride=16, separate=True).buffer_sizes == (96, 24, 24)
    assert Frame("nv12", 8, 6, offsets=5, separate=True).buffer_sizes == (53, 24)


def test_order_mean_and_scale_apply_to_the_models_channels():
    planes = random_planes("bgra", 6, 4)
    mean, scale = [10, 20, 30], np.array([1, 0.5, 0.25])
    frame, buffer = padded_frame("bgra", 6, planes, order="bgr", mean=mean, scale=scale)
    expected = (opencv_rgb("bgra", 6, planes)[..., ::-1] - mean) * scale
    np.testing.assert_array_equal(read(frame, buffer, (1, 3, 4, 6))[0], expected.transpose(2, 0, 1))


def test_a_model_with_one_channel_gets_brightness():
    planes = random_planes("rgb24", 9, 5)
    expected = cv2.cvtColor(opencv_rgb("rgb24", 9, planes), cv2.COLOR_RGB2GRAY)
    assert np.abs(read(*padded_frame("rgb24", 9, planes), (1, 5, 9))[0] - expected).max() <= 1


@pytest.mark.parametrize(
    ("matrix", "extent", "red", "green", "blue"),
    [
        ("bt601", "limited", (81, 90, 240), (145, 54, 34), (41, 240, 110)),
        ("bt601", "full", (76, 85, 255), (150, 44, 21), (29, 255, 107)),
        ("bt709", "limited", (63, 102, 240), (173, 42, 26), (32, 240, 118)),
        ("bt709", "full", (54, 99, 255), (182, 30, 12), (18, 255, 116)),
    ],
)
def test_the_standards_colour_bars_come_out_pure(matrix, extent, red, green, blue):
    frame = Frame("yuv420p", 1, 1, matrix=matrix, range=extent)
    colours = [read(frame, np.uint8(yuv), (1, 3, 1, 1)) for yuv in (red, green, blue)]
    assert np.abs(np.reshape(colours, (3, 3)) - 255 * np.eye(3)).max() <= 1


@pytest.mark.parametrize(
    ("frame", "nbytes"),
    [
        (Frame("nv12", 1280, 720, stride=1344), 1344 * 1080),
        (Frame("nv12", 5, 3), 15 + 6 * 2),
        (Frame("yuv420p", 100, 50, stride=128, offsets=7), 7 + 128 * 50 + 2 * 64 * 25),
        (Frame("yuv420p", 4, 2, offsets=(4, 2, 0)), 12),
        (Frame("yuyv422", 3, 2), 16),
    ],
)
def test_a_frame_ends_with_its_last_plane_and_is_read_within_that(frame, nbytes):
    assert frame.nbytes == nbytes
    assert read(frame, np.full(nbytes, 128, np.uint8), (1, 3, 7, 9)).std() == 0


def test_a_changed_frame_works_out_its_planes_afresh():
    assert dataclasses.replace(Frame("nv12", 4, 4), width=8, height=8) == Frame("nv12", 8, 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "nv21"}, "Did you mean 'nv12'"),
        ({"format": ["nv12"]}, "Unknown frame format"),
        ({"width": 0}, "width must be an integer"),
        ({"height": 2.5}, "height must be an integer"),
        ({"stride": 63}, "too small"),
        ({"stride": (64, 64, 64)}, "2 plane"),
        ({"offsets": (0, -1)}, "offsets must be an integer"),
        ({"stride": 2**30}, "2 GiB"),
        ({"matrix": "bt2020"}, "colour matrix"),
        ({"range": "tv"}, "colour range"),
        ({"order": "grb"}, "channel order"),
        ({"mean": (1, 2)}, "mean must be"),
        ({"scale": float("nan")}, "scale must be"),
        ({"scale": "1"}, "scale must be"),
    ],
)
def test_a_wrong_description_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        Frame(**{"format": "nv12", "width": 64, "height": 48, **change})


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "message"),
    [
        ("z", (1, 3, 4, 4), np.float32, "Unknown input 'z'"),
        ("x", (2, 3, 4, 4), np.float32, "one image"),
        ("x", (1, 5, 4, 4), np.float32, "1 or 3 channels"),
        ("x", (1, 10), np.float32, "cannot take a frame"),
        ("x", (1, 3, 4, 4), np.int64, "floats or bytes"),
        ("x", (1, 1, 4, 4), np.float32, "one mean"),
    ],
)
def test_an_input_that_is_no_picture_is_refused(name, shape, dtype, message):
    with pytest.raises(InputError, match=message):
        with_frames(passing(shape, dtype), {name: Frame("rgb24", 4, 4, mean=(1, 2, 3))})


def test_a_short_buffer_is_refused_before_any_read():
    reader = with_frames(passing((1, 3, 4, 4)), {"x": Frame("gray", 4, 4)}).nodes[0]
    with pytest.raises(ModelError, match=r"must have shape \[16\]"):
        meaning.evaluate(reader, [np.zeros(15, np.uint8)])
