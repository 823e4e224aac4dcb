"""A runtime's networks, and the changes that must take turns because they touch them."""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

from moorage._fork import watch_forks
from moorage.errors import InputError, MoorageError, StateError
from moorage.graph.values import Subgraph, Tensor
from moorage.memory import Allocator
from moorage.memory._ledger import refuse_inside_allocator
from moorage.runtime import changes, loading
from moorage.runtime.arguments import mapping_of
from moorage.runtime.choices import candidates, household_for
from moorage.runtime.engine import Engine
from moorage.runtime.network import Network
from moorage.runtime.queue import on_worker
from moorage.runtime.roster import Allocators, Options, Roster
from moorage.runtime.routes import Arrangement
from moorage.runtime.signature import Signature

_log = logging.getLogger("moorage")
_ORDINARY = Arrangement()


class _Announced(NamedTuple):
    """What the lifecycle hooks see of a network before it is loaded."""

    name: str
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    backends: tuple[str, ...] = ()


class Fleet:
    """It holds its networks weakly: one that its user drops gives its memory back."""

    _changer: int | None
    """The thread that is making a change."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._networks: weakref.WeakKeyDictionary[Network, None] = weakref.WeakKeyDictionary()
        self.residents: weakref.WeakSet[changes.Resident] = weakref.WeakSet()
        self._after_fork()
        watch_forks(self)

    @property
    def networks(self) -> list[Network]:
        return list(filter(None, (network() for network in self._networks.keyrefs())))

    def users(self, plugin: str) -> list[Network]:
        backends = self._roster.backends_of(plugin)
        return [network for network in self.networks if backends.intersection(network.backends)]

    @contextmanager
    def changing(self, action: str, *, when_closed: bool = False) -> Iterator[None]:
        """One change at a time, and none from a thread that a change might be waiting for."""
        refuse_inside_allocator(action)
        if on_worker() or self._changer == threading.get_ident():
            raise StateError(f"Cannot {action} from a callback or a hook. Use another thread.")
        for network in self.networks:
            network._engine.household.workspaces.refuse_reentry()
        with self._lock:
            try:
                self._changer = threading.get_ident()
                if not when_closed:
                    self._roster.open_slots()
                changes.sweep(network._engine for network in self.networks)
                yield
            finally:
                self._changer = None

    def load(
        self,
        graph: Subgraph,
        name: str,
        *,
        arrangement: Arrangement = _ORDINARY,
        signature: Signature | None = None,
        backends: Sequence[str] | None = None,
        allocators: Allocators | None = None,
        options: Options | None = None,
        concurrency: int | None = None,
        share_memory_with: Network | None = None,
        strict: bool = False,
    ) -> Network:
        roster, signature = self._roster, signature or Signature.of(graph, {}, ())
        planners = {pool: roster.planner(choice) for pool, choice in arrangement.planners.items()}
        arrangement = replace(arrangement, planners=planners)
        with self.changing("load a network"):
            host = None if share_memory_with is None else self._engine_of(share_memory_with)
            household = household_for(roster, host, allocators, concurrency)
            slots = candidates(roster, backends, household.own)
            given = {roster.slot(k).id: v for k, v in mapping_of("options", options).items()}
            settings = {k: slot.load_options(given.get(k, {})) for k, slot in roster.slots.items()}
            request = loading.Request(
                name, signature, slots, settings, household, arrangement, strict
            )
            roster.registry.notify(
                "before_load", _Announced(name, signature.inputs, signature.outputs)
            )
            network = loading.load(graph, request, self.unload)
            self._take_in(network)
        return network

    def unload(self, network: Network) -> None:
        with self.changing("unload a network", when_closed=True):
            if network in self._networks:
                self._unload(network)

    def swap(self, backend: str, allocator: Allocator | None) -> None:
        with self.changing("swap an allocator"):
            slot = self._roster.slot(backend).require()
            supply = slot.supply_of(allocator)
            engines = [network._engine for network in self.networks]
            changes.swap(slot, supply, engines, list(self.residents))
        if _log.isEnabledFor(logging.INFO):
            _log.info("Moved backend %r to allocator %s", backend, supply.ledger.name)

    def deregister(self, plugin: str, *, force: bool) -> None:
        with self.changing("deregister a plugin"):
            users = self.users(plugin)
            if users and not force:
                raise StateError(
                    f"Plugin {plugin!r} is in use by {', '.join(repr(n.name) for n in users)}. "
                    "Unload them first, or pass force=True."
                )
            for network in users:  # so that a refusal comes before the first unload
                changes.synchronise(network._engine)
            try:
                self._unload_all(users)
            finally:
                if not self.users(plugin):
                    self._roster.remove(plugin)

    def close(self) -> None:
        with self.changing("close the runtime", when_closed=True):
            try:
                self._unload_all(self.networks)
            finally:
                if not self.networks:  # else a device refused, and close can be tried again
                    self._roster.close()

    def _engine_of(self, network: Network) -> Engine:
        if not isinstance(network, Network):
            raise InputError(f"`share_memory_with` takes a network, not {network!r:.60}.")
        network._engine.loaded()
        if network not in self._networks:
            raise InputError(f"Network {network.name!r} belongs to another runtime.")
        return network._engine

    def _take_in(self, network: Network) -> None:
        self._networks[network] = None
        with ExitStack() as undo:
            undo.callback(self._take_out, network)
            _log.info("Loaded network %r on %s", network.name, ", ".join(network.backends))
            self._roster.registry.notify("after_load", network)
            undo.pop_all()

    def _unload_all(self, networks: Sequence[Network]) -> None:
        with ExitStack() as each:  # even if one fails
            for network in networks:
                each.callback(self._unload, network)

    def _unload(self, network: Network) -> None:
        """A device can refuse this. A hook cannot: its failure is raised once all is done."""
        try:
            network._queue.close()
            try:
                self._roster.registry.notify("before_unload", network)
            except MoorageError:
                self._take_out(network)
                raise
            self._take_out(network)
        finally:
            if network in self._networks:
                network._queue.reopen()

    def _take_out(self, network: Network) -> None:
        try:
            changes.move_out(network._engine)
        finally:
            if network._engine.footing is None:  # even if an allocator failed to free
                del self._networks[network]
                _log.info("Unloaded network %r", network.name)
                self._roster.registry.notify("after_unload", network)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self._changer = None
