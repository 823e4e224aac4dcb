"""Groups nodes into units. Shapes may be symbolic, so they guide choices but prove nothing."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from moorage.graph.loops import Loop, is_loop
from moorage.graph.operators.terms import FLOAT16, FLOAT32, Term
from moorage.graph.values import Node, Tensor
from moorage.plugins._program import Constant
from moorage.plugins.compiler._chains import (
    RESULT,
    Chain,
    chained,
    epilogue,
    extra,
    is_chainable,
    narrower,
)
from moorage.plugins.compiler._claims import Anchor, Claim, Packing
from moorage.plugins.compiler._data_flow import DataFlow, data_inputs, scalar
from moorage.plugins.compiler._matching import patterns
from moorage.plugins.compiler._panel_constants import PanelConstants
from moorage.plugins.compiler._patterns import Pattern, dims
from moorage.plugins.compiler._quantised_moves import moving_levels
from moorage.plugins.compiler._quantisers import Quantiser
from moorage.plugins.compiler._tasks import Epilogue
from moorage.plugins.compiler._units import Joined, Looped, Mapped, Single, Tuned, Unit

_LONGEST_CHAIN = 24
_MAX_OPERANDS = 12
"""Each costs a kernel a pointer and some strides, and devices limit a kernel's arguments."""
_ROUNDED = Term(RESULT).to(FLOAT16).expr


@dataclass(frozen=True, slots=True)
class PackedWeights:
    """How stored weights are made from their source."""

    pattern: Pattern = field(compare=False)
    """Not compared: the constant's name says how it rearranges, and two branches may share one."""
    packing: Packing | None


class Fuser:
    """Fuses one subgraph, and collects the weights that its claims want stored."""

    def __init__(
        self,
        claim: Callable[[Anchor], Claim | None],
        dtypes: Collection[str],
        weight_dtypes: Collection[str],
    ) -> None:
        self._claim, self._dtypes = claim, dtypes
        self.panel_constants = PanelConstants(weight_dtypes)
        self.stored: dict[str, Constant] = {}

    def units(
        self, nodes: Sequence[Node], outputs: Collection[str], *, compound: bool = True
    ) -> tuple[Unit, ...]:
        """From the last node back, each joins the unit of its readers or starts a new one.

        A unit runs where its last node stood. No work is put off past a node that writes an
        output, since that output may take the place of an input, as a trained weight does.
        """
        flow = DataFlow(moving_levels(nodes, outputs), outputs)
        tails: dict[Node, list[Node]] = {}
        roots: list[list[Node]] = []
        made: dict[Node, Unit] = {}
        taken: set[Node] = set()
        for node in reversed(flow.nodes):
            if node in taken or not flow.needs(node):
                continue
            if any(tensor.name in outputs for tensor in node.writes):
                tails.clear()
            tail = _tail_after(node, flow, tails)
            if tuned := self._tuned(node, flow, compound):
                taken.update(tuned.nodes)
                for bypassed in tuned.pattern.bypassed:
                    flow.bypass(bypassed, node)
                if tail and tail[-1] not in made:
                    tuned = _with_tail(tuned, tail) or tuned
                made[tuned.nodes[-1]] = tuned
            elif is_loop(node):
                body = Loop.of(node).body
                made[node] = Looped((node,), self.units(body.nodes, {t.name for t in body.outputs}))
            elif not is_chainable(node):
                made[node] = Single((node,))
            elif tail and tail[-1] not in made and _may_join(tail, node):
                tails[node] = _extended(tail, node, flow)
            else:
                tails[node] = _extended([], node, flow)
                roots.append(tails[node])
        made |= {t[-1]: Mapped(tuple(t), chained(t)) for t in roots if t[-1] not in made}
        units = (made[node] for node in flow.nodes if node in made)
        return _with_joins([self.panel_constants.lookup(unit) or unit for unit in units])

    def _tuned(self, node: Node, flow: DataFlow, compound: bool) -> Tuned | None:
        for pattern in patterns(node, flow, self._dtypes, compound=compound):
            anchor, weights = self.panel_constants.offer(pattern)
            claim = self._claim(anchor)
            if claim and (claim.packing or not pattern.needs_packing):
                stored = self.panel_constants.add(weights, claim) or self._store(
                    pattern, claim.packing
                )
                return Tuned(
                    nodes=pattern.nodes,
                    pattern=pattern,
                    claim=claim,
                    chain=pattern.own,
                    epilogue=_epilogue(pattern, claim, pattern.own),
                    stored=stored,
                    fallback=() if claim.packing else self._fallback(pattern),
                )
        return None

    def _fallback(self, pattern: Pattern) -> tuple[Unit, ...]:
        if len(pattern.nodes) == 1:
            return tuple(Single((node,)) for node in (*pattern.bypassed, *pattern.nodes))
        return self.units(pattern.nodes, {pattern.output.name}, compound=False)

    def _store(self, pattern: Pattern, packing: Packing | None) -> str | None:
        if packing is None and not pattern.rearranges:
            return None
        source, anchor = pattern.inputs[1], pattern.anchor()
        how = repr((source.name, type(pattern).__name__, pattern.rearrangement(), packing))
        name = f"{source.name}@{hashlib.blake2b(how.encode(), digest_size=6).hexdigest()}"
        self.stored[name] = Constant(
            name=name,
            source=source.name,
            shape=packing.shape if packing else Tensor("", FLOAT32, anchor.weights).dims,
            dtype=packing.dtype if packing else FLOAT32,
            packing=PackedWeights(pattern, packing),
        )
        return name


