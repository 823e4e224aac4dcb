"""The plugins of one runtime.

The runtime makes one change at a time. Queries may overlap with a change, so each change replaces
a whole mapping, and each query reads one.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from moorage.errors import (
    AllocatorError,
    InputError,
    PluginError,
    PluginWarning,
    UnsupportedError,
    unknown,
)
from moorage.formats.foreign import ModelFormat
from moorage.graph.definitions import Definition, Definitions, Operator
from moorage.memory import Allocator, HandleFactory, HostFactory, MemoryManager, MemorySource
from moorage.memory._host import PageAllocator
from moorage.memory._ledger import describe, source_of
from moorage.plugins import _answers, _discovery
from moorage.plugins._backend import Backend
from moorage.plugins._capabilities import Capabilities
from moorage.plugins._hooks import NetworkInfo
from moorage.plugins._plugin import Plugin, describe_failure, title

if TYPE_CHECKING:
    from moorage.planning import Strategy

Event: TypeAlias = Literal["before_load", "after_load", "before_unload", "after_unload"]


@dataclass(frozen=True, slots=True, kw_only=True)
class PluginInfo:
    """What became of a plugin, and what it brought."""

    name: str
    state: Literal["loaded", "failed", "blocked"]
    reason: str | None = None
    """Why it is not loaded."""
    distribution: str | None = None
    """The installed package that it came from; None if it was registered by hand."""
    version: str | None = None
    """Its package's, when it was imported. For one registered by hand, its `__version__`."""
    warnings: tuple[str, ...] = ()
    """What is amiss with a loaded plugin, each with its remedy."""
    backends: tuple[str, ...] = ()
    allocators: tuple[str, ...] = ()
    planners: tuple[str, ...] = ()
    operators: tuple[str, ...] = ()
    """As "domain.Name", or as "Name" in ONNX's own domain."""
    formats: tuple[str, ...] = ()
    """The kinds of model file that it reads."""


