"""What onnxruntime takes beyond the standard gives onnxruntime's result."""

import numpy as np
import pytest

import moorage
from moorage.errors import ModelError
from tests.support.models import Builder, assert_close, oracle, random_feeds, single

IMAGE = np.random.default_rng(0).standard_normal((2, 3, 5, 6), np.float32)
EXPERIMENTS = [
    ("ImageScaler", {"scale": 0.25, "bias": [1.0, -2.0, 3.0]}),
    ("Crop", {"border": [1, 2, 0, 1]}),
    ("Crop", {"border": [2, 1, 0, 0], "scale": [2, 3]}),
    ("Affine", {"alpha": 2.0, "beta": -1.0}),
    ("Affine", {}),
    ("Scale", {"scale": 3.0}),
    ("ScaledTanh", {"alpha": 2.0, "beta": 0.5}),
    ("ParametricSoftplus", {"alpha": 2.0, "beta": 0.5}),
    ("ThresholdedRelu", {"alpha": 0.3}),
    ("ThresholdedRelu", {"alpha": -0.3}),
    ("MeanVarianceNormalization", {}),
    ("MeanVarianceNormalization", {"across_channels": 1}),
    ("MeanVarianceNormalization", {"normalize_variance": 0}),
]


def experiments(shape):
    graph = Builder(opset=7)
    x = graph.input("x", shape)
    results = [graph.node(op, x, **attributes) for op, attributes in EXPERIMENTS]
    return graph.model(*results, graph.DynamicSlice(x, [1, -3], [9, -1], [1, 3]))


@pytest.mark.parametrize(
    "shape", [pytest.param(IMAGE.shape, marks=pytest.mark.full), ("n", 3, "h", "w")]
)
@pytest.mark.full_on_cl
def test_experimental_operators(run, shape):
    model, feeds = experiments(shape), {"x": IMAGE}
    expected = oracle(model, feeds)
    assert_close(dict(zip(expected, run(model, feeds), strict=True)), expected, 1e-5)


@pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning")
def test_the_reference_runs_them_too():
    model, feeds = experiments(IMAGE.shape), {"x": IMAGE}
    with moorage.Runtime() as runtime:
        assert_close(runtime.load(model, backends=["reference"]).run(feeds), oracle(model, feeds))


def test_a_slice_whose_bounds_are_inputs(run):
    model, feeds = single("DynamicSlice", IMAGE, np.array([1, 1]), np.array([2, 9]), opset=9)
    assert_close(run(model, feeds), IMAGE[1:2, 1:], 0)


@pytest.mark.parametrize(
    ("op", "attributes", "problem"),
    [
        ("Crop", {"border": [1, 1]}, "4 borders"),
        ("Crop", {"border": [0, 4, 0, 4]}, "too small"),
        ("Crop", {"border": [0, 0, 0, 0], "scale": [6, 6]}, "too small"),
        ("ImageScaler", {"bias": [1.0, 2.0]}, "a bias for each channel"),
        ("ScaledTanh", {"alpha": 1.0}, "'beta' must be a number"),
        ("Affine", {"alpha": "two"}, "'alpha' must be a number"),
    ],
)
def test_a_bad_one_is_refused_with_its_cause(op, attributes, problem):
    with moorage.Runtime() as runtime, pytest.raises(ModelError, match=problem):
        runtime.load(single(op, IMAGE, opset=7, **attributes)[0])


@pytest.mark.parametrize("shape", [(2, 100), ("batch", "samples")])
@pytest.mark.parametrize("window", [np.hanning(20).astype("f"), None])
def test_the_stft_of_a_signal_with_two_axes(run, shape, window):
    graph = Builder()
    model = graph.model(y=graph.STFT(graph.input("x", shape), 5, window, 20))
    feeds = random_feeds(model, batch=2, samples=100)
    frames = np.lib.stride_tricks.sliding_window_view(feeds["x"], 20, 1)[:, ::5]
    spectrum = np.fft.rfft(frames * (1 if window is None else window))
    assert_close(run(model, feeds), np.stack([spectrum.real, spectrum.imag], -1).astype("f"), 1e-5)
