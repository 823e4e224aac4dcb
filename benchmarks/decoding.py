"""Decoders, a token at a time through plain `run`, beside onnxruntime on two threads.

    python -m benchmarks.decoding [CASE...] [--count N] [--backend ID] [--json]

    time/MODEL     each token after a prompt of 128, the first included, and whether they are equal
    added/smollm2  what a new length of the cache adds to a run
    plans/MODEL    the plans over their bounds, and the arena over the largest plan so far

MODEL is smollm2 or whisper-decoder. Each side decodes greedily, and feeds its own cache back. The
prompts and the sound are seeded noise. The exit status is 1 if a figure is over its limit.
"""

import functools
import sys

import numpy as np

from benchmarks import cases, models, streams
from benchmarks.cpu import difference
from benchmarks.shapes import shuffled

PROMPT, TOKENS = 128, 128
TIME_LIMIT, ADDED_LIMIT_MS = 1.0, 2.0
SHORT_CACHES = 150

# Whisper's vocabulary has its text first, and then its marks.
TEXT_TOKENS, PREVIOUS_TEXT = 50257, 50361
TRANSCRIBE_ENGLISH = (50258, 50259, 50359, 50363)


def noise(count):
    return np.random.default_rng(0).integers(1000, 30000, count).tolist()


def cache_names(layers, *parts):
    return [
        f"past_key_values.{layer}.{part}{kind}"
        for layer in range(layers)
        for part in parts or ("",)
        for kind in ("key", "value")
    ]


def fed_back(outputs, names):
    return {name: outputs[name.replace("past_key_values", "present")] for name in names}


def smollm2_feeds(tokens, past, cache=None):
    """The feeds for these tokens after `past` others, whose cache is by default zeros."""
    total = past + len(tokens)
    return {
        "input_ids": np.array([tokens], np.int64),
        "attention_mask": np.ones((1, total), np.int64),
        "position_ids": np.arange(past, total, dtype=np.int64)[np.newaxis],
    } | (cache or {name: np.full((1, 3, past, 64), 0, np.float32) for name in cache_names(30)})


def smollm2(count, run):
    """After the prompt and each token: the tokens so far, and the last one's scores."""
    feeds, tokens, names = smollm2_feeds(noise(PROMPT), 0), [], cache_names(30)
    for past in range(PROMPT, PROMPT + count + 1):
        outputs = run(feeds)
        scores = outputs["logits"][0, -1]
        tokens = [*tokens, int(scores.argmax())]
        yield tokens, scores
        feeds = smollm2_feeds(tokens[-1:], past, fed_back(outputs, names))


@functools.cache
def encoded_sound():
    spectrum = np.random.default_rng(0).uniform(-1, 1, (1, 80, 3000)).astype(np.float32)
    return streams.peer("whisper-encoder")({"input_features": spectrum})["last_hidden_state"]


def whisper(count, run):
    """As `smollm2`. The prompt fills the cache of the encoder's keys and values, which then stays.

    Only text is chosen, so that the mark for the end does not cut it short.
    """
    every, growing = cache_names(4, "decoder.", "encoder."), cache_names(4, "decoder.")
    prompt = [PREVIOUS_TEXT, *noise(PROMPT - 1 - len(TRANSCRIBE_ENGLISH)), *TRANSCRIBE_ENGLISH]
    feeds = {
        "input_ids": np.array([prompt], np.int64),
        "encoder_hidden_states": encoded_sound(),
        "use_cache_branch": np.array([False]),
    } | {name: np.zeros((1, 6, 0, 64), np.float32) for name in every}
    tokens = []
    for _ in range(count + 1):
        outputs = run(feeds)
        scores = outputs["logits"][0, -1]
        feeds = feeds | fed_back(outputs, growing if tokens else every)
        tokens = [*tokens, int(scores[:TEXT_TOKENS].argmax())]
        feeds["input_ids"] = np.array([tokens[-1:]], np.int64)
        feeds["use_cache_branch"] = np.array([True])
        yield tokens, scores


DECODERS = {"smollm2": smollm2, "whisper-decoder": whisper}


def loader(runtime, given):
    return lambda model: runtime.load(models.path(model), backends=[given.backend])


def work(model, given):
    return functools.partial(DECODERS[model], given.count or TOKENS)


def timed(model, runtime, given):
    with loader(runtime, given)(model) as network:
        ours, theirs = streams.Side(network.run), streams.peer(model)
        pairs = list(streams.in_turns((ours, theirs), work(model, given)))
        delayed = network.report().to_dict().get("delayed_runs")
    found = streams.compared(ours.times[1:], theirs.times[1:], TIME_LIMIT)
    found["moorage"]["prompt_ms"] = ours.times[0]
    found["onnxruntime"]["prompt_ms"] = theirs.times[0]
    (our_tokens, _), (their_tokens, _) = pairs[-1]
    error = float(np.max([difference([a], [b]) for (_, a), (_, b) in pairs]))
    same = our_tokens == their_tokens
    found |= {"delayed_runs": delayed, "same_tokens": same, "error": error}
    missed = found["ratio"] > TIME_LIMIT or not same or not error < streams.TOLERANCE
    return {"kind": "time", "model": model, **found, "missed": missed}


def added(runtime, given):
    shapes = shuffled([([1000], past) for past in range(1, 1 + (given.count or SHORT_CACHES))])
    return streams.added(loader(runtime, given), "smollm2", smollm2_feeds, shapes, ADDED_LIMIT_MS)


def plans(model, runtime, given):
    return streams.plans(loader(runtime, given), model, work(model, given))


CASES = {
    **{f"time/{model}": functools.partial(timed, model) for model in DECODERS},
    "added/smollm2": added,
    **{f"plans/{model}": functools.partial(plans, model) for model in DECODERS},
}

if __name__ == "__main__":
    sys.exit(cases.run(cases.parser(__doc__, CASES), CASES))
