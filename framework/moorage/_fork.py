"""Letting objects renew their locks, and disown their parent's memory, in a forked child."""

import os
import weakref
from typing import Protocol


class Forkable(Protocol):
    """An object that has to mend itself in a forked child."""

    def _after_fork(self) -> None: ...


_watched: "weakref.WeakValueDictionary[int, Forkable]" = weakref.WeakValueDictionary()


def watch_forks(subject: Forkable) -> None:
    """Call `subject._after_fork()` in each child, for as long as the subject lives."""
    _watched[id(subject)] = subject


def _in_child() -> None:
    for subject in list(_watched.values()):
        subject._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
