"""`moorage check`: the conformance kit."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from moorage.cli import flags
from moorage.cli.console import print_json, say
from moorage.errors import InputError


def check(
    backend: Annotated[
        str,
        typer.Argument(
            metavar="BACKEND", help="The id of a backend, or the name of a plugin with operators."
        ),
    ],
    only: Annotated[
        list[str] | None, typer.Option(metavar="CHECK,...", help="Run only these checks.")
    ] = None,
    time_limit: Annotated[
        float,
        typer.Option(min=0, help="Seconds for each check. The verdict may then be incomplete."),
    ] = math.inf,
    full: Annotated[
        bool,
        typer.Option(
            "--full", help="Run all of ONNX's cases and every element type, with no time limit."
        ),
    ] = False,
    model: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE[=INPUTS.npz]", help="A model of your own, to check too."),
    ] = None,
    fail_fast: Annotated[
        bool, typer.Option("--fail-fast", help="Stop at the first failure.")
    ] = False,
    option: flags.Options = None,
    as_json: flags.Json = False,
) -> None:
    """Test that a backend keeps its contract, or that a plugin's operators pass their cases."""
    from moorage.testing import check_backend, check_operators
    from moorage.testing._suite import NOTHING_RAN

    # No backend is opened here, as the checks fork and a driver may not survive that.
    with flags.open_runtime(option) as runtime:
        opened, plugin = runtime._backends.by_id, runtime.plugins.get(backend)
        only_operators = backend not in opened and plugin is not None and bool(plugin.operators)
        own = None if only_operators else runtime._backends[backend]
        definer = runtime.plugins[own.plugin if own else backend]
        options = {name: dict(each.options) for name, each in opened.items()}

    names = flags.backend_list(",".join(only)) if only else None
    if own is None:
        if names or model:
            flag = "--only" if names else "--model"
            raise InputError(f"{flag} is for the checks of a backend, and {backend!r} is none.")
        verdict = check_operators(backend, options=options, isolate=True)
    else:
        verdict = check_backend(
            backend,
            options=options[backend],
            only=names,
            time_limit=time_limit,
            full=full,
            models=list(map(_model, model or ())),
            isolate=True,
            fail_fast=fail_fast,
        )
        if definer.operators and not names and (verdict.passed or not fail_fast):
            operators = partial(check_operators, definer.name, options=options, isolate=True)
            verdict = replace(verdict, results=verdict.results + operators().results)
            if NOTHING_RAN in verdict.gaps and any(
                result.state == "passed" for result in operators(backends=[backend]).results
            ):
                verdict = replace(verdict, gaps=tuple(g for g in verdict.gaps if g != NOTHING_RAN))
    if as_json:
        print_json(verdict.to_dict())
    else:
        say(verdict)
    if not verdict.passed:
        raise typer.Exit(1)


def _model(text: str) -> Any:
    from moorage.cli import files

    path, _, inputs = text.rpartition("=")
    return (path, files.arrays_in(Path(inputs))) if path and not Path(text).exists() else text
