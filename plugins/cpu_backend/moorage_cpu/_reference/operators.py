"""Finds the function that computes a node. There are three sources, in this order:

1. This package, for operators on which both of the others are missing, wrong or slow.
2. The framework's formulas, which know every opset, on NumPy.
3. onnx's evaluator, for the rest. It also takes the plain cases of common operators, where it is
   quicker than formulas, and is a second opinion on them.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np

from moorage import plugins
from moorage.plugins import Node, Subgraph, Tensor
from moorage_cpu._reference import (
    features,
    predictors,
    random_numbers,
    ranking,
    sequences,
    stand_ins,
    text,
    trees,
)
from moorage_cpu._reference.regions import roi_align

Operator: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]
"""From a value for each input, None for one left out, to a value for each output."""

_CONTROL_FLOW = frozenset({"If", "Loop", "Scan", "SequenceMap"})
_ML = "ai.onnx.ml"

# By domain and name. Each takes the node, then its inputs, and gives a list of its outputs.
_OWN: Mapping[str, Mapping[str, Callable[..., Sequence[Any]]]] = {
    "": {**random_numbers.OPERATORS, **sequences.OPERATORS, **text.OPERATORS, **ranking.OPERATORS},
    _ML: {**features.OPERATORS, **predictors.OPERATORS},
}

_PLAIN = frozenset(
    {
        *("Add", "Sub", "Mul", "Neg", "Abs", "Sqrt", "Exp", "Log", "Tanh", "Sin", "Cos", "Relu"),
        *("Floor", "Ceil", "Round", "Reciprocal", "Min", "Max", "Where", "And", "Or", "Xor", "Not"),
        *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "ReduceMax", "ReduceMin"),
        *("Concat", "Transpose", "Tile", "Expand", "Reshape", "Squeeze", "Unsqueeze", "Shape"),
        *("Sigmoid", "LeakyRelu", "Clip", "Split", "Trilu", "GatherND", "LogCumSumExp"),
    }
)
_ANY_NUMBERS = frozenset({"MatMul", "Einsum", "CumSum", "CumProd", "ScatterElements", "ScatterND"})
"""The sums that the evaluator gets right in every opset, and for integers too."""
_SUMS = _ANY_NUMBERS | {
    *("Gemm", "Softmax", "LogSoftmax", "InstanceNormalization"),
    *("ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare"),
}
"""The evaluator adds in its input's type, and often in one running sum. So it gets float64."""
_FOLLOWED_FROM_OPSET = 13
"""The evaluator gives several older operators, such as Softmax, their newest meaning."""


def is_control_flow(node: Node) -> bool:
    return not node.domain and node.op in _CONTROL_FLOW


def graphs_of(node: Node) -> dict[str, Subgraph]:
    return {name: value for name, value in node.attributes.items() if isinstance(value, Subgraph)}


def why_not(node: Node) -> str | None:
    if is_control_flow(node):
        nested = (inner for graph in graphs_of(node).values() for inner in graph.nodes)
        return next((f"in its body, {why}" for why in map(why_not, nested) if why), None)
    try:
        operator(node)
    except Exception:
        domain = f" of domain {node.domain!r}" if node.domain else ""
        return f"onnx's evaluator has no operator {node.op!r}{domain} in opset {node.opset}"
    return None


def operator(node: Node) -> Operator:
    if node.definition and (node.definition.on_host or plugins.undefined(node) is None):
        return partial(plugins.evaluate, node)
    if own := _own(node):
        return lambda inputs: own(node, *inputs)
    if node.domain == _ML and node.op in trees.OPERATORS:
        forest = cache(partial(trees.OPERATORS[node.op], node))
        return lambda inputs: forest()(inputs[0])
    if plugins.undefined(node) is not None:
        return stand_ins.through_like_node(node, operator) or _Evaluator(node)
    if not _is_plain(node):
        return partial(plugins.evaluate, node)
    evaluator = cache(partial(_Evaluator, node))

    def compute(inputs: Sequence[Any]) -> Sequence[Any]:
        if not all(array is None or array.size for array in inputs):
            return plugins.evaluate(node, inputs)
        return evaluator()([*map(_in_float64, inputs)] if node.op in _SUMS else inputs)

    return compute


def _own(node: Node) -> Callable[..., Sequence[Any]] | None:
    if not node.domain and node.op in ("Cast", "CastLike"):
        has_strings = any(tensor.dtype is None for tensor in (*node.reads, *node.writes))
        return text.cast if has_strings else None
    if not node.domain and node.op == "RoiAlign":
        return roi_align if plugins.undefined(node) else None
    return _OWN.get(node.domain, {}).get(node.op)


def _is_plain(node: Node) -> bool:
    """Whether the evaluator is known to be right about this node, unless an input is empty."""
    if node.domain or (node.opset < _FOLLOWED_FROM_OPSET and node.op not in _ANY_NUMBERS):
        return False
    if node.op in _SUMS - _ANY_NUMBERS:
        return np.dtype(next(node.reads).dtype).kind == "f"
    return node.op in _PLAIN | _ANY_NUMBERS


def _in_float64(array: Any) -> Any:
    return array.astype(np.float64) if array is not None and array.dtype.kind == "f" else array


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
        results = iter(self._evaluator.run(None, {t.name: _sortable(x) for t, x in pairs if t}))
        return [next(results) if tensor else None for tensor in self._node.outputs]


def _sortable(value: Any) -> Any:
    """NumPy sorts rows of strings, as Unique needs, only in its own type for them."""
    return value.astype(str) if isinstance(value, np.ndarray) and value.dtype == object else value
