"""Kokoro-82M, whose vocoder has an STFT of two axes, an atan2 at the origin and long sums."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import moorage
from tests.support import require
from tests.support.models import oracle

REPOSITORY = "onnx-community/Kokoro-82M-v1.0-ONNX"
PHASES = "/decoder/decoder/generator/Where_1_output_0"


def spectrogram(audio):
    frames = np.lib.stride_tricks.sliding_window_view(audio.ravel(), 1024)[::256]
    return np.abs(np.fft.rfft(frames * np.hanning(1024)))


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning")
@pytest.mark.parametrize("backend", ["cpu", "cl"])
def test_kokoro_sounds_as_it_does_in_onnxruntime(backend):
    """The model reads the phases of bins that hold only rounding noise, so no two runtimes give
    the same samples, least of all in a made-up voice. Given the same phases, they agree closely.
    """
    from huggingface_hub import hf_hub_download

    model = onnx.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    tokenizer = json.loads(Path(hf_hub_download(REPOSITORY, "tokenizer.json")).read_bytes())
    phonemes = "h\u0259l\u02c8O w\u02c8\u025c\u0279ld."  # Hello world.
    feeds = {
        "input_ids": np.array([[0, *map(tokenizer["model"]["vocab"].get, phonemes), 0]]),
        "style": np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.ones(1, np.float32),
    }
    model.graph.output.add(name=PHASES)
    expected = oracle(model, feeds)
    theirs = spectrogram(expected["waveform"])

    def spoken(feeds):
        with moorage.Runtime() as runtime:
            require(backend in runtime.backends, "an OpenCL driver")
            audio = runtime.load(model, backends=[backend, "reference"]).run(feeds)["waveform"]
        assert audio.shape == expected["waveform"].shape
        assert np.isfinite(audio).all()
        return spectrogram(audio)

    levels = [np.log(each + 1e-5).ravel() for each in (spoken(feeds), theirs)]
    assert np.corrcoef(levels)[0, 1] > 0.97

    for node in model.graph.node:
        node.input[:] = ["phases" if name == PHASES else name for name in node.input]
    model.graph.input.append(onnx.helper.make_tensor_value_info("phases", 1, [1, 11, "frames"]))
    ours = spoken(feeds | {"phases": expected[PHASES]})
    assert np.linalg.norm(ours - theirs) < 0.01 * np.linalg.norm(theirs)
