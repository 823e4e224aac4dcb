"""Finds the *shape values* of a graph: the tensors whose values decide a shape or a branch.

The nodes that compute them from sizes and small inputs are evaluated for each variant, and go to
no backend.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from moorage.graph import meaning
from moorage.graph.loops import Loop, is_loop
from moorage.graph.values import LOWERED_DOMAIN, PRIVATE_DOMAIN, Node, Subgraph, Tensor

SMALL_BYTES = 4096
"""Constants up to this size can still be read after a load."""
_SMALL_INPUT_ELEMENTS = 64


def is_if(node: Node) -> bool:
    return node.op == "If" and not node.domain


def is_entropy(node: Node) -> bool:
    """Whether the node stands for the random key that the runtime draws in each run."""
    return node.op == "Entropy" and node.domain == PRIVATE_DOMAIN


def is_count(node: Node) -> bool:
    return node.op == "Count" and node.domain == LOWERED_DOMAIN


def branches(node: Node) -> tuple[Subgraph, Subgraph]:
    return node.attributes["then_branch"], node.attributes["else_branch"]


def measures(node: Node) -> bool:
    """Whether the node reads nothing of its input but the shape."""
    return node.op in ("Shape", "Size") and not node.domain


def units(graph: Subgraph) -> list[tuple[Node, ...]]:
    """The nodes, grouped so that a value that is not an array never leaves its group."""
    last_use = {t.name: at for at, node in enumerate(graph.nodes) for t in node.reads}
    groups: list[list[Node]] = []
    reach = -1
    for at, node in enumerate(graph.nodes):
        if at > reach:
            groups.append([])
        groups[-1].append(node)
        opaque = (last_use.get(t.name, at) for t in node.writes if t.dtype is None)
        reach = max([reach, *opaque])
    return [tuple(group) for group in groups]


@dataclass(frozen=True)
class ShapeValues:
    """What decides the shapes and branches of a graph, and of the graphs inside it."""

    evaluated: frozenset[Node]
    """The nodes that are arithmetic on shapes."""
    deciding: dict[Node, tuple[Tensor, ...]]
    """For each node that can be sized, and each `If`: the inputs whose values it needs first."""
    inputs: tuple[str, ...]
    """The graph's inputs whose values decide shapes or branches."""
    read_backs: tuple[str, ...]
    """Why a run may have to stop and look at its data before it can go on."""
    unbounded: tuple[str, ...]
    """Those of `read_backs` that are no counts, and so cannot be planned."""

    @property
    def random_keys(self) -> frozenset[str]:
        """The tensors that each run fills with random bits."""
        return frozenset(t.name for node in filter(is_entropy, self.evaluated) for t in node.writes)


def shape_values(graph: Subgraph) -> ShapeValues:
    nodes = list(_understood_nodes(graph))
    deciding = {node: _deciding_inputs(node) for node in nodes}
    computable = _computable(graph, nodes)
    needed = {tensor.name for tensors in deciding.values() for tensor in tensors}
    evaluated = set()
    for node in reversed(nodes):
        if is_if(node):
            for branch in branches(node):
                pairs = zip(node.outputs, branch.outputs, strict=True)
                needed.update(
                    inner.name for outer, inner in pairs if outer and outer.name in needed
                )
        elif measures(node) or is_entropy(node):
            evaluated.add(node)
        elif node in computable and any(tensor.name in needed for tensor in node.writes):
            evaluated.add(node)
            needed.update(tensor.name for tensor in node.reads)
    inputs = tuple(tensor.name for tensor in graph.inputs if tensor.name in needed)
    read_backs = tuple(_read_backs(graph, evaluated, deciding, set(inputs)))
    counts = {tensor.name for node in filter(is_count, nodes) for tensor in node.writes}
    unbounded = tuple(_read_backs(graph, evaluated, deciding, {*inputs, *counts}))
    for inner in map(_body_shape_values, filter(is_loop, nodes)):
        evaluated |= inner.evaluated
        deciding |= inner.deciding
    return ShapeValues(frozenset(evaluated), deciding, inputs, read_backs, unbounded)


