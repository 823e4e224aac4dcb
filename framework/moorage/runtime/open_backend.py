"""A backend in one runtime: opened on first use, with the allocator that it now has."""

from __future__ import annotations

import copy
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from moorage._fork import watch_forks
from moorage._interrupts import uninterrupted
from moorage.errors import BackendError, InputError, MoorageError, OutOfMemoryError
from moorage.memory import Allocator
from moorage.memory._ledger import Ledger
from moorage.memory._supply import Opener, Supply
from moorage.memory._tensors import Importer
from moorage.plugins import Backend, Capabilities
from moorage.plugins._options import checked, defaults
from moorage.plugins._registry import Registry


@dataclass(frozen=True)
class BackendInfo:
    """One backend of a runtime. If it is unavailable, `reason` says why and it can do nothing."""

    id: str
    plugin: str
    available: bool
    reason: str | None
    capabilities: Capabilities
    backend: Backend = field(repr=False)
    """The plugin's own object."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "plugin": self.plugin,
            "available": self.available,
            "reason": self.reason,
            "capabilities": self.capabilities.to_dict() if self.available else None,
        }


_NOTHING = Capabilities(sources=frozenset(), dtypes=frozenset())


class OpenBackend:
    """A plugin's backend object, with its options, capabilities and memory in this runtime."""

    opener: Opener

    def __init__(self, backend: Backend, registry: Registry, options: Mapping[str, Any]) -> None:
        self.id = backend.id
        self.backend = backend
        self.plugin = registry.owner(backend.id)
        self.options = defaults(backend.options)
        self.options |= checked(self.id, backend.options, options, at_load=False)
        self.capabilities = _NOTHING
        self.reason: str | None = None
        self.turn: AbstractContextManager[object] | None = None
        """Held around each run of a backend that cannot overlap them."""
        self.wrappers: frozenset[str] = frozenset()
        """The plugins that had a say in its capabilities or its handle factories."""
        self._registry = registry
        self._supply: Supply | None = None
        self._lock = threading.RLock()
        self._closer: Callable[[], object] | None = None
        watch_forks(self)

    @property
    def available(self) -> bool:
        if self._closer is None and self.reason is None:
            self._open_once()
        return self.reason is None

    @property
    def priority_while_closed(self) -> int | None:
        """Its priority, if it is not yet open and can tell that without being opened."""
        if self._closer is not None or self.reason is not None:
            return None
        with suppress(Exception):  # then `open` has its say
            foreseen = self.backend.foreseen_priority(dict(self.options))
            return foreseen if type(foreseen) is int else None
        return None

    @property
    def supply(self) -> Supply:
        """Where new networks and tensors take their memory."""
        if not self.available or (supply := self._supply) is None:
            raise self._unavailable()
        return supply

    @supply.setter
    def supply(self, supply: Supply) -> None:
        self._supply = supply

    @property
    def supply_if_open(self) -> Supply | None:
        return self._supply

    @property
    def importer(self) -> Importer:
        return Importer(self.id, self.opener, self.capabilities.protected_content)

    def info(self) -> BackendInfo:
        available = self.available
        capabilities = self.capabilities if available else _NOTHING
        return BackendInfo(self.id, self.plugin, available, self.reason, capabilities, self.backend)

    def require(self) -> OpenBackend:
        if not self.available:
            raise self._unavailable()
        return self

    def supply_of(
        self, allocator: Allocator | None, allocator_plugins: frozenset[str] = frozenset()
    ) -> Supply:
        """Ask the hooks how this backend would use an allocator; None is a fresh default one."""
        with self.blamed("take an allocator"):
            if allocator is None:
                allocator = self._registry.default_allocator(self.backend)
                allocator_plugins = self._registry.wrappers("moorage_default_allocator")
            ledger = Ledger.of(allocator)
            adapted = self._registry.use_allocator(self.backend, allocator, self.capabilities)
            manager = self._registry.memory_manager(self.backend, adapted)
        wrapper_plugins = self._registry.wrappers("moorage_use_allocator", "moorage_memory_manager")
        alignment = self.capabilities.alignment
        return Supply(
            ledger, adapted, manager, self.opener, alignment, allocator_plugins, wrapper_plugins
        )

    def forget_wrappers_of(self, plugin: str) -> bool:
        """Undo what a removed plugin's wrappers made of it when it opened, if they had a say."""
        if plugin not in self.wrappers:
            return False
        opener = self._describe()
        # Handles and networks know the opener by its identity.
        self.opener.factories, self.opener.alignment = opener.factories, opener.alignment
        if self.turn is None or self.capabilities.async_execution:
            self._renew_turn()
        return True

    def standing_in(self, compiler: Backend) -> OpenBackend:
        """This backend as a load on another machine would see it. It runs nothing."""
        other = copy.copy(self)
        if compiler is not self.backend:
            other.backend, other.capabilities = compiler, self._registry.capabilities(compiler)
        return other

    def load_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return self.options | checked(self.id, self.backend.options, given, at_load=True)

    @contextmanager
    def blamed(self, action: str) -> Iterator[None]:
        """Turn the backend's stray exceptions into errors that name it."""
        try:
            yield
        except MoorageError:
            raise
        except (Exception, SystemExit) as error:
            raise self.failure(action, error) from error

    def failure(self, action: str, error: BaseException) -> MoorageError:
        kind = OutOfMemoryError if isinstance(error, MemoryError) else BackendError
        return kind(f"Backend {self.id!r} (plugin {self.plugin!r}) failed to {action}: {error!r}.")

    def close(self) -> None:
        with self._lock:
            self.reason = self.reason or "its plugin was deregistered, or its runtime closed."
            self._supply = None
            if self._closer is not None:
                self._closer()

    def _unavailable(self) -> BackendError:
        return BackendError(f"Backend {self.id!r} is unavailable: {self.reason}")

    @uninterrupted
    def _open_once(self) -> None:
        with self._lock:
            if self._closer is None and self.reason is None:
                self._open()

    def _open(self) -> None:
        try:
            with self.blamed("open"):
                self.backend.open(dict(self.options))
        except MoorageError as error:
            self.reason = str(error)
            return
        closer = weakref.finalize(self, _close, self.backend, os.getpid())
        closer.atexit = False
        try:
            self.opener = self._describe()
            self.supply = self.supply_of(None)
            self._renew_turn()
            self._closer = closer
        except MoorageError as error:
            self.reason = str(error)
        finally:
            if self._closer is None:
                closer()

    def _describe(self) -> Opener:
        """Ask for its capabilities and its handle factories."""
        capabilities = self._registry.capabilities(self.backend)
        factories = self._registry.factories(self.backend)
        self.capabilities = capabilities
        self.wrappers = self._registry.wrappers(
            "moorage_capabilities", "moorage_tensor_handle_factories"
        )
        return Opener(self.id, factories, capabilities.alignment)

    def _renew_turn(self) -> None:
        self.turn = None if self.capabilities.async_execution else threading.RLock()

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        if self._closer is None or self.reason is not None:
            return
        self._renew_turn()
        try:
            with self.blamed("continue after a fork"):
                self.backend.after_fork()
        except MoorageError as error:
            self.reason = str(error)
            self._closer = None  # the device is the parent's to close
        else:
            self._closer = partial(_close, self.backend, os.getpid())


def _close(backend: Backend, process: int) -> None:
    # Nothing uses the backend any more, and its failure must not leave a runtime half closed.
    if process == os.getpid():
        with suppress(Exception):
            backend.close()


class _UnknownBackend(InputError, KeyError):
    """A lookup of a backend that no plugin has."""

    __str__ = InputError.__str__


class _UnavailableBackend(BackendError, KeyError):
    """A lookup of a backend that cannot run on this machine."""

    __str__ = BackendError.__str__


class AvailableBackends(Mapping[str, BackendInfo]):
    """The available backends, by id. Looking one up opens no other."""

    def __init__(
        self, backends: Callable[[], Mapping[str, OpenBackend]], find: Callable[[str], OpenBackend]
    ):
        self._backends, self._find = backends, find

    def __getitem__(self, backend: str) -> BackendInfo:
        try:
            return self._find(backend).require().info()
        except InputError as error:
            raise _UnknownBackend(str(error)) from None
        except BackendError as error:
            raise _UnavailableBackend(str(error)) from None

    def __iter__(self) -> Iterator[str]:
        return iter([backend.id for backend in self._backends().values() if backend.available])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"<backends {list(self)}>"
