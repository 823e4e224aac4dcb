"""The `moorage` command. Private as a whole."""

from moorage.cli.app import main

__all__ = ["main"]
