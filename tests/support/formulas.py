"""Runs a graph on formulas alone, with no backend and none of NumPy's shortcuts."""

import numpy as np

from moorage.graph import meaning
from moorage.graph.interpreter import interpret
from moorage.graph.values import Tensor


def sized(node, values):
    """The node as a backend sees it: sized throughout, with only its static inputs constant."""
    static = {node.inputs[position].name for position in meaning.static_inputs(node)}
    inputs = {}
    for tensor in node.reads:
        array = tensor.value() if tensor.constant else values[tensor.name]
        known = tensor.constant or tensor.name in static
        described = Tensor(tensor.name, array.dtype, array.shape)
        inputs[tensor.name] = Tensor.of(tensor.name, array) if known else described
    node = node.with_tensors(inputs)
    return node.with_tensors({tensor.name: tensor for tensor in meaning.infer(node) if tensor})


def run_formulas(graph, feeds):
    """The graph's outputs by name. What no formula writes keeps a pattern that will not pass."""
    values = {**{tensor.name: tensor.value() for tensor in graph.constants}, **feeds}
    for node in graph.nodes:
        assert meaning.undefined(node) is None, meaning.undefined(node)
        node = sized(node, values)
        lowered = meaning.lower(node)
        for tensor in (*node.writes, *lowered.temporaries):
            values[tensor.name] = np.full(tensor.dims, 77, tensor.dtype)
        interpret(lowered.formulas, values)
    return {tensor.name: values[tensor.name] for tensor in graph.outputs}
