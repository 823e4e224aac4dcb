"""The problem: buffers with lifetimes, and the bound that they put on any plan."""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, SupportsIndex, TypeAlias

from moorage.errors import InputError


@dataclass(frozen=True, slots=True)
class Buffer:
    """`size` bytes, in use from step `lower` up to, but not including, step `upper`."""

    id: Hashable
    lower: int
    upper: int
    size: int
    alignment: int = 1

    def __post_init__(self) -> None:
        if (
            not type(self.lower)
            is type(self.upper)
            is type(self.size)
            is type(self.alignment)
            is int
        ):
            for name in ("lower", "upper", "size", "alignment"):
                number = whole_number(getattr(self, name), f"Buffer {self.id!r}: {name}")
                object.__setattr__(self, name, number)
        if self.upper < self.lower:
            raise InputError(
                f"Buffer {self.id!r} ends before it starts: "
                f"upper is {self.upper} and lower is {self.lower}."
            )
        if self.size < 0:
            raise InputError(f"Buffer {self.id!r} has a negative size, {self.size}.")
        if self.alignment < 1:
            raise InputError(
                f"Buffer {self.id!r}: alignment must be 1 or more, not {self.alignment}."
            )

    @property
    def is_empty(self) -> bool:
        """Whether it has no bytes or no lifetime, and so collides with nothing."""
        return self.size == 0 or self.lower == self.upper


Strategy: TypeAlias = Callable[[Sequence[Buffer]], Mapping[Any, int]]
"""Takes buffers, none of them empty, and returns the offset of each by its id."""


def whole_number(value: object, what: str) -> int:
    """`value` as a Python int, which cannot overflow as NumPy's do."""
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise InputError(f"{what} must be a whole number, not {value!r}.")
    return operator.index(value)


def align(offset: int, alignment: int) -> int:
    return offset + -offset % alignment


def extent(buffers: Iterable[Buffer], offsets: Mapping[Hashable, int]) -> int:
    """The size of the arena that holds `buffers` at `offsets`."""
    return max((offsets[buffer.id] + buffer.size for buffer in buffers), default=0)


def live_bytes(buffers: Iterable[Buffer]) -> dict[int, int]:
    """The bytes in use from each step at which that changes, in order of time."""
    changes: defaultdict[int, int] = defaultdict(int)
    for buffer in buffers:
        changes[buffer.lower] += buffer.size
        changes[buffer.upper] -= buffer.size
    steps = sorted(changes)
    return dict(zip(steps, accumulate(changes[step] for step in steps), strict=True))


def lower_bound(buffers: Iterable[Buffer]) -> int:
    """The most bytes in use at one step. No plan is smaller."""
    return max(live_bytes(buffers).values(), default=0)
