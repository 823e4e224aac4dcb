"""The hooks that a plugin may implement, each marked `@moorage.hookimpl`.

An implementation takes any of its hook's arguments, by name. A hook about a backend goes to the
plugin that owns it and, if that answers None, to the default; any plugin may wrap it, with
`@moorage.hookimpl(wrapper=True)`. Hooks serve set-up: a run calls none.
"""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import pluggy

from moorage.formats.foreign import ModelFormat
from moorage.graph.definitions import Operator
from moorage.memory import Allocator, HandleFactory, MemoryManager
from moorage.plugins._backend import Backend
from moorage.plugins._capabilities import Capabilities

if TYPE_CHECKING:
    from moorage.planning import Strategy

API_VERSION = 3
"""Goes up when the contract grows. A plugin states the least it needs as `MOORAGE_API_VERSION`."""

_hookspec = pluggy.HookspecMarker("moorage")


class NetworkInfo(Protocol):
    """What the lifecycle hooks are told of a network."""

    @property
    def name(self) -> str: ...

    @property
    def backends(self) -> Sequence[str]:
        """The ids of those in use; empty before the load."""

    @property
    def inputs(self) -> Any: ...

    @property
    def outputs(self) -> Any: ...


@_hookspec(firstresult=True)
def moorage_backends() -> Sequence[Backend]:
    """New instances of the plugin's backends. Be cheap: devices belong in `Backend.open`."""


@_hookspec(firstresult=True)
def moorage_capabilities(backend: Backend) -> Capabilities | None:
    """What the opened backend can do on this machine. By default, float32 in host memory."""


@_hookspec(firstresult=True)
def moorage_default_allocator(backend: Backend) -> Allocator | None:
    """The allocator that comes and goes with the backend. By default, private host pages."""


@_hookspec(firstresult=True)
def moorage_use_allocator(backend: Backend, allocator: Allocator) -> Allocator | None:
    """The allocator, wrapped if need be. Raise `AllocatorError` with the reason to refuse it.

    By default, one whose source is among the backend's `Capabilities.sources` is used as it is.
    """


@_hookspec(firstresult=True)
def moorage_memory_manager(backend: Backend, allocator: Allocator) -> MemoryManager | None:
    """What turns the backend's declared needs into arenas. By default, a `MemoryManager`."""


@_hookspec(firstresult=True)
def moorage_tensor_handle_factories(backend: Backend) -> Sequence[HandleFactory] | None:
    """What opens blocks for the backend, best first. By default, a `HostFactory`."""


@_hookspec(firstresult=True)
def moorage_planners() -> Mapping[str, Strategy]:
    """More planning strategies, by name."""


@_hookspec(firstresult=True)
def moorage_allocators(backends: Sequence[Backend]) -> Mapping[str, Callable[[], Allocator]]:
    """What makes more allocators, by name.

    `backends` are the plugin's own. They are opened before one of the callables is called.
    """


@_hookspec(firstresult=True)
def moorage_operators() -> Sequence[Operator]:
    """More operators, for this runtime's models. Be cheap: every runtime asks when it starts."""


@_hookspec(firstresult=True)
def moorage_model_formats() -> Sequence[ModelFormat]:
    """More kinds of model file. Be cheap: import a reader only when its `read` is called."""


@_hookspec
def moorage_before_load(network: NetworkInfo, backends: Sequence[Backend]) -> None:
    """A model has been read, and nothing is allocated yet. An exception stops the load.

    Every plugin hears of every network. `backends` are the plugin's own, and may not be open.
    """


@_hookspec
def moorage_after_load(network: NetworkInfo, backends: Sequence[Backend]) -> None:
    """The network is ready to run."""


@_hookspec
def moorage_before_unload(network: NetworkInfo, backends: Sequence[Backend]) -> None:
    """The network still has its memory."""


@_hookspec
def moorage_after_unload(network: NetworkInfo, backends: Sequence[Backend]) -> None:
    """The network has given its memory up."""
