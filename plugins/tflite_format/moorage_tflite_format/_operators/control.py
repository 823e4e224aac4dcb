"""Operators that call subgraphs."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from moorage_tflite_format._graph import typed
from moorage_tflite_format._layer import Layer, Translator
from moorage_tflite_format._tensors import Held


def _arguments(layer: Layer, first: int = 0) -> list[Held]:
    return [Held(layer.stored(each), layer.plain(each)) for each in layer.positions[first:]]


def _called(layer: Layer, role: str, arguments: Sequence[Held], count: int) -> list[Held]:
    results = layer.call(layer.options[f"{role}_subgraph_index"], arguments)
    layer.require(len(results) == count, f"its {role} subgraph must have {count} outputs")
    return results


def _set_outputs(layer: Layer, names: Sequence[str], like: Sequence[Held]) -> None:
    for position, (name, held) in enumerate(zip(names, like, strict=True)):
        layer.set_stored_output(name, held.axes, position)


def finish_body(layer: Layer, body: onnx.GraphProto, results: Sequence[str]) -> None:
    """A body's outputs must be its own tensors, and not those around it."""
    body.output.extend(onnx.ValueInfoProto(name=layer.graph("Identity", each)) for each in results)


def _composite(layer: Layer) -> None:
    """An operator such as a norm, with a subgraph that spells it in plain ones."""
    results = _called(layer, "decomposition", _arguments(layer), len(layer.operator.outputs))
    _set_outputs(layer, [each.name for each in results], results)


def _if(layer: Layer) -> None:
    graph, arguments, count = layer.graph, _arguments(layer, 1), len(layer.operator.outputs)
    branches = {}
    for role in ("then", "else"):
        with graph.nested() as branches[f"{role}_branch"]:
            results = _called(layer, role, arguments, count)
            finish_body(layer, branches[f"{role}_branch"], [each.name for each in results])
    _set_outputs(layer, graph.several(count, "If", layer.stored(0), **branches), results)


def _while(layer: Layer) -> None:
    """ONNX's Loop is told whether to start, and each turn then says whether to go on."""
    graph, initial = layer.graph, _arguments(layer)
    layer.require(len(initial) == len(layer.operator.outputs), "it must give all that it takes")

    def condition(carried: Sequence[Held]) -> str:
        return graph("Reshape", _called(layer, "cond", carried, 1)[0].name, [])

    with graph.nested() as body:
        carried = [Held(graph.fresh("carried"), each.axes) for each in initial]
        body.input.append(typed(graph.fresh("turn"), "int64", ()))
        body.input.append(typed(graph.fresh("going"), "bool", ()))
        for position, each in enumerate(carried):
            body.input.append(typed(each.name, layer.input(position).dtype, None))
        results = _called(layer, "body", carried, len(carried))
        if [each.axes for each in results] != [each.axes for each in initial]:
            layer.refuse("a turn changes the rank of what it carries")
        finish_body(layer, body, [condition(results), *(each.name for each in results)])
    names = (each.name for each in initial)
    final = graph.several(len(initial), "Loop", None, condition(initial), *names, body=body)
    _set_outputs(layer, final, initial)


TABLE: dict[str, Translator] = {"IF": _if, "STABLEHLO_COMPOSITE": _composite, "WHILE": _while}
