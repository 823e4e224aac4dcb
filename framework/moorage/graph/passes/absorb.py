"""Lets a convolution or a Gemm take in the padding before it, and the scaling after it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from moorage.graph.edit import Names, map_bodies, without_dead_code
from moorage.graph.operators.attributes import Product, Steps
from moorage.graph.values import Array, Data, Node, Subgraph, Tensor

_EXACT = (np.float32, np.float64)
"""Half-precision weights would lose too much by being rounded again."""


class _Affine(NamedTuple):
    """`x * scale + shift`, with a float64 of each for every channel."""

    scale: Array
    shift: Array

    def then(self, other: _Affine) -> _Affine:
        return _Affine(self.scale * other.scale, self.shift * other.scale + other.shift)


def absorb(graph: Subgraph, names: Names, node_names: Names) -> Subgraph:
    """Fold zero padding, batch normalisation and per-channel arithmetic into their neighbours."""
    writers = {tensor.name: node for node in graph.nodes for tensor in node.writes}
    followers = _sole_readers(graph)
    absorbed: set[Node] = set()
    nodes: list[Node] = []
    for node in graph.nodes:
        if node not in absorbed:
            with np.errstate(all="ignore"):
                takers = {} if has_narrow_weights(node) else followers
                merged, chain = _with_scaling(_with_padding(node, writers), takers, names)
                nodes += _as_arithmetic(merged, names, node_names)
            absorbed.update(chain)
    return without_dead_code(replace(graph, nodes=tuple(nodes)))


def absorb_widening(graph: Subgraph, widens: Callable[[Node], bool], names: Names) -> Subgraph:
    """Fold the scaling that `absorb` left into narrow weights, where a backend `widens` them."""
    followers, absorbed, nodes = _sole_readers(graph), set[Node](), []
    for node in (node for node in graph.nodes if node not in absorbed):
        merged = map_bodies(node, lambda body: absorb_widening(body, widens, names))
        if has_narrow_weights(node) and widens(node):
            with np.errstate(all="ignore"):
                merged, chain = _with_scaling(node, followers, names)
            absorbed.update(chain)
        nodes.append(merged)
    return replace(graph, nodes=tuple(nodes))


def has_narrow_weights(node: Node) -> bool:
    """Whether it could take in a scaling, but its weights would then lose their narrow type."""
    return _channel_axis(node) is not None and _is_widened([*node.reads][1])


def _as_arithmetic(node: Node, names: Names, node_names: Names) -> Sequence[Node]:
    """A batch normalisation with nothing to join becomes Mul and Add, which backends fuse."""
    if node.op != "BatchNormalization" or node.domain:
        return [node]
    source, gain, *_ = node.reads
    fits = source.dtype in _EXACT and gain.sized and len(gain.dims) == 1
    step = _affine(node, source, gain.dims[0]) if fits else None
    if step is None or not np.isfinite(np.array(step, source.dtype)).all():
        return [node]
    factors = np.array(step, source.dtype).reshape(2, *gain.dims, *[1] * len(source.dims[2:]))
    scale, shift = (Tensor.of(names.fresh(f"{node.name}/factor"), each) for each in factors)
    scaled = replace(source, name=names.fresh(f"{node.name}/scaled"), data=None)
    return [
        Node(node_names.fresh(node.name), "Mul", (source, scale), (scaled,), opset=node.opset),
        Node(node.name, "Add", (scaled, shift), node.outputs, opset=node.opset),
    ]


def _sole_readers(graph: Subgraph) -> dict[str, Node]:
    readers = defaultdict(list)
    for node in graph.nodes:
        for tensor in node.reads:
            readers[tensor.name].append(node)
    outputs = {tensor.name for tensor in graph.outputs}
    return {
        name: only[0] for name, only in readers.items() if len(only) == 1 and name not in outputs
    }


def _with_padding(node: Node, writers: Mapping[str, Node]) -> Node:
    if (node.domain, node.op) != ("", "Conv") or node.attributes["auto_pad"] not in (
        "NOTSET",
        "VALID",
    ):
        return node
    pad = writers.get(next(node.reads).name)
    added = _spatial_zeros(pad) if pad and (pad.domain, pad.op) == ("", "Pad") else None
    if pad is None or not added:
        return node
    own = node.attributes.get("pads") if node.attributes["auto_pad"] == "NOTSET" else None
    if own and len(own) != len(added):
        return node
    pads = tuple(a + b for a, b in zip(own or [0] * len(added), added, strict=True))
    attributes = {**node.attributes, "auto_pad": "NOTSET", "pads": pads}
    return replace(node, inputs=(pad.inputs[0], *node.inputs[1:]), attributes=attributes)


def _spatial_zeros(pad: Node) -> list[int] | None:
    """The padding in a convolution's terms, if it only adds zeros, and only around the image."""
    source, *arguments = pad.reads
    if pad.attributes["mode"] != "constant" or pad.input(3) or source.shape is None:
        return None
    if not all(tensor.constant for tensor in arguments):
        return None
    pads = np.ravel(arguments[0].value() if arguments else pad.attributes["pads"])
    filler = arguments[1].value() if arguments[1:] else pad.attributes.get("value", 0)
    if np.any(filler) or len(pads) != 2 * len(source.shape) or (pads < 0).any():
        return None
    sides = pads.reshape(2, -1)
    return None if sides[:, :2].any() else sides[:, 2:].ravel().tolist()


