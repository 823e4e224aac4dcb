"""Loading and unloading a runtime's networks. These and other changes to a runtime take turns."""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from moorage._arguments import checked_concurrency, mapping_of
from moorage._fork import watch_forks
from moorage._interrupts import interruptibly, uninterrupted, waiting_for
from moorage._progress import warn
from moorage.compilation.compiled import CompiledNetwork
from moorage.errors import (
    FallbackWarning,
    InputError,
    MoorageError,
    ProtectedError,
    StateError,
    UnsupportedError,
)
from moorage.graph.values import Subgraph, Tensor
from moorage.memory import Allocator
from moorage.memory._ledger import refuse_inside_allocator
from moorage.memory._supply import Supply
from moorage.runtime import swap
from moorage.runtime.arenas import ArenaGroup
from moorage.runtime.backends import Backends
from moorage.runtime.executor import Executor
from moorage.runtime.memory import NetworkMemory, Weights
from moorage.runtime.network import Network
from moorage.runtime.open_backend import OpenBackend
from moorage.runtime.queue import on_worker
from moorage.runtime.request import LoadRequest, Origin
from moorage.runtime.variants import Variants

if TYPE_CHECKING:
    from moorage.planning import Strategy

_SMALL_BOUNDS = 256 << 10
"""A load that is not strict still reserves room for any counts, if that adds no more bytes."""
_log = logging.getLogger("moorage")


class _PendingNetwork(NamedTuple):
    """What the lifecycle hooks see of a network before it is loaded."""

    name: str
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    backends: tuple[str, ...] = ()