def is_planned(loop: Node) -> bool:
    """Whether a loop's body has one plan for all turns: no branch, and no size that varies."""
    inner, nodes = _body_shape_values(loop), Loop.of(loop).body.nodes
    return not inner.read_backs and all(n in inner.deciding and not is_if(n) for n in nodes)


def _body_shape_values(loop: Node) -> ShapeValues:
    """Those of a loop's body. It knows what it captures, but not what the turns change."""
    outer = tuple(tensor for tensor in loop.captures if not tensor.constant)
    return shape_values(replace(Loop.of(loop).body, inputs=outer))


def _read_backs(
    graph: Subgraph, evaluated: set[Node], deciding: dict[Node, tuple[Tensor, ...]], known: set[str]
) -> Iterator[str]:
    for node in graph.nodes:
        for tensor in deciding.get(node, ()):
            if not tensor.constant and tensor.name not in known:
                yield f"{node} needs the value of {tensor.name!r}, which depends on the data"
        if node in evaluated:
            known.update(tensor.name for tensor in node.writes)
        elif node not in deciding:
            unsized = (t for t in node.writes if not t.sized and t.dtype is not None)
            yield from (
                f"the size of {t.name!r}, from {node}, may depend on the data" for t in unsized
            )
        elif is_if(node):
            for branch in branches(node):
                yield from _read_backs(branch, evaluated, deciding, known)
            for outer, *inner in zip(
                node.outputs, *(b.outputs for b in branches(node)), strict=True
            ):
                if outer and all(tensor and tensor.name in known for tensor in inner):
                    known.add(outer.name)


def _understood_nodes(graph: Subgraph) -> Iterator[Node]:
    """The nodes whose meaning the framework knows; an `If` comes after the nodes it holds."""
    for node, *others in units(graph):
        if others or any(tensor.dtype is None for tensor in (*node.reads, *node.writes)):
            continue
        if is_if(node):
            for branch in branches(node):
                yield from _understood_nodes(branch)
            yield node
        elif (
            measures(node)
            or node.domain == LOWERED_DOMAIN
            or meaning.undefined(node) is None
            or _has_known_sizes(node)
        ):
            yield node


def _has_known_sizes(node: Node) -> bool:
    """Whether a node without formulas can be sized: by its plugin, or by its parts."""
    if (definition := node.definition) is None or definition.refusal:
        return False
    if definition.body is None:
        return definition.sized
    inner = shape_values(definition.body)
    return not inner.read_backs and all(
        part in inner.deciding and not is_if(part) for part in definition.body.nodes
    )


def _deciding_inputs(node: Node) -> tuple[Tensor, ...]:
    if measures(node):
        return ()
    if is_loop(node):
        needed = _body_shape_values(node).inputs
        return tuple(
            filter(None, (node.inputs[0], *(t for t in node.captures if t.name in needed)))
        )
    if node.definition and (body := node.definition.body):
        needed = shape_values(body).inputs
        return tuple(
            t for t, own in zip(node.reads, body.inputs, strict=True) if own.name in needed
        )
    positions = (0,) if is_if(node) else meaning.static_inputs(node)
    return tuple(filter(None, map(node.input, positions)))


def _computable(graph: Subgraph, nodes: list[Node]) -> set[Node]:
    """Nodes that follow from shapes, small constants and small integer inputs alone."""
    known = {tensor.name for tensor in graph.inputs if _is_small_integer_input(tensor)}
    found = set()
    for node in nodes:
        ready = (t.name in known or (t.constant and t.nbytes <= SMALL_BYTES) for t in node.reads)
        opaque = node.definition or node.domain == LOWERED_DOMAIN
        if not (is_if(node) or is_entropy(node) or opaque) and (measures(node) or all(ready)):
            found.add(node)
            known.update(tensor.name for tensor in node.writes)
    return found


def _is_small_integer_input(tensor: Tensor) -> bool:
    if tensor.dtype is None or tensor.dtype.kind not in "biu" or not tensor.sized:
        return False
    return math.prod(tensor.dims) <= _SMALL_INPUT_ELEMENTS
