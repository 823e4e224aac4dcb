"""SmolLM2-135M-Instruct, exported in float32 with its key-value cache as inputs and outputs.

The names are those of Hugging Face's own exports: `input_ids`, `attention_mask`, `position_ids`
and `past_key_values.N.key` in, `logits` and `present.N.key` out, and likewise for `value`.
"""

import warnings

import torch
from transformers import AutoModelForCausalLM, DynamicCache

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


class FlatCache(torch.nn.Module):
    """A causal language model whose cache comes and goes as a key and a value for each layer."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, *past):
        cache = DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        logits = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=cache,
            use_cache=True,
        ).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def export(file):
    model = AutoModelForCausalLM.from_pretrained(
        REPOSITORY, dtype=torch.float32, attn_implementation="eager"
    )
    config = model.config
    parts = [f"{n}.{kind}" for n in range(config.num_hidden_layers) for kind in ("key", "value")]
    new = {0: "batch_size", 1: "sequence_length"}
    inputs = {
        "input_ids": new,
        "attention_mask": {0: "batch_size", 1: "total_sequence_length"},
        "position_ids": new,
    } | {f"past_key_values.{part}": {0: "batch_size", 2: "past_sequence_length"} for part in parts}
    outputs = {"logits": new} | {
        f"present.{part}": {0: "batch_size", 2: "total_sequence_length"} for part in parts
    }
    # No two sizes are equal, and none is 1, so that the trace takes no shortcut for them.
    batch, length, past = 2, 4, 5
    example = (
        torch.ones((batch, length), dtype=torch.int64),
        torch.ones((batch, past + length), dtype=torch.int64),
        torch.arange(past, past + length).repeat(batch, 1),
        *(torch.zeros(batch, config.num_key_value_heads, past, config.head_dim) for _ in parts),
    )
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            FlatCache(model).eval(),
            example,
            file,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes=inputs | outputs,
            opset_version=17,
            dynamo=False,
        )