class Networks:
    """A runtime's networks. It holds them weakly: one that its user drops gives its memory back."""

    _changing_thread: int | None
    """The thread that is making a change."""

    def __init__(self, backends: Backends) -> None:
        self._backends = backends
        self._executors: weakref.WeakKeyDictionary[Network, Executor] = weakref.WeakKeyDictionary()
        self._operator_plugins: weakref.WeakKeyDictionary[Network, frozenset[str]] = (
            weakref.WeakKeyDictionary()
        )
        self.residents: weakref.WeakSet[swap.Resident] = weakref.WeakSet()
        self._after_fork()
        watch_forks(self)

    @property
    def loaded(self) -> dict[Network, Executor]:
        networks = filter(None, (network() for network in self._executors.keyrefs()))
        return {each: found for each in networks if (found := self._executors.get(each))}

    def users(self, plugin: str) -> list[Network]:
        backends = self._backends.of_plugin(plugin)
        return [
            network
            for network in self.loaded
            if backends.intersection(network.backends) or plugin in self._operator_plugins[network]
        ]

    @contextmanager
    def changing(self, action: str, *, when_closed: bool = False) -> Iterator[None]:
        """One change at a time, and none from a thread that a change might be waiting for.

        The caller must be `uninterrupted`.
        """
        refuse_inside_allocator(action)
        if on_worker() or self._changing_thread == threading.get_ident():
            raise StateError(f"Cannot {action} from a callback or a hook. Use another thread.")
        for executor in self.loaded.values():
            executor.group.refuse_reentry()
        with waiting_for(self._lock):
            try:
                self._changing_thread = threading.get_ident()
                if not when_closed:
                    self._backends.all()
                for group in {executor.group for executor in self.loaded.values()}:
                    group.free_abandoned_arenas()
                yield
            finally:
                self._changing_thread = None

    def load(self, graph: Subgraph, request: LoadRequest) -> Network:
        from moorage.runtime.compiling import FromGraph

        def origin(group: ArenaGroup) -> Callable[[], Origin]:
            chosen = self._backends.chosen(request.backends, group.own, request.options)
            return partial(FromGraph, graph, request, *chosen)

        return self.load_from(request, origin)

    @uninterrupted
    def load_from(
        self, request: LoadRequest, checked: Callable[[ArenaGroup], Callable[[], Origin]]
    ) -> Network:
        """`checked` refuses wrong arguments before the hooks hear of the load."""
        backends, signature = self._backends, request.signature
        planners = {pool: backends.planner(choice) for pool, choice in request.planners.items()}
        with self.changing("load a network"):
            make = checked(group := self._group(request))
            pending = _PendingNetwork(request.name, signature.inputs, signature.outputs)
            backends.registry.notify("before_load", pending)
            origin = interruptibly(make)
            used = {name: backends[name] for name in origin.network.weights}
            network = Network(
                executor := _load(origin, request, used, group, planners),
                self.unload,
                backends.supply,
            )
            self._operator_plugins[network] = request.operator_plugins
            self._register(network, executor)
        return network

    @uninterrupted
    def unload(self, network: Network) -> None:
        with self.changing("unload a network", when_closed=True):
            if network in self._executors:
                self._unload(network)

    @uninterrupted
    def swap(self, name: str, allocator: Allocator | str | None) -> None:
        with self.changing("swap an allocator"):
            backend = self._backends[name].require()
            supply = self._backends.supply(name, allocator)
            if allocator is not None:
                supply.check_device()
            swap.swap(backend, supply, self.loaded.values(), list(self.residents))
        if _log.isEnabledFor(logging.INFO):
            _log.info("Moved backend %r to allocator %s", name, supply.ledger.name)

    @uninterrupted
    def deregister(self, plugin: str, *, force: bool) -> None:
        with self.changing("deregister a plugin"):
            users = self.users(plugin)
            if users and not force:
                raise StateError(
                    f"Plugin {plugin!r} is in use by {', '.join(repr(n.name) for n in users)}. "
                    "Unload them first, or pass force=True."
                )
            for network in users:  # so that a refusal comes before the first unload
                swap.synchronise(self._executors[network])
            leaving = [self._executors[network] for network in users]
            try:
                self._unload_all(users)
            finally:
                for executor in leaving:
                    if executor.memory is None:
                        executor.queue.refusal = (
                            f"Network {executor.name!r} was unloaded when plugin {plugin!r} was "
                            "deregistered with force=True. Load it again to use it."
                        )
                if not self.users(plugin):
                    self.remove(plugin)

    def remove(self, plugin: str) -> None:
        """Within a change: let a plugin go that no network needs, with all that it brought."""
        from moorage.runtime import plugin_removal

        registry = self._backends.registry
        planners = [registry.planners()[name] for name in registry.plugins[plugin].planners]
        self._backends.remove(plugin)
        executors = list(self.loaded.values())
        plugin_removal.withdraw(
            plugin, planners, self._backends.by_id, executors, list(self.residents)
        )

    @uninterrupted
    def close(self) -> None:
        with self.changing("close the runtime", when_closed=True):
            try:
                self._unload_all(list(self.loaded))
            finally:
                if not self.loaded:  # else a device refused, and close can be tried again
                    self._backends.close()

    def _group(self, request: LoadRequest) -> ArenaGroup:
        """A new group, or that of the network to share with, if the other arguments agree."""
        allocators, host = mapping_of("allocators", request.allocators), request.share_memory_with
        concurrency = checked_concurrency(request.concurrency)
        if host is None:
            own = {k: self._backends.supply(k, one) for k, one in allocators.items()}
            return ArenaGroup(concurrency or 1, own or None)
        group = self._executor_of(host).group
        for name, supply in (group.own or {}).items():
            if supply.opener is not self._backends[name].require().opener:
                raise InputError(f"{host.name!r} has an allocator for an earlier backend {name!r}.")
        theirs = {name: supply.ledger.allocator for name, supply in (group.own or {}).items()}
        if any(theirs.get(name) is not allocator for name, allocator in allocators.items()):
            raise InputError(f"To share memory with {host.name!r} is to share its allocators too.")
        if concurrency not in (None, count := len(group.workspaces)):
            raise InputError(
                f"To share memory with {host.name!r} is to have its concurrency, {count}."
            )
        return group

    def _executor_of(self, network: Network) -> Executor:
        if not isinstance(network, Network):
            raise InputError(f"`share_memory_with` takes a network, not {network!r:.60}.")
        if network not in self._executors:
            network.report()  # an unloaded one says so
            raise InputError(f"Network {network.name!r} belongs to another runtime.")
        return self._executors[network]

    def _register(self, network: Network, executor: Executor) -> None:
        self._executors[network] = executor
        with ExitStack() as undo:
            undo.callback(self._deregister, network)
            _log.info("Loaded network %r on %s", network.name, ", ".join(network.backends))
            self._backends.registry.notify("after_load", network)
            undo.pop_all()

    def _unload_all(self, networks: Sequence[Network]) -> None:
        with ExitStack() as each:  # even if one fails
            for network in networks:
                each.callback(self._unload, network)

    def _unload(self, network: Network) -> None:
        """A device can refuse this. A hook cannot: its failure is raised once all is done."""
        queue = self._executors[network].queue
        try:
            queue.close()
            try:
                self._backends.registry.notify("before_unload", network)
            except MoorageError:
                self._deregister(network)
                raise
            self._deregister(network)
        finally:
            if network in self._executors:
                queue.reopen()

    def _deregister(self, network: Network) -> None:
        executor = self._executors[network]
        try:
            swap.move_out(executor)
        finally:
            if executor.memory is None:  # even if an allocator failed to free
                del self._executors[network]
                _log.info("Unloaded network %r", network.name)
                self._backends.registry.notify("after_unload", network)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self._changing_thread = None


