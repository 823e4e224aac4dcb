"""Working memory. An *arena* is the block that one plan is laid out in; a *workspace* is the
arenas of one run. A run takes a whole workspace, and waits when none is free.
"""

from __future__ import annotations

import atexit
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar, TypeVarTuple

from moorage._fork import watch_forks
from moorage._interrupts import interruptibly, uninterrupted
from moorage.compilation.compiled import ArenaKey
from moorage.errors import AllocatorError, OutOfMemoryError, StateError, UnsupportedError
from moorage.memory import Region
from moorage.memory._lease import Lease
from moorage.memory._ledger import refuse_inside_allocator
from moorage.memory._supply import Opener, Supply

_GROWTH = 1.4
"""An arena that is too small grows by at least this factor, if its allocator has the room."""
_REFUSALS = (OutOfMemoryError, AllocatorError)

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")


@uninterrupted
def release_all(leases: Iterable[Lease]) -> None:
    """Release each lease, even if an allocator fails on another."""
    with ExitStack() as stack:
        for lease in leases:
            stack.callback(lease.release)


class Workspace:
    """The arenas of one run, on all its backends, and the programs that are bound to them."""

    def __init__(self, arenas: Mapping[ArenaKey, Lease] | None = None) -> None:
        self.arenas = dict(arenas or {})
        self.bound: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()
        """By whatever a bound variant was made for, and so gone with that."""
        self._borrowed: dict[tuple[str, ArenaKey], Lease] = {}
        self._has_spare = False

    def size(self, key: ArenaKey) -> int:
        return self.arenas[key].region.block.size if key in self.arenas else -1

    def fits(self, key: ArenaKey, size: int, alignment: int) -> bool:
        return (
            self.size(key) >= size and not self.arenas[key].region.block._extent().start % alignment
        )

    def region(self, key: ArenaKey, user: Opener) -> Region:
        """An arena as one backend sees it, which need not be the backend that owns it."""
        if user.backend == key.backend:
            return self.arenas[key].region
        if (user.backend, key) not in self._borrowed:
            try:
                self._borrowed[user.backend, key] = user.borrow(self.arenas[key])
            except UnsupportedError as refusal:
                raise AllocatorError(
                    f"Backend {user.backend!r} claims to share the memory that {key.backend!r} "
                    f"has, but cannot open its arena ({refusal}). Give one another allocator."
                ) from None
        return self._borrowed[user.backend, key].region

    def draft(
        self,
        sizes: Mapping[ArenaKey, int],
        supplies: Mapping[str, Supply],
        alignment: int,
        owner: str,
        undo: ExitStack,
        renew: str | None = None,
    ) -> Workspace:
        """A workspace with at least these sizes, to `exchange`. It shares the arenas that do."""
        draft = Workspace()
        undo.callback(draft.empty)
        for key in {**self.arenas, **sizes}:
            suits = key not in sizes or self.fits(key, sizes[key], alignment)
            if suits and key.backend != renew:
                draft.arenas[key] = self.arenas[key].share()
            else:
                size = max(sizes.get(key, 0), self.size(key))
                why = f"the {key.pool or 'working'} memory of {owner!r}"
                supply = supplies[key.backend]
                draft.arenas[key] = supply.lease(size, why, alignment=alignment, arena=True)
        return draft

    def grow(
        self,
        sizes: Mapping[ArenaKey, int],
        limit: Callable[[ArenaKey], int],
        supplies: Mapping[str, Supply],
        alignment: int,
        owner: str,
        headroom: float = 1,
    ) -> None:
        """Make some arenas at least this large: with room to spare, if the allocator has that.

        An old arena goes only once the new one is there, so that a refusal costs nothing.
        """

        def resize(wanted: Mapping[ArenaKey, int]) -> None:
            with ExitStack() as undo:
                self.exchange(self.draft(wanted, supplies, alignment, owner, undo))

        old = {key: self.size(key) for key in sizes if key in self.arenas}
        wished = {key: max(size * _GROWTH, sizes[key] * headroom) for key, size in old.items()}
        spare = {key: min(int(size), limit(key)) for key, size in wished.items()}
        if with_headroom := {key: size for key, size in spare.items() if size > sizes[key]}:
            with suppress(*_REFUSALS):
                resize({**sizes, **with_headroom})
                self._has_spare = True
                return
        try:
            resize(sizes)
        except _REFUSALS:
            if not self._has_spare:
                raise
            self.empty(keep=self.arenas.keys() - old)  # what was spare may be what is lacking
            try:
                resize(sizes)
            except _REFUSALS:
                with suppress(*_REFUSALS):
                    resize(old)
                raise

    def exchange(self, draft: Workspace) -> None:
        """Trade contents, which cannot fail. The draft is then the one to empty."""
        self.arenas, draft.arenas = draft.arenas, self.arenas
        self.bound, draft.bound = draft.bound, self.bound
        self._borrowed, draft._borrowed = draft._borrowed, self._borrowed

    def empty(self, keep: Iterable[ArenaKey] = ()) -> None:
        self.bound.clear()  # programs go before the memory that they point to
        kept = {key: self.arenas.pop(key) for key in keep if key in self.arenas}
        leases = [*self.arenas.values(), *self._borrowed.values()]
        self.arenas, self._borrowed = kept, {}
        release_all(leases)


