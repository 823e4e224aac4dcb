"""The benchmark models, exported or downloaded on first use into `.cache/models/`.

`python -m benchmarks.models [NAME...]` prepares them and prints their paths.

Image models map float32 `input` [batch, 3, side, side] to `output`. Only `resnet50` and the two
MiniLMs have trained weights, and need the network once; the others are seeded and work offline.
"""

import shutil
import sys
import warnings
from pathlib import Path

import numpy as np

from moorage._files import atomic_write
from moorage.errors import unknown

CACHE = Path(__file__).resolve().parents[1] / ".cache" / "models"
IMAGE_SIDES = {
    "resnet50": 224,
    "resnet50-random": 224,
    "resnet18": 224,
    "mobilenetv2": 224,
    "vit": 224,
    "efficientnet": 224,
    "densenet": 224,
    "unet": 256,
}
MINILM_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MINILM_FILES = {"minilm": "onnx/model.onnx", "minilm-quantized": "onnx/model_quantized.onnx"}
NAMES = (*IMAGE_SIDES, *MINILM_FILES)
TOKENS = 128


def path(name: str) -> Path:
    """The model's ONNX file."""
    _check(name)
    target = CACHE / f"{name}.onnx"
    if not target.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with atomic_write(target) as file:
            (_download if name in MINILM_FILES else _export)(name, file)
    return target


def inputs(name: str, batch: int = 1) -> dict[str, np.ndarray]:
    """Seeded feeds for the model."""
    _check(name)
    random = np.random.default_rng(0)
    if name in IMAGE_SIDES:
        side = IMAGE_SIDES[name]
        return {"input": random.standard_normal((batch, 3, side, side), dtype=np.float32)}
    tokens = random.integers(1000, 30000, (batch, TOKENS), dtype=np.int64)
    return {
        "input_ids": tokens,
        "attention_mask": np.ones_like(tokens),
        "token_type_ids": np.zeros_like(tokens),
    }


def module(name: str):
    """The same model as a torch module in eval mode: the feeds in order in, one tensor out."""
    from benchmarks.architectures import BUILDERS, build

    if name not in BUILDERS:
        raise unknown("torch model", name, BUILDERS)
    return build(name)


def _check(name):
    if name not in NAMES:
        raise unknown("benchmark model", name, NAMES)


def _download(name, file):
    from huggingface_hub import hf_hub_download

    with Path(hf_hub_download(MINILM_REPOSITORY, MINILM_FILES[name])).open("rb") as source:
        shutil.copyfileobj(source, file)


def _export(name, file):
    import torch

    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module(name),
            (torch.from_numpy(inputs(name)["input"]),),
            file,
            input_names=["input"],
            output_names=["output"],
            dynamic_axes={"input": {0: "batch"}, "output": {0: "batch"}},
            opset_version=17,
            dynamo=False,
        )


if __name__ == "__main__":
    for wanted in sys.argv[1:] or NAMES:
        print(path(wanted), flush=True)
