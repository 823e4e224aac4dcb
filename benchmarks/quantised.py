"""8-bit models on `cpu`, beside the faster of onnxruntime and OpenVINO, in one run.

    python -m benchmarks.quantised [--json] [--threads N] [--avx2] [WORK...]

WORK is a model and a form, such as resnet50-QDQ. The files come from onnxruntime's quantiser, with
weights over the whole range of int8, or of 7 bits if WORK ends in -7. `--avx2` holds Moorage and
OpenVINO to AVX2 without VNNI, and leaves out onnxruntime, which has no such switch. It needs the
extra `benchmarks`. The exit status is 1 if a figure is over its limit.
"""

import argparse
import json
import logging
import os
import sys
import tempfile
from pathlib import Path

import onnxruntime

import moorage
from benchmarks import models
from benchmarks.cpu import interleaved
from moorage._files import atomic_write

WORK = ("resnet50-QDQ", "mobilenetv2-QDQ", "minilm-dynamic")
ON_AVX2 = ("resnet50-QDQ", "mobilenetv2-QDQ", "resnet50-QDQ-7", "mobilenetv2-QDQ-7")
FORMS = ("QDQ", "QOperator", "dynamic")
TITLES = {"resnet50": "ResNet-50", "mobilenetv2": "MobileNetV2", "minilm": "MiniLM, 128 tokens"}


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


def with_onnxruntime(model, feeds, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return {"onnxruntime": lambda: session.run(None, feeds)}


def with_openvino(model, feeds, threads):
    sys.modules["openvino_telemetry"] = None  # It then sends nothing.
    import openvino

    core, settings = openvino.Core(), {"INFERENCE_NUM_THREADS": threads}
    try:
        graph = core.read_model(model)
        graph.reshape({name: feed.shape for name, feed in feeds.items()})
        compiled = core.compile_model(graph, "CPU", settings | {"PERFORMANCE_HINT": "LATENCY"})
    except Exception:  # It has many kinds, for the operators that it lacks.
        print(f"OpenVINO refuses {model.name}.", file=sys.stderr)
        return {}
    request = compiled.create_infer_request()
    return {"OpenVINO": lambda: request.infer(feeds)}


def measure(work, runtime, given):
    name, form, *narrow = work.split("-")
    model, feeds = path(work), models.inputs(name)
    peers = {} if given.avx2 else with_onnxruntime(model, feeds, given.threads)
    peers |= with_openvino(model, feeds, given.threads)
    shapes = {key: feed.shape for key, feed in feeds.items()}
    with runtime.load(model, backends=["cpu"], shapes=shapes, strict=True) as network:
        ours, *theirs = interleaved([lambda: network.run(feeds), *peers.values()], given.rounds)
        held = network.report().memory["cpu"].weight_bytes
    title = f"{TITLES.get(name, name)}, {form}" + ", weights of 7 bits" * bool(narrow)
    vnni = "vnni" in runtime.backends["cpu"].capabilities.extras["target"]
    seconds, peer = min(zip(theirs, peers, strict=True))
    yield row(title, "ms", 1e3 * ours, 1e3 * seconds, peer, 0.9 if vnni else 1.0)
    if not given.avx2:
        yield row(
            f"{title}: weights", "MiB", held / 2**20, model.stat().st_size / 2**20, "its file", 1.25
        )


def row(*fields):
    return dict(zip(("work", "unit", "moorage", "peer", "peer_name", "limit"), fields, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", nargs="*")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--avx2", action="store_true")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    if given.avx2:
        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
    options = {"cpu": {"threads": given.threads, "target": "avx2" if given.avx2 else "auto"}}
    with moorage.Runtime(options=options) as runtime:
        chosen = given.work or (ON_AVX2 if given.avx2 else WORK)
        rows = [each for work in chosen for each in measure(work, runtime, given)]
    for each in rows:
        line = "{work:<44}{moorage:8.2f}{peer:8.2f} {unit:<4}{0:5.2f}× {peer_name}, at most {limit}"
        print(line.format(each["moorage"] / each["peer"], **each), file=sys.stderr)
    if given.json:
        print(json.dumps(rows, indent=1))
    return any(each["moorage"] > each["limit"] * each["peer"] for each in rows)


if __name__ == "__main__":
    sys.exit(main())
