"""Reading a caller's choice of backends, allocators and capabilities."""

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from moorage.errors import BackendError, InputError, unknown
from moorage.memory import MemorySource
from moorage.plugins import Capabilities
from moorage.runtime.arguments import items_of, mapping_of
from moorage.runtime.engine import Engine, Household
from moorage.runtime.roster import Allocators, Roster
from moorage.runtime.slots import BackendInfo, Slot
from moorage.runtime.workspaces import Workspaces

MOST_CONCURRENCY = 1024


def candidates(
    roster: Roster, backends: Sequence[str] | None, covered: Collection[str] | None = None
) -> list[Slot]:
    """The backends that a load may use, the preferred first."""
    slots = roster.open_slots()
    if backends is None:
        considered = [slot for name, slot in slots.items() if covered is None or name in covered]
        chosen = [slot for slot in considered if slot.available]
        chosen.sort(key=lambda slot: -slot.capabilities.priority)
    elif not (names := items_of(backends)):
        raise InputError(f"`backends` is a list of ids, such as ['cpu'], not {backends!r:.60}.")
    else:
        listed = list(dict.fromkeys(map(roster.slot, names)))
        chosen = considered = [slot for slot in listed if covered is None or slot.id in covered]
        if not chosen:
            raise InputError(f"`allocators` covers {list(covered or ())}: none of {names}.")
    if not any(slot.available for slot in chosen):
        reasons = " ".join(f"{slot.id}: {slot.reason}" for slot in considered)
        raise BackendError(f"No backend is available. {reasons or 'See `moorage plugins`.'}")
    return chosen


def household_for(
    roster: Roster,
    host: Engine | None,
    allocators: Allocators | None,
    concurrency: int | None,
) -> Household:
    """A new household, or that of `host` if the other arguments agree with it."""
    allocators = mapping_of("allocators", allocators)
    if concurrency is not None and not _is_count(concurrency):
        raise InputError(f"`concurrency` is from 1 to {MOST_CONCURRENCY}, not {concurrency!r}.")
    if host is None:
        own = {name: roster.slot(name).require().supply_of(one) for name, one in allocators.items()}
        return Household(Workspaces(concurrency or 1), own or None)
    household = host.household
    for name, supply in (household.own or {}).items():
        if supply.opener is not roster.slot(name).require().opener:
            raise InputError(f"{host.name!r} has an allocator for an earlier backend {name!r}.")
    theirs = {name: supply.ledger.allocator for name, supply in (household.own or {}).items()}
    if any(theirs.get(name) is not allocator for name, allocator in allocators.items()):
        raise InputError(f"To share memory with {host.name!r} is to share its allocators too.")
    if concurrency not in (None, count := len(household.workspaces.all)):
        raise InputError(f"To share memory with {host.name!r} is to have its concurrency, {count}.")
    return household


def _is_count(value: Any) -> bool:
    try:
        return 1 <= operator.index(value) <= MOST_CONCURRENCY
    except TypeError:
        return False


def matches(found: Sequence[BackendInfo], wanted: Mapping[str, Any]) -> list[BackendInfo]:
    """A set must hold what is asked of it; anything else must be equal. Extras count too."""
    names = {item.name for item in fields(Capabilities)}
    names.update(extra for info in found for extra in info.capabilities.extras)
    for name in wanted.keys() - names:
        raise unknown("capability", name, names)
    return [info for info in found if all(_has(info.capabilities, *w) for w in wanted.items())]


def _has(capabilities: Capabilities, name: str, wanted: Any) -> bool:
    actual = getattr(capabilities, name, capabilities.extras.get(name))
    items = items_of(wanted)
    if isinstance(actual, frozenset):
        return all(_member(name, one) in actual for one in ([wanted] if items is None else items))
    return bool(actual == wanted) if items is None else items_of(actual) == items


def _member(name: str, value: Any) -> object:
    if name == "dtypes":
        try:
            return np.dtype(value).name
        except (TypeError, ValueError):
            if isinstance(value, str):  # such as bfloat16, which NumPy need not know
                return value
            raise InputError(f"{value!r:.60} is not a dtype.") from None
    if isinstance(value, MemorySource):
        return value
    if str(value).upper() not in MemorySource.__members__:
        raise unknown("memory source", value, MemorySource.__members__)
    return MemorySource[str(value).upper()]
