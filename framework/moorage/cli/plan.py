"""`moorage plan`: a memory plan and its picture."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moorage._text import printable
from moorage.cli import flags
from moorage.cli.console import print_json, print_notice, say, table
from moorage.cli.sizes import Sizes
from moorage.errors import InputError, MoorageError, unknown

if TYPE_CHECKING:
    from moorage import Runtime
    from moorage.planning import Buffer, Plan, Strategy

_SEARCHING = ("auto", "search")
_MAX_LISTED = 10


def plan(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="MODEL_OR_CSV",
            help="A model file, or a table with the columns id,lower,upper,size[,alignment].",
            show_default=False,
        ),
    ],
    strategy: Annotated[
        str,
        typer.Option(
            "--strategy",
            "-s",
            metavar="NAME",
            help="auto, search, greedy, wic, first-fit, blob, bump, or a plugin's.",
        ),
    ] = "auto",
    capacity: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Fit this, such as 1048576 or 1MiB, or fail.")
    ] = None,
    time_limit: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long a search may take.")
    ] = 60,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="OUT.csv", help="Save the offsets.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="OUT.svg", help="Draw time against address.")
    ] = None,
    compare: Annotated[
        bool, typer.Option(help="Also try the strategies that do not search.")
    ] = True,
    train: Annotated[
        str | None,
        typer.Option(metavar="OPTIMIZER", help="Plan a training step: sgd, momentum or adam."),
    ] = None,
    manager: Annotated[
        str, typer.Option(metavar="NAME", help="With --train, the memory manager to show in full.")
    ] = "activations",
    backend: flags.Backends = None,
    shape: flags.Shapes = None,
    dim: flags.Dims = None,
    option: flags.Options = None,
    as_json: flags.Json = False,
) -> None:
    """Plan the working memory of a model, or the buffers in a CSV file."""
    from moorage import planning
    from moorage.memory._sizes import parse_size

    _refuse_to_overwrite(source, output, plot)
    limit = None if capacity is None else parse_size(capacity)
    sizes = Sizes.parse(shape, dim)
    with flags.open_runtime(option) as runtime:
        strategies = runtime._backends.registry.planners()
        if strategy not in strategies:
            raise unknown("strategy", strategy, strategies)
        managers = {}
        if train is not None:
            from moorage.cli.managers import managers_of

            managers = managers_of(runtime, source, train, backend, sizes.tops())
            if manager not in managers:
                raise unknown("memory manager", manager, managers)
            buffers: Sequence[Buffer] = managers[manager].buffers
        elif _is_model(runtime, source):
            buffers = _largest_arena(runtime, source, backend, sizes.tops())
        elif backend or shape or dim or option:
            raise InputError(
                "--backend, --shape, --dim and --option are for models, not for tables."
            )
        else:
            buffers = planning.read_csv(source)
    if sizes.vary:
        print_notice("Note", "Each range is planned at its largest size.")
    chosen = planning.plan(buffers, strategies[strategy], limit, time_limit=time_limit)
    if output is not None:
        planning.write_csv(output, buffers, chosen)
    if plot is not None:
        planning.write_svg(plot, buffers, chosen, title=source.name)
    others = {name: one for name, one in strategies.items() if name not in (strategy, *_SEARCHING)}
    result = {
        "strategy": strategy,
        "capacity": limit,
        **_describe(buffers, chosen),
        "comparison": list(_compare(buffers, others)) if compare else [],
    }
    if managers:
        plans = {name: arena.plan for name, arena in managers.items()} | {manager: chosen}
        totals = {name: {"size": p.size, "lower_bound": p.lower_bound} for name, p in plans.items()}
        result |= {"manager": manager, "managers": totals}
    (print_json if as_json else _show)(result)


def _refuse_to_overwrite(*paths: Path | None) -> None:
    given = [os.path.realpath(path) for path in paths if path is not None]
    if len(set(given)) < len(given):
        raise InputError("The input, --output and --plot must be different files.")


def _is_model(runtime: Runtime, source: Path) -> bool:
    from moorage.formats.sources import File

    if source.suffix.lower() == ".onnx":
        return True
    with suppress(OSError):  # reading it as a table will say what is wrong
        if source.is_file():
            file = File(source)
            tagged = file.read(0, 1) == b"\x08"  # the tag of ModelProto's first field
            return tagged or bool(runtime._formats().recognising(file))
    return False


def _largest_arena(
    runtime: Runtime, model: Path, backend: str | None, sizes: Sizes
) -> Sequence[Buffer]:
    from moorage.cli import files

    backends = flags.backend_list(backend)
    network = runtime.load(model, backends=backends, shapes=sizes.shapes, dims=sizes.dims)
    if not network.report().arenas:  # open dimensions leave the plan to the first run
        feeds = files.random_inputs(sizes.largest(network.inputs))
        network.run(feeds)
        used = ", ".join(f"{name}={'x'.join(map(str, feed.shape))}" for name, feed in feeds.items())
        print_notice("Note", f"This is the plan for {used}. Choose others with --shape or --dim.")
    arenas = sorted(network.report().arenas, key=lambda arena: -arena.plan.size)
    if len(arenas) > 1:
        each = ", ".join(f"{_bytes(arena.plan.size)} on {arena.backend}" for arena in arenas)
        print_notice("Note", f"The model has {len(arenas)} arenas, and this is the first: {each}.")
    return arenas[0].buffers if arenas else ()


def _describe(buffers: Sequence[Buffer], chosen: Plan) -> dict[str, Any]:
    from moorage.planning import peak

    highest = peak(buffers)
    return {
        "buffers": len(buffers),
        "size": chosen.size,
        "lower_bound": chosen.lower_bound,
        "waste": chosen.waste,
        "peak": {"step": highest.step, "buffers": [asdict(buffer) for buffer in highest.buffers]},
        "offsets": dict(chosen.offsets),
    }


def _compare(
    buffers: Sequence[Buffer], strategies: Mapping[str, Strategy]
) -> Iterator[dict[str, Any]]:
    from moorage import planning

    for name, strategy in strategies.items():
        try:
            other = planning.plan(buffers, strategy)
        except MoorageError as error:
            print_notice("Warning", f"{name} is left out of the comparison. {error}")
        else:
            yield {"strategy": name, "size": other.size, "waste": other.waste}


def _show(result: Mapping[str, Any]) -> None:
    if "managers" in result:
        _show_managers(result["managers"], result["manager"])
    say(f"{result['buffers']:,} buffers, planned by {result['strategy']}", "bold")
    say(f"  size         {_bytes(result['size'])}")
    say(f"  lower bound  {_bytes(result['lower_bound'])}")
    say(f"  waste        {result['waste']:.2%}")
    if result["capacity"] is not None:
        say(f"  capacity     {_bytes(result['capacity'])}")
    if result["peak"]["buffers"]:
        _show_peak(result["peak"], result["lower_bound"])
    if result["comparison"]:
        say()
        ranked = sorted([result, *result["comparison"]], key=lambda each: each["size"])
        rows = ((each["strategy"], f"{each['size']:,}", f"{each['waste']:.2%}") for each in ranked)
        table(("strategy", "bytes", "waste"), rows, right=("bytes", "waste"))


def _show_managers(managers: Mapping[str, Mapping[str, int]], shown: str) -> None:
    total = {key: sum(each[key] for each in managers.values()) for key in ("size", "lower_bound")}
    plans = {**managers, "all": total}.items()
    rows = ((name, f"{each['size']:,}", f"{each['lower_bound']:,}") for name, each in plans)
    table(("manager", "bytes", "lower bound"), rows, right=("bytes", "lower bound"))
    say(f"\nThe {shown} manager:")


def _show_peak(peak: Mapping[str, Any], total: int) -> None:
    say(f"\nThe peak is at step {peak['step']}:")
    listed, rest = peak["buffers"][:_MAX_LISTED], peak["buffers"][_MAX_LISTED:]
    parts = [(b["id"], b["size"], f"[{b['lower']}, {b['upper']})") for b in listed]
    if rest:
        parts.append((f"and {len(rest):,} more", sum(buffer["size"] for buffer in rest), ""))
    rows = (
        (printable(str(name)), f"{size:,}", f"{size / total:.0%}", steps)
        for name, size, steps in parts
    )
    table(("buffer", "bytes", "share", "steps"), rows, right=("bytes", "share"))


def _bytes(count: int) -> str:
    from moorage.memory._sizes import format_size

    return f"{count:,} bytes" + (f" ({format_size(count)})" if count >= 1024 else "")
