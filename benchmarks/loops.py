"""Recurrent layers and loops, on lengths that the network has not seen, beside onnxruntime.

    python -m benchmarks.loops [CASE...] [--count N] [--backend ID] [--json]

    LAYER/STEPS   one LSTM or GRU, named with its units, on clips of a little over STEPS steps
    loop/STEPS    a Loop of small turns; `while` is one whose body decides when it ends
    prepare       the load and first run of an LSTM, less a warm run, for each length
    voice         faster-whisper's voice detector, on recordings of about five minutes

The first run after a load compiles. It is shown, but is not part of the ratio that is held to the
limit. The exit status is 1 if a figure is over its limit.
"""

import functools
import statistics
import sys
import time

import numpy as np
import onnx.parser
from onnx import helper, numpy_helper

from benchmarks import cases, models, streams
from benchmarks.cpu import difference

LIMIT = 1.0
LENGTHS = (100, 1000, 10_000)
COUNT = 20
FEATURES = 80
LAYERS = {
    "lstm32": ("LSTM", 32, 1, "forward"),
    "lstm128": ("LSTM", 128, 1, "forward"),
    "lstm256-both-ways": ("LSTM", 256, 1, "bidirectional"),
    "lstm128-batch8": ("LSTM", 128, 8, "forward"),
    "gru32": ("GRU", 32, 1, "forward"),
    "gru128": ("GRU", 128, 1, "forward"),
    "gru512": ("GRU", 512, 1, "forward"),
}
_LOOP = """
    <ir_version: 8, opset_import: ["" : 17]>
    turns (int64 trips, float[1, 32] x, float[32, 32] w) => (float[1, 32] y, float[t, 1, 32] ys)
        <bool go = {{1}}, int64 one = {{1}}> {{
        y, ys = Loop(trips, go, x) <body = turn (int64 i, bool c, float[1, 32] h)
                                           => (bool d, float[1, 32] g, float[1, 32] s) {{
            {condition}
            p = MatMul(h, w)
            q = Add(p, x)
            g = Tanh(q)
            s = Identity(g)
        }}>
    }}
"""
CONDITIONS = {"loop": "d = Identity(c)", "while": "n = Add(i, one)\n d = Less(n, trips)"}


def normal(*shape, scale=1.0):
    return np.random.default_rng(0).standard_normal(shape, np.float32) * np.float32(scale)


def layer(op, units, direction):
    """As PyTorch exports it."""
    ways, width = 1 + (direction == "bidirectional"), units * (4 if op == "LSTM" else 3)
    shapes = {"w": (ways, width, FEATURES), "r": (ways, width, units), "b": (ways, 2 * width)}
    weights = [numpy_helper.from_array(normal(*s, scale=0.05), n) for n, s in shapes.items()]
    own = {"linear_before_reset": 1} if op == "GRU" else {}
    node = helper.make_node(
        op, ["x", *shapes], ["y", "h"], hidden_size=units, direction=direction, **own
    )
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ("steps", "batch", FEATURES))
    outputs = [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, None) for n in node.output]
    graph = helper.make_graph([node], op, [x], outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def measured(kind, model, feeds, length, runtime, given):
    """`feeds` gives the inputs for a length. No length comes twice."""
    count = given.count or COUNT
    lengths = (length + np.random.default_rng(0).permutation(count)).tolist()
    source = model if isinstance(model, str) else model.SerializeToString()
    with runtime.load(
        models.path(model) if model is source else source, backends=[given.backend]
    ) as network:
        ours, theirs = streams.Side(network.run), streams.peer(source)
        pairs = streams.in_turns((ours, theirs), lambda run: (run(feeds(n)) for n in lengths))
        error = max(difference(a.values(), b.values()) for a, b in pairs)
    found = streams.compared(ours.times, theirs.times, LIMIT) | {"error": float(error)}
    missed = found["ratio_after_first"] > LIMIT or not error < streams.TOLERANCE
    return {"kind": "time", "model": kind, "steps": length, **found, "missed": missed}


def recurrent(name, length, runtime, given):
    op, units, batch, direction = LAYERS[name]
    clip = normal(length + (given.count or COUNT), batch, FEATURES)
    model = layer(op, units, direction)
    return measured(name, model, lambda steps: {"x": clip[:steps]}, length, runtime, given)


def loop(name, length, runtime, given):
    model = onnx.parser.parse_model(_LOOP.format(condition=CONDITIONS[name]))
    fixed = {"x": normal(1, 32), "w": normal(32, 32, scale=0.1)}
    return measured(name, model, lambda n: fixed | {"trips": np.array(n)}, length, runtime, given)


def voice(runtime, given):
    """Five minutes at 16 kHz are 9,375 windows, which faster-whisper gives in one run."""
    windows, state = (
        normal(9375 + (given.count or COUNT), 576, scale=0.1),
        np.zeros((1, 1, 128), np.float32),
    )

    def feeds(count):
        return {"input": windows[:count], "h": state, "c": state}

    return measured("voice", "whisper-voice-detector", feeds, 9375, runtime, given)


def prepare(runtime, given):
    model = layer("LSTM", 128, "forward").SerializeToString()

    def once(steps):
        feeds, start = {"x": normal(steps, 1, FEATURES)}, time.perf_counter()
        with runtime.load(model, backends=[given.backend]) as network:
            network.run(feeds)
            middle = time.perf_counter()
            network.run(feeds)
            return 1e3 * (2 * middle - start - time.perf_counter())

    times = {steps: statistics.median(once(steps) for _ in range(5)) for steps in LENGTHS}
    figures = {f"ms_for_{steps}_steps": each for steps, each in times.items()}
    missed = times[LENGTHS[-1]] > 1.5 * times[LENGTHS[0]]
    return {"kind": "prepare", "model": "lstm128", **figures, "missed": missed}


CASES = {
    **{f"{n}/{steps}": functools.partial(recurrent, n, steps) for n in LAYERS for steps in LENGTHS},
    **{f"{n}/{steps}": functools.partial(loop, n, steps) for n in CONDITIONS for steps in LENGTHS},
    "prepare": prepare,
    "voice": voice,
}

if __name__ == "__main__":
    sys.exit(cases.run(cases.parser(__doc__, CASES), CASES))
