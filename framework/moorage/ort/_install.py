"""Standing in for the package `onnxruntime`: in imports, in its metadata, and in workers."""

from __future__ import annotations

import functools
import logging
import multiprocessing.spawn
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from moorage.memory import Allocator
from moorage.ort import _loader
from moorage.ort._environment import __version__

_THEIRS, _OURS = "onnxruntime", "moorage.ort"
_undo = ExitStack()


def install(
    *,
    backends: Sequence[str] | None = None,
    allocators: Mapping[str, Allocator] | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    concurrency: int | None = None,
) -> None:
    """Make `import onnxruntime` give `moorage.ort` in this process. Call it before that import.

    Sessions made from now on get `allocators` and `options` as a `Runtime` takes them, and
    `backends` and `concurrency` as `Runtime.load` does. The workers that `multiprocessing` starts
    get the same, but for the allocators, which only a fork can pass on.
    """
    loader = _loader.Loader(backends, allocators, options, concurrency)
    loader.check()
    if sys.modules.get(_THEIRS) not in (None, sys.modules[_OURS]):
        message = "onnxruntime was imported before install(), and those who have it keep it."
        warnings.warn(message, stacklevel=2)
    uninstall()
    _replace(_loader, "current", loader)
    _replace_modules()
    _quieten_progress()
    sys.meta_path.insert(0, finder := _Finder())
    _undo.callback(sys.meta_path.remove, finder)
    again = functools.partial(install, backends=backends, options=options, concurrency=concurrency)
    _install_in_workers(again)


def uninstall() -> None:
    """Undo `install`. Sessions keep working, and modules keep what they have imported."""
    _undo.close()


def _replace(owner: object, name: str, value: object) -> None:
    _undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _quieten_progress() -> None:
    """A library that logs at INFO does not expect a line for each weight and each kernel."""
    log = logging.getLogger("moorage.progress")
    if log.level == logging.NOTSET:
        _undo.callback(log.setLevel, logging.NOTSET)
        log.setLevel(logging.WARNING)


def _replace_modules() -> None:
    _undo.callback(sys.modules.update, _take_out(_THEIRS))
    _undo.callback(_take_out, _THEIRS)
    sys.modules[_THEIRS] = sys.modules[_OURS]
    for name in (*_within(f"{_OURS}.capi"), *_within(f"{_OURS}.transformers")):
        sys.modules[name.replace(_OURS, _THEIRS)] = sys.modules[name]


def _within(package: str) -> list[str]:
    return [name for name in list(sys.modules) if f"{name}.".startswith(f"{package}.")]


def _take_out(package: str) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in _within(package)}


class _Finder(DistributionFinder):
    """Refuses the modules that `moorage.ort` lacks, and answers `importlib.metadata`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.startswith(f"{_THEIRS}."):
            message = f"{name} is not supported by moorage.ort, which stands in here."
            raise ModuleNotFoundError(message, name=name)

    def find_distributions(
        self, context: DistributionFinder.Context | None = None
    ) -> Iterable[Distribution]:
        return [_Distribution()] if context and context.name == _THEIRS else []


class _Distribution(Distribution):
    """The metadata of a package `onnxruntime` that is not really installed."""

    def read_text(self, filename: str) -> str | None:
        metadata = f"Metadata-Version: 2.1\nName: {_THEIRS}\nVersion: {__version__}\n"
        return metadata if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path


def _install_in_workers(again: Callable[[], None]) -> None:
    """A new interpreter unpickles its parent's preparation data before it imports anything."""
    prepare = multiprocessing.spawn.get_preparation_data

    def preparation(name: str) -> dict[str, Any]:
        return {**prepare(name), _OURS: _CalledWhenUnpickled(again)}

    _replace(multiprocessing.spawn, "get_preparation_data", preparation)


class _CalledWhenUnpickled:
    """Has a function called in the worker process that receives it."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return self._function, ()
