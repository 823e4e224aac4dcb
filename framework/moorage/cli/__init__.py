"""The `moorage` command. Private as a whole."""

import sys

__all__ = ["main"]


def main(arguments: list[str] | None = None) -> None:
    try:
        from moorage.cli import app
    except ModuleNotFoundError as error:  # in an install for compiled files alone
        sys.exit(f"Error: The commands need Moorage with all its dependencies ({error}).")
    app.main(arguments)
