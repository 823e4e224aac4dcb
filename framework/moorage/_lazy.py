"""Public names that are imported when they are first used, since few programs need them all."""

import gc
import importlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

_paused = False


def import_on_use(package: dict[str, Any], homes: Mapping[str, str]) -> None:
    """Give a package, whose `globals()` these are, the names that `homes` has the modules of."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package['__name__']!r} has no attribute {name!r}")
        with gc_paused():
            return package.setdefault(name, getattr(importlib.import_module(homes[name]), name))

    package.update(__getattr__=find, __dir__=lambda: sorted({*package, *homes}))


@contextmanager
def gc_paused() -> Iterator[None]:
    """For work that makes many objects and no garbage, such as an import. It saves a tenth."""
    global _paused
    if not gc.isenabled():
        yield
        return
    try:
        _paused = True
        gc.disable()
        yield
    finally:
        _resume()


def _resume() -> None:
    global _paused
    _paused = False
    gc.enable()


if hasattr(os, "register_at_fork"):  # a child may lack the thread that would end the pause
    os.register_at_fork(after_in_child=lambda: _resume() if _paused else None)
