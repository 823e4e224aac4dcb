"""The `data` of the two steps around a loop's body. Only a backend with `loops` meets them."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Repeat:
    """The steps from here to the matching `Again` run `count` times, which may be 0. Loops nest."""

    count: int
    condition: str | None = None
    """A buffer whose first byte is read before each turn. The loop ends early if that is 0."""


@dataclass(frozen=True, slots=True)
class Again:
    """Closes the innermost loop that is open."""