class Registry:
    """A runtime's plugins by name. It starts empty: `discover` loads what is installed."""

    def __init__(
        self, allowed: Sequence[str] | None = None, blocked: Sequence[str] | None = None
    ) -> None:
        self._allowed = _listed(allowed, "plugins", "MOORAGE_PLUGINS")
        self._blocked = (
            _listed(blocked, "blocked_plugins", "MOORAGE_BLOCKED_PLUGINS") or frozenset()
        )
        self._entries: Mapping[str, Plugin | PluginInfo] = {}

    @property
    def plugins(self) -> Mapping[str, PluginInfo]:
        return MappingProxyType({name: _info(entry) for name, entry in self._entries.items()})

    @property
    def backends(self) -> Mapping[str, Backend]:
        """Those of loaded plugins, in the order of the plugins' names."""
        return MappingProxyType({b.id: b for plugin in self._loaded() for b in plugin.backends})

    def owner(self, backend_id: str) -> str:
        return self._owner(backend_id).name

    def chosen(self, names: Sequence[str] | None) -> frozenset[str] | None:
        """The argument of `Runtime.discover`, once each name is known to be a plugin's."""
        if names is None:
            return None
        wanted = _names(names, "names")
        known = {*self._entries, *(found.name for found in _discovery.candidates())}
        for name in sorted(wanted - known):
            raise unknown("plugin", name, known)
        return wanted

    def discover(self, only: Collection[str] | None = None) -> list[str]:
        """Load what is installed and not yet loaded. What is loaded stays: see `uninstalled`."""
        entries = {
            name: entry
            for name, entry in self._entries.items()
            if isinstance(entry, Plugin) or (only is not None and name not in only)
        }
        before = {plugin.name for plugin in self._loaded()}
        warned = {text for plugin in self._loaded() for text in plugin.warnings}
        for candidate in _discovery.candidates():
            if only is None or candidate.name in only:
                self._load_or_record(candidate, entries)
        _warn(
            text for each in _plugins_among(entries) for text in each.warnings if text not in warned
        )
        installed = list(entries)
        for name in (self._allowed or frozenset()).difference(installed):
            if only is not None and name not in only:
                continue
            reason = f"It is allowed, but not installed. {unknown('plugin', name, installed)}"
            entries[name] = PluginInfo(name=name, state="failed", reason=reason)
        self._commit(entries)
        return [plugin.name for plugin in self._loaded() if plugin.name not in before]

    def uninstalled(self) -> list[str]:
        """The loaded plugins whose packages have gone, for the runtime to close and deregister."""
        installed = {(found.name, found.distribution) for found in _discovery.candidates()}
        discovered = [plugin for plugin in self._loaded() if plugin.distribution]
        return [p.name for p in discovered if (p.name, p.distribution) not in installed]

    def register(self, plugin: object, name: str | None = None) -> str:
        """Add a module or an object, whether or not the allow-list names it."""
        if name is None:
            name = str(getattr(plugin, "__name__", type(plugin).__name__))
        if not isinstance(name, str) or not name:
            raise InputError(f"A plugin's name is a string, not {name!r}.")
        if isinstance(self._entries.get(name), Plugin):
            raise PluginError(f"Plugin {name!r} is registered. Deregister it, or use another name.")
        added = Plugin(plugin, name, None)
        _check_claims(added, self._loaded())
        _warn(added.warnings)
        self._commit({**self._entries, name: added})
        return name

    def deregister(self, name: str) -> None:
        if name not in self._entries:
            raise unknown("plugin", name, self._entries)
        self._commit({key: entry for key, entry in self._entries.items() if key != name})

    def wrappers(self, *hooks: str) -> frozenset[str]:
        """The plugins that wrap any of these hooks."""
        return frozenset(plugin.name for plugin in self._loaded() if any(map(plugin.wraps, hooks)))

    def capabilities(self, backend: Backend) -> Capabilities:
        answer: Capabilities = self._ask("moorage_capabilities", Capabilities, backend)
        return answer

    def default_allocator(self, backend: Backend) -> Allocator:
        answer: Allocator = self._ask("moorage_default_allocator", PageAllocator, backend)
        return answer

    def use_allocator(
        self, backend: Backend, allocator: Allocator, capabilities: Capabilities
    ) -> Allocator:
        """The allocator or the backend's wrapper of it. `AllocatorError` says why it is refused."""
        source_of(allocator)
        default = partial(_accept_by_source, allocator, capabilities)
        try:
            answer: Allocator = self._ask(
                "moorage_use_allocator", default, backend, allocator=allocator
            )
        except (AllocatorError, UnsupportedError) as refusal:
            raise AllocatorError(
                f"Backend {backend.id!r} refuses allocator {describe(allocator)}: {refusal}"
            ) from None
        return answer

    def memory_manager(self, backend: Backend, allocator: Allocator) -> MemoryManager:
        default = partial(MemoryManager, allocator)
        answer: MemoryManager = self._ask(
            "moorage_memory_manager", default, backend, allocator=allocator
        )
        return answer

    def factories(self, backend: Backend) -> tuple[HandleFactory, ...]:
        return tuple(self._ask("moorage_tensor_handle_factories", lambda: [HostFactory()], backend))

    def planners(self) -> Mapping[str, Strategy]:
        added = {name: one for plugin in self._loaded() for name, one in plugin.planners.items()}
        return MappingProxyType({**_built_in_planners(), **added})

    def operators(self) -> Definitions:
        found: dict[tuple[str, str], list[Definition]] = {}
        for plugin in self._loaded():
            for each in plugin.operators:
                found.setdefault((each.domain, each.name), []).append(Definition(each, plugin.name))
        return found

    def formats(self) -> list[tuple[ModelFormat, str]]:
        """Each model format, with the name of its plugin."""
        return [(each, plugin.name) for plugin in self._loaded() for each in plugin.formats]

    def allocators(self) -> Mapping[str, Callable[[], Allocator]]:
        """Open the backends of the plugin that names one (`PluginInfo.allocators`) to call it."""
        return MappingProxyType(
            {
                name: partial(_answers.make_allocator, plugin, name)
                for plugin in self._loaded()
                for name in plugin.allocators
            }
        )

    def notify(self, event: Event, network: NetworkInfo) -> None:
        """Tell every plugin, even after one has failed; then raise the first failure."""
        failures = []
        for plugin in self._loaded():
            try:
                plugin.call_hook(f"moorage_{event}", network=network, backends=plugin.backends)
            except PluginError as failure:
                failures.append(failure)
        if failures:
            raise failures[0]

    def _loaded(self) -> list[Plugin]:
        return _plugins_among(self._entries)

    def _commit(self, entries: Mapping[str, Plugin | PluginInfo]) -> None:
        self._entries = {name: entries[name] for name in sorted(entries)}

    def _owner(self, backend_id: str) -> Plugin:
        owners = {backend.id: plugin for plugin in self._loaded() for backend in plugin.backends}
        if backend_id not in owners:
            raise unknown("backend", backend_id, owners)
        return owners[backend_id]

    def _ask(self, hook: str, default: Callable[[], Any], backend: Backend, **more: Any) -> Any:
        owner = self._owner(backend.id)
        return _answers.ask(hook, owner, self._loaded(), default, {"backend": backend, **more})

    def _load_or_record(
        self, candidate: _discovery.Candidate, entries: dict[str, Plugin | PluginInfo]
    ) -> None:
        name, distribution = candidate.name, candidate.distribution
        holder = entries.get(name)
        if holder and holder.distribution in (None, distribution):
            if isinstance(holder, Plugin) and holder.distribution:
                holder.installed_version = candidate.version
            return
        key = f"{name} ({distribution})" if holder else name
        outcome = partial(
            PluginInfo, name=key, distribution=distribution, version=candidate.version
        )
        if name in self._blocked:
            reason = "It is listed in `blocked_plugins=` or MOORAGE_BLOCKED_PLUGINS."
            entries[key] = outcome(state="blocked", reason=reason)
        elif self._allowed is not None and name not in self._allowed:
            reason = "It is not on the list of allowed plugins (`plugins=` or MOORAGE_PLUGINS)."
            entries[key] = outcome(state="blocked", reason=reason)
        elif holder:
            reason = f"The name {name!r} is taken by {holder.distribution}. Uninstall one of them."
            entries[key] = outcome(state="failed", reason=reason)
        else:
            try:
                entries[key] = _load(candidate, _plugins_among(entries))
            except PluginError as failure:
                entries[key] = outcome(state="failed", reason=str(failure))


