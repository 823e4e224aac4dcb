"""Sentences and pages of sizes that the network has not seen, beside onnxruntime on two threads.

    python -m benchmarks.shapes [CASE...] [--count N] [--ranges] [--backend ID] [--json]

    flat          whether memory stays flat over MiniLM's shapes, once the largest has run
    time/MODEL    random shapes, each run once; the first run after the load counts too
    added/minilm  what a new shape adds to a run
    plans/MODEL   the plans over their bounds, and the arena over the largest plan so far

MODEL is minilm, ppocr-detection or ppocr-recognition. Like onnxruntime, the load is told nothing of
the shapes to come, unless `--ranges` is given. The exit status is 1 if a figure is over its limit.
"""

import functools
import itertools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks import cases, models, streams
from benchmarks.cpu import difference
from benchmarks.soak import resources
from moorage.memory import Track
from moorage_cpu import HostAllocator

ADDED_LIMIT_MS = 0.3
SHORT_SHAPES = 200
SLACK_MIB = 32
"""Caches fill, and a few more kernels may be compiled."""


@dataclass(frozen=True)
class Stream:
    """A model's random shapes."""

    model: str
    inputs: tuple[str, ...]
    axes: tuple[range, ...]
    """The sizes that each axis of each input takes."""
    feeds: Callable
    count: int
    limit: float | None
    """The most that Moorage may take, as a share of onnxruntime's time."""

    def shapes(self, count=None):
        """No shape comes twice."""
        return shuffled(list(itertools.product(*self.axes)))[: count or self.count]

    def work(self, count=None):
        return lambda run: (run(self.feeds(*shape)) for shape in self.shapes(count))

    @property
    def ranges(self):
        return dict.fromkeys(self.inputs, self.axes)


def shuffled(items):
    return [items[at] for at in np.random.default_rng(0).permutation(len(items))]


@functools.cache
def page():
    """Lines of black text on white, as PP-OCR's inputs are scaled."""
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("L", (960, 960), 255)
    line = "Pack my box with five dozen liquor jugs, 1234567890. " * 3
    lines = "\n".join(line[start:] for start in range(24))
    ImageDraw.Draw(image).text((4, 6), lines, 0, ImageFont.load_default(28), spacing=22)
    return np.asarray(image, np.float32) / 127.5 - 1


def crop(batch, channels, height, width):
    return {"x": np.tile(page()[:height, :width], (batch, channels, 1, 1))}


_RGB, _SIDES = range(3, 4), range(320, 961, 32)
_TOKENS = ("input_ids", "attention_mask", "token_type_ids")
MINILM = Stream("minilm", _TOKENS, (range(1, 9), range(1, 257)), models.sentences, 500, 0.85)
DETECTION = Stream("ppocr-detection", ("x",), (range(1, 2), _RGB, _SIDES, _SIDES), crop, 100, 0.6)
RECOGNITION = Stream(
    "ppocr-recognition", ("x",), (range(1, 7), _RGB, range(48, 49), range(48, 641)), crop, 100, None
)
STREAMS = MINILM, DETECTION, RECOGNITION


def loader(stream, runtime, given):
    shapes = stream.ranges if given.ranges else None
    return lambda model: runtime.load(models.path(model), backends=[given.backend], shapes=shapes)


def timed(stream, runtime, given):
    with loader(stream, runtime, given)(stream.model) as network:
        ours, theirs = streams.Side(network.run), streams.peer(stream.model)
        pairs = streams.in_turns((ours, theirs), stream.work(given.count))
        errors = [difference(a.values(), b.values()) for a, b in pairs]
        delayed = network.report().to_dict().get("delayed_runs")
    found = streams.compared(ours.times, theirs.times, stream.limit)
    found |= {"delayed_runs": delayed, "error": float(np.max(errors))}
    missed = found["ratio"] > (stream.limit or math.inf) or not found["error"] < streams.TOLERANCE
    return {"kind": "time", "model": stream.model, **found, "missed": missed}


def added(runtime, given):
    shortest = sorted(itertools.product(*MINILM.axes), key=math.prod)[: given.count or SHORT_SHAPES]
    load = loader(MINILM, runtime, given)
    return streams.added(load, "minilm", MINILM.feeds, shuffled(shortest), ADDED_LIMIT_MS)


def plans(stream, runtime, given):
    """Never with ranges, for the load would then reserve the arena of the largest shape."""

    def load(model):
        return runtime.load(models.path(model), backends=[given.backend])

    return streams.plans(load, stream.model, stream.work(given.count))


def flat(runtime, given):
    tracked, shapes = Track(HostAllocator()), MINILM.shapes(given.count)
    with runtime.load(models.path("minilm"), allocators={given.backend: tracked}) as network:
        network.run(MINILM.feeds(*(sizes[-1] for sizes in MINILM.axes)))
        held, resident = tracked.stats.live_bytes, [resources()["resident MiB"]]
        for part in (shapes[: len(shapes) // 5], shapes[len(shapes) // 5 :]):
            for shape in part:
                network.run(MINILM.feeds(*shape))
            resident.append(resources()["resident MiB"])
    growth = tracked.stats.peak_bytes - held
    return {
        "kind": "flat",
        "model": "minilm",
        "runs": len(shapes),
        "allocator_growth": growth,
        "early_growth_mib": resident[1] - resident[0],
        "late_growth_mib": resident[2] - resident[1],
        "missed": growth > 0 or resident[2] - resident[0] > SLACK_MIB,
    }


CASES = {
    # The first, for growth could hide in memory that another case had freed.
    "flat": flat,
    **{f"time/{stream.model}": functools.partial(timed, stream) for stream in STREAMS},
    "added/minilm": added,
    **{f"plans/{stream.model}": functools.partial(plans, stream) for stream in STREAMS},
}


def main():
    flags = cases.parser(__doc__, CASES)
    flags.add_argument("--ranges", action="store_true", help="declare the ranges at the load")
    return cases.run(flags, CASES)


if __name__ == "__main__":
    sys.exit(main())
