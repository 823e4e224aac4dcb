"""Moving networks into memory, out of it, and from one allocator to another.

Each move is built beside the old state, and then committed by changing references. The caller is
`uninterrupted`, so nothing can come between those changes.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Protocol

from moorage.compilation.compiled import Match
from moorage.errors import ProtectedError, UnsupportedError
from moorage.memory._lease import Lease
from moorage.memory._supply import Supply
from moorage.runtime.arenas import ArenaGroup, Workspace, release_all
from moorage.runtime.executor import Executor, LastRun
from moorage.runtime.memory import NetworkMemory
from moorage.runtime.open_backend import OpenBackend


class Resident(Protocol):
    """Memory outside any network that follows a backend's allocator, such as a family's state."""

    def held(self) -> AbstractContextManager[object]:
        """Keeps its users away."""

    def move(
        self, backend: OpenBackend, supply: Supply, undo: ExitStack
    ) -> Callable[[], list[Lease]]:
        """Make a copy. The result commits to it, which cannot fail, and returns the old memory."""


def move_in(executor: Executor, memory: NetworkMemory) -> None:
    """Reserve the arenas that the load foresaw, and join the group.

    Binding each variant there compiles its kernels.
    """
    group = executor.group
    matches = [*executor.compiled.foreseen, *executor.compiled.at_bounds]
    with group.exclusively() as workspaces, ExitStack() as retire:
        for workspace, draft in _draft_workspaces(
            workspaces, {executor: (memory, matches)}, None, retire
        ):
            workspace.exchange(draft)
        executor.memory = memory
        group.members.add(executor)


def move_out(executor: Executor) -> None:
    """Free a network's memory, unless one of its devices may still be using it."""
    group = executor.group
    with group.exclusively() as workspaces, ExitStack() as retire:
        synchronise(executor)
        for workspace in workspaces:
            workspace.bound.clear()  # from here on, a run must ask whether it is still loaded
        retire.callback(release_all, list(executor.loaded().leases))
        for state in list(executor.states):
            retire.callback(release_all, state.detach())
        executor.memory, executor.last = None, LastRun()
        executor.variants.close()
        group.members.discard(executor)
        retire.callback(group.free_unused_arenas)


def synchronise(executor: Executor) -> None:
    for backend in executor.backends.values():
        if backend.available:
            with backend.blamed(f"finish its work, so network {executor.name!r} stays loaded"):
                backend.backend.synchronise()


def swap(
    backend: OpenBackend,
    supply: Supply,
    executors: Iterable[Executor],
    residents: Sequence[Resident],
    owner: ArenaGroup | None = None,
) -> None:
    """Move the networks that follow a backend's allocator to a new one, all or none.

    With `owner`, it is that group's own allocator that is replaced.
    """
    groups: dict[ArenaGroup, list[Executor]] = {}
    for executor in followers(backend, executors, owner):
        _check_movable(executor, backend, supply)
        groups.setdefault(executor.group, []).append(executor)
    with ExitStack() as locks, ExitStack() as retire:
        for resident in residents:
            locks.enter_context(resident.held())
        taken = [locks.enter_context(group.exclusively()) for group in groups]
        moved: dict[Executor, NetworkMemory] = {}
        drafts = []
        with ExitStack() as undo:
            for workspaces, members in zip(taken, groups.values(), strict=True):
                moved |= {each: _copied_memory(each, backend, supply, undo) for each in members}
                latest = {each: (moved[each], each.last.matches) for each in members}
                drafts += _draft_workspaces(workspaces, latest, backend.id, retire)
            commits = [resident.move(backend, supply, undo) for resident in residents]
            states = (state for executor in moved for state in list(executor.states))
            commits += (state.move(backend, supply, undo) for state in states)
            undo.pop_all()
        for executor, memory in moved.items():
            retire.callback(release_all, executor.loaded().weights[backend.id].leases)
            executor.memory = memory
        for workspace, draft in drafts:
            workspace.exchange(draft)
            draft.bound.clear()  # programs go before the weights that they point to
        commit_supply(backend, supply, owner)
        for commit in commits:
            retire.callback(release_all, commit())


def followers(
    backend: OpenBackend, executors: Iterable[Executor], owner: ArenaGroup | None
) -> list[Executor]:
    """The networks in a group's own allocator for a backend, or else in the backend's."""
    users = (executor for executor in executors if backend.id in executor.backends)
    return [each for each in users if (each.group.own and each.group) is owner]


def commit_supply(backend: OpenBackend, supply: Supply, owner: ArenaGroup | None) -> None:
    if owner is None:
        backend.supply = supply
    else:
        owner.own = {**(owner.own or {}), backend.id: supply}


def _copied_memory(
    executor: Executor, backend: OpenBackend, supply: Supply, undo: ExitStack
) -> NetworkMemory:
    memory = executor.loaded()
    weights = memory.weights[backend.id].moved(backend, supply, executor.name, undo)
    return memory.with_backend(backend.id, supply, weights)


def _check_movable(executor: Executor, backend: OpenBackend, supply: Supply) -> None:
    if executor.protected != supply.protected:
        state = "protected" if executor.protected else "not protected"
        raise ProtectedError(
            f"Network {executor.name!r} is {state}, and a swap to {supply.ledger.name} would "
            "change that. Unload it first."
        )
    if not executor.compiled.weights[backend.id].movable:
        raise UnsupportedError(
            f"Backend {backend.id!r} cannot move network {executor.name!r} to other memory. "
            "Unload it first."
        )


def _draft_workspaces(
    workspaces: Sequence[Workspace],
    networks: Mapping[Executor, tuple[NetworkMemory, Sequence[Match]]],
    renew: str | None,
    retire: ExitStack,
) -> list[tuple[Workspace, Workspace]]:
    """For each workspace, its successor, with these variants of each network bound in it."""
    memories = [memory for memory, _ in networks.values()]
    wanted = [
        (executor, memory, match, memory.place(*match))
        for executor, (memory, matches) in networks.items()
        for match in matches
    ]
    needs = [memory.reserved for memory in memories] + [placed.arenas for *_, placed in wanted]
    sizes = {key: max(need.get(key, 0) for need in needs) for each in needs for key in each}
    supplies = {name: supply for memory in memories for name, supply in memory.supplies.items()}
    alignment = max((placed.plan.layout.alignment for *_, placed in wanted), default=1)
    pairs = []
    for workspace in workspaces:
        if renew and not workspace.arenas:  # released memory stays released
            pairs.append((workspace, Workspace()))
            continue
        draft = workspace.draft(
            sizes, supplies, alignment, next(iter(networks)).name, retire, renew
        )
        for executor, memory, match, placed in wanted:
            if not executor.compiled.arrangement.state:
                executor.bind(match, placed, memory, draft, executor.unbound)
        pairs.append((workspace, draft))
    return pairs
