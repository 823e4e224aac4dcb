"""Published models agree with onnxruntime, each wholly on one tuned backend."""

import numpy as np
import pytest

from benchmarks import models
from tests.support import shared_file
from tests.support.models import assert_close, oracle, random_feeds, session

FULL = pytest.mark.full


def test_mnist(runtime, backend):
    path = shared_file("models/mnist.onnx")
    feeds = random_feeds(path)
    with runtime.load(path, backends=[backend]) as network:
        assert_close(network.run(feeds), oracle(path, feeds))


def portraits(height, width):
    """A picture with a small, a middling and a large face, as a batch of one, channels first."""
    from skimage import data, transform

    picture = np.zeros((height, width, 3))
    face = data.astronaut()[30:220, 130:320]
    for left, side in ((0, 30), (30, 80), (110, 210)):
        picture[:side, left : left + side] = transform.resize(face, (side, side))
    return np.ascontiguousarray(255 * picture.transpose(2, 0, 1)[None], np.float32)


@FULL
@pytest.mark.parametrize("name", ["ultraface", "yunet"])
def test_a_face_detector(runtime, backend, name):
    """On noise every score is near 0, where onnxruntime's sigmoid has few correct digits."""
    path = shared_file(f"models/{name}.onnx")
    image = portraits(320, 320) if name == "yunet" else (portraits(240, 320) - 127) / 128
    with runtime.load(path, backends=[backend]) as network:
        assert_close(network.run({"input": image}), oracle(path, {"input": image}))


def voiced(rate, samples):
    """A buzz with a gliding pitch that comes and goes, over a little noise."""
    time = np.arange(samples) / rate
    phase = 2 * np.pi * np.cumsum(130 + 30 * np.sin(5 * time)) / rate
    buzz = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 20))
    noise = np.random.default_rng(0).normal(0, 0.01, samples)
    return (0.2 * buzz * (np.sin(7 * time) > 0) + noise).astype(np.float32)


@pytest.mark.parametrize(("rate", "window"), [(16000, 576), pytest.param(8000, 288, marks=FULL)])
def test_silero_carries_its_state_through_a_hundred_steps(runtime, backend, rate, window):
    path = shared_file("models/silero_vad.onnx")
    peer = session(path)
    state = peer_state = np.zeros((2, 1, 128), np.float32)
    ours, theirs = [], []
    with runtime.load(path, backends=[backend]) as network:
        for chunk in voiced(rate, 100 * window).reshape(100, 1, window):
            feeds = {"input": chunk, "sr": np.array(rate)}
            results = network.run(feeds | {"state": state})
            speech, peer_state = peer.run(None, feeds | {"state": peer_state})
            state = results["stateN"]
            ours.append(results["output"])
            theirs.append(speech)
    assert np.ptp(theirs) > 0.1
    assert_close(np.array(ours), np.array(theirs))
    assert_close(state, peer_state)


@FULL
@pytest.mark.parametrize(
    "name", ["mobilenetv2", "minilm", "vit", "efficientnet", "densenet", "unet"]
)
def test_a_benchmark_model(runtime, backend, name):
    path, feeds = models.path(name), models.inputs(name)
    with runtime.load(path, backends=[backend]) as network:
        assert_close(network.run(feeds), oracle(path, feeds))


@FULL
def test_quantised_minilm(runtime, backend):
    """A last-bit difference moves a value to the next of 256 levels, and such steps add up.

    So the measure is the error that quantisation itself makes: ours must be no larger.
    """
    path, feeds = models.path("minilm-quantized"), models.inputs("minilm")
    (exact,) = oracle(models.path("minilm"), feeds).values()
    (theirs,) = oracle(path, feeds).values()
    with runtime.load(path, backends=[backend]) as network:
        (ours,) = network.run(feeds).values()
    loss = np.linalg.norm(theirs - exact)
    assert np.linalg.norm(ours - theirs) < loss
    assert np.linalg.norm(ours - exact) < 1.1 * loss
