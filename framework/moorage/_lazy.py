"""Public names that are imported when they are first used, since few programs need them all."""

import gc
import importlib
from collections.abc import Mapping
from typing import Any


def import_on_use(package: dict[str, Any], homes: Mapping[str, str]) -> None:
    """Give a package, whose `globals()` these are, the names that `homes` has the modules of."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package['__name__']!r} has no attribute {name!r}")
        return package.setdefault(name, getattr(_imported(homes[name]), name))

    package.update(__getattr__=find, __dir__=lambda: sorted({*package, *homes}))


def _imported(module: str) -> object:
    """An import makes many objects and no garbage: looking for some takes a tenth of its time."""
    if not gc.isenabled():
        return importlib.import_module(module)
    try:
        gc.disable()
        return importlib.import_module(module)
    finally:
        gc.enable()
