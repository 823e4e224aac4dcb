"""Published models against LiteRT."""

from collections import Counter

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from benchmarks import tflite as published
from moorage.errors import UnsupportedError
from tests.support import require, shared_file
from tests.tflite_format.files import litert

full, hub = pytest.mark.full, pytest.mark.hub


def assert_agrees(runtime, path, backend, seeds=1):
    """Within 1e-4 of the largest output or one step, unless LiteRT's kernels are further apart."""
    require(backend in runtime.backends, f"the backend {backend}")
    content = path.read_bytes()
    with runtime.load(path, backends=[backend]) as network:
        for seed in range(seeds):
            feeds = published.random_feeds(Interpreter(model_content=content), seed)
            ours, theirs = network.run(feeds), litert(content, feeds, "xnnpack")
            assert [(k, v.dtype, v.shape) for k, v in ours.items()] == [
                (k, v.dtype, v.shape) for k, v in theirs.items()
            ]
            if (error := published.difference(ours, theirs)) >= 1e-4:
                own = published.difference(litert(content, feeds, "reference"), theirs)
                is_integer = next(iter(theirs.values())).dtype.kind != "f"
                assert error <= max(2 * own, is_integer / 127)


@pytest.mark.parametrize("name", published.PUBLIC_MODELS)
@pytest.mark.parametrize("backend", ["cpu", pytest.param("cl", marks=full)])
def test_a_public_model_agrees_with_litert(runtime, name, backend):
    assert_agrees(runtime, shared_file(f"tflite/{name}.tflite"), backend, seeds=3)


@full
@hub
@pytest.mark.parametrize("name", published.MEDIAPIPE_MODELS)
@pytest.mark.parametrize("backend", ["cpu", "cl"])
def test_a_model_of_mediapipe_agrees_with_litert(runtime, name, backend):
    assert_agrees(runtime, published.path(name), backend)


@full
@hub
def test_the_model_that_only_mediapipe_can_run_is_refused_by_name(runtime):
    with pytest.raises(UnsupportedError, match=r"Landmarks2TransformMatrix.*TransformLandmarks"):
        runtime.load(published.path("face_landmark_with_attention"))


@pytest.mark.parametrize(
    ("name", "at_the_ends"),
    [("kws_int8", 0), ("resnet8_float", 1), ("selfie_fp16", 1), ("blazeface_fp16", 5)],
)
def test_transposes_remain_only_at_the_input_and_the_heads(runtime, name, at_the_ends):
    nodes = runtime.survey(shared_file(f"tflite/{name}.tflite"), backends=["cpu"])
    assert Counter(node.op for node in nodes)["Transpose"] == at_the_ends


def test_a_quantised_model_tells_its_scales(runtime):
    path = shared_file("tflite/kws_int8.tflite")
    peer = Interpreter(str(path))
    with runtime.load(path, backends=["cpu"]) as network:
        ends = (*network.inputs.values(), *network.outputs.values())
        assert [(t.name, t.dtype, t.scale, t.zero_point) for t in ends] == [
            (each["name"], np.int8, *each["quantization"])
            for each in (*peer.get_input_details(), *peer.get_output_details())
        ]
