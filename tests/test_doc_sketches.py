"""The manual's `py` blocks, run against stand-ins for what they need."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import moorage
from moorage.graph import meaning
from moorage.graph.operators import normalisation
from tests.support import DIGITS, ROOT, shared_file
from tests.support.docs import blocks, run_sketch
from tests.support.models import assert_close, oracle, single


def test_no_sketch_is_left_without_a_test():
    counts = {page.name: len(blocks(page, "py")) for page in (ROOT / "docs").glob("*.md")}
    del counts["generating-code.md"], counts["memory-plugins.md"]  # plugins/test_examples.py
    tested = {
        "cameras.md": 1,
        "operators.md": 1,
        "tflite.md": 1,
        "zero-copy.md": 1,
    }  # the last, under the layer
    assert {name: count for name, count in counts.items() if count} == tested


def test_the_picamera2_sketch_binds_each_buffer_once(dma_bufs):
    ring = [dma_bufs.block(1280 * 720 * 3 // 2) for _ in range(2)]

    def request(block):
        buffers = {"stream": SimpleNamespace(planes=[block])}
        return nullcontext(SimpleNamespace(request=SimpleNamespace(buffers=buffers)))

    camera = mock.Mock(stream_map={"main": "stream"})
    camera.stream_configuration.return_value = {"stride": 1280}
    camera.captured_request.side_effect = [*map(request, ring * 3), EOFError]
    with moorage.Runtime(plugins=["cpu"]) as runtime, pytest.raises(EOFError):
        run_sketch("cameras.md", camera=camera, runtime=runtime, model=DIGITS)
    assert dma_bufs.syncs.count("begin r") == 6


def test_the_example_of_an_operator_agrees_with_onnxruntime(monkeypatch):
    defined = run_sketch("operators.md", **vars(normalisation))["lp_normalisation"]
    monkeypatch.setattr(meaning, "OPERATORS", {("", "LpNormalization"): defined})
    model, feeds = single("LpNormalization", np.arange(1, 13, dtype=np.float32).reshape(3, 4))
    with moorage.Runtime(plugins=["cpu"]) as runtime:
        assert_close(runtime.load(model, backends=["cpu"]).run(feeds), oracle(model, feeds))


def test_a_tflite_model_is_fed_by_its_scale(tmp_path, monkeypatch):
    (tmp_path / "keywords.tflite").symlink_to(shared_file("tflite/kws_int8.tflite"))
    monkeypatch.chdir(tmp_path)
    with moorage.Runtime() as runtime:
        names = run_sketch("tflite.md", np=np, runtime=runtime, spectrogram=np.ones((1, 49, 10, 1)))
    assert (names["scores"].astype(int) + 128).sum() == pytest.approx(256, abs=6)