def _listed(given: Sequence[str] | None, argument: str, variable: str) -> frozenset[str] | None:
    """The names in an argument, or else in an environment variable."""
    if given is not None:
        return _names(given, argument)
    listed = os.environ.get(variable)
    return None if listed is None else frozenset(listed.replace(",", " ").split())


def _names(given: Sequence[str], argument: str) -> frozenset[str]:
    if isinstance(given, Iterable) and not isinstance(given, str):
        names = list(given)
        if all(isinstance(name, str) for name in names):
            return frozenset(names)
    raise InputError(f"`{argument}` is a list of names, not {given!r}. Use `register` for objects.")


def _warn(texts: Iterable[str]) -> None:
    """Call this before a change is committed, as a filter may turn a warning into an error."""
    for text in texts:
        warnings.warn(text, PluginWarning, stacklevel=2)


def _plugins_among(entries: Mapping[str, Plugin | PluginInfo]) -> list[Plugin]:
    return [entry for entry in entries.values() if isinstance(entry, Plugin)]


def _load(candidate: _discovery.Candidate, others: Sequence[Plugin]) -> Plugin:
    if candidate.entry is None:
        raise PluginError(candidate.fault)
    try:
        with _discovery.imported(candidate.entry) as module:
            version = _discovery.version_in_use(candidate)
            plugin = Plugin(module, candidate.name, candidate.distribution, version)
            plugin.installed_version = candidate.version
            _check_claims(plugin, others)
            return plugin
    except (KeyboardInterrupt, PluginError):
        raise
    except BaseException as error:
        plugin_title = title(candidate.name, candidate.distribution)
        raise PluginError(f"{plugin_title} {describe_failure(error)} on import.") from error


def _built_in_planners() -> Mapping[str, Strategy]:
    from moorage.planning import STRATEGIES

    return STRATEGIES


def _check_claims(plugin: Plugin, others: Sequence[Plugin]) -> None:
    taken = {f"planner {name!r}": "Moorage" for name in plugin.planners and _built_in_planners()}
    taken["model format 'ONNX'"] = "Moorage"
    for claimant in (*others, plugin):
        info = _info(claimant)
        names = {
            "backend id": info.backends,
            "allocator": info.allocators,
            "planner": info.planners,
            "model format": info.formats,
        }
        for claim in [f"{kind} {name!r}" for kind in names for name in names[kind]]:
            if claim in taken:
                raise PluginError(f"{plugin} claims the {claim}, which is taken by {taken[claim]}.")
            taken[claim] = f"plugin {claimant.name!r}"
    _check_operators(plugin, others)


def _check_operators(plugin: Plugin, others: Sequence[Plugin]) -> None:
    """Two operators clash if they share a domain, a name and an opset."""
    earlier: dict[tuple[str, str], list[tuple[range, str]]] = {}
    for claimant in (*others, plugin):
        for operator in claimant.operators:
            same_name = earlier.setdefault((operator.domain, operator.name), [])
            opsets = operator.opsets or range(2**31)
            owners = [o for r, o in same_name if r.start < opsets.stop and opsets.start < r.stop]
            if claimant is plugin and (owners or _is_built_in(operator)):
                owner = f"plugin {owners[0]!r}" if owners else "Moorage"
                raise PluginError(
                    f"{plugin} claims the operator '{operator}', which is taken by {owner}."
                )
            same_name.append((opsets, claimant.name))


def _is_built_in(operator: Operator) -> bool:
    """One that states its opsets is for those in which ONNX lacks it, and only serves there."""
    if operator.domain or operator.opsets:
        return False
    from moorage.graph.operators import OPERATORS

    return ("", operator.name) in OPERATORS


def _info(entry: Plugin | PluginInfo) -> PluginInfo:
    if isinstance(entry, PluginInfo):
        return entry
    return PluginInfo(
        name=entry.name,
        state="loaded",
        distribution=entry.distribution,
        version=entry.version,
        warnings=entry.warnings,
        backends=tuple(backend.id for backend in entry.backends),
        allocators=tuple(entry.allocators),
        planners=tuple(entry.planners),
        operators=tuple(dict.fromkeys(map(str, entry.operators))),
        formats=tuple(each.name for each in entry.formats),
    )


def _accept_by_source(allocator: Allocator, capabilities: Capabilities) -> Allocator:
    if allocator.source is MemorySource.DMA_BUF_PROTECTED and not capabilities.protected_content:
        raise AllocatorError("it gives protected memory, and `protected_content` is false here.")
    if allocator.source not in capabilities.sources:
        accepted = ", ".join(sorted(source.name for source in capabilities.sources))
        raise AllocatorError(
            f"it gives {allocator.source.name} memory, and the backend accepts {accepted}."
        )
    return allocator
