"""The one message for a system on which Moorage cannot run models."""

import sys

from moorage.errors import UnsupportedError

_LINUX = ("linux", "android")
_OTHERS = {"win32": ("Windows", "WSL 2"), "darwin": ("macOS", "a Linux container")}


class PlatformError(UnsupportedError, ImportError):
    """A package that needs Linux was imported elsewhere."""


def require_linux() -> None:
    if sys.platform not in _LINUX:
        system, way_out = _OTHERS.get(sys.platform, (sys.platform, "a Linux virtual machine"))
        raise PlatformError(
            f"Moorage runs models only on Linux, and this is {system}: use {way_out}. "
            "What works here is the memory planner, as the Python package `moorage.planning`."
        )
