"""A small model of each kind that compiles in a way of its own, and a script that runs them all."""

import numpy as np

from tests.compilation import networks, test_counts, test_loops
from tests.runtime.test_narrow_weights import IDS, blocked_decoder
from tests.support import decoders, narrow
from tests.support.models import assert_close, random_feeds
from tests.tflite_format.test_plugin import classifier

RUN_ALL = """
import pathlib, sys, numpy as np, moorage

with moorage.Runtime() as runtime:
    for path in pathlib.Path(sys.argv[1]).glob("*.moorage"):
        network = runtime.load_compiled(path, strict=True)
        runner = network.state(16) if path.stem == "state" else network
        for turn in sorted(path.parent.glob(f"{path.stem}.*.in.npz")):
            with np.load(turn) as feeds:
                np.savez(str(turn).replace(".in.", ".out."), **runner.run(dict(feeds)))
        assert network.report().delayed_runs == 0, path
assert not {"onnx", "llvmlite", "numba", "ml_dtypes"} & set(sys.modules)
"""


def _kinds():
    """Each has its model, the arguments of its load, and the inputs of some runs."""
    tokens, ids = {"dims": {"tokens": (1, 16)}}, [{"ids": IDS[:1]}, {"ids": IDS}]
    lstm, detector, lite = test_loops.layer("LSTM", "bs"), networks.detector(), classifier("int8")
    return {
        "images": (
            detector,
            {"dims": {"height": 48, "width": 64}},
            [random_feeds(detector, height=48, width=64)],
        ),
        "state": (
            decoders.decoder("concat", 1),
            {"dims": {"batch": 1}, "state": decoders.STATE},
            [decoders.feeds([3, 1, 4], 0), decoders.feeds([1], 3), decoders.feeds([5], 4)],
        ),
        "loop": (lstm, {}, [test_loops.layer_feeds(lstm, steps, 2) for steps in (1, 2000)]),
        "counts": (test_counts.detector(), {}, [{"image": test_counts.picture(n)} for n in (0, 9)]),
        "int4": (blocked_decoder(4)[0], tokens, ids),
        "bfloat16": (narrow.decoder(narrow.Form("bfloat16"))[0], tokens, ids),
        "tflite": (lite.content(), {}, [lite.feeds]),
    }


def write_all(runtime, folder, backends, options=None):
    """Compile each for `RUN_ALL`, and return what an ordinary load gives, by the result's file."""
    expected = {}
    for name, (model, arguments, turns) in _kinds().items():
        path = folder / f"{name}.moorage"
        runtime.compile(model, path, backends=backends, options=options, **arguments)
        with runtime.load(model, backends=backends, **arguments) as network:
            runner = network.state(16) if name == "state" else network
            for turn, feeds in enumerate(turns):
                np.savez(folder / f"{name}.{turn}.in.npz", **feeds)
                expected[folder / f"{name}.{turn}.out.npz"] = runner.run(feeds)
    return expected


def check_all(expected, tolerance=0):
    for path, outputs in expected.items():
        with np.load(path) as results:
            for name, value in outputs.items():
                assert_close(results[name], value, tolerance, f"{name} of {path.name}")
