"""The problem: buffers with lifetimes, and the bound that they put on any plan."""

import operator
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, SupportsIndex, TypeAlias

from moorage.errors import InputError

LARGEST = 2**63 - 1


@dataclass(frozen=True, slots=True)
class Buffer:
    """Memory to plan: `size` bytes, in use from step `lower` until before step `upper`."""

    id: Hashable
    lower: int
    upper: int
    size: int
    alignment: int = 1

    def __post_init__(self) -> None:
        for name in ("lower", "upper", "size", "alignment"):
            value = getattr(self, name)
            if type(value) is not int or not -LARGEST <= value <= LARGEST:
                object.__setattr__(self, name, whole_number(value, f"Buffer {self.id!r}: {name}"))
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

Offsets: TypeAlias = dict[Hashable, int]


def whole_number(value: object, what: str) -> int:
    """`value` as a Python int, which cannot overflow as NumPy's do."""
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise InputError(f"{what} must be a whole number, not {value!r}.")
    number = operator.index(value)
    if abs(number) > LARGEST:
        raise InputError(f"{what} is past the limit of 2**63 - 1.")
    return number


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


def claim_order(buffers: Sequence[Buffer]) -> list[int]:
    """The buffers' indices by the step at which they start, ties as given."""
    return sorted(range(len(buffers)), key=[buffer.lower for buffer in buffers].__getitem__)


def events(buffers: Sequence[Buffer]) -> Iterator[tuple[bool, int]]:
    """Each claim and release in time as (is a claim, index). A step's releases come first."""
    steps = [buffer.upper for buffer in buffers] + [buffer.lower for buffer in buffers]
    count = len(buffers)
    for event in sorted(range(2 * count), key=steps.__getitem__):
        yield event >= count, event % count


def count_overlaps(buffers: Sequence[Buffer]) -> int:
    """How many pairs of buffers are in use together."""
    ends = sorted([buffer.upper for buffer in buffers])
    starts = sorted([buffer.lower for buffer in buffers])
    return sum([earlier - bisect_right(ends, start) for earlier, start in enumerate(starts)])


def sections(buffers: Sequence[Buffer]) -> tuple[list[int], list[int]]:
    """Each buffer's `lower` and `upper` on the shortest time line that keeps every overlap."""
    lowers, uppers = [0] * len(buffers), [0] * len(buffers)
    section, after_claim = 0, False
    for is_claim, index in events(buffers):
        if after_claim and not is_claim:
            section += 1
        (lowers if is_claim else uppers)[index] = section
        after_claim = is_claim
    return lowers, uppers


def by_id(buffers: Sequence[Buffer], offsets: Iterable[int]) -> Offsets:
    return dict(zip([buffer.id for buffer in buffers], offsets, strict=True))
