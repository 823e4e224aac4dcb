"""Changes to loaded networks' memory. Each is built beside the old state, and then committed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Protocol

from moorage.errors import ProtectedError, UnsupportedError
from moorage.memory._lease import Lease
from moorage.memory._supply import Supply
from moorage.runtime.engine import Engine, Household
from moorage.runtime.footing import Footing
from moorage.runtime.layout import ArenaKey
from moorage.runtime.slots import Slot
from moorage.runtime.stages import Stage
from moorage.runtime.workspaces import Workspace, release_all


class Resident(Protocol):
    """Memory outside any network that follows a backend's allocator, such as trained weights."""

    def held(self) -> AbstractContextManager[None]:
        """Keeps its users away."""

    def move(self, slot: Slot, supply: Supply, undo: ExitStack) -> Callable[[], list[Lease]]:
        """Make a copy. The result commits to it, which cannot fail, and returns the old memory."""


def move_in(engine: Engine, footing: Footing, stages: Sequence[Stage], undo: ExitStack) -> None:
    """Reserve the arenas that `stages` need, bind the last of them, and join the household."""
    household = engine.household
    engine.reserved, engine.last = _sizes(footing, stages), (tuple(stages[-1:]), ())
    with household.workspaces.exclusively() as workspaces, ExitStack() as retire:
        drafts = _drafts(workspaces, {engine: footing}, None, retire)
        for workspace, draft in drafts:
            workspace.become(draft)
        engine.footing = footing
        household.members.add(engine)
        undo.pop_all()


def move_out(engine: Engine) -> None:
    """Free a network's memory, unless one of its devices may still be using it."""
    household = engine.household
    with household.workspaces.exclusively() as workspaces, ExitStack() as retire:
        synchronise(engine)
        for workspace in workspaces:
            workspace.bound.clear()  # from here on, a run must ask whether it is still loaded
        leases = list(engine.loaded().leases)
        engine.footing, engine.last = None, ((), ())
        retire.callback(release_all, leases)
        household.members.discard(engine)
        _vacate(household, workspaces, retire)


def synchronise(engine: Engine) -> None:
    for slot in engine.slots.values():
        if slot.available:
            with slot.blamed(f"finish its work, so network {engine.name!r} stays loaded"):
                slot.backend.synchronise()


def sweep(engines: Iterable[Engine]) -> None:
    """Free shared arenas on backends whose last user was collected without an unload."""
    for household in {engine.household for engine in engines}:
        held = {key.backend for each in household.workspaces.all for key in list(each.arenas)}
        if held - household.backends:
            with household.workspaces.exclusively() as workspaces, ExitStack() as retire:
                _vacate(household, workspaces, retire)


def _vacate(household: Household, workspaces: Iterable[Workspace], retire: ExitStack) -> None:
    staying = household.backends
    for workspace in workspaces:
        retire.callback(workspace.empty, [k for k in workspace.arenas if k.backend in staying])


def swap(
    slot: Slot, supply: Supply, engines: Iterable[Engine], residents: Sequence[Resident]
) -> None:
    """Move the networks that follow a backend's allocator to a new one, all or none."""
    households: dict[Household, list[Engine]] = {}
    for engine in engines:
        if slot.id in engine.slots and engine.household.own is None:
            _check_movable(engine, slot, supply)
            households.setdefault(engine.household, []).append(engine)
    with ExitStack() as gates, ExitStack() as retire:
        for resident in residents:
            gates.enter_context(resident.held())
        taken = [gates.enter_context(each.workspaces.exclusively()) for each in households]
        change = _Swap(slot, supply)
        with ExitStack() as undo:
            for workspaces, members in zip(taken, households.values(), strict=True):
                change.build(workspaces, members, undo, retire)
            commits = [resident.move(slot, supply, undo) for resident in residents]
            undo.pop_all()
        try:
            change.commit()
        except KeyboardInterrupt:  # half a swap would leave programs on weights that are gone
            change.commit()
            raise
        for commit in commits:
            retire.callback(release_all, commit())
        retire.callback(change.free_old)


class _Swap:
    """The networks' new memory, beside their old."""

    def __init__(self, slot: Slot, supply: Supply) -> None:
        self._slot, self._supply = slot, supply
        self._footings: dict[Engine, Footing] = {}
        self._drafts: list[tuple[Workspace, Workspace]] = []
        self._old: list[Lease] = []

    def build(
        self,
        workspaces: Sequence[Workspace],
        members: Sequence[Engine],
        undo: ExitStack,
        retire: ExitStack,
    ) -> None:
        """Copy the weights of one household, and bind its programs in new arenas."""
        slot, supply, moved = self._slot, self._supply, {}
        for engine in members:
            footing = engine.loaded()
            weights = footing.weights[slot.id]
            copy = weights.moved(slot, supply, engine.name, undo)
            moved[engine] = footing.with_backend(slot.id, supply, copy)
            self._old += weights.leases
        self._drafts += _drafts(workspaces, moved, slot.id, retire)
        self._footings |= moved

    def commit(self) -> None:
        """It only changes references, and may be called again."""
        for engine, footing in self._footings.items():
            engine.footing = footing
        for workspace, draft in self._drafts:
            workspace.become(draft)
        self._slot.supply = self._supply

    def free_old(self) -> None:
        for _, draft in self._drafts:
            draft.bound.clear()  # programs go before the weights that they point to
        release_all(self._old)


def _check_movable(engine: Engine, slot: Slot, supply: Supply) -> None:
    if engine.protected != supply.protected:
        state = "protected" if engine.protected else "not protected"
        raise ProtectedError(
            f"Network {engine.name!r} is {state}, and a swap to {supply.ledger.name} would change "
            "that. Unload it first."
        )
    if slot.id in engine.rooted:
        raise UnsupportedError(
            f"Backend {slot.id!r} cannot move network {engine.name!r} to other memory. "
            "Unload it first."
        )


def _drafts(
    workspaces: Sequence[Workspace],
    footings: Mapping[Engine, Footing],
    renew: str | None,
    retire: ExitStack,
) -> list[tuple[Workspace, Workspace]]:
    """For each workspace, its successor, with each network's latest stage bound in it."""
    supplies = {k: v for footing in footings.values() for k, v in footing.supplies.items()}
    latest = [(engine, footing, s) for engine, footing in footings.items() for s in engine.last[0]]
    alignment = max((footing.layout(stage).alignment for _, footing, stage in latest), default=1)
    sizes = _largest(
        [engine.reserved for engine in footings]
        + [footing.layout(stage).arenas for _, footing, stage in latest]
    )
    owner = next(iter(footings)).name
    pairs = []
    for workspace in workspaces:
        if renew and not workspace.arenas:  # released memory stays released
            pairs.append((workspace, Workspace()))
            continue
        draft = workspace.draft(sizes, supplies, alignment, owner, retire, renew)
        for engine, footing, stage in latest:
            if not footing.arrangement.variables:
                engine.bind(stage, footing, draft, engine.plain)
        pairs.append((workspace, draft))
    return pairs


def _sizes(footing: Footing, stages: Sequence[Stage]) -> dict[ArenaKey, int]:
    return _largest([footing.layout(stage).arenas for stage in stages])


def _largest(needs: Sequence[Mapping[ArenaKey, int]]) -> dict[ArenaKey, int]:
    keys = dict.fromkeys(key for need in needs for key in need)
    return {key: max(need.get(key, 0) for need in needs) for key in keys}
