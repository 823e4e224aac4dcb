"""The flag `--allocator`."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from moorage import Runtime
from moorage.errors import AllocatorError
from moorage.memory import Allocator


def choose(
    runtime: Runtime, specs: Sequence[str] | None, backends: Sequence[str] | None
) -> list[str] | None:
    """Put the allocators in place, and return the backends that a load may then use.

    One that names no backend is for all in `backends`; without those, for each that accepts it.
    """
    for item in specs or ():
        backend, _, spec = item.rpartition("=")
        allocator = _build(runtime, spec)
        if backend or backends:
            for name in [backend] if backend else backends or ():
                runtime.set_allocator(name, allocator)
        else:
            backends = _accepting(runtime, allocator)
    return None if backends is None else list(backends)


def _accepting(runtime: Runtime, allocator: Allocator) -> list[str]:
    accepting, refusals = [], []
    for info in runtime.find():
        try:
            runtime.set_allocator(info.id, allocator)
            accepting.append(info.id)
        except AllocatorError as refusal:
            refusals.append(str(refusal))
    if not accepting:
        raise AllocatorError(" ".join(dict.fromkeys(refusals)) or "No backend is available.")
    return accepting


def _build(runtime: Runtime, spec: str) -> Allocator:
    """The current folder is searched for a module too, as a user would expect of `python -m`."""
    sys.path.append(here := str(Path.cwd()))
    try:
        return runtime.make_allocator(spec)
    finally:
        with suppress(ValueError):
            sys.path.remove(here)
