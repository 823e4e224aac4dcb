"""Backend `cl` beside PyTorch on one NVIDIA GPU, in strict float32, and checked by onnxruntime.

    python -m benchmarks.gpu [--json] [--only NAME...] [--tuning LEVEL]
    python -m benchmarks.gpu --shapes [--json] [--detection FILE] [--count N] [--device NAME]

The second form measures only what `benchmarks.gpu_shapes` describes, and runs on any OpenCL device.
On a machine with no network, bring it the file of `python -m benchmarks.models ppocr-detection`.

The first needs no network: the large models are exported here, with seeded random weights. Each
time is the median wall time of one run, from the call until the device is done, with inputs and
outputs on the device. The sides take turns, so that a change of clocks reaches all of them.
"""

import argparse
import functools
import json
import statistics
import sys
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import moorage
from benchmarks import cases, gpu_shapes, models
from moorage._files import atomic_write

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data" / "models"
TOLERANCE = 1e-4
TURNS, RUNS, BURST = 5, 20, 8


@dataclass(frozen=True)
class Case:
    model: str
    batch: int = 1
    target: float | None = None
    """The most that Moorage may take, as a share of PyTorch's eager time."""
    winograd: bool = True

    @property
    def name(self):
        return f"{self.model}/{self.batch}" + ("" if self.winograd else ", no Winograd")


CASES = (
    Case("resnet50-random", 1, 0.6),
    Case("resnet50-random", 32, 1.5),
    Case("resnet50-random", 32, winograd=False),
    Case("minilm", 1, 0.6),
    Case("mobilenetv2"),
    Case("vit"),
    Case("efficientnet"),
    Case("densenet"),
    Case("unet"),
)
RANDOM = np.random.default_rng(0)
SMALL_MODELS = {
    "mnist": {"Input3": RANDOM.random((1, 1, 28, 28), np.float32)},
    "ultraface": {"input": RANDOM.standard_normal((1, 3, 240, 320), np.float32)},
    "yunet": {"input": 255 * RANDOM.random((1, 3, 320, 320), np.float32)},
    "silero_vad": {
        "input": np.sin(np.arange(576, dtype=np.float32) / 5)[np.newaxis],
        "state": np.zeros((2, 1, 128), np.float32),
        "sr": np.array(16000),
    },
}


class MiniLM(torch.nn.Module):
    """The architecture of all-MiniLM-L6-v2, as transformers runs it."""

    def __init__(self):
        from transformers import BertConfig, BertModel

        super().__init__()
        torch.manual_seed(0)
        config = BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
        self.model = BertModel(config, add_pooling_layer=False)

    def forward(self, input_ids, attention_mask, token_type_ids):
        return self.model(input_ids, attention_mask, token_type_ids)[0]


@functools.cache
def module(name):
    return MiniLM().eval() if name == "minilm" else models.module(name)


def random_minilm():
    path, feeds = models.CACHE / "minilm-random.onnx", models.inputs("minilm")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file, torch.no_grad(), warnings.catch_warnings(action="ignore"):
            example = tuple(map(torch.from_numpy, feeds.values()))
            names = {"input_names": list(feeds), "output_names": ["output"]}
            torch.onnx.export(MiniLM().eval(), example, file, dynamo=False, **names)
    return path


