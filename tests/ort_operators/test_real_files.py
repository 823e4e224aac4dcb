"""Published models, after each of onnxruntime's tools, run on `cpu` alone and agree with it."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from benchmarks import models
from benchmarks.optimised import WORK, optimised
from benchmarks.quantised import quantise
from tests.support.models import assert_close, oracle, session

pytestmark = [pytest.mark.full, pytest.mark.hub]


def run(runtime, path, feeds):
    with runtime.load(path, backends=["cpu"], strict=True) as network:
        return network.run(feeds)


def exact(path):
    """The file, with onnxruntime told not to round the activations of MatMulNBits."""
    model = onnx.load(path, load_external_data=False)
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize(("name", "tool"), WORK)
def test_optimised(runtime, tmp_path, name, tool):
    path, feeds = optimised(name, tool, tmp_path), models.inputs(name, batch=2)
    if name == "minilm":
        feeds["attention_mask"][1, 70:] = 0
    assert_close(run(runtime, path, feeds), oracle(path, feeds))


def test_optimised_and_then_quantised(runtime, tmp_path):
    """One tie that is rounded the other way spreads through the later layers, in any runtime.

    So the two must be closer to each other than onnxruntime is to the model of floats, and as close
    to that as each other.
    """
    feeds, source = models.inputs("minilm"), optimised("minilm", "transformers", tmp_path)
    path = quantise(source, "dynamic", [], tmp_path / "quantised.onnx", reduce_range=True)
    (ours,), (theirs,) = run(runtime, path, feeds).values(), oracle(path, feeds).values()
    (floats,) = oracle(source, feeds).values()
    apart, our_loss, their_loss = map(
        np.linalg.norm, (ours - theirs, ours - floats, theirs - floats)
    )
    assert apart < their_loss
    assert our_loss < 1.15 * their_loss


@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
def test_weights_of_four_bits(runtime, tmp_path, form):
    from onnxruntime.quantization import QuantFormat, matmul_nbits_quantizer

    model = onnx.version_converter.convert_version(onnx.load(models.path("minilm")), 21)
    model.ir_version = 10
    tool = matmul_nbits_quantizer.MatMulNBitsQuantizer(
        model,
        block_size=32,
        quant_format=QuantFormat[form],
        op_types_to_quantize=("MatMul", "Gather") if form == "QOperator" else None,
    )
    tool.process()
    tool.model.save_model_to_file(str(path := tmp_path / "four.onnx"))
    feeds = models.inputs("minilm")
    assert_close(run(runtime, exact(path), feeds), oracle(path, feeds))


def test_smollm2_from_the_model_builder(runtime, tmp_path):
    flags = ["-o", tmp_path, "-p", "int4", "-e", "cpu", "--extra_options", "hf_token=false"]
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
    subprocess.run(
        [*builder, "-m", "HuggingFaceTB/SmolLM2-135M-Instruct", *flags], cwd=tmp_path, check=True
    )
    path = exact(tmp_path / "model.onnx")
    network, peer = runtime.load(path, backends=["cpu"], strict=True), session(path)
    cache = {name: np.zeros((1, 3, 0, 64), np.float32) for name in network.inputs if "past" in name}
    tokens = np.arange(100, 112)[None]
    for total in range(12, 24):
        feeds = cache | {"input_ids": tokens, "attention_mask": np.ones((1, total), np.int64)}
        outputs = network.run(feeds)
        assert_close(outputs, dict(zip(outputs, peer.run(list(outputs), feeds), strict=True)))
        cache = {name: outputs[name.replace("past_key_values", "present")] for name in cache}
        tokens = outputs["logits"][:, -1:].argmax(-1)
    assert network.report().delayed_runs <= 2
