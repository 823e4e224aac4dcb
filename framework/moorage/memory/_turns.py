"""Taking turns on a dma-buf that holds several tensors.

A GPU's driver looks after an imported dma-buf as a whole, so uses of different parts of it can
spoil each other. Each use takes a turn, and waits for the earlier turns that it conflicts with.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from moorage._fork import watch_forks
from moorage._interrupts import POLL_SECONDS, allow_interrupt
from moorage.errors import StateError
from moorage.memory._block import DMA_BUFS
from moorage.memory._region import Mode, Region, Tolerance

PATIENCE = 10.0
"""Seconds to wait for another thread's map, whose end may be waiting for us."""


@contextmanager
def bracket(modes: Mapping[Region, Mode]) -> Iterator[None]:
    """Wait until the regions may be used in these modes, and hold them between `begin` and `end`.

    The runtime does this around each run. A backend needs it only for commands of its own.
    """
    uses = (Use.of(region, mode) for region, mode in modes.items())
    with Turn(filter(None, uses)), ExitStack() as brackets:
        for region, mode in modes.items():
            if region.bracketed:
                region.begin(mode)
                brackets.callback(region.end, mode)
        yield


class Use(NamedTuple):
    """What the host, or a device, does to one dma-buf."""

    dma_buf: Hashable
    writes: bool
    tolerates: Tolerance

    @classmethod
    def of(cls, region: Region, mode: Mode) -> Use | None:
        if region.block.source not in DMA_BUFS:
            return None
        return cls(region.block.file, mode != "r", region.tolerates)

    def conflicts(self, other: Use) -> bool:
        tolerances = {self.tolerates, other.tolerates}
        if self.dma_buf != other.dma_buf or tolerances == {"anything"}:
            return False
        return self.writes or other.writes or tolerances == {"anything", "device reads"}


class Turn:
    """Some uses, granted together so that two runs cannot each hold what the other awaits."""

    def __init__(self, uses: Iterable[Use], *, is_map: bool = False) -> None:
        self.uses = tuple(uses)
        self.is_map = is_map
        """Whether it is up to a user when it ends."""
        self.thread = threading.get_ident()
        self.granted = False
        self.since = 0.0
        """When it began to wait, and then when it was granted."""

    def conflicts(self, other: Turn) -> bool:
        return any(ours.conflicts(theirs) for ours in self.uses for theirs in other.uses)

    def begin(self) -> None:
        if self.uses:
            _QUEUE.wait(self)

    def end(self) -> None:
        if self.uses:
            _QUEUE.leave(self)

    def __enter__(self) -> None:
        self.begin()

    def __exit__(self, *error: object) -> None:
        self.end()


class _Queue:
    """The process's turns, in order of arrival. One that nothing refers to drops out."""

    def __init__(self) -> None:
        self._after_fork()
        watch_forks(self)

    def wait(self, turn: Turn) -> None:
        try:
            with self._changed:
                self._turns[id(turn)] = turn
                turn.since = time.monotonic()
                while self._must_wait(turn):
                    self._changed.wait(POLL_SECONDS)  # a turn that is collected wakes nobody
                    allow_interrupt()
                turn.granted, turn.since = True, time.monotonic()
        except BaseException:
            self.leave(turn)
            raise

    def leave(self, turn: Turn) -> None:
        with self._changed:
            self._turns.pop(id(turn), None)
            self._changed.notify_all()

    def _must_wait(self, turn: Turn) -> bool:
        conflicting = self._conflicting(turn)
        for other in conflicting:
            ours = other.thread == turn.thread
            waited = time.monotonic() - max(turn.since, other.since)
            if other.is_map and other.granted and (ours or waited > PATIENCE):
                where = "in this thread" if ours else f"in another thread, after {PATIENCE:g} s"
                raise StateError(
                    f"A tensor in the same dma-buf is still mapped {where}, and the driver forbids "
                    "that while its device uses any part of the dma-buf. Unmap it first, or give "
                    "each tensor a dma-buf of its own."
                )
        # A program may read its own results back before its run has ended.
        return any(other.thread != turn.thread for other in conflicting)

    def _conflicting(self, turn: Turn) -> list[Turn]:
        turns = list(self._turns.values())
        granted = [other for other in turns if other.granted]
        # Those in the queue may be waiting for what this thread already holds.
        holds = any(other.thread == turn.thread for other in granted)
        ahead = [] if holds else turns[: turns.index(turn)]
        return [other for other in (*granted, *ahead) if other.conflicts(turn)]

    def _after_fork(self) -> None:
        self._changed = threading.Condition()
        self._turns: weakref.WeakValueDictionary[int, Turn] = weakref.WeakValueDictionary()


_QUEUE = _Queue()
