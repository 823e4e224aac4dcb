"""What `cl` makes a user wait for while no kernel is cached: a load, and a size that is new.

`python -m benchmarks.gpu --shapes` runs it. Each figure has a process of its own, in which
Moorage's cache and the driver's start as empty folders.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import moorage
from benchmarks import models
from benchmarks.cpu import difference
from benchmarks.shapes import DETECTION
from benchmarks.streams import TOLERANCE

FIRST_RUN_LIMIT, LOAD_LIMIT_SECONDS = 2.0, 4.0
WARM_RUNS = 5
CACHE_VARIABLES = ("CUDA_CACHE_PATH", "POCL_CACHE_DIR", "XDG_CACHE_HOME")


def measure(device, detection_file=None, count=None):
    """Both figures, by name. `device` is the option of `cl`."""
    detector = detection_file or models.path(DETECTION.model)
    return {
        "detection": in_new_process(new_sizes, device, detector, count),
        "load": in_new_process(load, device, models.path("resnet50-random")),
    }


def in_new_process(figure, device, path, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {name: tempfile.mkdtemp(dir=folder) for name in CACHE_VARIABLES}
        options = {"cl": {"device": device, "cache_dir": tempfile.mkdtemp(dir=folder)}}
        job = json.dumps([figure.__name__, options, str(Path(path).resolve()), *arguments])
        command, root = [sys.executable, "-m", __spec__.name, job], Path(__file__).parents[1]
        return json.loads(subprocess.check_output(command, env=environment, cwd=root))


def seconds(call, *arguments, **keywords):
    start = time.perf_counter()
    result = call(*arguments, **keywords)
    return time.perf_counter() - start, result


def error(path, network, feeds):
    """Called after all timing, for onnxruntime's threads would disturb it."""
    import onnxruntime

    peer = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return float(np.max([difference(network.run(f).values(), peer.run(None, f)) for f in feeds]))


def new_sizes(runtime, path, count):
    """PP-OCR detection with its range declared: each size's first run, over its warm time."""
    loading, network = seconds(runtime.load, path, backends=["cl"], shapes=DETECTION.ranges)
    shapes, firsts, warms = DETECTION.shapes(count), [], []
    for shape in shapes:
        feeds = DETECTION.feeds(*shape)
        first, *warm = (1e3 * seconds(network.run, feeds)[0] for _ in range(1 + WARM_RUNS))
        firsts.append(first)
        warms.append(statistics.median(warm))
    ratios = np.divide(firsts, warms)
    worst = int(ratios.argmax())
    wrong = error(path, network, [DETECTION.feeds(*shapes[at]) for at in (0, worst, -1)])
    return {
        "sizes": len(shapes),
        "load_seconds": loading,
        "median_ratio": float(np.median(ratios)),
        "worst_ratio": float(ratios[worst]),
        "limit": FIRST_RUN_LIMIT,
        "sizes_over_limit": int((ratios > FIRST_RUN_LIMIT).sum()),
        "worst_turn": worst + 1,
        "worst_shape": shapes[worst],
        "worst_first_ms": firsts[worst],
        "worst_warm_ms": warms[worst],
        "delayed_runs": network.report().to_dict().get("delayed_runs"),
        "error": wrong,
        "missed": bool(ratios[worst] > FIRST_RUN_LIMIT) or not wrong < TOLERANCE,
    }


def load(runtime, path):
    """ResNet-50's load, which also opens the device. The first run shows any work left for it."""
    feeds = models.inputs("resnet50-random")
    shapes = {name: array.shape for name, array in feeds.items()}
    loading, network = seconds(runtime.load, path, backends=["cl"], shapes=shapes)
    first = seconds(network.run, feeds)[0]
    wrong = error(path, network, [feeds])
    return {
        "load_seconds": loading,
        "limit_seconds": LOAD_LIMIT_SECONDS,
        "first_run_ms": 1e3 * first,
        "error": wrong,
        "missed": loading > LOAD_LIMIT_SECONDS or not wrong < TOLERANCE,
    }


def main():
    name, options, *arguments = json.loads(sys.argv[1])
    with moorage.Runtime(options=options) as runtime:
        found = {"new_sizes": new_sizes, "load": load}[name](runtime, *arguments)
        print(json.dumps({"device": runtime.backends["cl"].capabilities.extras["device"]} | found))


if __name__ == "__main__":
    main()
