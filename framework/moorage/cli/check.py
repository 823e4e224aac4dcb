"""`moorage check`: the conformance kit."""

from dataclasses import replace
from typing import Annotated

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
        float, typer.Option(min=0, help="Seconds for each check of the operators; inf for none.")
    ] = 15.0,
    full: Annotated[
        bool, typer.Option("--full", help="Run all of ONNX's cases, with no time limit.")
    ] = False,
    option: flags.Options = None,
    as_json: flags.Json = False,
) -> None:
    """Test that a backend keeps its contract, or that a plugin's operators pass their cases."""
    from moorage.testing import check_backend, check_operators

    with flags.open_runtime(option) as runtime:
        opened, plugin = runtime._backends.by_id, runtime.plugins.get(backend)
        only_operators = backend not in opened and plugin is not None and bool(plugin.operators)
        own = None if only_operators else runtime._backends[backend].require()
        definer = runtime.plugins[own.plugin if own else backend]
        options = {name: dict(each.options) for name, each in opened.items()}

    names = flags.backend_list(",".join(only)) if only else None
    if own is None:
        if names:
            raise InputError(
                f"--only chooses among the checks of a backend, and {backend!r} is none."
            )
        verdict = check_operators(backend, options=options)
    else:
        verdict = check_backend(
            backend, options=options[backend], only=names, time_limit=time_limit, full=full
        )
        if definer.operators and not names:
            added = check_operators(definer.name, options=options).results
            verdict = replace(verdict, results=verdict.results + added)
    if as_json:
        print_json(verdict.to_dict())
    else:
        say(verdict)
    if not verdict.passed:
        raise typer.Exit(1)
