"""Five libraries that call onnxruntime, run unmodified on it and on `moorage.ort`.

    python -m benchmarks.libraries [LIBRARY...] [--count N] [--json]

Each side is a new process with the library's own settings, and Moorage's cannot import the real
package. An earlier process has filled the cache of kernels. The sides take turns, one input at a
time; no input comes twice, and sizes differ. The time is that of the library's whole call, summed
over all inputs, and so counts the first, in which Moorage specialises. Importing the library and
loading its models is a row of its own. `inputs.py` says what the inputs are.

The exit status is 1 if the results differ, or if Moorage takes longer over the inputs.
"""

import argparse
import json
import pickle
import sys
import time
from contextlib import ExitStack

import numpy as np

from benchmarks.libraries import environments, inputs, work

SIDES = "moorage", "onnxruntime"
TOLERANCE = 5e-3
PAUSE_SECONDS = 0.05
"""Long enough for one side's threads to stop spinning before the other's turn."""


def ask(process, item):
    time.sleep(PAUSE_SECONDS)
    pickle.dump(item, process.stdin)
    process.stdin.flush()
    return pickle.load(process.stdout)


def started(name, side):
    return environments.start(side, ["-m", work.__name__, name, side])


def warm_up(name, items):
    """Fill the caches of kernels and of bytecode."""
    for side in SIDES:
        with started(name, side) as process:
            pickle.load(process.stdout)
            for item in items if side == "moorage" else ():
                ask(process, item)


def measure(name, count=None):
    library = work.LIBRARIES[name]
    items, starts, seconds = library.inputs()[:count], [], []
    warm_up(name, items[:2])
    same, error = True, 0.0
    with ExitStack() as stack:
        processes = []
        for side in SIDES:
            processes.append(stack.enter_context(started(name, side)))
            starts.append(pickle.load(processes[-1].stdout)[0])
        for item in items:
            taken, results = zip(*(ask(process, item) for process in processes), strict=True)
            seconds.append(taken)
            (exact, ours), (expected, theirs) = results
            if same := same and exact == expected:
                error = float(np.maximum(error, np.abs(ours - theirs).max()))
    totals, later = np.sum(seconds, axis=0), np.sum(seconds[1:], axis=0)
    checks = {"same": same and error < TOLERANCE, "error": error}
    yield (
        row(f"{library.title}, {len(items)} {library.items}", totals, 1.0)
        | checks
        | {"ratio_after_first": later[0] / later[1]}
    )
    yield row(f"{library.title}, import and load", starts, None)


def row(title, seconds, limit):
    ours, theirs = map(float, seconds)
    figures = {"moorage": ours, "peer": theirs, "ratio": ours / theirs, "limit": limit}
    return {"work": title, "unit": "s", "peer_name": "onnxruntime", **figures}


def prepare():
    inputs.prepare()
    if not (inputs.HOME / "speech.npy").exists():
        environments.start("onnxruntime", ["-m", work.__name__, "record"]).communicate()


def line(found):
    text = "{work}: {moorage:.2f} s against {peer:.2f} s, {ratio:.2f}×"
    if "same" in found:
        text += " ({ratio_after_first:.2f}× after the first); error {error:.1e}"
        text += "" if found["same"] else "; THE RESULTS DIFFER"
    return text.format(**found)


def main():
    flags = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flags.add_argument("libraries", nargs="*", help=", ".join(work.LIBRARIES))
    flags.add_argument("--count", type=int, help="only so many inputs, at least 2")
    flags.add_argument("--json", action="store_true")
    given = flags.parse_args()
    if strangers := set(given.libraries) - work.LIBRARIES.keys():
        flags.error(f"unknown libraries: {sorted(strangers)}")
    prepare()
    rows = []
    for name in given.libraries or work.LIBRARIES:
        for found in measure(name, given.count):
            rows.append(found)
            print(line(found), file=sys.stderr if given.json else sys.stdout, flush=True)
    if given.json:
        print(json.dumps(rows))
    return any(each["ratio"] > each["limit"] or not each["same"] for each in rows if each["limit"])


if __name__ == "__main__":
    sys.exit(main())
