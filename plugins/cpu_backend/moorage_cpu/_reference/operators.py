"""Finds the function that computes a node: onnx's reference evaluator, or the framework's own."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from moorage import plugins
from moorage.plugins import Node, Subgraph, Tensor
from moorage_cpu._reference.suppression import non_max_suppression

Operator: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]
"""From a value for each input, None for one left out, to a value for each output."""

_CONTROL_FLOW = frozenset({"If", "Loop", "Scan", "SequenceMap"})

_FOLLOWED_FROM_OPSET = 13
"""onnx's evaluator gives several older operators, such as Softmax, their newest meaning."""

# Where the evaluator loops over elements in Python, or departs from the standard.
_BETTER_BY_FORMULAS = frozenset(
    {
        *("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "QLinearMatMul", "MatMulInteger"),
        *("AveragePool", "MaxPool", "LpPool", "GlobalAveragePool", "GlobalMaxPool"),
        *("BatchNormalization", "LRN", "LpNormalization", "LSTM", "GRU", "RNN", "Erf", "Gelu"),
        *("Resize", "Upsample", "GridSample", "Pad", "Slice", "Gather", "GatherElements"),
        *("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"),
    }
)

# An optional is its value, or None. The evaluator has no one way to hold it.
_ON_OPTIONALS: Mapping[str, Operator] = {
    "Optional": lambda inputs: [*inputs, None][:1],
    "OptionalHasElement": lambda inputs: [any(value is not None for value in inputs)],
    "OptionalGetElement": lambda inputs: inputs,
    "Identity": lambda inputs: inputs,
}


def is_control_flow(node: Node) -> bool:
    return not node.domain and node.op in _CONTROL_FLOW


def graphs_of(node: Node) -> dict[str, Subgraph]:
    return {name: value for name, value in node.attributes.items() if isinstance(value, Subgraph)}


def why_not(node: Node) -> str | None:
    if is_control_flow(node):
        nested = (inner for graph in graphs_of(node).values() for inner in graph.nodes)
        return next((f"in its body, {why}" for why in map(why_not, nested) if why), None)
    if plugins.undefined(node) is None:
        return None
    try:
        operator(node)
    except Exception:
        domain = f" of domain {node.domain!r}" if node.domain else ""
        return f"onnx's evaluator has no operator {node.op!r}{domain} in opset {node.opset}"
    return None


def operator(node: Node) -> Operator:
    if not node.domain and node.op in _ON_OPTIONALS:
        return _ON_OPTIONALS[node.op]
    if not node.domain and node.op == "NonMaxSuppression":
        return partial(non_max_suppression, node)
    preferred = node.domain or node.opset < _FOLLOWED_FROM_OPSET or node.op in _BETTER_BY_FORMULAS
    if preferred and plugins.undefined(node) is None:
        return partial(plugins.evaluate, node)
    return _Evaluator(node)


class _Evaluator:
    """onnx's evaluator, on a model of one node that is fed all its inputs."""

    def __init__(self, node: Node) -> None:
        from onnx.reference import ReferenceEvaluator

        fed = {
            tensor.name: Tensor(tensor.name, tensor.dtype, tensor.shape) for tensor in node.reads
        }
        graph = Subgraph((node.with_tensors(fed),), tuple(fed.values()), tuple(node.writes))
        model, graphs = graph.to_onnx(), graphs_of(node)
        for attribute in model.graph.node[0].attribute:
            if attribute.name in graphs:  # The evaluator shows it nothing from outside.
                attribute.g.CopyFrom(graphs[attribute.name].to_onnx().graph)
        self._node = node
        self._evaluator = ReferenceEvaluator(model)

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        pairs = zip(self._node.inputs, inputs, strict=True)
        results = iter(self._evaluator.run(None, {t.name: value for t, value in pairs if t}))
        return [next(results) if tensor else None for tensor in self._node.outputs]
