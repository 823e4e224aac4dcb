"""A runtime's plugins and their backends, and how a caller chooses among those."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from moorage._arguments import items_of, mapping_of
from moorage._lazy import gc_paused
from moorage.errors import BackendError, InputError, StateError, unknown
from moorage.memory import Allocator, MemorySource
from moorage.memory._supply import Supply
from moorage.plugins import Capabilities
from moorage.plugins._registry import Registry
from moorage.runtime.open_backend import BackendInfo, OpenBackend

if TYPE_CHECKING:
    from moorage.planning import Strategy

Allocators: TypeAlias = Mapping[str, Allocator | str]
Options: TypeAlias = Mapping[str, Mapping[str, Any]]

_log = logging.getLogger("moorage")


class Backends:
    """The backends of one runtime, by id.

    Changes come one at a time. Queries may overlap with one, so each replaces `by_id` whole.
    """

    def __init__(
        self,
        allowed: Sequence[str] | None,
        blocked: Sequence[str] | None,
        allocators: Allocators | None,
        options: Options | None,
    ) -> None:
        self.registry = Registry(allowed, blocked)
        self.by_id: Mapping[str, OpenBackend] = {}
        self.closed = False
        with gc_paused():
            self.registry.discover()
        self._adopt_new_backends(allocators, options)

    def all(self) -> Mapping[str, OpenBackend]:
        if self.closed:
            raise StateError("This runtime is closed. Make a new one.")
        return self.by_id

    def __getitem__(self, backend: str) -> OpenBackend:
        opened = self.all()
        if isinstance(backend, str) and backend in opened:
            return opened[backend]
        raise InputError(f"{unknown('backend', backend, opened)}{self.absent_plugins()}")

    def absent_plugins(self) -> str:
        """Sentences to follow an error about something that such a plugin may have brought."""
        absent = (info for info in self.registry.plugins.values() if info.state != "loaded")
        return "".join(f" Plugin {info.name!r} is {info.state}: {info.reason}" for info in absent)

    def of_plugin(self, plugin: str) -> set[str]:
        plugins = self.registry.plugins
        if not isinstance(plugin, str) or plugin not in plugins:
            raise unknown("plugin", plugin, plugins)
        return set(plugins[plugin].backends)

    def candidates(
        self, wanted: Sequence[str] | None, covered: Collection[str] | None = None
    ) -> list[OpenBackend]:
        """The backends that a load may use, the preferred first. `covered` narrows them."""
        if wanted is None:
            considered = [b for name, b in self.all().items() if covered is None or name in covered]
            ranks = {each: rank for each in considered if (rank := _priority(each)) is not None}
            chosen = sorted(ranks, key=lambda backend: -ranks[backend])
            while chosen and not chosen[0].available:
                del chosen[0]
        elif not (names := items_of(wanted)):
            raise InputError(f"`backends` is a list of ids, such as ['cpu'], not {wanted!r:.60}.")
        else:
            listed = list(dict.fromkeys(self[name] for name in names))
            chosen = considered = [b for b in listed if covered is None or b.id in covered]
            if not chosen:
                raise InputError(f"`allocators` covers {list(covered or ())}: none of {names}.")
        if not any(backend.available for backend in chosen):
            reasons = " ".join(f"{backend.id}: {backend.reason}" for backend in considered)
            raise BackendError(f"No backend is available. {reasons or 'See `moorage plugins`.'}")
        return chosen

    def chosen(
        self, wanted: Sequence[str] | None, covered: Collection[str] | None, given: Options | None
    ) -> tuple[list[OpenBackend], Options]:
        """A load's candidates, and the options that each backend has in it."""
        targets = self.candidates(wanted, covered)
        own = {self[k].id: options for k, options in mapping_of("options", given).items()}
        return targets, {k: each.load_options(own.get(k, {})) for k, each in self.all().items()}

    def allocator(self, spec: str) -> Allocator:
        """A new allocator, from text such as "host+pool"."""
        if not isinstance(spec, str):
            raise InputError(f"An allocator's name is text such as 'host+pool', not {spec!r:.60}.")
        return self._named(spec, self.all())[0]

    def supply(self, backend: str, allocator: Allocator | str | None) -> Supply:
        """How a backend would use an allocator, or one that is made by name."""
        return self._supply(self[backend], allocator, self.all())

    def planner(self, choice: str | Strategy) -> Strategy:
        if callable(choice):
            return choice
        planners = self.registry.planners()
        if not isinstance(choice, str) or choice not in planners:
            raise unknown("planner", choice, planners)
        return planners[choice]

    def add(
        self,
        plugin: object,
        name: str | None,
        allocators: Allocators | None,
        options: Options | None,
    ) -> str:
        with ExitStack() as undo:
            name = self.registry.register(plugin, name)
            undo.callback(self.registry.deregister, name)
            self._adopt_new_backends(allocators, options)
            undo.pop_all()
        _log.info("Registered plugin %r", name)
        return name

    def discover(self, only: Collection[str] | None) -> list[str]:
        names = self.registry.discover(only)
        self._adopt_new_backends(None, None)
        for name in names:
            _log.info("Registered plugin %r", name)
        return names

    def remove(self, plugin: str) -> None:
        self._close_plugin(plugin)
        _log.info("Deregistered plugin %r", plugin)

    def close(self) -> None:
        self.closed = True
        for plugin in self.registry.plugins:
            self._close_plugin(plugin)

    def _adopt_new_backends(self, allocators: Allocators | None, options: Options | None) -> None:
        """Take in all the backends that are new, or none of them."""
        new = {k: backend for k, backend in self.registry.backends.items() if k not in self.by_id}
        allocators, options = mapping_of("allocators", allocators), mapping_of("options", options)
        for backend in (*allocators, *options):
            if backend not in new:
                raise unknown("backend", backend, new)
        opened = {
            k: OpenBackend(backend, self.registry, options.get(k, {})) for k, backend in new.items()
        }
        by_id = {k: opened.get(k) or self.by_id[k] for k in self.registry.backends}
        with ExitStack() as undo:
            for each in opened.values():
                undo.callback(each.close)
            for backend, allocator in allocators.items():
                opened[backend].supply = self._supply(opened[backend], allocator, by_id)
                opened[backend].supply.check_device()
            undo.pop_all()
        self.by_id = by_id

    def _supply(
        self,
        backend: OpenBackend,
        allocator: Allocator | str | None,
        by_id: Mapping[str, OpenBackend],
    ) -> Supply:
        if isinstance(allocator, str):
            return backend.require().supply_of(*self._named(allocator, by_id))
        return backend.require().supply_of(allocator)

    def _named(
        self, spec: str, by_id: Mapping[str, OpenBackend]
    ) -> tuple[Allocator, frozenset[str]]:
        """The allocator, and the plugin that it comes from, if any."""
        from moorage.runtime import allocator_names

        base = allocator_names.base_of(spec)
        allocator_plugins = [
            info for info in self.registry.plugins.values() if base in info.allocators
        ]
        for backend in (backend for info in allocator_plugins for backend in info.backends):
            by_id[backend].info()  # opens it, as its allocators may need its device
        allocator = allocator_names.build(spec, self.registry.allocators())
        return allocator, frozenset(info.name for info in allocator_plugins)

    def _close_plugin(self, plugin: str) -> None:
        leaving = [each for each in self.by_id.values() if each.plugin == plugin]
        self.by_id = {k: each for k, each in self.by_id.items() if each not in leaving}
        for each in leaving:
            each.close()
        self.registry.deregister(plugin)


def _priority(backend: OpenBackend) -> int | None:
    """None if it is unavailable. One that can tell without being opened stays closed."""
    if (foreseen := backend.priority_while_closed) is not None:
        return foreseen
    return backend.capabilities.priority if backend.available else None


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