def _tail_after(node: Node, flow: DataFlow, tails: dict[Node, list[Node]]) -> list[Node] | None:
    """The pointwise nodes that alone read this node's result, and do not stretch it."""
    result = next(node.writes)
    readers = flow.readers.get(result.name)
    tail = tails.get(readers[0]) if readers else None
    if tail is None or not flow.only_read_by(result, tail):
        return None
    return None if narrower(result.shape, next(tail[-1].writes).shape) else tail


def _extended(tail: list[Node], node: Node, flow: DataFlow) -> list[Node]:
    """Put a node before the others. A tail dequantises its own operands, which stay 8-bit."""
    producers = (flow.producer(tensor, "DequantizeLinear") for tensor in data_inputs(node))
    before = [
        producer for producer in dict.fromkeys(producers) if producer and Quantiser.of(producer)
    ]
    for producer in before:
        flow.bypass(producer, node)
    tail[:] = dict.fromkeys((*before, node, *tail))
    return tail


def _may_join(tail: Sequence[Node], node: Node) -> bool:
    inner = {t.name for each in (node, *tail) for t in each.writes}
    read = {t.name: t for each in tail for t in data_inputs(each) if t.name not in inner}
    # Only one kernel can take the tail. Each other that feeds it had better store 8 bits.
    floats = (t for t in read.values() if t.dtype == FLOAT32 and t.shape and not t.constant)
    if node.op == "QuantizeLinear" and any(floats):
        return False
    read |= {tensor.name: tensor for tensor in data_inputs(node)}
    operands = sum(scalar(tensor) is None for tensor in read.values())
    return len(tail) < _LONGEST_CHAIN and operands <= _MAX_OPERANDS


def _epilogue(pattern: Pattern, claim: Claim, chain: Chain) -> Epilogue | None:
    if not claim.epilogue:
        return None
    if pattern.channel is None:  # such a kernel can at most round what it stores
        return epilogue(chain, [], claim.epilogue_dtypes) if chain.value == _ROUNDED else None
    extras = [extra(o, dims(pattern.output), pattern.channel) for o in chain.operands]
    return epilogue(chain, extras, claim.epilogue_dtypes)


def _with_tail(tuned: Tuned, tail: Sequence[Node]) -> Tuned | None:
    """None where the tail would push the pattern's own chain out of the kernel."""
    integers = tuned.pattern.dtype != FLOAT32
    chain = chained(tail, after=(tuned.pattern.output, tuned.chain), integers=integers)
    fused = _epilogue(tuned.pattern, tuned.claim, chain)
    if tuned.epilogue and not fused:
        return None
    fallback = tuned.fallback and (*tuned.fallback, Mapped(tuple(tail), chained(tail)))
    nodes = (*tuned.nodes, *tail)
    return replace(tuned, nodes=nodes, chain=chain, epilogue=fused, fallback=fallback)


def _with_joins(units: Sequence[Unit]) -> tuple[Unit, ...]:
    """Concats as such. One that extends an earlier one, as in a DenseNet, builds on its result."""
    earlier: dict[tuple[object, ...], Tensor] = {}

    def joined(node: Node) -> Joined:
        parts = tuple(node.reads)
        key = (node.attributes["axis"], *(part.name for part in parts))
        start = earlier.get(key[:-1])
        earlier[key] = next(node.writes)
        return Joined((node,), (start, parts[-1]) if start else parts)

    def is_concat(unit: Unit) -> bool:
        return (unit.nodes[0].domain, unit.nodes[0].op) == ("", "Concat")

    return tuple(joined(unit.nodes[0]) if is_concat(unit) else unit for unit in units)
