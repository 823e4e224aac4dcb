"""`moorage compile`: a model to a file that starts at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moorage.cli import flags
from moorage.cli.console import print_json, say, table
from moorage.cli.sizes import Sizes
from moorage.errors import InputError

if TYPE_CHECKING:
    from moorage import Runtime


def compile(
    model: flags.Model,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Default: MODEL's name, as .moorage."),
    ] = None,
    backend: flags.Backends = None,
    target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME,...", help="Instruction sets, such as avx2,neon. Default: ours."
        ),
    ] = None,
    shape: flags.Shapes = None,
    dim: flags.Dims = None,
    state: Annotated[
        list[str] | None,
        typer.Option(metavar="OUTPUT=INPUT", help="Such as 'present.*=past_key_values.*'."),
    ] = None,
    option: flags.Options = None,
    as_json: flags.Json = False,
) -> None:
    """Compile a model to one file, for `runtime.load_compiled`."""
    from moorage import Runtime

    sizes, output = Sizes.parse(shape, dim), output or Path(f"{model.stem}.moorage")
    with Runtime() as probe:
        whole, builds = _options(probe, option or (), target or ())
    with Runtime(options=whole) as runtime:
        runtime.compile(
            model,
            output,
            backends=flags.backend_list(backend),
            shapes=sizes.shapes,
            dims=sizes.dims,
            state=dict(map(_pair, state or ())) or None,
            options=builds,
        )
    summary = _summary(output)
    if as_json:
        print_json(summary)
    else:
        _show(summary)


def _pair(text: str) -> tuple[str, str]:
    output, _, fed = text.partition("=")
    if not (output and fed):
        raise InputError(f"--state takes OUTPUT=INPUT, not {text!r}.")
    return output, fed


def _options(
    runtime: Runtime, assignments: Sequence[str], targets: Sequence[str]
) -> tuple[dict[str, dict[str, Any]], dict[str, dict[str, Any]]]:
    """Those for the runtime, and those that list what to make a build for."""
    whole: dict[str, dict[str, Any]] = {}
    builds: dict[str, dict[str, Any]] = {}
    given = list(flags.assignments(assignments))
    for text in targets:
        opened = runtime._backends.all().items()
        takers = [k for k, each in opened if "target" in each.backend.options]
        if not takers:
            raise InputError("--target sets the option `target`, which no backend here has.")
        given += [(backend, "target", text) for backend in takers]
    for backend, name, text in given:
        declared = runtime._backends[backend].backend.options.get(name)
        if declared and declared.per_build:
            values = builds.setdefault(backend, {}).setdefault(name, [])
            values += (flags.typed(each.strip(), declared.type) for each in text.split(","))
        else:
            value = flags.typed(text, declared.type) if declared else text
            whole.setdefault(backend, {})[name] = value
    return whole, builds


def _summary(path: Path) -> dict[str, Any]:
    from moorage.storage.archive import Archive

    if not path.is_file():  # a pipe cannot be read back
        return {"file": str(path), "bytes": None, "builds": []}
    builds = [build["machines"] for build in Archive(path).index["builds"]]
    return {"file": str(path), "bytes": path.stat().st_size, "builds": builds}


def _described(machine: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} {each}" for key, each in machine.items() if type(each) is not dict)


def _show(summary: Mapping[str, Any]) -> None:
    from moorage.memory._sizes import format_size

    if summary["builds"]:
        rows = (
            (number, backend, _described(machine))
            for number, machines in enumerate(summary["builds"], 1)
            for backend, machine in machines.items()
        )
        table(("build", "backend", "for"), rows, right=("build",))
        say(f"\nWrote {summary['file']}, {format_size(summary['bytes'])}.")
