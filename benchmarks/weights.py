"""4-bit SmolLM2, as onnxruntime-genai's builder writes it, beside onnxruntime on two threads.

    python -m benchmarks.weights [CASE...] [--count N] [--backend ID] [--json]

    held      the bytes of its weights in memory, over those of its file
    prompt    a run on 128 tokens, and how far each side's scores are from those without rounding

The exit status is 1 if a figure is over its limit.
"""

import statistics
import sys

import numpy as np
import onnx
import onnxruntime

from benchmarks import builder, cases, streams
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


def held(runtime, given):
    path = builder.smollm2("int4")
    stored = sum(file.stat().st_size for file in path.parent.glob("model.onnx*"))
    with runtime.load(path, backends=[given.backend]) as network:
        kept = sum(memory.weight_bytes for memory in network.report().memory.values())
    figures = {"file_mib": stored / 2**20, "weights_mib": kept / 2**20, "ratio": kept / stored}
    return {"kind": "held", **figures, "limit": HELD_LIMIT, "missed": kept > HELD_LIMIT * stored}


def prompt(runtime, given):
    path = builder.smollm2("int4")
    tokens = feeds(path)

    def work(run):
        for _ in range(1 + (given.count or RUNS)):
            yield run(tokens)["logits"]

    with runtime.load(path, backends=[given.backend]) as network:
        sides = streams.Side(network.run), peer(path)
        *_, scores = streams.in_turns(sides, work)
    exact = peer(unrounded(path))(tokens)["logits"]
    found = {}
    for name, side, logits in zip(("moorage", "onnxruntime"), sides, scores, strict=True):
        found[name] = {
            "first_ms": side.times[0],
            "median_ms": statistics.median(side.times[1:]),
            "error": float(np.linalg.norm(logits - exact) / np.linalg.norm(exact)),
        }
    ours, theirs = found.values()
    ratio = ours["median_ms"] / theirs["median_ms"]
    missed = ratio > TIME_LIMIT or not ours["error"] < 1.5 * theirs["error"]
    return {"kind": "prompt", **found, "ratio": ratio, "limit": TIME_LIMIT, "missed": missed}


CASES = {"held": held, "prompt": prompt}

if __name__ == "__main__":
    sys.exit(cases.run(cases.parser(__doc__, CASES), CASES))
