"""Shared ownership of an open region: it ends when its last holder lets go."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, nullcontext

from moorage._interrupts import uninterrupted
from moorage.errors import MoorageError, StateError
from moorage.memory._block import HOST_ADDRESSABLE, Block
from moorage.memory._ledger import finalising, inside_allocator
from moorage.memory._region import Region, Span


class _Ownership:
    """What the leases of one region have in common."""

    def __init__(self, undo: ExitStack) -> None:
        self.holders: set[object] = set()
        self.undo = [undo]  # popped by exactly one of the holders that leave together
        self.process = os.getpid()

    @uninterrupted
    def end(self) -> None:
        try:
            undo = self.undo.pop()
        except IndexError:
            return
        # Inside an allocator, only a finaliser of the user's can have led here.
        with finalising() if inside_allocator() else nullcontext():
            undo.close()

    def __del__(self) -> None:
        """For the case that an interrupt struck in a lease's own finaliser."""
        if not sys.is_finalizing() and self.undo and self.process == os.getpid():
            _finalise(self.end)


class Lease:
    """One holder's right to a region. `release` is explicit so that tracebacks hold no memory."""

    __slots__ = ("_ownership", "_token", "region")

    def __init__(self, region: Region, ownership: _Ownership) -> None:
        self.region = region
        self._ownership = ownership
        self._token = object()
        ownership.holders.add(self._token)

    @classmethod
    def open(
        cls, block: Block, opener: Callable[[Block], Region], then: Callable[[], None]
    ) -> Lease:
        """Open a block. `then` runs once the region has been closed, or has failed to open."""
        with ExitStack() as undo:
            undo.callback(then)
            if block.source in HOST_ADDRESSABLE and block.fd is None:
                _pin(block, undo)
            region = opener(block)
            undo.callback(region.close)
            return cls(region, _Ownership(undo.pop_all()))

    def span(self, offset: int, size: int) -> Span:
        return Span(self.region, offset, size)

    def share(self) -> Lease:
        if self._token not in self._ownership.holders:
            raise StateError("This memory was released.")
        return Lease(self.region, self._ownership)

    @uninterrupted
    def release(self) -> None:
        ownership = self._ownership
        ownership.holders.discard(self._token)
        if not ownership.holders and ownership.process == os.getpid():
            ownership.end()

    def __del__(self) -> None:
        if not sys.is_finalizing() and self._token in self._ownership.holders:
            _finalise(self.release)


@uninterrupted
def _finalise(release: Callable[[], None]) -> None:
    with finalising():
        try:
            release()
        except MoorageError as error:
            logging.getLogger("moorage.memory").error("%s", error)


def _pin(block: Block, undo: ExitStack) -> None:
    """Hold a buffer export, so that the owner can neither close nor resize the memory."""
    export = [block.view()]
    undo.callback(export.clear)
    if block._address is None:  # else another region has it open, and outlives this one
        block._address = export[0].ctypes.data
        undo.callback(setattr, block, "_address", None)
