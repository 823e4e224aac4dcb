"""SmolLM2-135M-Instruct as onnxruntime-genai's model builder writes it, which is how small language
models are published: a folder with `model.onnx`, its weights, and `genai_config.json`.

`python -m benchmarks.builder [PRECISION...]` makes the folders in `.cache/models/`, once.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.models import CACHE

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRECISIONS = ("int4", "fp32")


def smollm2(precision: str) -> Path:
    """The `model.onnx` of one of `PRECISIONS`. Its folder is what onnxruntime-genai loads."""
    target = CACHE / f"smollm2-{precision}"
    if not target.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            made = Path(scratch, "model")
            flags = ["-o", made, "-p", precision, "-e", "cpu", "--extra_options", "hf_token=false"]
            builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
            command = [*builder, "-m", REPOSITORY, *flags]
            subprocess.run(command, cwd=scratch, stdout=sys.stderr, check=True)
            made.rename(target)
    return target / "model.onnx"


if __name__ == "__main__":
    for wanted in sys.argv[1:] or PRECISIONS:
        print(smollm2(wanted), flush=True)