def oracle(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def error(outputs, session, feeds):
    """The largest difference from onnxruntime, as a share of the largest output."""
    names = [output.name for output in session.get_outputs()]
    pairs = zip(names, session.run(names, feeds), strict=True)
    shares = [np.abs(outputs[name] - wanted).max() / np.abs(wanted).max() for name, wanted in pairs]
    return float(np.max(shares))


def on_device(runtime, array):
    handle = runtime.allocate_tensor("cl", array.shape, array.dtype)
    with handle.map("w") as mapped:
        mapped[...] = array
    return handle


def torch_runs(model, feeds):
    """Eager, and as a CUDA graph where the model can be captured."""
    model, tensors = model.cuda(), [torch.from_numpy(array).cuda() for array in feeds.values()]

    def waited(work):
        return lambda: (work(), torch.cuda.synchronize())

    runs = {"torch_eager": waited(lambda: model(*tensors))}
    runs["torch_eager"]()
    if tensors[0].is_floating_point():  # transformers looks at the attention mask on the host
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            model(*tensors)
        runs["torch_graph"] = waited(graph.replay)
    return runs


def milliseconds(runs, turns=TURNS):
    times = {name: [] for name in runs}
    for _ in range(turns):
        for name, run in runs.items():
            for count in range(RUNS + 3):
                start = time.perf_counter()
                run()
                if count >= 3:
                    times[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(seconds) for name, seconds in times.items()}


def overlapped(network, feeds):
    """The milliseconds for each run, when one arena uploads while the other computes."""

    def burst():
        for future in [network.submit(feeds) for _ in range(BURST)]:
            future.result()

    return milliseconds({"burst": burst}, turns=1)["burst"] / BURST


def measure(runtime, case, path):
    feeds = models.inputs(case.model, case.batch)
    shapes = {name: array.shape for name, array in feeds.items()}
    options = {"cl": {"winograd": case.winograd}}
    network = runtime.load(path, backends=["cl"], shapes=shapes, options=options, concurrency=2)
    outputs = network.run(feeds)
    inputs = {name: on_device(runtime, array) for name, array in feeds.items()}
    results = {name: on_device(runtime, array) for name, array in outputs.items()}
    binding = network.bind(inputs, results, copy=False)
    runs = {"moorage": binding.run, "moorage_from_host": lambda: network.run(feeds)}
    times = milliseconds(runs | torch_runs(module(case.model), feeds))
    times["moorage_from_host_overlapped"] = overlapped(network, feeds)
    network.unload()
    return {
        "name": case.name,
        "file": path.name,
        "error": error(outputs, oracle(path), feeds),
        "milliseconds": times,
        "ratio": times["moorage"] / times["torch_eager"],
        "target": case.target,
    }


def check(runtime, path, feeds):
    network = runtime.load(path, backends=["cl"])
    outputs = network.run(feeds)
    network.unload()
    return {"name": path.stem, "file": path.name, "error": error(outputs, oracle(path), feeds)}


def results(runtime, arguments):
    def wanted(name):
        return not arguments.only or any(name.startswith(part) for part in arguments.only)

    for case in (case for case in CASES if wanted(case.name)):
        if case.model == "minilm":
            yield measure(runtime, case, arguments.minilm or random_minilm())
        else:
            yield measure(runtime, case, models.path(case.model))
    for name in filter(wanted, SMALL_MODELS):
        path = arguments.small_models / f"{name}.onnx"
        if path.exists():
            yield check(runtime, path, SMALL_MODELS[name])
        else:
            print(f"Left out {name}: there is no {path}.", file=sys.stderr)


def line(result):
    text = f"{result['name']:20} error {result['error']:.1e}"
    for side, taken in result.get("milliseconds", {}).items():
        text += f"  {side} {taken:.2f} ms"
    if "ratio" in result:
        text += f"  ratio {result['ratio']:.2f}"
    return text + (f" (at most {result['target']})" if result.get("target") else "")


def parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="such as resnet50 or minilm/1")
    parser.add_argument("--tuning", default="none", help="the level of the tuner")
    parser.add_argument("--minilm", type=Path, help="a MiniLM file, in place of the export")
    parser.add_argument("--small-models", type=Path, default=SHARED, help="their folder")
    shapes = parser.add_argument_group("new sizes and a load, with empty caches")
    shapes.add_argument("--shapes", action="store_true", help="measure these instead")
    shapes.add_argument("--detection", type=Path, help="the file of PP-OCR detection")
    shapes.add_argument("--count", type=int, help="how many sizes")
    shapes.add_argument("--device", default="gpu", help="the option of `cl`, such as cpu")
    return parser.parse_args()


def with_empty_caches(arguments):
    found = gpu_shapes.measure(arguments.device, arguments.detection, arguments.count)
    for name, result in found.items():
        print(cases.text(name, result), file=sys.stderr if arguments.json else sys.stdout)
    if arguments.json:
        print(json.dumps(found, indent=2))
    return int(any(result["missed"] for result in found.values()))


def main():
    arguments = parse()
    if arguments.shapes:
        sys.exit(with_empty_caches(arguments))
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU, and a PyTorch that was built for CUDA.")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    options = {"cl": {"device": "gpu", "tuning": arguments.tuning}}
    found = []
    with moorage.Runtime(options=options) as runtime, torch.no_grad():
        device = runtime.backends["cl"].capabilities.extras["device"]
        for result in results(runtime, arguments):
            print(line(result), file=sys.stderr if arguments.json else sys.stdout, flush=True)
            found.append(result)
    if arguments.json:
        about = {"device": device, "torch": torch.__version__, "tuning": arguments.tuning}
        print(json.dumps(about | {"results": found}, indent=2))
    if wrong := [result["name"] for result in found if not result["error"] < TOLERANCE]:
        sys.exit(f"These differ from onnxruntime by more than {TOLERANCE}: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
