"""A prepared subgraph: its nodes, grouped into units of work that hold for every shape."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from moorage.graph.loops import Loop
from moorage.graph.values import Node, Tensor
from moorage.plugins.compiler._chains import Chain
from moorage.plugins.compiler._claims import Claim
from moorage.plugins.compiler._data_flow import data_inputs
from moorage.plugins.compiler._panels import PanelLayout
from moorage.plugins.compiler._patterns import Pattern
from moorage.plugins.compiler._strides import Order
from moorage.plugins.compiler._tasks import Epilogue


@dataclass(frozen=True, slots=True, eq=False)
class Single:
    """One node, as a view or as its own formulas."""

    nodes: tuple[Node]

    @property
    def reads(self) -> list[Tensor]:
        return data_inputs(self.nodes[0])


@dataclass(frozen=True, slots=True, eq=False)
class Joined:
    """A Concat. Where an earlier one made its first parts, that result stands for them."""

    nodes: tuple[Node]
    reads: tuple[Tensor, ...]

    @property
    def output(self) -> Tensor:
        return next(self.nodes[0].writes)

    @property
    def axis(self) -> int:
        return int(self.nodes[0].attributes["axis"])


@dataclass(frozen=True, slots=True, eq=False)
class Mapped:
    """Pointwise nodes, as one nest."""

    nodes: tuple[Node, ...]
    chain: Chain

    @property
    def reads(self) -> list[Tensor]:
        return [operand.tensor for operand in self.chain.operands]


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Tuned:
    """A claimed pattern, and the pointwise nodes after it."""

    nodes: tuple[Node, ...]
    pattern: Pattern
    claim: Claim
    chain: Chain
    epilogue: Epilogue | None
    """The chain, if the kernel can do it. Otherwise a nest does."""
    stored: str | None
    """The constant that holds the weights, if they are not kept as they came."""
    fallback: tuple[Unit, ...]
    """What runs for shapes that the backend declines. Nothing can, without the plain weights."""

    @property
    def reads(self) -> list[Tensor]:
        inputs = [t for at, t in enumerate(self.pattern.inputs) if at != 1 or not self.stored]
        spare = (tensor for unit in self.fallback for tensor in unit.reads if tensor.constant)
        return [*inputs, *(operand.tensor for operand in self.chain.operands), *spare]


@dataclass(frozen=True, slots=True, eq=False)
class Lookup:
    """A Gather of rows, from a table that the constant `stored` holds in panels."""

    nodes: tuple[Node]
    stored: str
    layout: PanelLayout

    @property
    def reads(self) -> list[Tensor]:
        return list(self.nodes[0].reads)[1:]


@dataclass(frozen=True, slots=True, eq=False)
class Looped:
    """A loop, with the units of its body."""

    nodes: tuple[Node]
    body: tuple[Unit, ...]

    @property
    def reads(self) -> list[Tensor]:
        loop = Loop.of(self.nodes[0])
        inner = (tensor for unit in self.body for tensor in unit.reads)
        return [*loop.initial, *loop.scanned, *inner, *loop.body.outputs]


Unit: TypeAlias = Single | Lookup | Looped | Joined | Mapped | Tuned


@dataclass(frozen=True, slots=True, kw_only=True)
class FusedSubgraph:
    """What `prepare` makes of a subgraph: its units in order, and hints for their layouts."""

    units: tuple[Unit, ...]
    outputs: Mapping[str, Tensor]
    constants: Mapping[str, str]
    """The declared constant that holds each constant tensor as it came."""
    preferred_orders: Mapping[str, Order]
    """The layout in which a nest should write a tensor, for the sake of its readers."""
    concats: Mapping[str, Joined]
    """The Concat in whose result a tensor may be made."""
    options: Mapping[str, Any]
