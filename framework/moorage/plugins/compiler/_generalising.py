"""Lets nests or epilogues that differ only in their numbers share one kernel."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from moorage.plugins.compiler._nest import Instruction, Nest, Number, Parameter
from moorage.plugins.compiler._tasks import Epilogue

_MAX_VARIANTS = 3
"""This many may each keep a kernel of their own, as a compiler makes good use of a literal."""


def generalise(
    codes: Iterable[Nest | Epilogue],
) -> dict[Nest | Epilogue, tuple[Nest | Epilogue, tuple[int, ...]]]:
    """For each of a program's many nests or epilogues that are alike: one that serves them all.

    It has a `Parameter` for each number in which they differ, and comes with the bits of those
    numbers, as signed integers. Whatever is not in the result stays as it is.
    """
    families: dict[Nest | Epilogue, list[Nest | Epilogue]] = defaultdict(list)
    for code in dict.fromkeys(codes):
        families[_without_numbers(code)].append(code)
    general = {}
    for family in families.values():
        if len(family) > _MAX_VARIANTS:
            bits = [{each.id: _bits(each) for each in _numbers(code.body)} for code in family]
            differing = [key for key in bits[0] if len({own[key] for own in bits}) > 1]
            shared = _with_parameters(family[0], differing)
            for code, own in zip(family, bits, strict=True):
                general[code] = (shared, tuple(own[key] for key in differing))
    return general


@functools.lru_cache(maxsize=1024)
def _without_numbers(code: Nest | Epilogue) -> Nest | Epilogue:
    return replace(code, body=_changed(code.body, lambda number: replace(number, value=0)))


def _with_parameters(code: Nest | Epilogue, ids: Sequence[int]) -> Nest | Epilogue:
    def change(number: Number) -> Instruction:
        if number.id not in ids:
            return number
        return Parameter(id=number.id, dtype=number.dtype, position=ids.index(number.id))

    return replace(code, body=_changed(code.body, change))


def _numbers(body: Sequence[Instruction]) -> Iterator[Number]:
    """They vary with no loop, so none is inside a fold. Truth values are not counted."""
    return (line for line in body if isinstance(line, Number) and line.dtype.kind != "b")


def _changed(
    body: Sequence[Instruction], change: Callable[[Number], Instruction]
) -> tuple[Instruction, ...]:
    changes = {number.id: change(number) for number in _numbers(body)}
    return tuple(changes.get(line.id, line) for line in body)


def _bits(number: Number) -> int:
    width = number.dtype.itemsize
    if number.dtype.kind != "f":
        half = 1 << (8 * width - 1)
        return (int(number.value) + half) % (2 * half) - half
    with np.errstate(over="ignore"):
        return int(np.array(number.value, number.dtype).view(f"i{width}"))
