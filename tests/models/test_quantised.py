"""What onnxruntime's quantiser writes, in each of its forms, on each kind of backend."""

import numpy as np
import onnx
import pytest

import moorage
from benchmarks import models
from benchmarks.quantised import FORMS, quantise
from moorage.memory import Track
from moorage_cpu import HostAllocator
from tests.release.v0_1_0 import generator
from tests.support import ROOT
from tests.support.models import Builder, oracle, random_feeds


def residual_network():
    g = Builder()
    x = g.Relu(g.Conv(g.input("x", ("n", 3, "h", "w")), g.weight(16, 3, 3, 3), pads=[1] * 4))
    y = g.Relu(g.Conv(x, g.weight(16, 1, 3, 3), g.weight(16), group=16, pads=[1] * 4))
    x = g.MaxPool(g.Add(x, g.Conv(y, g.weight(16, 16, 1, 1), g.weight(16))), kernel_shape=[2, 2])
    x = g.Flatten(g.GlobalAveragePool(x))
    return g.model(y=g.Gemm(x, g.weight(10, 16), g.weight(10), transB=1))


@pytest.fixture(scope="module", params=FORMS)
def small(request, tmp_path_factory):
    """Weights have 7 bits, so that onnxruntime is exact on every processor."""
    folder, model = tmp_path_factory.mktemp("quantised"), residual_network()
    onnx.save(onnx.shape_inference.infer_shapes(model), folder / "floats.onnx")
    batches = [random_feeds(model, n=4, h=6, w=6)]
    files = folder / "floats.onnx", request.param, batches, folder / "levels.onnx"
    return quantise(*files, reduce_range=True, per_channel=request.param != "dynamic")


def check(network, path, *shapes):
    for n, h, w in shapes:
        feeds = random_feeds(path, n=n, h=h, w=w)
        expected = oracle(path, feeds)["y"]
        step = np.ptp(expected) / 100
        np.testing.assert_allclose(network.run(feeds)["y"], expected, atol=step)


@pytest.mark.parametrize("name", ["cpu", "cl", "generator"])
@pytest.mark.full_on_cl
def test_every_generator_runs_it_right(small, name):
    with moorage.Runtime(plugins=["cpu", "cl", "ort_operators"]) as runtime:
        runtime.register(generator.Plugin(), "generator")
        check(runtime.load(small, backends=[name], strict=True), small, (2, 5, 4))


def test_one_variant_serves_every_shape_and_survives_a_swap(small):
    with moorage.Runtime(plugins=["cpu", "ort_operators"]) as runtime:
        network = runtime.load(small, backends=["cpu"])
        check(network, small, (2, 9, 8), (1, 2, 2), (3, 40, 31))
        runtime.set_allocator("cpu", tracked := Track(HostAllocator()))
        check(network, small, (1, 17, 150), (5, 3, 7))
        assert network.report().delayed_runs == 1
        assert tracked.stats.live_bytes >= network.report().memory["cpu"].weight_bytes


def test_its_plan_is_at_the_bound(small):
    with moorage.Runtime(plugins=["cpu", "ort_operators"]) as runtime:
        network = runtime.load(small, backends=["cpu"], shapes={"x": (1, 3, 64, 64)})
        (arena,) = network.report().arenas
        assert arena.plan.size == arena.plan.lower_bound


def photographs():
    """Two crops of each of six pictures, as ImageNet's models take them."""
    from skimage import data, transform

    names = ("astronaut", "chelsea", "coffee", "hubble_deep_field", "retina", "rocket")
    pictures = [transform.resize(getattr(data, name)(), (256, 256)) for name in names]
    crops = np.stack([each[at : at + 224, at : at + 224] for at in (0, 32) for each in pictures])
    normal = (crops - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return {"input": np.ascontiguousarray(normal.transpose(0, 3, 1, 2), np.float32)}


def passages():
    """Twelve runs of 64 tokens from the licence."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.enable_truncation(64)
    words = (ROOT / "LICENSE").read_text().split()
    texts = [" ".join(words[at : at + 100]) for at in range(0, 1200, 100)]
    tokens = np.int64([tokenizer.encode(text).ids[:64] for text in texts])
    return models.sentences(*tokens.shape) | {"input_ids": tokens}


@pytest.mark.full
@pytest.mark.hub
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("name", "inputs"), [("resnet50", photographs), ("minilm", passages)])
def test_it_loses_no_more_than_onnxruntime_on_real_inputs(tmp_path, name, inputs, form):
    """One tie that is rounded the other way spreads through the later layers, in any runtime.

    So the measure is the distance from the model of floats. Half of the inputs calibrate.
    """
    import onnxruntime

    feeds, source = inputs(), models.path(name)
    half = {key: feed[:6] for key, feed in feeds.items()}
    settings = {"per_channel": name == "resnet50" and form != "dynamic"}
    if name == "minilm":  # Its attention mask has no useful range in 8 bits.
        settings["op_types_to_quantize"] = ["MatMul"]
    path = quantise(source, form, [half], tmp_path / "levels.onnx", **settings)
    with moorage.Runtime(plugins=["cpu", "ort_operators"]) as runtime:
        (ours,) = runtime.load(path, backends=["cpu"], strict=True).run(feeds).values()
    (theirs,) = onnxruntime.InferenceSession(path).run(None, feeds)
    (floats,) = oracle(source, feeds).values()
    our_loss, their_loss = (
        np.linalg.norm(y - floats) / np.linalg.norm(floats) for y in (ours, theirs)
    )
    print(f"{name} {form}: Moorage loses {our_loss:.4f}, and onnxruntime {their_loss:.4f}")
    assert our_loss < 1.05 * their_loss
