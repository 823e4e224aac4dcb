"""What the plugin refuses, what it costs, and decoders that are built from its operators."""

import re
import subprocess
import sys
from types import MappingProxyType, SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import moorage
from moorage.errors import MoorageError, UnsupportedError
from moorage.formats.load import load
from moorage.plugins import NumPyBackend
from moorage.testing import check_operators
from tests.ort_operators.cases import MAKERS, Draw, build
from tests.support import shared_file
from tests.support.models import Builder, assert_close, oracle, random_feeds, single

MS = {"domain": "com.microsoft"}


def one_node(op, **attributes):
    graph = Builder()
    x = graph.input("x", ("batch", 3, 8))
    return graph.model(y=graph.node(op, x, graph.weight(8, 24), **attributes))


def test_a_runtime_starts_without_the_definitions():
    script = "import sys, moorage; moorage.Runtime(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    own = {name for name in modules if name.startswith("moorage_ort_operators.")}
    assert own == {"moorage_ort_operators._plugin"}
    assert "onnx" not in modules


@pytest.mark.parametrize(
    ("op", "attributes", "message"),
    [
        ("Conv", {"domain": "com.microsoft.nchwc"}, "com.microsoft.nchwc.*ORT_ENABLE_EXTENDED"),
        ("Attention", MS | {"num_heads": 2, "do_rotary": 1}, "do_rotary=1 is not supported. Load"),
        ("FusedMatMul", MS | {"novelty": 1}, "unexpected attribute 'novelty'"),
        ("Attention", MS | {"num_heads": 5}, "Attention node .* is not valid: .* 5 heads"),
    ],
)
def test_a_refusal_names_its_cause(runtime, op, attributes, message):
    with pytest.raises(MoorageError, match=message):
        runtime.load(one_node(op, **attributes))


def test_the_refusal_says_that_the_plugin_is_blocked():
    refusal = pytest.raises(UnsupportedError, match=r"FusedMatMul.*'ort_operators' is blocked")
    with moorage.Runtime(plugins=["cpu"]) as runtime, refusal:
        runtime.load(one_node("FusedMatMul", **MS))


def test_its_own_cases_pass():
    verdict = check_operators("ort_operators", backends=["reference"])
    assert verdict.passed, str(verdict)
    assert sum(result.state == "passed" for result in verdict.results) == 6


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning")
def test_a_damaged_node_runs_or_is_refused(runtime, name):
    """The file is at fault, so the error must not blame the plugin."""
    for seed in range(6):
        (model, feeds, _), draw = build(name, seed), Draw(seed)
        node = model.graph.node[0]
        numbers = [each for each in node.attribute if each.type == onnx.AttributeProto.INT]
        if numbers and draw.flag():
            draw.one(*numbers).i = draw.one(-9, 0, 7, 2**40)
        else:
            node.input[draw.int(0, len(node.input) - 1)] = draw.one("", *node.input)
        try:
            runtime.load(model, backends=["reference"]).run(feeds)
        except MoorageError as error:
            assert not isinstance(error, moorage.errors.PluginError), f"seed {seed}: {error}"


def test_a_graph_of_two_opsets_is_written_in_one(runtime):
    graph = Builder(11)
    x = graph.Softmax(graph.Unsqueeze(graph.input("x", (2, 3, 4)), axes=[0]), axis=2)
    model = graph.model(y=graph.ReduceSum(graph.Gelu(graph.Relu(x), **MS), axes=[1]))
    written = load(model, extensions=runtime._extensions(["cpu"])).to_onnx()
    assert "com.microsoft" not in {node.domain for node in written.graph.node}
    assert_close(oracle(written, random_feeds(model)), oracle(model, random_feeds(model)))


def decoder():
    """One layer, wired as onnxruntime-genai's builder does it."""
    graph, draw = Builder(21), Draw(0)
    x, mask = graph.input("x", (1, "new", 64)), graph.input("mask", (1, "total"), np.int64)
    past = [graph.input(name, (1, 2, "old", "head")) for name in ("key", "value")]
    last = graph.Cast(graph.Sub(graph.ReduceSum(mask, [1], keepdims=0), [1]), to=6)
    total = graph.Cast(graph.Gather(graph.Shape(mask), 1), to=6)
    weights = draw.levels(np.uint8, 128, 2, 16), draw.scale(128, 2)
    normed = graph.SimplifiedLayerNormalization(x, graph.weight(64))
    packed = graph.MatMulNBits(normed, *weights, K=64, N=128, block_size=32, bits=4, **MS)
    angles = draw.floats(64, 8)
    inputs = packed, None, None, *past, last, total, np.cos(angles), np.sin(angles)
    settings = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1}
    y, key, value = graph.GroupQueryAttention(*inputs, outputs=3, **settings, **MS)
    y = graph.SkipSimplifiedLayerNormalization(x, y, graph.weight(64), **MS)
    return graph.model(y=y, new_key=key, new_value=value)


@pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("cl", marks=pytest.mark.full)], indirect=True
)
def test_a_growing_cache_needs_no_new_variant(runtime, backend):
    model, draw, delays = decoder(), Draw(1), []
    network = runtime.load(model, backends=[backend], strict=True)
    cache = dict.fromkeys(("key", "value"), np.zeros((1, 2, 0, 16), np.float32))
    for new in (5, *[1] * 30, 3, 7):
        mask = np.ones((1, cache["key"].shape[2] + new), np.int64)
        feeds = cache | {"x": draw.floats(1, new, 64), "mask": mask}
        outputs = network.run(feeds)
        assert_close(outputs, oracle(model, feeds))
        cache = {name: outputs[f"new_{name}"] for name in cache}
        delays.append(network.report().delayed_runs)
    assert delays[30] == delays[1] <= 2
    assert any(
        "Softmax" in step.label and "MatMul" in step.label for step in network.profile(feeds).steps
    )


@pytest.mark.full
def test_openseeface(runtime, backend):
    path = shared_file("models/openseeface_fused.onnx")
    feeds = random_feeds(path)
    assert_close(runtime.load(path, backends=[backend]).run(feeds), oracle(path, feeds))


def test_a_backend_gets_the_cache_whole_and_sized():
    shapes = []

    def attention(*inputs, out, **attributes):
        shapes.append([array.shape for array in out])

    class Whole(NumPyBackend):
        id, dtypes = "whole", ("float32", "int32")
        operators = MappingProxyType({"com.microsoft.GroupQueryAttention": attention})

    with moorage.Runtime() as own:
        own.register(SimpleNamespace(moorage_backends=moorage.hookimpl(lambda: [Whole()])), "whole")
        network = own.load(decoder(), backends=["whole", "cpu"])
        network.run(random_feeds(decoder(), new=2, old=3, total=5, head=16))
    assert shapes == [[(1, 2, 64), (1, 2, 5, 16), (1, 2, 5, 16)]]


@pytest.mark.parametrize(
    "name", [name for name in MAKERS if not re.search("^Q[A-Z]|uantize[LM]", name)]
)
@pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning")
def test_float16_is_close_to_float32(runtime, name):
    for seed in range(3):
        model, feeds, _ = build(name, seed)
        expected = oracle(model, feeds)
        for tensor in model.graph.initializer:
            tensor.CopyFrom(
                numpy_helper.from_array(halved(numpy_helper.to_array(tensor)), tensor.name)
            )
        for kind in (value.type.tensor_type for value in model.graph.input):
            kind.elem_type = (
                TensorProto.FLOAT16 if kind.elem_type == TensorProto.FLOAT else kind.elem_type
            )
        outputs = runtime.load(model, backends=["reference"]).run(
            {k: halved(x) for k, x in feeds.items()}
        )
        assert_close(
            {k: halved(y) for k, y in outputs.items()},
            {k: halved(y) for k, y in expected.items()},
            2e-2,
        )
        assert next(iter(outputs.values())).dtype != np.float32


def halved(array):
    return array.astype(np.float16) if array.dtype == np.float32 else array


@pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning")
def test_a_padded_prompt_with_normalised_heads(runtime):
    """onnxruntime's processor lacks the norms, so it gets queries and keys that have had them."""
    draw = Draw(0)
    (query, key, value), gains = draw.floats(3, 2, 5, 16), draw.floats(2, 16)
    rest = [value, None, None, np.int32([4, 2]), np.array(5, np.int32)]
    settings = {"num_heads": 1, "kv_num_heads": 1, "outputs": 3, **MS}
    normed = [
        x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6) * gain
        for x, gain in zip((query, key), gains, strict=True)
    ]
    expected = oracle(*single("GroupQueryAttention", *normed, *rest, **settings))
    model, feeds = single("GroupQueryAttention", query, key, *rest, *[None] * 7, *gains, **settings)
    assert_close(runtime.load(model, backends=["reference"]).run(feeds), expected)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_in_an_opset_before_its_own(runtime, backend, approximate):
    def model(opset):
        graph = Builder(opset)
        return graph.model(y=graph.Gelu(graph.input("x", (3, 8)), approximate=approximate))

    feeds = random_feeds(model(20))
    assert_close(runtime.load(model(14), backends=[backend]).run(feeds), oracle(model(20), feeds))
