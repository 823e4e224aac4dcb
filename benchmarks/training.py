"""Training ResNet-18 on `cpu` beside PyTorch, with Adam, on the same threads, in one run.

    python -m benchmarks.training [--json] [--threads N] [--batch N] [FORM...]

Both sides train the same network, in each FORM: "norms" has frozen batch norms whose scale and bias
learn, and "folded" has them folded into the convolutions, as an exporter does by default.
Time is a ratio of medians. Memory is the peak of all tensors: weights, optimiser state, the batch,
activations, gradients and scratch. The exit status is 1 if a ratio is over its limit.
"""

import argparse
import io
import itertools
import json
import os
import statistics
import sys
import time
import warnings

import torch
from torch import nn

import moorage
from benchmarks import models
from moorage.memory import Track
from moorage.training import Adam, Trainer
from moorage_cpu import HostAllocator

FORMS = ("norms", "folded")
LIMITS = {"seconds": 1.5, "MiB": 0.85}
RATE = 1e-5
ROUNDS = 5


def network(form):
    module = models.module("resnet18")
    for layer in list(module.modules()):
        if isinstance(layer, nn.ReLU):
            layer.inplace = True
        normed = isinstance(layer, nn.Sequential) and isinstance(layer[-2:][0], nn.BatchNorm2d)
        if form == "folded" and normed:
            layer[0], layer[1] = nn.utils.fuse_conv_bn_eval(layer[0], layer[1]), nn.Identity()
    return module.requires_grad_()


def exported(module, images):
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        settings = {"input_names": ["input"], "do_constant_folding": False, "dynamo": False}
        torch.onnx.export(module, (images,), file, **settings)
    return file.getvalue()


class Peer:
    def __init__(self, module, images, labels):
        self.module, self.images, self.labels = module, images, labels
        self.optimiser = torch.optim.Adam(module.parameters(), RATE)

    def step(self):
        loss = nn.functional.cross_entropy(self.module(self.images), self.labels)
        loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        return loss.item()

    def peak_bytes(self):
        """What stays between warm steps, plus the most that one step adds."""
        state = (tensor for kept in self.optimiser.state.values() for tensor in kept.values())
        staying = sum(t.nbytes for t in (*self.module.parameters(), *state, self.images))
        with torch.profiler.profile(profile_memory=True) as profile:
            self.step()
        events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return staying + max(itertools.accumulate(event.nbytes() for event in events))


def timed(step):
    time.sleep(0.1)  # The other side's threads spin for a while after their step.
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def measure(form, threads, batch):
    images = torch.from_numpy(models.inputs("resnet18", batch)["input"])
    labels, module, tracked = torch.arange(batch), network(form), Track(HostAllocator())
    model, peer = exported(module, images), Peer(module, images, labels)
    runtime = moorage.Runtime(allocators={"cpu": tracked}, options={"cpu": {"threads": threads}})
    settings = {"loss": "cross_entropy", "optimizer": Adam(RATE), "backends": ["cpu"]}
    with runtime, Trainer(runtime, model, **settings) as trainer:
        steps = (lambda: trainer.step({"input": images.numpy()}, labels.numpy()), peer.step)
        for _ in range(2):
            ours, theirs = (step() for step in steps)
            if abs(ours - theirs) > 1e-3 * theirs:
                sys.exit(f"The losses differ: {ours} here, and {theirs} in PyTorch.")
        times = zip(*([timed(step) for step in steps] for _ in range(ROUNDS)), strict=True)
        peaks = (tracked.stats.peak_bytes / 2**20, peer.peak_bytes() / 2**20)
    for unit, (ours, theirs) in (("seconds", map(statistics.median, times)), ("MiB", peaks)):
        figures = {"moorage": ours, "pytorch": theirs, "ratio": ours / theirs}
        yield {"form": form, "unit": unit, **figures, "limit": LIMITS[unit]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("forms", nargs="*", metavar="FORM", default=FORMS, help=" or ".join(FORMS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    if not set(given.forms) <= set(FORMS):
        parser.error(f"a FORM is {' or '.join(FORMS)}")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler announces each start and stop.
    torch.set_num_threads(given.threads)
    results = [row for form in given.forms for row in measure(form, given.threads, given.batch)]
    line = "{form:7} {moorage:7.2f} / {pytorch:7.2f} {unit:7} = {ratio:.2f} (at most {limit})"
    lines = (line.format_map(row) for row in results)
    print(json.dumps(results, indent=2) if given.json else "\n".join(lines))
    return any(row["ratio"] > row["limit"] for row in results)


if __name__ == "__main__":
    sys.exit(main())
