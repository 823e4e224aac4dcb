"""The one door to an allocator: calls take turns, and each block is checked and freed once."""

from __future__ import annotations

import bisect
import errno
import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Protocol, TypeVar

from moorage._fork import watch_forks
from moorage.errors import AllocatorError, MoorageError, OutOfMemoryError, StateError
from moorage.memory._block import Allocator, Block, Extent, MemorySource
from moorage.memory._sizes import format_size

_Result = TypeVar("_Result")


class AllocatorLike(Protocol):
    """What stands in front of an allocator: itself, a backend's wrapper or a memory manager."""

    def allocate(self, size: int, alignment: int) -> Block: ...
    def free(self, block: Block) -> None: ...


class _Thread(threading.local):
    """What the present thread is doing inside allocators."""

    def __init__(self) -> None:
        self.inside: tuple[Ledger, ...] = ()
        self.finalising = False
        self.purpose = ""


class _Ledgers:
    """Ledgers by their allocator's identity: it need not be hashable or weakly referable."""

    def __init__(self) -> None:
        self._ledgers: weakref.WeakValueDictionary[int, Ledger] = weakref.WeakValueDictionary()
        self._after_fork()
        watch_forks(self)

    def ledger_of(self, allocator: Allocator) -> Ledger:
        fresh = Ledger(allocator)  # outside the lock, since it runs the allocator's code
        with self._lock:
            return self._ledgers.setdefault(id(allocator), fresh)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()


_thread = _Thread()
_ledgers = _Ledgers()
_log = logging.getLogger("moorage.memory")


def purpose() -> str:
    """What the allocation that this thread is making is for."""
    return _thread.purpose


def inside_allocator() -> bool:
    return bool(_thread.inside)


def refuse_inside_allocator(action: str) -> None:
    if _thread.inside:
        raise StateError(f"Cannot {action} from inside allocator {_thread.inside[-1].name}.")


@contextmanager
def finalising() -> Iterator[None]:
    """In here a free never waits for a lock: if one is held, its holder does the free."""
    before, _thread.finalising = _thread.finalising, True
    try:
        yield
    finally:
        _thread.finalising = before


def describe(allocator: object) -> str:
    if type(allocator).__repr__ is not object.__repr__:
        with suppress(Exception):  # a faulty repr must not hide the fault that is being reported
            return repr(allocator)[:200]
    return type(allocator).__name__


def source_of(allocator: object) -> MemorySource:
    """The source of something that claims to be an allocator."""
    source = getattr(allocator, "source", None)
    if isinstance(allocator, type):
        raise AllocatorError(f"{allocator.__name__} is a class. Pass an instance of it.")
    if not isinstance(source, MemorySource):
        raise AllocatorError(
            f"{describe(allocator)} is no allocator: it needs a MemorySource `source`."
        )
    for member in ("allocate", "free"):
        if not callable(getattr(allocator, member, None)):
            raise AllocatorError(f"{describe(allocator)} is no allocator: it has no `{member}`.")
    return source


