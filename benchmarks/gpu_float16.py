"""Backend `cl` in float16, beside PyTorch's float16 CUDA graph on one NVIDIA GPU.

    python -m benchmarks.gpu_float16 [--json] [--only NAME...] [--tuning LEVEL]
    python -m benchmarks.gpu_float16 --device cpu --only resnet50-random/1

Moorage runs each model twice: as a float16 file, and as a float32 file with `precision="float16"`.
PyTorch has images channels-last, and batch norms folded into their convolutions. Times are taken as
in `benchmarks.gpu`. An error is the distance from PyTorch's strict float32 result, as a share of
that result's length.

The second form needs no GPU, and measures only the errors. Neither needs a network: the models are
exported here, with seeded random weights. The exit status is 1 if a figure is over its limit.
"""

import argparse
import copy
import json
import sys
import warnings

import numpy as np
import torch
from torch.nn.utils import fuse_conv_bn_eval

import moorage
from benchmarks import cases, gpu, models
from benchmarks.gpu import Case
from moorage._files import atomic_write

CASES = (Case("resnet50-random", 1, 0.9), Case("resnet50-random", 32, 1.1), Case("bert", 32, 1.5))
ERROR_LIMIT = 2.0
"""As a multiple of PyTorch's own error in float16."""


class Bert(torch.nn.Module):
    """BERT-base, with no mask. Its parts are called one by one: while a CUDA graph is captured,
    transformers' whole model makes a mask, and with that PyTorch's attention is far slower."""

    def __init__(self):
        from transformers import BertConfig, BertModel

        super().__init__()
        torch.manual_seed(0)
        self.model = BertModel(BertConfig(), add_pooling_layer=False)

    def forward(self, tokens):
        return self.model.encoder(self.model.embeddings(input_ids=tokens))[0]


def module_and_input(case):
    if case.model == "bert":
        return Bert().eval(), torch.from_numpy(models.sentences(case.batch, 128)["input_ids"])
    images = models.inputs(case.model, case.batch)["input"]
    return folded(models.module(case.model)), torch.from_numpy(images)


def folded(module):
    """Each batch norm goes into the convolution before it, as it does for deployment."""
    for layers in module.modules():
        if isinstance(layers, torch.nn.Sequential) and isinstance(layers[0], torch.nn.Conv2d):
            layers[0], layers[1] = fuse_conv_bn_eval(layers[0], layers[1]), torch.nn.Identity()
    return module


def halved(module, given):
    return copy.deepcopy(module).half(), given.half() if given.is_floating_point() else given


def exported(name, module, given):
    path = models.CACHE / f"{name}.onnx"
    if not path.exists():
        if isinstance(module, Bert):  # PyTorch 2.11 writes its fused attention with wrong types
            module = copy.deepcopy(module)
            module.model.set_attn_implementation("eager")
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file, warnings.catch_warnings(action="ignore"):
            names = {"input_names": ["input"], "output_names": ["output"], "opset_version": 17}
            batches = {"input": {0: "batch"}, "output": {0: "batch"}}
            torch.onnx.export(
                module, (given[:2],), file, dynamo=False, dynamic_axes=batches, **names
            )
    return path


def graph_of(module, given):
    """A function that replays the module's CUDA graph, and waits for it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        module(given)
    return lambda: (graph.replay(), torch.cuda.synchronize())


def measure(runtime, case, device):
    module, given = module_and_input(case)
    half, half_given = halved(module, given)
    files = {
        "float16_file": (
            exported(f"{case.model}-float16", half, half_given),
            half_given,
            "float32",
        ),
        "precision": (exported(f"{case.model}-float32", module, given), given, "float16"),
    }
    outputs, runs, networks = {}, {}, []
    for side, (path, tensor, precision) in files.items():
        fed, options = tensor.numpy(), {"cl": {"precision": precision}}
        networks.append(
            runtime.load(path, backends=["cl"], shapes={"input": fed.shape}, options=options)
        )
        outputs[side] = networks[-1].run({"input": fed})["output"]
        ends = (
            {"input": gpu.on_device(runtime, fed)},
            {"output": gpu.on_device(runtime, outputs[side])},
        )
        runs[side] = networks[-1].bind(*ends, copy=False).run

    exact = module.to(device)(given.to(device)).cpu().numpy()
    half, half_given = half.to(device), half_given.to(device)
    if given.ndim == 4:
        half, half_given = (t.to(memory_format=torch.channels_last) for t in (half, half_given))
    outputs["torch"] = half(half_given).cpu().numpy()
    errors = {
        s: float(np.linalg.norm(y - exact) / np.linalg.norm(exact)) for s, y in outputs.items()
    }
    found = {"name": case.name, "error": errors}
    missed = not all(errors[side] <= ERROR_LIMIT * errors["torch"] for side in files)
    if device == "cuda":
        times = gpu.milliseconds(runs | {"torch": graph_of(half, half_given)})
        ratios = {side: times[side] / times["torch"] for side in files}
        found |= {"milliseconds": times, "ratio": ratios, "limit": case.target}
        missed |= max(ratios.values()) > case.target
    for network in networks:
        network.unload()
    return found | {"missed": missed}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", nargs="+", default=[""], metavar="NAME", help="such as bert")
    parser.add_argument("--tuning", default="none", help="the level of the tuner")
    parser.add_argument("--device", default="gpu", choices=("gpu", "cpu"))
    given = parser.parse_args()
    if given.device == "gpu" and not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU, and a PyTorch that was built for CUDA.")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    found, options = [], {"cl": {"device": given.device, "tuning": given.tuning}}
    with moorage.Runtime(options=options) as runtime, torch.no_grad():
        for case in (case for case in CASES if case.name.startswith(tuple(given.only))):
            found.append(measure(runtime, case, "cuda" if given.device == "gpu" else "cpu"))
            print(cases.text(case.name, found[-1]), file=sys.stderr if given.json else None)
        device = runtime.backends["cl"].capabilities.extras["device"]
    if given.json:
        print(json.dumps({"device": device, "results": found}, indent=2))
    return int(any(result["missed"] for result in found))


if __name__ == "__main__":
    sys.exit(main())
