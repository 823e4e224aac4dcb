"""How near the planner comes to the lower bound, and how quickly.

`python -m benchmarks.planning [hard] [scaling] [models]` runs those parts, or all of them.
"""

import random
import sys
import time
from dataclasses import replace
from pathlib import Path

import moorage
from benchmarks import models
from moorage.planning import Buffer, plan, read_csv
from moorage.planning._solver import compiled

INSTANCES = Path(__file__).resolve().parents[2] / "shared" / "data" / "planning"
MIB = 1 << 20


def timed(*arguments, repeats=1):
    """A plan, and the least time that making it took."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = plan(*arguments)
        seconds.append(time.perf_counter() - start)
    return result, min(seconds)


def variants(buffers):
    """The instance, and two more of its family that a tuned search would not know."""
    chance = random.Random(0)
    yield buffers
    yield [replace(buffer, lower=-buffer.upper, upper=-buffer.lower) for buffer in buffers]
    yield [replace(b, size=max(b.size - chance.choice((0, 0, 1024)), 1024)) for b in buffers]


def hard():
    """MiniMalloc's instances, whose names end in their capacity."""
    paths = sorted(INSTANCES.glob("*.csv"))
    if not paths:
        print("The hard instances belong in ../shared/data/planning.")
        return
    compiled()
    print("instance  buffers  wic/capacity  search/capacity  seconds  reversed  resized")
    for path in paths:
        buffers, capacity = read_csv(path), int(path.stem.rpartition(".")[2])
        runs = [timed(variant, "search", capacity) for variant in variants(buffers)]
        print(
            f"{path.stem.partition('.')[0]:8}{len(buffers):9}"
            f"{plan(buffers, 'wic').size / capacity:14.3f}{runs[0][0].size / capacity:17.3f}"
            + "".join(f"{seconds:9.2f}" for _, seconds in runs)
        )


def chain_like(count):
    """A few sizes and short skips, as in a stack of residual blocks."""
    chance = random.Random(0)
    for step in range(count):
        upper = step + chance.choice((2, 2, 2, 3, 4, 8, 40))
        yield Buffer(step, step, upper, 1024 * chance.choice((1, 2, 4, 16, 64, 98, 196, 784)), 64)


def inference_like(count):
    """A chain in which one tensor in eight skips ahead, and one in 500 far ahead."""
    chance = random.Random(0)
    for step in range(count):
        reach = chance.choices((2, 20, 1000), (437, 62, 1))[0]
        upper = step + chance.randint(2, reach)
        yield Buffer(step, step, upper, 64 * chance.randint(1, 4096), 64)


def training_like(count):
    """Every other tensor is kept for the backward pass, so half of them are in use at once."""
    for buffer in inference_like(count):
        yield replace(buffer, upper=2 * count - buffer.lower) if buffer.id % 2 else buffer


def scaling():
    print("lifetimes       buffers  seconds  waste")
    for lifetimes in (chain_like, inference_like, training_like):
        times = []
        for count in (5_000, 50_000):
            result, seconds = timed(list(lifetimes(count)), repeats=3)
            times.append(seconds)
            print(f"{lifetimes.__name__:15}{count:8}{seconds:9.2f}{result.waste:7.1%}")
        print(f"  ten times the buffers take {times[1] / times[0]:.1f} times as long")


def on_models():
    print("model             buffers  cpu MiB  wic waste  auto waste  auto ms")
    with moorage.Runtime(options={"cpu": {"threads": 2}}) as runtime:
        for name in (*models.IMAGE_SIDES, "minilm"):
            shapes = {key: feed.shape for key, feed in models.inputs(name).items()}
            network = runtime.load(models.path(name), backends=["cpu", "reference"], shapes=shapes)
            report = network.report()
            working = report.memory["cpu"].working_bytes
            buffers = max(report.arenas, key=lambda arena: arena.plan.size).buffers
            network.unload()
            result, seconds = timed(buffers, repeats=3)
            print(
                f"{name:17}{len(buffers):8}{working / MIB:9.2f}"
                f"{plan(buffers, 'wic').waste:11.1%}{result.waste:12.1%}{1000 * seconds:9.1f}"
            )


PARTS = {"hard": hard, "scaling": scaling, "models": on_models}

if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(PARTS):
        sys.exit(__doc__)
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