class _Ticket:
    """One thread's request for workspaces, from its arrival until it has given them back."""

    __slots__ = ("thread", "wakeup")
    wakeup: SimpleQueue[None]
    """Gets an item when it may be this ticket's turn. Only one that waits has it."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()


class Member(Protocol):
    """A network, as its group sees it."""

    protected: bool

    @property
    def backends(self) -> Mapping[str, object]: ...


class ArenaGroup:
    """The workspaces of one network, or of several that share memory and therefore allocators.

    It lends them in order of arrival. Taking them all keeps every run away.

    A warm run does not pay for holding signals back, so a KeyboardInterrupt can strike between any
    two lines of `lend`. Each change there is one operation on a built-in container, and `_leave`
    undoes a ticket however far it came, and however often it is called.
    """

    def __init__(self, count: int, own: Mapping[str, Supply] | None) -> None:
        self.own = own
        """What `allocators=` gave. Without it, the networks follow the runtime's allocators."""
        self.members: weakref.WeakSet[Member] = weakref.WeakSet()
        self.workspaces = tuple(Workspace() for _ in range(count))
        self._holders: dict[Workspace, _Ticket] = {}
        self._queue: deque[_Ticket] = deque()
        self._inherited: list[Workspace] = []
        self._exiting = False
        watch_forks(self)
        _live_groups.add(self)

    def lend(
        self,
        work: Callable[[Workspace, *_Arguments], _Result],
        *arguments: *_Arguments,
    ) -> _Result:
        """Call `work` with a workspace that nobody else uses meanwhile."""
        ticket = _Ticket()
        try:
            if self._queue or (workspace := self._take_one(ticket)) is None:
                workspace = self._wait(ticket, self._take_one)
            if self._exiting and threading.current_thread().daemon:
                raise StateError("The interpreter is exiting, so a daemon thread cannot run.")
            result = work(workspace, *arguments)
            del self._holders[workspace]
            if self._queue:
                self._wake_next()
            return result
        except BaseException:
            self._leave(ticket)
            raise

    @contextmanager
    def exclusively(self) -> Iterator[tuple[Workspace, ...]]:
        """Block new runs, and wait for those in flight. The caller must be `uninterrupted`."""
        ticket = _Ticket()
        try:
            yield self._wait(ticket, self._take_all)
        finally:
            self._leave(ticket)

    def free_unused_arenas(self) -> None:
        """Free the arenas on backends that no member uses. The caller has all the workspaces."""
        staying = self._backends()
        with ExitStack() as each:  # even if an allocator fails
            for workspace in self.workspaces:
                each.callback(
                    workspace.empty, [k for k in workspace.arenas if k.backend in staying]
                )

    def free_abandoned_arenas(self) -> None:
        """Those that a member left behind, when it was collected without an unload."""
        held = {key.backend for workspace in self.workspaces for key in list(workspace.arenas)}
        if held - self._backends():
            with self.exclusively():
                self.free_unused_arenas()

    def _backends(self) -> set[str]:
        return {backend for member in self.members for backend in member.backends}

    def refuse_reentry(self) -> None:
        if any(ticket.thread == threading.get_ident() for ticket in self._holders.copy().values()):
            raise StateError(
                "This thread is inside a run of the network, and would wait for itself."
            )

    def _take_one(self, ticket: _Ticket) -> Workspace | None:
        for workspace in self.workspaces:
            if self._holders.setdefault(workspace, ticket) is ticket:
                return workspace
        return None

    def _take_all(self, ticket: _Ticket) -> tuple[Workspace, ...] | None:
        """What it gets it keeps, until the others have come back too."""
        holders = {self._holders.setdefault(workspace, ticket) for workspace in self.workspaces}
        return self.workspaces if holders == {ticket} else None

    def _wait(self, ticket: _Ticket, take: Callable[[_Ticket], _Result | None]) -> _Result:
        refuse_inside_allocator("wait for a network")
        self.refuse_reentry()
        ticket.wakeup = SimpleQueue()
        self._queue.append(ticket)
        while self._queue[0] is not ticket or (taken := take(ticket)) is None:
            interruptibly(ticket.wakeup.get)
        self._queue.popleft()
        self._wake_next()
        return taken

    def _leave(self, ticket: _Ticket) -> None:
        with suppress(ValueError):
            self._queue.remove(ticket)
        for workspace in self.workspaces:
            if self._holders.get(workspace) is ticket:
                del self._holders[workspace]
        self._wake_next()

    def _wake_next(self) -> None:
        with suppress(IndexError):
            self._queue[0].wakeup.put(None)

    def _wait_for_runs(self) -> None:
        self._exiting = True
        with self.exclusively():
            pass

    def _after_fork(self) -> None:
        self._inherited.extend(self.workspaces)  # never used again, nor destroyed: drivers may hang
        self.workspaces = tuple(Workspace() for _ in self.workspaces)
        self._holders, self._queue = {}, deque()


_live_groups: weakref.WeakSet[ArenaGroup] = weakref.WeakSet()


@atexit.register
def _wait_for_all_runs() -> None:
    """Python kills daemon threads at exit, which aborts the process if one is inside a driver."""
    for group in list(_live_groups):
        group._wait_for_runs()
