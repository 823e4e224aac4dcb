"""Models fetched from Hugging Face by name agree with onnxruntime, as their shapes change."""

import warnings

import numpy as np
import pytest

from benchmarks import models
from tests.support.models import assert_close, oracle

pytestmark = [pytest.mark.full, pytest.mark.hub]


def export(module, call, example, dynamic_axes, path):
    """`call(module, *inputs)`, with the inputs named as in `example`."""
    import torch

    class Called(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.module = module

        def forward(self, *inputs):
            return call(self.module, *inputs)

    inputs = tuple(map(torch.from_numpy, example.values()))
    options = {"input_names": [*example], "dynamic_axes": dynamic_axes, "opset_version": 18}
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Called().eval(), inputs, path, dynamo=False, **options)
    return path


def agree(runtime, path, runs, backend="cpu"):
    with runtime.load(path, backends=[backend]) as network:
        for feeds in runs:
            assert_close(network.run(feeds), oracle(path, feeds))


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def tokens(*shape):
    return np.random.default_rng(0).integers(1, 100, shape)


def test_minilm_as_it_lies_in_the_hubs_cache(runtime, backend):
    from huggingface_hub import hf_hub_download

    def sentences(*shape):
        mask = np.arange(shape[1]) < shape[1] - np.arange(shape[0])[:, None]
        words = {"input_ids": tokens(*shape), "attention_mask": mask.astype(np.int64)}
        return words | {"token_type_ids": np.zeros(shape, np.int64)}

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    agree(runtime, path, [sentences(1, 9), sentences(3, 40)], backend)


def test_resnet50_with_its_trained_weights(runtime, backend):
    agree(runtime, models.path("resnet50"), [models.inputs("resnet50")], backend)


def test_dinov2_takes_images_of_any_size(runtime, tmp_path):
    from transformers import AutoModel

    module = AutoModel.from_pretrained("facebook/dinov2-small")
    runs = [{"image": noise(2, 3, 56, 84)}, {"image": noise(1, 3, 224, 224)}]
    path = tmp_path / "dinov2.onnx"
    export(module, lambda model, image: model(image)[0], runs[0], {"image": [0, 2, 3]}, path)
    agree(runtime, path, runs)


def test_distilgpt2_with_a_cache_that_starts_empty(runtime, tmp_path):
    from transformers import AutoModelForCausalLM, DynamicCache

    def step(model, new, mask, past):
        cache = DynamicCache()
        for layer in range(6):
            cache.update(past[layer, 0], past[layer, 1], layer)
        return model(input_ids=new, attention_mask=mask, past_key_values=cache).logits

    def feeds(new, old):
        mask = np.ones((1, new + old), np.int64)
        return {"new": tokens(1, new), "mask": mask, "past": noise(6, 2, 1, 12, old, 64)}

    module = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    axes = {"new": [1], "mask": [1], "past": [4]}
    path = export(module, step, feeds(3, 7), axes, tmp_path / "distilgpt2.onnx")
    agree(runtime, path, [feeds(5, 0), feeds(1, 5)])


def test_a_piper_voice_speaks_for_as_long_as_its_text_needs(runtime):
    """onnxruntime's own samples move by 2e-4 of the peak when its optimiser is turned on."""
    from huggingface_hub import hf_hub_download

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path = hf_hub_download("rhasspy/piper-voices", voice)
    without_noise = np.float32([0, 1, 0])
    with runtime.load(path, backends=["cpu"]) as network:
        for length in (17, 40):
            text = {"input": tokens(1, length), "input_lengths": np.array([length])}
            feeds = text | {"scales": without_noise}
            assert_close(network.run(feeds), oracle(path, feeds), 1e-3)
        assert network.report().delayed_runs == 1
