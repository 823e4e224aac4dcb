"""The commands, and the one place where an error becomes a message.

Each command imports what it needs when it runs, so that `--help` is instant.
"""

import os
import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from moorage.cli import bench, check, compile, demo, listing, plan, run
from moorage.cli.console import print_notice, progress_bars, stdout_for_results
from moorage.errors import MoorageError

app = typer.Typer(
    name="moorage",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: tuple[Callable[..., None], ...] = (
    demo.demo,
    listing.plugins,
    listing.backends,
    run.run,
    bench.bench,
    compile.compile,
    plan.plan,
    check.check,
)


class _Command(TyperCommand):
    """Checks for missing arguments, which an older typer takes as None with click 8.3 or later."""

    def invoke(self, ctx: Any) -> Any:
        for each in self.params:
            if each.required and ctx.params.get(each.name) is None:
                ctx.fail(f"Missing {each.param_type_name} {each.metavar or each.opts[0]!r}.")
        return super().invoke(ctx)


for command in _COMMANDS:
    app.command(cls=_Command)(stdout_for_results()(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"moorage {version('moorage')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Run ONNX models on backends that are plugins, in memory that you own."""


def main(arguments: list[str] | None = None) -> None:
    try:
        with warnings.catch_warnings(), progress_bars():
            warnings.showwarning = lambda message, *_, **__: print_notice("Warning", message)
            app(arguments, prog_name="moorage")
    except MoorageError as error:
        print_notice("Error", error)
        sys.exit(1)
    except MemoryError:
        print_notice("Error", "This machine ran out of memory.")
        sys.exit(1)
    except BrokenPipeError:  # the reader left early, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:  # such as a full disk under standard output
        print_notice("Error", error)
        sys.exit(1)
