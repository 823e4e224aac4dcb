"""`moorage check`: the conformance kit."""

from typing import Annotated

import typer

from moorage.cli import flags
from moorage.cli.console import print_json, say


def check(
    backend: Annotated[str, typer.Argument(metavar="BACKEND", help="The id of a backend.")],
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
    """Test that a backend keeps its contract, and that what it claims is true."""
    with flags.open_runtime(option) as runtime:
        options = runtime._backends[backend].require().options

    from moorage.testing import check_backend

    names = flags.backend_list(",".join(only)) if only else None
    verdict = check_backend(backend, options=options, only=names, time_limit=time_limit, full=full)
    if as_json:
        print_json(verdict.to_dict())
    else:
        say(verdict)
    if not verdict.passed:
        raise typer.Exit(1)
