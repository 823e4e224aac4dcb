"""Allocators from text: a base, then adaptors from the inside out, joined by `+`."""

import importlib
from collections.abc import Callable, Mapping

from moorage import memory
from moorage.errors import InputError, MoorageError, unknown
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


def base_of(spec: str) -> str:
    return spec.partition("+")[0].strip()


def build(spec: str, offered: Mapping[str, Callable[[], Allocator]]) -> Allocator:
    """A new allocator. `offered` has the bases that plugins name."""
    allocator = _base(base_of(spec), offered)
    for word in map(str.strip, spec.split("+")[1:]):
        name, _, size = word.partition(":")
        if name == "limit":
            allocator = memory.Limit(allocator, size)
        elif word in _ADAPTORS:
            allocator = _ADAPTORS[word](allocator)
        else:
            raise unknown("adaptor", word, [*_ADAPTORS, "limit:SIZE"])
    return allocator


def _base(word: str, offered: Mapping[str, Callable[[], Allocator]]) -> Allocator:
    name, _, argument = word.partition(":")
    if name in (*_ADAPTORS, "limit"):
        raise InputError(f"{name!r} is an adaptor, and follows an allocator: host+{word}.")
    if name == "dma-heap" and argument:
        return memory.DmaHeapAllocator(argument)
    if argument:
        return _imported(name, argument)
    bases = {**_BASES, **offered}
    if name not in bases:
        raise unknown("allocator", name, bases)
    return bases[name]()


def _imported(module: str, factory: str) -> Allocator:
    try:
        allocator: Allocator = getattr(importlib.import_module(module), factory)()
    except MoorageError:
        raise
    except Exception as error:
        raise InputError(f"Cannot make an allocator with {module}:{factory}: {error!r}.") from error
    return allocator
