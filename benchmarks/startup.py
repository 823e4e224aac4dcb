"""From the launch of a process to ResNet-50's first result: a compiled file beside onnxruntime.

    python -m benchmarks.startup [--json] [--threads N] [--rounds N] [--backend cl]

Each process has a home that it cannot write, and no cache of kernels. Python's own bytecode is
there, as after `pip install`, and the files are in the page cache. Figures are medians over rounds
in which the two take turns. The exit status is 1 if one is over its limit.

With `--backend cl` there is no limit, and to build any OpenCL program from source is a failure.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import moorage
from benchmarks import models
from benchmarks.cpu import THEIRS, Result, difference

LIMIT = 0.55
SCRIPT = """
import sys, numpy
path, threads, backend = sys.argv[1], int(sys.argv[2]), sys.argv[3]
feeds = {{"input": numpy.ones((1, 3, 224, 224), numpy.float32)}}
{run}
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1], flush=True)
print(*result.ravel())
"""
OURS = """
import moorage
if backend == "cl":
    from moorage_cl import _driver
    del _driver._from_source
runtime = moorage.Runtime(options={"cpu": {"threads": threads}})
result = runtime.load_compiled(path, strict=True).run(feeds)["output"]
"""
PEER = THEIRS.replace("onnxruntime.InferenceSession", "(result,) = onnxruntime.InferenceSession")


def first_result(run, path, arguments, folder):
    """The seconds from a process's launch to its first result, its peak MiB, and that result."""
    nowhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "MOORAGE_CACHE_DIR"), "/proc/none")
    caches = {"PYTHONPYCACHEPREFIX": f"{folder}/bytecode", "POCL_CACHE_DIR": f"{folder}/pocl"}
    environment = os.environ | nowhere | caches | {"PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", SCRIPT.format(run=run), path]
    command += str(arguments.threads), arguments.backend
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, cwd=folder) as process:
        peak_kib = int(process.stdout.readline())
        seconds = time.perf_counter() - start
        return seconds, peak_kib / 1024, np.array(process.stdout.read().split(), np.float32)


def measure(arguments, folder):
    model, compiled = models.path("resnet50"), Path(folder, "resnet50.moorage")
    with moorage.Runtime(options={"cpu": {"threads": arguments.threads}}) as runtime:
        runtime.compile(model, compiled, backends=[arguments.backend], dims={"batch": 1})
    rounds = [
        [first_result(*each, arguments, folder) for each in ((OURS, compiled), (PEER, model))]
        for _ in range(arguments.rounds + 1)
    ]
    assert difference([rounds[0][0][2]], [rounds[0][1][2]]) < 1e-4
    ours, theirs = np.median([[each[:2] for each in pair] for pair in rounds[1:]], axis=0).tolist()
    limit = LIMIT if arguments.backend == "cpu" else None
    yield Result("Compiled ResNet-50, launch to first result", "s", ours[0], theirs[0], limit)
    yield Result("Compiled ResNet-50, peak resident memory", "MiB", ours[1], theirs[1], limit)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--backend", choices=("cpu", "cl"), default="cpu")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = list(measure(arguments, folder))
    lines = (f"{r.work:<44}{str(r).removeprefix(r.work)}" for r in results)
    print(*lines, sep="\n", file=sys.stderr if arguments.json else sys.stdout)
    if arguments.json:
        rows = [
            {"work": r.work, "unit": r.unit, "moorage": r.moorage, "peer": r.onnxruntime}
            | {"peer_name": "onnxruntime", "limit": r.limit}
            for r in results
        ]
        print(json.dumps(rows, indent=2))
    return int(any(result.missed for result in results))


if __name__ == "__main__":
    sys.exit(main())
