"""What stands in for a missing term never meets an infinity."""

import numpy as np
import pytest

from tests.support.models import Builder, assert_close, oracle, single

full = pytest.mark.full


def transposed(x, weights, **attributes):
    graph = Builder()
    result = graph.ConvTranspose(graph.input("x", x.shape), weights, **attributes)
    return graph.model(y=result), {"x": x}


def test_a_transposed_convolution_spreads_an_infinity_and_no_nan(run):
    x, weights = np.float32([[[1, np.inf, 1, 1]]]), np.ones((1, 1, 3), np.float32)
    expected = [1, 1, np.inf, np.inf, np.inf, 1, 2, 1, 1]
    assert run(*transposed(x, weights, strides=[2])).ravel().tolist() == expected


@pytest.mark.parametrize("infinite", ["input", "weight"])
@pytest.mark.parametrize(
    ("kernel", "attributes"),
    [
        ((4, 3), {"strides": [2, 2], "pads": [1, 1, 0, 1], "output_padding": [1, 1]}),
        pytest.param((3, 3), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}, marks=full),
        pytest.param((7, 5), {"strides": [3, 1], "pads": [4, 0, 1, 2]}, marks=full),
        pytest.param((2, 2), {"strides": [2, 2], "output_padding": [1, 1]}, marks=full),
        pytest.param((1, 2), {"strides": [2, 3]}, marks=full),
        pytest.param((3, 3), {"strides": [2, 2], "dilations": [2, 1]}, marks=full),
    ],
)
def test_transposed_convolutions_agree_with_onnxruntime(run, kernel, attributes, infinite):
    random = np.random.default_rng(0)
    x, weights = (random.uniform(1, 2, s).astype("f") for s in [(2, 3, 5, 6), (3, 4, *kernel)])
    (x if infinite == "input" else weights)[1, 1, -1, 1] = np.inf
    model, feeds = transposed(x, weights, **attributes)
    assert_close(run(model, feeds), oracle(model, feeds)["y"], 1e-5)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_sample_on_a_pixel_ignores_an_infinite_neighbour(run, mode):
    x = np.float32([[[[1, np.inf, 3, 4, np.inf]]]])
    options = {"mode": mode, "coordinate_transformation_mode": "align_corners"}
    resized = run(*single("Resize", x, None, None, [1, 1, 1, 3], **options))
    grid = np.float32([[[[-1, 0], [0, 0], [1, 0]]]])
    sampled = run(*single("GridSample", x, grid, mode=mode, align_corners=1, opset=20))
    assert resized.ravel().tolist() == sampled.ravel().tolist() == [1, 3, np.inf]
