"""Reading a caller's choice of backends, allocators and capabilities."""

import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any, TypeVar

import numpy as np

from moorage.errors import BackendError, InputError, unknown
from moorage.memory import Allocator, MemorySource
from moorage.plugins import Capabilities
from moorage.runtime.engine import Engine, Household
from moorage.runtime.slots import BackendInfo, Slot
from moorage.runtime.workspaces import Workspaces

MOST_CONCURRENCY = 1024

_Value = TypeVar("_Value")


def mapping_of(argument: str, given: Mapping[str, _Value] | None) -> Mapping[str, _Value]:
    if given is not None and not isinstance(given, Mapping):
        raise InputError(f"`{argument}` is a dict, not {given!r:.60}.")
    return given or {}


def candidates(
    slots: Mapping[str, Slot],
    find: Callable[[str], Slot],
    backends: Sequence[str] | None,
    covered: Collection[str] | None,
) -> list[Slot]:
    """The backends that a load may use, the preferred first."""
    if backends is None:
        considered = [slot for name, slot in slots.items() if covered is None or name in covered]
        chosen = [slot for slot in considered if slot.available]
        chosen.sort(key=lambda slot: -slot.capabilities.priority)
    elif isinstance(backends, str) or not isinstance(backends, Iterable) or not backends:
        raise InputError(f"`backends` is a list of ids, such as ['cpu'], not {backends!r}.")
    else:
        listed = list(dict.fromkeys(map(find, backends)))
        chosen = considered = [slot for slot in listed if covered is None or slot.id in covered]
        if not chosen:
            raise InputError(
                f"`allocators` covers {list(covered or ())}: none of {list(backends)}."
            )
    if not any(slot.available for slot in chosen):
        reasons = " ".join(f"{slot.id}: {slot.reason}" for slot in considered)
        raise BackendError(f"No backend is available. {reasons or 'See `moorage plugins`.'}")
    return chosen


def household_for(
    find: Callable[[str], Slot],
    host: Engine | None,
    allocators: Mapping[str, Allocator] | None,
    concurrency: int | None,
) -> Household:
    """A new household, or that of `host` if the other arguments agree with it."""
    allocators = mapping_of("allocators", allocators)
    if concurrency is not None and not _is_count(concurrency):
        raise InputError(f"`concurrency` is from 1 to {MOST_CONCURRENCY}, not {concurrency!r}.")
    if host is None:
        own = {name: find(name).require().supply_of(one) for name, one in allocators.items()}
        return Household(Workspaces(concurrency or 1), own or None)
    household = host.household
    for name, supply in (household.own or {}).items():
        if supply.opener is not find(name).require().opener:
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
    if not isinstance(actual, frozenset):
        return bool(actual == wanted)
    several = isinstance(wanted, Collection) and not isinstance(wanted, str)
    return all(_member(name, one) in actual for one in (wanted if several else [wanted]))


def _member(name: str, value: Any) -> object:
    if name == "dtypes":
        return value if isinstance(value, str) else np.dtype(value).name
    if isinstance(value, MemorySource):
        return value
    if str(value).upper() not in MemorySource.__members__:
        raise unknown("memory source", value, MemorySource.__members__)
    return MemorySource[value.upper()]
