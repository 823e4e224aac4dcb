"""What a load is asked for, and what it takes its network from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from moorage.compilation.compiled import Arrangement, CompiledNetwork
from moorage.compilation.signature import Signature

if TYPE_CHECKING:
    from moorage.planning import Strategy
    from moorage.runtime.backends import Allocators, Options
    from moorage.runtime.memory import ArenaSupply, Weights
    from moorage.runtime.network import Network
    from moorage.runtime.variants import VariantMaker


@dataclass(frozen=True, kw_only=True)
class LoadRequest:
    """The arguments of a load, as `Runtime.load` describes them."""

    name: str
    signature: Signature
    arrangement: Arrangement = field(default_factory=Arrangement)
    planners: Mapping[str, str | Strategy] = field(default_factory=dict)
    """By pool. That of "" serves the pools that have none."""
    backends: Sequence[str] | None = None
    allocators: Allocators | None = None
    options: Options | None = None
    concurrency: int | None = None
    share_memory_with: Network | None = None
    strict: bool = False
    operator_plugins: frozenset[str] = frozenset()
    """The plugins whose operators the model has."""


class Origin(Protocol):
    """Where a load gets its network and its weights: from a graph, or from a compiled file."""

    @property
    def network(self) -> CompiledNetwork: ...

    @property
    def specialiser(self) -> VariantMaker | None:
        """None if no run can need a variant that the network lacks."""

    def reserved(self, memory: Mapping[str, ArenaSupply]) -> CompiledNetwork:
        """The network, with its variants laid out in these kinds of memory."""

    def fill(self, weights: Mapping[str, Weights]) -> None:
        """Write each backend's constants into their blocks."""
