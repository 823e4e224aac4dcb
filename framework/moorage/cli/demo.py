"""`moorage demo`: a small digit classifier on each backend."""

from __future__ import annotations

import json
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import typer

import moorage
from moorage._progress import progress
from moorage.cli import flags
from moorage.cli.console import print_json, say, table
from moorage.errors import FallbackWarning, MoorageError

if TYPE_CHECKING:
    from moorage.graph.values import Array

_SHOWN = 8
_SHADES = " .:+#@"


def demo(as_json: flags.Json = False) -> None:
    """Classify a few handwritten digits on each available backend."""
    images, labels = _samples()
    with flags.open_runtime(None) as runtime:
        backends = list(runtime._backends.by_id)
    results = []
    for done, backend in enumerate(backends):
        progress(f"Running on {backend}", done, len(backends))
        results.append({"backend": backend} | _in_own_process(backend))
    if as_json:
        print_json({"labels": labels.tolist(), "backends": results})
    else:
        _show(images, labels.tolist(), results)
    if all(result["reason"] for result in results):
        raise typer.Exit(1)


def _samples() -> tuple[Array, Array]:
    import numpy as np

    with np.load(moorage.DEMO_MODEL.with_suffix(".npz")) as samples:
        return samples["images"], samples["labels"]


def _in_own_process(backend: str) -> dict[str, Any]:
    """A first contact with an unknown driver may abort, and must not take the others with it."""
    script = f"import sys, {__name__} as demo; demo._classify(sys.argv[1])"
    child = subprocess.run([sys.executable, "-P", "-c", script, backend], capture_output=True)
    if child.returncode != 0:
        said = child.stderr.decode(errors="replace").strip().splitlines()[-1:]
        ending = f"with status {child.returncode}"
        if child.returncode < 0:
            ending = f"in a crash ({signal.strsignal(-child.returncode)}), likely of its driver"
        return {"reason": " ".join([f"its process ended {ending}.", *said])}
    return dict(json.loads(child.stdout.splitlines()[-1]))


def _classify(backend: str) -> None:
    from moorage import Runtime

    feeds = {"input": _samples()[0]}
    result: dict[str, Any]
    try:
        with (
            Runtime() as runtime,
            warnings.catch_warnings(action="ignore", category=FallbackWarning),
        ):
            shapes = {"input": feeds["input"].shape}
            network = runtime.load(moorage.DEMO_MODEL, backends=[backend], shapes=shapes)
            network.run(feeds)
            start = time.perf_counter()
            logits = network.run(feeds)["logits"]
            seconds = time.perf_counter() - start
            memory = network.report().to_dict()["memory"][backend]
        digits = logits.argmax(axis=1).tolist()
        result = {"reason": None, "digits": digits, "seconds": seconds, "memory": memory}
    except MoorageError as error:
        result = {"reason": str(error)}
    sys.stdout.write(f"\n{json.dumps(result)}\n")


def _show(images: Array, labels: list[int], results: Sequence[dict[str, Any]]) -> None:
    from moorage.memory._sizes import format_size

    shades = (images[:_SHOWN, 0] / images.max() * (len(_SHADES) - 1)).round().astype(int)
    for row in shades.swapaxes(0, 1):
        say(" ".join("".join(_SHADES[shade] for shade in digit) for digit in row))
    say(" ".join(f"{label:^8}" for label in labels[:_SHOWN]) + "\n", "bold")
    rows = (
        (
            each["backend"],
            " ".join(map(str, each["digits"][:_SHOWN])),
            f"{sum(a == b for a, b in zip(each['digits'], labels, strict=True))} of {len(labels)}",
            f"{each['seconds'] * 1e3:.2f} ms",
            format_size(each["memory"]["weight_bytes"]),
            format_size(each["memory"]["working_bytes"]),
        )
        for each in results
        if not each["reason"]
    )
    numbers = ("right", "time", "weights", "working")
    table(("backend", "reads", *numbers), rows, right=numbers)
    for each in results:
        if each["reason"]:
            say(f"\n{each['backend']} did not run: {each['reason']}")
    if not results:
        say("\nNo backend is loaded. `moorage plugins` says why.")