def _load(
    origin: Origin,
    request: LoadRequest,
    backends: Mapping[str, OpenBackend],
    group: ArenaGroup,
    planners: Mapping[str, Strategy],
) -> Executor:
    """Finish compiling, store the weights, reserve the arenas and bind."""
    name, own = request.name, group.own
    supplies = {k: backend.supply if own is None else own[k] for k, backend in backends.items()}
    protected = _is_protected(name, origin.network, supplies, group)
    check_fallbacks(request, origin.network, backends)
    without_weights = NetworkMemory(origin.network, backends, planners, supplies, {})
    compiled = interruptibly(origin.reserved, without_weights.targets)
    if (
        not request.strict
        and without_weights.with_network(compiled, {}).bounds_cost > _SMALL_BOUNDS
    ):
        compiled = replace(compiled, at_bounds=())
    variants = Variants(compiled, origin.specialiser)
    executor = Executor(
        name, compiled, variants, backends, group, protected=protected, strict=request.strict
    )
    with ExitStack() as undo:
        weights = {
            k: Weights.allocate(compiled.weights[k], supplies[k], name, undo) for k in backends
        }
        origin.fill(weights)
        swap.move_in(executor, without_weights.with_network(compiled, weights))
        undo.pop_all()
    return executor


def _is_protected(
    name: str, network: CompiledNetwork, supplies: Mapping[str, Supply], group: ArenaGroup
) -> bool:
    protected = [backend for backend, supply in supplies.items() if supply.protected]
    unprotected = [backend for backend in supplies if backend not in protected]
    if protected and unprotected:
        raise ProtectedError(
            f"Network {name!r} would be protected on {protected[0]!r}, but some nodes would "
            f"run on {unprotected[0]!r}, in unprotected memory."
        )
    if protected and network.read_backs:
        raise ProtectedError(f"A protected network cannot read back, but {network.read_backs[0]}.")
    if any(member.protected != bool(protected) for member in group.members):
        raise ProtectedError("A protected network cannot share memory with an unprotected one.")
    return bool(protected)


def check_fallbacks(
    request: LoadRequest, network: CompiledNetwork, backends: Mapping[str, OpenBackend]
) -> None:
    """Warn of last resorts; under `strict`, refuse. With no fallback, nothing crosses either."""
    if request.strict and network.fallbacks:
        raise UnsupportedError(f"strict=True forbids a fallback: {network.fallbacks[0]}.")
    if request.strict and network.unbounded:
        raise UnsupportedError(f"strict=True forbids unplanned memory, but {network.unbounded[0]}.")
    slow = {name for name, backend in backends.items() if backend.capabilities.fallback}
    if landed := [placed for placed in network.fallbacks if placed.backend in slow]:
        message = (
            f"{len(landed)} nodes of {request.name!r} run on a slow fallback backend, "
            f"among them {landed[0]}. See network.report()."
        )
        warn(message, FallbackWarning)
