"""Putting the bodies of a model's own functions in place of their calls.

onnx's inliner ignores the default values of a function's attributes, and onnx-ir's brings sympy.
"""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Iterable, Iterator

import onnx

from moorage.errors import ModelError
from moorage.formats.functions import bound, nested
from moorage.formats.reader import domain_of, text
from moorage.graph.edit import Names
from moorage.graph.limits import MAX_NESTING, too_deep


def inline(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with no calls in it. `check_calls` must have passed it."""
    model = copy.deepcopy(model)
    _Inliner(model).graph(model.graph)
    imported = {domain_of(each) for each in model.opset_import}
    for opset in (each for function in model.functions for each in function.opset_import):
        if domain_of(opset) not in imported:
            imported.add(domain_of(opset))
            model.opset_import.append(opset)
    model.ClearField("functions")
    return model


class _Inliner:
    """One pass over a model, which replaces each call by a copy of the function's body."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {(domain_of(f), f.name, f.overload): f for f in model.functions}
        self._opsets = {domain_of(each): each.version for each in model.opset_import}
        self._names = Names()
        nodes = list(nested(model.graph.node))
        for graph in (model.graph, *(graph for node in nodes for graph in _graphs(node))):
            self._names.reserve(text(value.name) for value in (*_given(graph), *graph.output))
        self._names.reserve(text(name) for node in nodes for name in (*node.input, *node.output))

    def graph(self, graph: onnx.GraphProto, depth: int = 0) -> None:
        if depth > MAX_NESTING:
            raise too_deep()
        nodes = list(self._expanded(list(graph.node), graph, depth))
        graph.ClearField("node")
        graph.node.extend(nodes)

    def _expanded(
        self, nodes: Iterable[onnx.NodeProto], graph: onnx.GraphProto, depth: int
    ) -> Iterator[onnx.NodeProto]:
        for node in nodes:
            if function := self._functions.get((domain_of(node), node.op_type, node.overload)):
                yield from self._expanded(self._body(function, node, graph), graph, depth)
                continue
            for inner in _graphs(node):
                self.graph(inner, depth + 1)
            yield node

    def _body(
        self, function: onnx.FunctionProto, call: onnx.NodeProto, graph: onnx.GraphProto
    ) -> list[onnx.NodeProto]:
        """The function's nodes, with the call's names at their ends and new names between."""
        self._check(function, call)
        function, copies = bound(function, call), []
        names = ChainMap(dict.fromkeys(("", *function.input), ""))
        names.update(zip(function.input, call.input, strict=False))
        for own, outer in zip(function.output, call.output, strict=False):
            if outer and own in names:  # an input, or an output that is given twice
                copies.append(onnx.helper.make_node("Identity", [names[own]], [outer]))
            elif outer:
                names[own] = outer
        self._rename(function.node, names)
        for value in function.value_info:
            if names.get(value.name) and value.name not in (*function.input, *function.output):
                value.name = names[value.name]
                graph.value_info.append(value)
        return [*function.node, *copies]

    def _check(self, function: onnx.FunctionProto, call: onnx.NodeProto) -> None:
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise ModelError(f"A call of function {call.op_type!r} has too many inputs or outputs.")
        for each in function.opset_import:
            if (version := self._opsets.setdefault(domain_of(each), each.version)) != each.version:
                raise ModelError(
                    f"Function {call.op_type!r} imports opset {each.version} of domain "
                    f"{each.domain!r}, and the model opset {version}."
                )

    def _rename(self, nodes: Iterable[onnx.NodeProto], names: ChainMap[str, str]) -> None:
        for node in nodes:
            self._define((name for name in node.output if name not in names.maps[0]), names)
        for node in nodes:
            node.input[:] = [_known(name, names) for name in node.input]
            node.output[:] = [names[name] for name in node.output]
            for graph in _graphs(node):
                inner = names.new_child({"": ""})
                self._define((value.name for value in _given(graph)), inner)
                self._rename(graph.node, inner)
                for value in (*_given(graph), *graph.output):
                    value.name = _known(value.name, inner)
                for value in graph.value_info:
                    value.name = inner.get(value.name, "")

    def _define(self, own: Iterable[str], names: ChainMap[str, str]) -> None:
        for name in dict.fromkeys(own):
            names[name] = self._names.fresh(text(name))


def _known(name: str, names: ChainMap[str, str]) -> str:
    if name not in names:
        raise ModelError(f"A function reads a tensor that it does not define: {text(name)!r}.")
    return names[name]


def _graphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] * attribute.HasField("g")
        yield from attribute.graphs


def _given(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto | onnx.TensorProto]:
    """What has a name in a graph before any of its nodes runs."""
    return [*graph.input, *graph.initializer, *(each.values for each in graph.sparse_initializer)]
