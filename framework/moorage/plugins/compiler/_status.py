"""How a program reports a fault in its data, such as an index that is out of range."""

from dataclasses import dataclass

from moorage.errors import InputError


@dataclass(frozen=True, slots=True)
class Status:
    """An int32 that the program clears, and that its guards set. It outlives the last step."""

    buffer: str
    faults: tuple[str, ...]

    def check(self, word: int) -> None:
        """Call this after each run, with the int32 at the start of `buffer`."""
        if word:
            raise InputError(self.faults[word - 1])
