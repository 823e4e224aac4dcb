"""Allocators from text: a base, then adaptors from the inside out, joined by `+`."""

import importlib
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from moorage import Runtime, memory
from moorage.errors import AllocatorError, InputError, MoorageError, unknown
from moorage.memory import Allocator

_BASES: dict[str, Callable[[], Allocator]] = {
    "memfd": memory.MemfdAllocator,
    "udmabuf": memory.UdmabufAllocator,
    "dma-heap": memory.DmaHeapAllocator,
}
_ADAPTORS: dict[str, Callable[[Allocator], Allocator]] = {
    "pool": memory.Pool,
    "track": memory.Track,
    "guard": memory.Guard,
}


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
    base, *adaptors = (word.strip() for word in spec.split("+"))
    allocator = _base(runtime, base)
    for word in adaptors:
        name, _, size = word.partition(":")
        if name == "limit":
            allocator = memory.Limit(allocator, size)
        elif word in _ADAPTORS:
            allocator = _ADAPTORS[word](allocator)
        else:
            raise unknown("adaptor", word, [*_ADAPTORS, "limit:SIZE"])
    return allocator


def _base(runtime: Runtime, word: str) -> Allocator:
    name, _, argument = word.partition(":")
    offered = [each for plugin in runtime.plugins.values() for each in plugin.allocators]
    if name in (*_ADAPTORS, "limit"):
        raise InputError(f"{name!r} is an adaptor, and follows an allocator: host+{word}.")
    if name == "dma-heap" and argument:
        return memory.DmaHeapAllocator(argument)
    if argument:
        return _imported(name, argument)
    if name in offered:
        return runtime._backends.allocator(name)
    if name not in _BASES:
        raise unknown("allocator", name, [*_BASES, *offered])
    return _BASES[name]()


def _imported(module: str, factory: str) -> Allocator:
    """The current folder is searched too, as a user would expect of `python -m`."""
    sys.path.append(here := str(Path.cwd()))
    try:
        allocator: Allocator = getattr(importlib.import_module(module), factory)()
    except MoorageError:
        raise
    except Exception as error:
        raise InputError(f"Cannot make an allocator with {module}:{factory}: {error!r}.") from error
    finally:
        with suppress(ValueError):
            sys.path.remove(here)
    return allocator
