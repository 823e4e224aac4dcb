"""Recurrent layers and loops, on lengths that the network has not seen, beside onnxruntime.

    python -m benchmarks.loops [CASE...] [--count N] [--backend ID] [--json]

    LAYER/LENGTH  one LSTM or GRU, named with its units, on `short` or `long` clips
    loop/LENGTH   a Loop of small turns; `while` is one whose body decides when it ends
    prepare       an LSTM's load and first run, less a warm run, for a long clip and a short one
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
PREPARE_LIMIT = 1.5
"""A longer clip's first run also touches more fresh memory."""
LENGTHS = {"short": (range(100, 200), 60), "long": (range(9000, 10_000), 10)}
"""The lengths to draw from, and how many."""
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


def drawn(lengths, count):
    """No length comes twice."""
    return np.random.default_rng(0).permutation(lengths)[:count].tolist()


def measured(title, source, feeds, lengths, runtime, given):
    """`feeds` gives the inputs for a length."""
    path = source if isinstance(source, bytes) else models.path(source)
    with runtime.load(path, backends=[given.backend]) as network:
        ours, theirs = streams.Side(network.run), streams.peer(source)
        pairs = streams.in_turns((ours, theirs), lambda run: (run(feeds(n)) for n in lengths))
        error = max(difference(a.values(), b.values()) for a, b in pairs)
    return streams.row(title, ours.times, theirs.times, LIMIT, error)


def recurrent(name, length, runtime, given):
    (op, units, batch, direction), (lengths, count) = LAYERS[name], LENGTHS[length]
    clip, model = normal(lengths.stop, batch, FEATURES), layer(op, units, direction)
    kind = f"{op} of {units} units" + ", both ways" * (direction != "forward")
    title = kind + f", batch of {batch}" * (batch > 1) + f", {span(lengths)} steps"
    chosen, source = drawn(lengths, given.count or count), model.SerializeToString()
    return measured(title, source, lambda steps: {"x": clip[:steps]}, chosen, runtime, given)


def loop(name, length, runtime, given):
    source = onnx.parser.parse_model(_LOOP.format(condition=CONDITIONS[name])).SerializeToString()
    fixed, (lengths, count) = {"x": normal(1, 32), "w": normal(32, 32, scale=0.1)}, LENGTHS[length]
    title = f"Loop{' with a condition' * (name == 'while')}, {span(lengths)} small turns"
    chosen = drawn(lengths, given.count or count)
    return measured(title, source, lambda n: fixed | {"trips": np.array(n)}, chosen, runtime, given)


def span(lengths):
    return f"{lengths.start:,} to {lengths.stop:,}"


def voice(runtime, given):
    """Five minutes at 16 kHz are 9,375 windows, which faster-whisper gives in one run."""
    lengths, state = range(9300, 9450), np.zeros((1, 1, 128), np.float32)
    windows, title = (
        normal(lengths.stop, 576, scale=0.1),
        "faster-whisper's voice detector, 5 minutes",
    )

    def feeds(count):
        return {"input": windows[:count], "h": state, "c": state}

    chosen = drawn(lengths, given.count or 10)
    return measured(title, "whisper-voice-detector", feeds, chosen, runtime, given)


def prepare(runtime, given):
    model = layer("LSTM", 128, "forward").SerializeToString()

    def once(steps):
        feeds, start = {"x": normal(steps, 1, FEATURES)}, time.perf_counter()
        with runtime.load(model, backends=[given.backend]) as network:
            network.run(feeds)
            middle = time.perf_counter()
            network.run(feeds)
            return 1e3 * (2 * middle - start - time.perf_counter())

    short, long = (statistics.median(once(steps) for _ in range(7)) for steps in (100, 10_000))
    figures = {"moorage": long, "peer": short, "peer_name": "Moorage, for 100 steps"}
    found = {"work": "Preparing an LSTM for 10,000 steps", "unit": "ms", **figures}
    return found | {"limit": PREPARE_LIMIT, "missed": long > PREPARE_LIMIT * short}


CASES = {
    **{
        f"{n}/{length}": functools.partial(recurrent, n, length)
        for n in LAYERS
        for length in LENGTHS
    },
    **{
        f"{n}/{length}": functools.partial(loop, n, length)
        for n in CONDITIONS
        for length in LENGTHS
    },
    "prepare": prepare,
    "voice": voice,
}

if __name__ == "__main__":
    sys.exit(cases.run(cases.parser(__doc__, CASES), CASES))
