"""`moorage run`: one inference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moorage.cli import flags
from moorage.cli.console import print_json, print_notice, say, table
from moorage.cli.sizes import Sizes
from moorage.errors import InputError

if TYPE_CHECKING:
    from moorage.graph.values import Array

_IMAGES = "Images"
_TOP = 5


def run(
    model: flags.Model,
    backend: flags.Backends = None,
    inputs: flags.Inputs = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="OUT.npz", help="Save the outputs.")
    ] = None,
    shape: flags.Shapes = None,
    dim: flags.Dims = None,
    allocator: flags.Allocators = None,
    option: flags.Options = None,
    labels: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Class names, one a line: show the top five."),
    ] = None,
    compare: Annotated[
        str | None, typer.Option(metavar="ID", help="Check the outputs against this backend.")
    ] = None,
    resize: Annotated[
        str | None,
        typer.Option(metavar="WxH", help="Default: the model's.", rich_help_panel=_IMAGES),
    ] = None,
    mean: Annotated[
        str, typer.Option(metavar="M[,M,M]", help="Taken from 0..255.", rich_help_panel=_IMAGES)
    ] = "0",
    scale: Annotated[
        str, typer.Option(metavar="S[,S,S]", help="Then times this.", rich_help_panel=_IMAGES)
    ] = "1",
    order: Annotated[
        str, typer.Option(metavar="rgb|bgr", help="What the model wants.", rich_help_panel=_IMAGES)
    ] = "rgb",
    as_json: flags.Json = False,
) -> None:
    """Run a model once. With no --input, it gets seeded random values."""
    from moorage.cli import allocators, files
    from moorage.cli import compare as comparing
    from moorage.cli.images import Preparation

    names = None if labels is None else files.read_labels(labels)
    sizes = Sizes.parse(shape, dim)
    with flags.open_runtime(option) as runtime:
        backends = allocators.choose(runtime, allocator, flags.backend_list(backend))
        network = runtime.load(model, backends=backends, shapes=sizes.shapes, dims=sizes.dims)
        feeds = files.read_inputs(inputs, network.inputs, Preparation(resize, mean, scale, order))
        if not inputs and network.inputs:
            feeds = files.random_inputs(sizes.largest(network.inputs))
            print_notice("Note", "No --input was given, so the inputs are seeded random values.")
        outputs, report = files.as_arrays(network.run(feeds)), network.report()
        result: dict[str, Any] = {
            "outputs": {name: _summary(array) for name, array in outputs.items()},
            "top": None if names is None else _top(outputs, names),
            "comparison": None,
            "report": report.to_dict(),
        }
        if output is not None:
            files.write_outputs(output, outputs)
        if compare is not None:
            sides = (
                backends or [info.id for info in runtime.find()],
                flags.backend_list(compare) or [],
            )
            result["comparison"] = comparing.compare(runtime, model, feeds, outputs, sides)
    if as_json:
        print_json(result)
    else:
        _show(result, str(report))
    if result["comparison"] and not result["comparison"]["agree"]:
        raise typer.Exit(1)


def _summary(array: Array) -> dict[str, Any]:
    numbers = None if array.dtype.kind == "U" or not array.size else array.real.astype("float64")
    ends = (None, None) if numbers is None else (float(numbers.min()), float(numbers.max()))
    return {"shape": list(array.shape), "dtype": str(array.dtype), "min": ends[0], "max": ends[1]}


def _top(outputs: Mapping[str, Array], labels: Sequence[str]) -> list[dict[str, Any]]:
    """The best classes of the first item in the first output that has a score for each label."""
    scored = [
        a for a in outputs.values() if a.dtype.kind != "U" and a.size and len(labels) in a.shape
    ]
    scored = [a for a in scored if len(labels) in (a.shape[-1], a.size // len(a))]
    if not scored:
        shapes = {name: list(array.shape) for name, array in outputs.items()}
        raise InputError(f"There are {len(labels)} labels, and no output has as many: {shapes}.")
    scores = scored[0].reshape(-1, len(labels))[0].astype("float64")
    best = (-scores).argsort(kind="stable")[:_TOP].tolist()
    return [{"index": at, "label": labels[at], "score": float(scores[at])} for at in best]


def _show(result: Mapping[str, Any], report: str) -> None:
    def number(value: float | None) -> str:
        return "" if value is None else f"{value:.5g}"

    rows = (
        (name, each["dtype"], each["shape"], number(each["min"]), number(each["max"]))
        for name, each in result["outputs"].items()
    )
    table(("output", "dtype", "shape", "min", "max"), rows, right=("min", "max"))
    if result["top"]:
        say()
        best = ((each["index"], number(each["score"]), each["label"]) for each in result["top"])
        table(("class", "score", "label"), best, right=("class", "score"))
    say(f"\n{report}")
    if result["comparison"]:
        _show_comparison(result["comparison"])


def _show_comparison(comparison: Mapping[str, Any]) -> None:
    error, first = max(comparison["errors"].values(), default=0), comparison["first_difference"]
    verdict = "Agrees with" if comparison["agree"] else "Differs from"
    say(f"\n{verdict} {comparison['backend']}: the error is {error:.2g} of the largest value.")
    if first:
        say(f"It starts at {first['op']} node {first['node']!r}, by {first['error']:.2g}.")
    elif not comparison["agree"]:
        say("Node by node they agree, so the difference lies in a fused step.")
