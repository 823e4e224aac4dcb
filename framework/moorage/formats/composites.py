"""Composite nodes, which stand for other nodes: calls of functions, and plugins' expansions.

One is replaced by those nodes, unless a backend would rather have it whole.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol, TypeAlias

from moorage.errors import ModelError, UnsupportedError
from moorage.formats.expansion import Expansion
from moorage.formats.foreign import Formats
from moorage.graph import custom
from moorage.graph.definitions import Definition, Definitions, as_list, signature_mismatch
from moorage.graph.edit import without_dead_code
from moorage.graph.limits import MAX_NESTING
from moorage.graph.values import Node, Subgraph, Tensor

if TYPE_CHECKING:
    import onnx

    from moorage.formats.inference import Inference

Parts: TypeAlias = tuple[list[Node], list[Tensor | None]]
"""Typed nodes, and what among them stands for each output of a composite node."""


class Claims(Protocol):
    """The backends of a load, as far as they have a say in what is expanded."""

    def wanted(self) -> bool:
        """Whether any of them declares `composite_operators`."""

    def keeps(self, node: Node, parts: Sequence[Node]) -> bool:
        """Whether a backend takes the node, and none before it takes all of its parts."""


@dataclass(frozen=True)
class Extensions:
    """What a runtime adds to one load."""

    operators: Definitions = field(default_factory=dict)
    claims: Claims | None = None
    formats: Formats = field(default_factory=Formats)
    used: set[str] = field(default_factory=set)
    """The load notes here the plugins whose operators the model has."""


class Composites:
    """Deals with the nodes that have a `Definition`, as one pass of inference meets them."""

    def __init__(self, inference: Inference) -> None:
        self._inference, self._reader, self._extensions = (
            inference,
            inference.reader,
            inference.extensions,
        )

    def visit(self, node: Node, definition: Definition) -> Sequence[Node]:
        """What takes the node's place. One that its plugin refuses is left for the backends."""
        if (function := definition.function) is not None:
            return self._whole_or_parts(node, lambda: self.called(function, node))
        try:
            nodes = self._by_plugin(node, definition)
        except UnsupportedError as error:
            reason = f"plugin {definition.plugin!r} does not cover it: {str(error).rstrip('.')}"
            refused = replace(node, definition=replace(definition, refusal=reason))
            return [self._inference.typed(refused)]
        self._extensions.used.add(definition.plugin)
        return nodes

    def called(self, function: onnx.FunctionProto, node: Node) -> Parts:
        body = self._reader.call(function, node)
        self._inference.note_uses(body)
        nodes = list(self._inference.visit(body.nodes))
        if len(body.outputs) != len(list(node.writes)):
            raise ModelError(f"{node} has more outputs than its function gives.")
        results = map(self._inference.latest, body.outputs)
        return nodes, [tensor and next(results) for tensor in node.outputs]

    def whole(self, node: Node, parts: Parts, expand: Callable[[], Parts]) -> Node | None:
        """The typed node, if a backend claims it. It keeps its parts, to be sized by them."""
        claims, inference = self._extensions.claims, self._inference
        if claims is None:
            return None
        pairs = zip(node.outputs, parts[1], strict=True)
        outputs = tuple(t and like and Tensor(t.name, like.dtype, like.shape) for t, like in pairs)
        node = replace(node, outputs=outputs)
        named = {t.name: inference.symbols.hinted(t) for t in (*node.reads, *node.writes)}
        if not claims.keeps(node.with_tensors(named), parts[0]):
            return None
        with inference.isolated():
            nodes, results = expand()
        body = Subgraph(tuple(nodes), tuple(node.reads), tuple(filter(None, results)))
        definition = replace(node.definition or Definition(), body=without_dead_code(body))
        return inference.with_outputs(replace(node, definition=definition), outputs)

    def stand_for(self, node: Node, results: Sequence[Tensor | None]) -> None:
        pairs = zip(node.outputs, results, strict=True)
        self._inference.current.update((old.name, new) for old, new in pairs if old and new)

    def _whole_or_parts(self, node: Node, expand: Callable[[], Parts]) -> Sequence[Node]:
        """Parts that a whole node makes needless stay for now: later nodes may share them."""
        with self._nested(node):
            nodes, results = expand()
            if whole := self.whole(node, (nodes, results), expand):
                return [*nodes, whole]
        self.stand_for(node, results)
        return nodes

    def _by_plugin(self, node: Node, definition: Definition) -> Sequence[Node]:
        operator = definition.operator
        assert operator is not None
        if reason := signature_mismatch(operator, node):
            raise UnsupportedError(reason)
        for tensor in node.reads:
            if tensor.dtype is None:
                raise UnsupportedError(f"{tensor.name!r} is not known to be an array of numbers")
        if operator.expand:
            return self._whole_or_parts(node, lambda: self._expanded(node, definition))
        definition, outputs = custom.defined(node, definition)
        node = replace(node, definition=definition)
        return [self._inference.with_outputs(node, self._inference.refined(node, outputs))]

    def _expanded(self, node: Node, definition: Definition) -> Parts:
        assert definition.operator is not None and definition.operator.expand is not None
        inference, nodes = self._inference, list[Node]()

        def add(part: Node) -> list[Tensor | None]:
            inference.note_uses(Subgraph((), (), tuple(part.writes)))
            nodes.extend(inference.visit([part]))
            return [tensor and inference.latest(tensor) for tensor in part.outputs]

        graph = Expansion(node, self._reader, add)
        try:
            with definition.blamed(node), inference.undone_on_failure():
                given = as_list(definition.operator.expand(graph, *node.inputs, **node.attributes))
                if not all(isinstance(result, Tensor | None) for result in given):
                    raise TypeError(f"an expansion must give tensors, not {given!r:.60}")
                results = [*given, *[None] * len(node.outputs)][: len(node.outputs)]
                for position, (wanted, result) in enumerate(
                    zip(node.outputs, results, strict=True)
                ):
                    if wanted and not result:
                        raise UnsupportedError(f"it does not give output {position}")
        except ModelError as error:
            if node.name in str(error):
                raise
            raise ModelError(f"{node} is not valid: {str(error).rstrip('.')}.") from None
        return nodes, [t and result for t, result in zip(node.outputs, results, strict=True)]

    @contextmanager
    def _nested(self, node: Node) -> Iterator[None]:
        if self._inference.expanding >= MAX_NESTING:
            raise ModelError(f"{node.op} is defined by itself, or over {MAX_NESTING} levels deep.")
        self._inference.expanding += 1
        try:
            yield
        finally:
            self._inference.expanding -= 1
