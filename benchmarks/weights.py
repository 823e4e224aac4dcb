"""4-bit SmolLM2, as onnxruntime-genai's builder writes it, beside onnxruntime on two threads.

    python -m benchmarks.weights [--json]

The weights are those of the network's report, beside the size of the model's files. A prompt is one
plain `run` on 128 tokens of English, with scores for each. The sides take turns, and a time is the
median of 30 runs after the first. An error is the distance of the scores from onnxruntime's with
`accuracy_level=0`, as a share of their length. The exit status is 1 if a figure is over its limit.
"""

import argparse
import json
import statistics
import sys
from collections import deque

import numpy as np
import onnx
import onnxruntime

import moorage
from benchmarks import builder, streams
from benchmarks.decoding import PROMPT, cache_names

HELD_LIMIT, TIME_LIMIT = 1.15, 0.8
RUNS = 30
TEXT = (
    "The harbour lies behind a long stone wall, and the boats that use it are mostly small. In "
    "the morning they go out on the falling tide, and by evening they are back with whatever the "
    "sea has given them. "
)


def feeds(path, length=PROMPT):
    from tokenizers import Tokenizer

    tokens = Tokenizer.from_file(str(path.with_name("tokenizer.json"))).encode(TEXT * 4).ids
    ids = np.array([tokens[:length]], np.int64)
    cache = {name: np.zeros((1, 3, 0, 64), np.float32) for name in cache_names(30)}
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), **cache}


def peer(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = streams.THREADS, 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return streams.Side(lambda given: session.run(None, given), names)


def unrounded(path):
    """The model, without leave to round its activations."""
    model = onnx.load(path)
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    return model.SerializeToString()


def row(work, unit, ours, theirs, peer_name, limit):
    figures = {"moorage": ours, "peer": theirs, "ratio": ours / theirs, "limit": limit}
    return {"work": f"4-bit SmolLM2, {work}", "unit": unit, "peer_name": peer_name, **figures}


def rows(runtime):
    path = builder.smollm2("int4")
    tokens = feeds(path)

    def work(run):
        for _ in range(1 + RUNS):
            yield run(tokens)["logits"]

    with runtime.load(path, backends=["cpu"]) as network:
        held = network.report().memory["cpu"].weight_bytes
        sides = streams.Side(network.run), peer(path)
        (scores,) = deque(streams.in_turns(sides, work), maxlen=1)
    stored = sum(file.stat().st_size for file in path.parent.glob("model.onnx*"))
    yield row("weights", "MiB", held / 2**20, stored / 2**20, "its file", HELD_LIMIT)
    ours, theirs = (statistics.median(side.times[1:]) for side in sides)
    timed = row(f"a prompt of {PROMPT} tokens", "ms", ours, theirs, "onnxruntime", TIME_LIMIT)
    yield timed | {"first_ms": [side.times[0] for side in sides]}
    exact = peer(unrounded(path))(tokens)["logits"]
    ours, theirs = (100 * float(np.linalg.norm(y - exact) / np.linalg.norm(exact)) for y in scores)
    yield row("error from rounding activations", "%", ours, theirs, "onnxruntime", None)


def main():
    flags = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flags.add_argument("--json", action="store_true")
    given = flags.parse_args()
    with moorage.Runtime(options={"cpu": {"threads": streams.THREADS}}) as runtime:
        found = list(rows(runtime))
    line = "{work}: {moorage:.3g} {unit}; {peer_name}: {peer:.3g}; ratio {ratio:.2f}"
    print(json.dumps(found, indent=2) if given.json else "\n".join(map(line.format_map, found)))
    return int(any(each["limit"] and each["ratio"] > each["limit"] for each in found))


if __name__ == "__main__":
    sys.exit(main())