class Ledger:
    """The live blocks of one allocator, whichever runtimes and adaptors took them."""

    def __init__(self, allocator: Allocator) -> None:
        self.allocator = allocator
        self.source = source_of(allocator)
        self.held = 0
        self._live: dict[int, tuple[Block, AllocatorLike, Extent, int]] = {}
        self._ranges: dict[Hashable, list[Extent]] = {}
        self._after_fork()
        watch_forks(self)

    @classmethod
    def of(cls, allocator: Allocator) -> Ledger:
        return _ledgers.ledger_of(allocator)

    @property
    def name(self) -> str:
        return describe(self.allocator)

    def allocate(
        self, size: int, alignment: int, why: str = "", via: AllocatorLike | None = None
    ) -> Block:
        front = via or self.allocator
        outer, _thread.purpose = _thread.purpose, why or _thread.purpose
        try:
            return self._in_turn(partial(self._take, front, size, alignment))
        finally:
            _thread.purpose = outer

    def free(self, block: Block) -> None:
        self._check_live(block)
        if _thread.finalising or self in _thread.inside:
            self._deferred.append(block)
            self._free_deferred()
            return
        self._in_turn(partial(self._give_back, block))

    def _in_turn(self, work: Callable[[], _Result]) -> _Result:
        """Be the only caller of the allocator. An interrupt could leave a context manager open."""
        if self in _thread.inside:
            raise StateError(f"Allocator {self.name} was called from inside itself.")
        try:
            with self._lock:
                return self._inside(work)
        finally:
            self._free_deferred()

    def _inside(self, work: Callable[[], _Result]) -> _Result:
        outer = _thread.inside
        try:
            _thread.inside = (*outer, self)
            return work()
        finally:
            _thread.inside = outer

    def _take(self, front: AllocatorLike, size: int, alignment: int) -> Block:
        block = self._request(front, size, alignment)
        self._record(block, front, size, alignment)
        return block

    def _request(self, front: AllocatorLike, size: int, alignment: int) -> Block:
        try:
            return front.allocate(size, alignment)
        except Exception as error:
            request = f"{format_size(size)} for {purpose() or 'a caller'}"
            cause = _first_cause(error)
            if _is_exhaustion(error):
                raise OutOfMemoryError(
                    f"Allocator {self.name} has no room for {request}; it holds "
                    f"{format_size(self.held)} in {len(self._live)} blocks. {cause}".rstrip()
                ) from error
            raise AllocatorError(
                f"Allocator {self.name} failed to give {request}. {_described(cause)}"
            ) from error

    def _record(self, block: Block, front: AllocatorLike, size: int, alignment: int) -> None:
        if not isinstance(block, Block):
            raise AllocatorError(f"Allocator {self.name} returned {block!r:.60}, not a Block.")
        try:
            extent = block._extent()
        except (MoorageError, OSError) as error:
            raise AllocatorError(f"Allocator {self.name} returned a dead block. {error}") from None
        ranges = self._ranges.get(extent.space, [])
        at = bisect.bisect(ranges, extent)
        if id(block) in self._live or any(map(extent.overlaps, ranges[max(at - 1, 0) : at + 1])):
            raise AllocatorError(f"Allocator {self.name} returned memory that is already live.")
        self._live[id(block)] = (block, front, extent, os.getpid())
        self.held += block.size
        self._ranges.setdefault(extent.space, ranges).insert(at, extent)
        if fault := self._defect(block, extent, size, alignment):
            self._give_back(block)
            raise AllocatorError(f"Allocator {self.name} returned a block that {fault}.")

    def _defect(self, block: Block, extent: Extent, size: int, alignment: int) -> str | None:
        if block.source is not self.source:
            return f"is {block.source.name} memory, though its source is {self.source.name}"
        if block.size < size:
            return f"is too small: {block.size} bytes, where {size} were asked for"
        if block.readonly:
            return "is read-only"
        if extent.start % alignment:
            return f"is not aligned to the {alignment} bytes that were asked for"
        return None

    def _check_live(self, block: Block) -> None:
        if id(block) not in self._live:
            raise AllocatorError(f"{block!r} is not a live block of {self.name}.")

    def _give_back(self, block: Block) -> None:
        self._check_live(block)
        _, front, extent, process = self._live[key := id(block)]
        ranges = self._ranges[extent.space]
        del ranges[bisect.bisect_left(ranges, extent)], self._live[key]
        self.held -= extent.end - extent.start
        if not ranges:
            del self._ranges[extent.space]
        if process != os.getpid():
            return  # inherited through a fork: the parent frees it
        try:
            front.free(block)
        except Exception as error:
            raise AllocatorError(
                f"Allocator {self.name} failed to free {block!r}. {_described(_first_cause(error))}"
            ) from error

    def _free_deferred(self) -> None:
        while self._deferred and self._lock.acquire(blocking=False):
            try:
                if self._deferred:
                    self._inside(partial(self._give_back, self._deferred.popleft()))
            except AllocatorError as error:
                _log.error("%s", error)  # whoever let go of the block is no longer there to tell
            finally:
                self._lock.release()

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self._deferred: deque[Block] = deque()


def _first_cause(error: BaseException) -> BaseException:
    """What went wrong at the bottom of a stack of adaptors, each of which passed it on."""
    while isinstance(error, AllocatorError | OutOfMemoryError) and error.__cause__:
        error = error.__cause__
    return error


def _described(error: BaseException) -> str:
    return str(error) if isinstance(error, MoorageError) else f"It raised {error!r}."


def _is_exhaustion(error: Exception) -> bool:
    return isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
