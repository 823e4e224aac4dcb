"""SmolLM2 with a state, a token at a time, beside onnxruntime-genai on two threads.

    python -m benchmarks.conversation [CASE...] [--count N] [--backend ID] [--json]

    PRECISION/PROMPT   each token after a prompt of 128 or 2000, the first included
    threads            eight conversations on four threads, through swaps; only if it is named

PRECISION is int4 or fp32, and both sides read the folder that onnxruntime-genai's builder wrote.
The figure is the mean of 128 tokens, and includes choosing each. The sides take turns, ten tokens
at a time. In fp32 they must choose the same tokens; in int4 each rounds its activations in its own
way. On a GPU, add `--backend cl`: the peer stays on the CPU, and is left out if it is not there.
"""

import functools
import importlib.util
import itertools
import json
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks import builder, cases
from benchmarks.cpu import PAUSE_SECONDS
from benchmarks.decoding import noise
from benchmarks.streams import BLOCK, THREADS

PROMPTS, TOKENS = (128, 2000), 128
LIMITS = {"int4": 0.75, "fp32": 1.0}
CONVERSATIONS, WORKERS = 8, 4


def load(runtime, precision, backend, **settings):
    return runtime.load(
        builder.smollm2(precision),
        backends=[backend],
        dims={"batch_size": 1},
        state={"present.*": "past_key_values.*"},
        **settings,
    )


def ours(state, prompt):
    """The likeliest token after the prompt, and then after each such token."""
    ids = np.array([prompt], np.int64)
    while True:
        mask = np.ones((1, state.length + ids.shape[1]), np.int64)
        logits = state.run({"input_ids": ids, "attention_mask": mask})["logits"]
        ids = logits[:, -1:].argmax(axis=-1)
        yield int(ids[0, 0])


def theirs(precision, prompt, capacity):
    import onnxruntime_genai as genai

    config = genai.Config(str(builder.smollm2(precision).parent))
    threads = {"session_options": {"intra_op_num_threads": THREADS}}
    config.overlay(json.dumps({"model": {"decoder": threads}}))
    model = genai.Model(config)
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=capacity, min_length=capacity, do_sample=False)
    generator = genai.Generator(model, settings)

    def tokens():
        generator.append_tokens(np.array(prompt, np.int32))
        while True:
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    return tokens()


class Side:
    """A stream of tokens, with the milliseconds that each took. The first is the prompt's."""

    def __init__(self, stream):
        self._stream, self.tokens, self.times = stream, [], []

    def take(self, count):
        time.sleep(PAUSE_SECONDS)  # for the other side's threads to stop spinning
        for _ in range(count):
            start = time.perf_counter()
            self.tokens.append(next(self._stream))
            self.times.append(1e3 * (time.perf_counter() - start))

    def figures(self):
        prompt, first, *_ = self.times
        return {
            "mean_ms": statistics.mean(self.times[1:]),
            "median_ms": statistics.median(self.times[1:]),
            "first_ms": first,
            "prompt_ms": prompt,
        }


def timed(precision, length, runtime, given):
    count, prompt = given.count or TOKENS, noise(length)
    capacity = length + count + 2
    track = runtime.make_allocator(f"{'host' if given.backend == 'cpu' else 'device'}+track")
    network = load(runtime, precision, given.backend, allocators={given.backend: track})
    with network, network.state(capacity) as state:
        sides = {"moorage": Side(ours(state, prompt))}
        if importlib.util.find_spec("onnxruntime_genai"):
            sides["genai"] = Side(theirs(precision, prompt, capacity))
        for side in sides.values():
            side.take(2)
        taken = track.stats.allocations
        for start in range(1, count, BLOCK):
            for side in sides.values():
                side.take(min(BLOCK, count - start))
        found = {"allocations": track.stats.allocations - taken}
        found["copies"] = len(network.report().copies)
    found |= {f"{name}_ms": side.figures() for name, side in sides.items()}
    row = {
        "work": f"SmolLM2 in {precision} with a state, a token after {length:,}",
        "unit": "ms",
        "backend": given.backend,
        "moorage": found["moorage_ms"]["mean_ms"],
        "peer": found.get("genai_ms", {}).get("mean_ms"),
        "peer_name": "onnxruntime-genai",
        "limit": LIMITS[precision],
    }
    missed = bool(found["allocations"] or found["copies"])
    if "genai" in sides:
        pairs = zip(*(side.tokens for side in sides.values()), strict=True)
        same = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        found |= {"ratio": row["moorage"] / row["peer"], "same_tokens": same}
        missed |= found["ratio"] > row["limit"] or (precision == "fp32" and same <= count)
    return row | found | {"missed": missed}


def threads(runtime, given):
    count, done, swaps = given.count or 32, threading.Event(), itertools.count()
    network = load(runtime, "int4", given.backend, concurrency=WORKERS)

    def converse(number):
        prompt = noise(16 * CONVERSATIONS)[number : 8 + 9 * number]
        with network.state(len(prompt) + count) as state:
            return list(itertools.islice(ours(state, prompt), count))

    def swap():
        while not done.wait(0.1):
            runtime.set_allocator(given.backend, None)
            next(swaps)

    with network, ThreadPoolExecutor(1) as swapper, ThreadPoolExecutor(WORKERS) as pool:
        alone, swapping = list(map(converse, range(CONVERSATIONS))), swapper.submit(swap)
        try:
            same = list(pool.map(converse, range(CONVERSATIONS))) == alone
        finally:
            done.set()
        swapping.result()
    return {"kind": "threads", "swaps": next(swaps), "same_tokens": same, "missed": not same}


CASES = {
    f"{precision}/{length}": functools.partial(timed, precision, length)
    for precision in LIMITS
    for length in PROMPTS
}

if __name__ == "__main__":
    named = CASES | ({"threads": threads} if "threads" in sys.argv else {})
    sys.exit(cases.run(cases.parser(__doc__, [*CASES, "threads"]), named))