def _with_scaling(
    node: Node, followers: Mapping[str, Node], names: Names
) -> tuple[Node, Sequence[Node]]:
    """The node with the scaling after it folded into its weights, and the nodes that did that."""
    axis = _channel_axis(node)
    if axis is None:
        return node, ()
    _, weight, *bias = node.reads
    channels = weight.dims[axis]
    total = _Affine(np.ones(channels), np.zeros(channels))
    chain, result = [], next(node.writes)
    while (follower := followers.get(result.name)) and (
        step := _affine(follower, result, channels)
    ):
        if not np.isfinite(np.array(total.then(step), weight.dtype)).all():
            break
        total, result = total.then(step), next(follower.writes)
        chain.append(follower)
    if not chain:
        return node, ()
    offset = bias[0].value() * Product.of(node).beta if bias else 0
    shift = (offset * total.scale + total.shift).astype(weight.dtype)
    inputs = (
        node.inputs[0],
        _scaled(weight, total.scale, axis, names),
        Tensor.of(names.fresh(f"{node.name}/bias"), shift),
    )
    attributes = {**node.attributes, "beta": 1.0} if node.op == "Gemm" else node.attributes
    return replace(node, inputs=inputs, outputs=(result,), attributes=attributes), chain


def _channel_axis(node: Node) -> int | None:
    """The axis of a node's weight that makes its output's channels, if scaling can be folded."""
    if node.domain or node.op not in ("Conv", "ConvTranspose", "Gemm"):
        return None
    _, weight, *bias = node.reads
    if weight.dtype not in _EXACT or not all(t.constant and t.sized for t in (weight, *bias)):
        return None
    if len(weight.dims) < 2:
        return None
    if node.op == "Gemm":
        axis = 0 if Product.of(node).transposed[1] else 1
        fits = all(t.dims[-1:] in ((), (1,), (weight.dims[axis],)) for t in bias)
        fits &= len(next(node.writes).shape or ()) == 2
    else:
        axis = 0 if node.op == "Conv" else 1
        fits = all(t.dims == (weight.dims[axis],) for t in bias)
        fits &= node.op == "Conv" or Steps.of(node).group == 1
    return axis if fits and weight.nbytes else None


def _is_widened(weight: Tensor) -> bool:
    """Whether the file stores a weight in a narrower type."""
    node = weight.origin
    if node is None or node.op not in ("Cast", "DequantizeLinear", "Identity", "Transpose"):
        return False
    source = next(node.reads)
    return source.nbytes < weight.nbytes or _is_widened(source)


def _affine(node: Node, source: Tensor, channels: int) -> _Affine | None:
    """What `node` does to `source`, if that is to scale and shift each channel."""
    others = [tensor for tensor in node.reads if tensor.name != source.name]
    if node.domain or len(node.outputs) != 1 or source.shape is None or len(source.shape) < 2:
        return None
    if not all(tensor.constant and tensor.sized for tensor in others):
        return None
    first = next(node.reads).name == source.name
    if node.op == "BatchNormalization":
        fits = first and all(tensor.dims == (channels,) for tensor in others)
        return _normalisation(node.attributes, others) if fits else None
    if node.op not in ("Add", "Sub", "Mul", "Div") or (node.op in ("Sub", "Div") and not first):
        return None
    operand = _by_channel(others[0], len(source.shape), channels)
    if operand is None:
        return None
    if node.op in ("Add", "Sub"):
        return _Affine(np.ones(channels), operand if node.op == "Add" else -operand)
    return _Affine(operand if node.op == "Mul" else 1 / operand, np.zeros(channels))


def _normalisation(attributes: Mapping[str, Any], tensors: Sequence[Tensor]) -> _Affine | None:
    if attributes.get("training_mode") or not attributes.get("spatial", 1):
        return None
    gain, bias, mean, variance = (tensor.value().astype(np.float64) for tensor in tensors)
    scale = gain / np.sqrt(variance + attributes["epsilon"])
    return _Affine(scale, bias - mean * scale)


def _by_channel(operand: Tensor, rank: int, channels: int) -> Array | None:
    shape = (1,) * (rank - len(operand.dims)) + operand.dims
    if shape not in ((1,) * rank, (1, channels) + (1,) * (rank - 2)):
        return None
    return np.broadcast_to(operand.value().astype(np.float64).reshape(-1), (channels,))


def _scaled(weight: Tensor, scale: Array, axis: int, names: Names) -> Tensor:
    if (scale == 1).all():
        return weight
    factors = scale.astype(weight.dtype).reshape(-1, *[1] * (len(weight.dims) - axis - 1))
    data = Data(partial(_product, weight, factors))
    return Tensor(names.fresh(f"{weight.name}/scaled"), weight.dtype, weight.shape, data)


def _product(weight: Tensor, factors: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(weight.value() * factors)
