"""8-bit models on `cpu`, beside the faster of onnxruntime and OpenVINO, in one run.

    python -m benchmarks.quantised [--json] [--threads N] [--target NAME] [WORK...]

WORK is a model and a form, such as resnet50-QDQ. The files come from onnxruntime's quantiser, with
weights over the whole range of int8, or of 7 bits if WORK ends in -7.
The exit status is 1 if a figure is over its limit.
"""

import argparse
import json
import logging
import math
import sys
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import onnxruntime

import moorage
from benchmarks import models
from benchmarks.cpu import interleaved
from moorage._files import atomic_write

WORK = ("resnet50-QDQ", "mobilenetv2-QDQ", "minilm-dynamic")
FORMS = ("QDQ", "QOperator", "dynamic")
TIME_LIMITS = {True: 0.9, False: 1.0}
"""With VNNI, and without."""
WEIGHTS_LIMIT = 1.25


@dataclass(frozen=True)
class Result:
    work: str
    target: str
    moorage: float
    """In milliseconds, as are the peers."""
    onnxruntime: float
    openvino: float = math.inf
    weights: float = field(kw_only=True)
    """The bytes that Moorage holds, over the file's."""

    @property
    def ratio(self):
        return self.moorage / min(self.onnxruntime, self.openvino)

    @property
    def missed(self):
        return self.ratio > TIME_LIMITS["vnni" in self.target] or self.weights > WEIGHTS_LIMIT

    def __str__(self):
        times = f"{self.moorage:8.2f}{self.onnxruntime:8.2f}{self.openvino:8.2f} ms"
        line = f"{self.work:<22}{times} {self.ratio:5.2f}×, weights {self.weights:.2f}× the file"
        return line + "  MISSED" * self.missed


def quantise(source, form, batches, target, **settings):
    """Write `source` in one of `FORMS`. Static forms are calibrated on these feeds."""
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        waiting = iter(batches)

        def get_next(self):
            return next(self.waiting, None)

    settings["extra_options"] = {"DefaultTensorType": 1}
    if form == "dynamic":
        quantization.quantize_dynamic(source, target, **settings)
    else:
        settings.setdefault("activation_type", quantization.QuantType.QUInt8)
        kind = quantization.QuantFormat[form]
        quantization.quantize_static(source, target, Calibration(), kind, **settings)
    return target


def path(work):
    """The model's file. Activations are unsigned, as onnxruntime is quickest with those on x86."""
    from onnxruntime.quantization import quant_pre_process

    name, form, *narrow = work.split("-")
    target = models.CACHE / f"{work}.onnx"
    if not target.exists():
        source, images = models.path(name), name in models.IMAGE_SIDES
        with tempfile.TemporaryDirectory() as folder, atomic_write(target) as file:
            if images:
                quant_pre_process(source, source := Path(folder, "a"), skip_symbolic_shape=True)
            feeds = [models.inputs(name, batch=2)]
            settings = {"per_channel": images, "reduce_range": bool(narrow)}
            made = quantise(source, form, feeds, Path(folder, "b.onnx"), **settings)
            file.write(made.read_bytes())
    return target


def peers(model, feeds, threads):
    sys.modules["openvino_telemetry"] = None  # It then sends nothing.
    import openvino

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    yield lambda: session.run(None, feeds)
    core, settings = openvino.Core(), {"INFERENCE_NUM_THREADS": threads}
    try:
        graph = core.read_model(model)
        graph.reshape({name: feed.shape for name, feed in feeds.items()})
        compiled = core.compile_model(graph, "CPU", settings | {"PERFORMANCE_HINT": "LATENCY"})
    except Exception:  # It has many kinds, for the operators that it lacks.
        print(f"OpenVINO refuses {model.name}.", file=sys.stderr)
        return
    request = compiled.create_infer_request()
    yield lambda: request.infer(feeds)


def latency(work, runtime, threads, rounds):
    model, feeds = path(work), models.inputs(work.split("-")[0])
    shapes = {name: np.shape(feed) for name, feed in feeds.items()}
    with runtime.load(model, backends=["cpu"], shapes=shapes, strict=True) as network:
        times = interleaved([lambda: network.run(feeds), *peers(model, feeds, threads)], rounds)
        weights = network.report().memory["cpu"].weight_bytes / model.stat().st_size
    target = runtime.backends["cpu"].capabilities.extras["target"]
    return Result(work, target, *(1e3 * time for time in times), weights=weights)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", nargs="*", default=WORK)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--target", default="auto")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    results, options = [], {"cpu": {"threads": arguments.threads, "target": arguments.target}}
    with moorage.Runtime(options=options) as runtime:
        for work in arguments.work:
            results.append(latency(work, runtime, arguments.threads, arguments.rounds))
            print(results[-1], file=sys.stderr if arguments.json else sys.stdout, flush=True)
    if arguments.json:
        print(
            json.dumps([asdict(result) | {"ratio": result.ratio} for result in results], indent=1)
        )
    return any(result.missed for result in results)


if __name__ == "__main__":
    sys.exit(main())
