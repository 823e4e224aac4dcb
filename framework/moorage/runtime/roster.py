"""A runtime's plugins, and a slot for each of their backends."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypeAlias

from moorage.errors import InputError, StateError, unknown
from moorage.memory import Allocator
from moorage.planning import Strategy
from moorage.plugins._registry import Registry
from moorage.runtime.arguments import mapping_of
from moorage.runtime.slots import Slot

Allocators: TypeAlias = Mapping[str, Allocator]
Options: TypeAlias = Mapping[str, Mapping[str, Any]]

_log = logging.getLogger("moorage")


class Roster:
    """Changes come one at a time. Queries may overlap with one, so each replaces `slots` whole."""

    def __init__(
        self, allowed: Sequence[str] | None, allocators: Allocators | None, options: Options | None
    ) -> None:
        self.registry = Registry(allowed)
        self.slots: Mapping[str, Slot] = {}
        self.closed = False
        self.registry.discover()
        self._admit(allocators, options)

    def open_slots(self) -> Mapping[str, Slot]:
        if self.closed:
            raise StateError("This runtime is closed. Make a new one.")
        return self.slots

    def slot(self, backend: str) -> Slot:
        slots = self.open_slots()
        if isinstance(backend, str) and backend in slots:
            return slots[backend]
        absent = (info for info in self.registry.plugins.values() if info.state != "loaded")
        hints = (f" Plugin {info.name!r} is {info.state}: {info.reason}" for info in absent)
        raise InputError(f"{unknown('backend', backend, slots)}{''.join(hints)}")

    def backends_of(self, plugin: str) -> set[str]:
        plugins = self.registry.plugins
        if not isinstance(plugin, str) or plugin not in plugins:
            raise unknown("plugin", plugin, plugins)
        return set(plugins[plugin].backends)

    def allocator(self, name: str) -> Allocator:
        """A new allocator of a kind that a plugin offers."""
        for plugin in self.registry.plugins.values():
            if name in plugin.allocators:
                for backend in plugin.backends:
                    self.slot(backend).info()  # opens it, as its allocators may need its device
                return self.registry.allocators()[name]()
        raise unknown("allocator", name, self.registry.allocators())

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
            self._admit(allocators, options)
            undo.pop_all()
        _log.info("Registered plugin %r", name)
        return name

    def discover(self) -> list[str]:
        names = self.registry.discover()
        self._admit(None, None)
        for name in names:
            _log.info("Registered plugin %r", name)
        return names

    def remove(self, plugin: str) -> None:
        self._dismiss(plugin)
        _log.info("Deregistered plugin %r", plugin)

    def close(self) -> None:
        self.closed = True
        for plugin in self.registry.plugins:
            self._dismiss(plugin)

    def _admit(self, allocators: Allocators | None, options: Options | None) -> None:
        """Give a slot to each backend that has none yet, or to none of them."""
        new = {k: backend for k, backend in self.registry.backends.items() if k not in self.slots}
        allocators, options = mapping_of("allocators", allocators), mapping_of("options", options)
        for backend in (*allocators, *options):
            if backend not in new:
                raise unknown("backend", backend, new)
        slots = {k: Slot(backend, self.registry, options.get(k, {})) for k, backend in new.items()}
        with ExitStack() as undo:
            for backend, allocator in allocators.items():
                undo.callback(slots[backend].close)
                slots[backend].supply = slots[backend].require().supply_of(allocator)
            undo.pop_all()
        self.slots = {k: slots.get(k) or self.slots[k] for k in self.registry.backends}

    def _dismiss(self, plugin: str) -> None:
        leaving = [slot for slot in self.slots.values() if slot.plugin == plugin]
        self.slots = {k: slot for k, slot in self.slots.items() if slot not in leaving}
        for slot in leaving:
            slot.close()
        self.registry.deregister(plugin)
