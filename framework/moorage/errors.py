"""Every error that Moorage raises. Each also inherits the built-in that fits it."""

from collections.abc import Iterable

__all__ = [
    "AllocatorError",
    "BackendError",
    "FallbackWarning",
    "FileError",
    "InputError",
    "ModelError",
    "MoorageError",
    "OutOfMemoryError",
    "PlanError",
    "PluginError",
    "PluginWarning",
    "ProtectedError",
    "RecompileWarning",
    "StateError",
    "UnsupportedError",
    "unknown",
]


class MoorageError(Exception):
    """The base of them all."""


class InputError(MoorageError, ValueError):
    """An argument, an option or an input tensor is wrong."""


class FileError(MoorageError, OSError):
    """A file or a file descriptor cannot be read or written."""


class ModelError(MoorageError, ValueError):
    """The model is damaged, of an unknown format, or is past a stated limit."""


class UnsupportedError(MoorageError, NotImplementedError):
    """The request is valid, but the chosen backends cannot meet it."""


class PlanError(MoorageError, ValueError):
    """No memory plan was found, or a strategy returned an invalid one."""


class PluginError(MoorageError, RuntimeError):
    """A plugin broke its contract."""


class BackendError(MoorageError, RuntimeError):
    """A backend is unavailable here, or its device failed."""


class AllocatorError(MoorageError, RuntimeError):
    """An allocator broke its contract, or was refused by a backend."""


class OutOfMemoryError(MoorageError, MemoryError):
    """An allocator has no more to give."""


class StateError(MoorageError, RuntimeError):
    """The object is closed, released, mapped or in use."""


class ProtectedError(MoorageError, PermissionError):
    """The request would let protected content out."""


class FallbackWarning(UserWarning):
    """Nodes landed on a backend that is marked as a slow last resort."""


class PluginWarning(UserWarning):
    """A plugin is loaded or removed, but not all is as its user would think."""


class RecompileWarning(UserWarning):
    """A compiled file does not fit this machine or release, so its model is compiled again."""


def unknown(kind: str, name: object, choices: Iterable[str]) -> InputError:
    """The error for a name that is not among `choices`, with the nearest one as a hint."""
    import difflib

    known = sorted(choices)
    nearest = difflib.get_close_matches(str(name), known, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listed = ", ".join(map(repr, known[:12])) + (", ..." if len(known) > 12 else "")
    return InputError(f"Unknown {kind} {name!r}.{hint} Choices: {listed or 'none'}.")
