"""Files that onnxruntime's optimisers wrote, beside their originals, on `cpu`.

    python -m benchmarks.optimised [--threads N] [--pairs N]

The two networks run in turn, and each figure is the median of the pairs' ratios. The exit status is
1 if one is over the limit.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import onnxruntime

import moorage
from benchmarks import models

LIMIT = 1.05
WORK = (("resnet50", "extended"), ("minilm", "extended"), ("minilm", "transformers"))


def optimised(name: str, tool: str, folder: Path) -> Path:
    """A model of `benchmarks.models`, after the "extended" or the "transformers" optimiser."""
    source, target = str(models.path(name)), folder / f"{name}-{tool}.onnx"
    if tool == "transformers":
        from onnxruntime.transformers.optimizer import optimize_model

        optimize_model(source, "bert").save_model_to_file(str(target))
    else:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(target)
        onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return target


def paired_ratios(ours, original, feeds, pairs: int) -> list[float]:
    """Each network goes first in every other pair."""

    def seconds(network) -> float:
        start = time.perf_counter()
        network.run(feeds)
        return time.perf_counter() - start

    for network in (ours, original) * 3:
        seconds(network)
    ratios = []
    for pair in range(pairs):
        times = {each: seconds(each) for each in (ours, original)[:: 1 if pair % 2 else -1]}
        ratios.append(times[ours] / times[original])
    return ratios


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--pairs", type=int, default=100)
    given, worst = parser.parse_args(), 0.0
    runtime = moorage.Runtime(options={"cpu": {"threads": given.threads}})
    with runtime, tempfile.TemporaryDirectory() as folder:
        for name, tool in WORK:
            paths = optimised(name, tool, Path(folder)), models.path(name)
            networks = [runtime.load(path, backends=["cpu"]) for path in paths]
            ratios = paired_ratios(*networks, models.inputs(name), given.pairs)
            low, ratio, high = statistics.quantiles(ratios)
            print(
                f"{name:9} {tool:13} {ratio:.3f}  (quartiles {low:.2f} and {high:.2f})", flush=True
            )
            worst = max(worst, ratio)
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
