"""The on-demand side of working memory: a run takes a workspace, and waits when none is free."""

from __future__ import annotations

import atexit
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from moorage._fork import watch_forks
from moorage.errors import AllocatorError, StateError, UnsupportedError
from moorage.memory import Region
from moorage.memory._lease import Lease
from moorage.memory._ledger import refuse_inside_allocator
from moorage.memory._supply import Opener, Supply
from moorage.runtime.layout import ArenaKey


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
        """By whatever a bound stage was made for, and so gone with that."""
        self.holder: int | None = None
        self._borrowed: dict[tuple[str, ArenaKey], Lease] = {}

    def size(self, key: ArenaKey) -> int:
        return self.arenas[key].region.block.size if key in self.arenas else -1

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
        """A workspace with at least these sizes, to `become`. Arenas that do are shared with it."""
        draft = Workspace()
        undo.callback(draft.empty)
        for key in {**self.arenas, **sizes}:
            size = max(sizes.get(key, 0), self.size(key))
            if size == self.size(key) and key.backend != renew:
                draft.arenas[key] = self.arenas[key].share()
            else:
                why = f"the {key.pool or 'working'} memory of {owner!r}"
                supply = supplies[key.backend]
                draft.arenas[key] = supply.lease(size, why, alignment=alignment, arena=True)
        return draft

    def become(self, draft: Workspace) -> None:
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


class Workspaces:
    """Hands workspaces out in order of arrival. Taking them all keeps every run away."""

    def __init__(self, count: int) -> None:
        self.all = tuple(Workspace() for _ in range(count))
        self._inherited: list[Workspace] = []
        self._exiting = False
        self._renew()
        watch_forks(self)
        _living.add(self)

    def take(self) -> Workspace:
        with self._changed:
            if self._queue or not self._idle:
                self._wait(lambda: bool(self._idle))
            if self._exiting and threading.current_thread().daemon:
                raise StateError("The interpreter is exiting, so a daemon thread cannot run.")
            workspace = self._idle.pop()
            workspace.holder = threading.get_ident()
            return workspace

    def give(self, workspace: Workspace) -> None:
        with self._changed:
            workspace.holder = None
            self._idle.append(workspace)
            if self._queue:
                self._changed.notify_all()

    @contextmanager
    def exclusively(self) -> Iterator[tuple[Workspace, ...]]:
        """Block new runs, and wait for those in flight."""
        me = threading.get_ident()
        self.refuse_reentry()
        try:
            with self._changed:
                self._wait(lambda: len(self._idle) == len(self.all))
                while self._idle:
                    self._idle.pop().holder = me
            yield self.all
        finally:
            for workspace in self.all:
                if workspace.holder == me:
                    self.give(workspace)

    def refuse_reentry(self) -> None:
        if any(workspace.holder == threading.get_ident() for workspace in self.all):
            raise StateError(
                "This thread is inside a run of the network, and would wait for itself."
            )

    def _wait(self, ready: Callable[[], bool]) -> None:
        refuse_inside_allocator("wait for a network")
        self.refuse_reentry()
        ticket = object()
        try:
            self._queue.append(ticket)
            self._changed.wait_for(lambda: self._queue[0] is ticket and ready())
        finally:
            self._queue.remove(ticket)
            self._changed.notify_all()

    def _settle(self) -> None:
        with self._changed:
            self._exiting = True
            self._wait(lambda: len(self._idle) == len(self.all))

    def _renew(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[object] = deque()
        self._idle = list(self.all)

    def _after_fork(self) -> None:
        self._inherited.extend(self.all)  # never used again, nor destroyed: drivers may hang
        self.all = tuple(Workspace() for _ in self.all)
        self._renew()


_living: weakref.WeakSet[Workspaces] = weakref.WeakSet()


@atexit.register
def _settle_all() -> None:
    """Python kills daemon threads at exit, which aborts the process if one is inside a driver."""
    for workspaces in list(_living):
        workspaces._settle()
