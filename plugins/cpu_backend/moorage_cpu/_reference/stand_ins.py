"""Runs a node that has no formulas as a like node that has: in other types, or other shapes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from moorage import plugins
from moorage.plugins import Node, Tensor

_Compute: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]

_BOUND_TO_TYPES = {"Cast", "CastLike", "QuantizeLinear", "DequantizeLinear", "QLinearMatMul"}
"""What these mean depends on the very types of their inputs."""


def through_like_node(node: Node, operator: Callable[[Node], _Compute]) -> _Compute | None:
    """What computes the node through a stand-in, if it has one. `operator` computes that."""
    if node.domain or node.op in _BOUND_TO_TYPES:
        return None
    if node.attributes.get("reduction", "none") != "none" and next(node.reads).dtype is None:
        return None  # Numbers that stand for strings cannot be added.
    like = node.with_tensors({t.name: Tensor(t.name, _dtype(node, t), None) for t in node.reads})
    settled = {"spatial": 1, "stash_type": 1}  # To stash in float32 is never less exact.
    attributes = {key: settled.get(key, value) for key, value in node.attributes.items()}
    like = replace(like, attributes=attributes)
    return None if plugins.undefined(like) else partial(_compute, node, like, operator(like))


def _dtype(node: Node, tensor: Tensor) -> np.dtype[Any]:
    """Strings are numbered. float32 holds every value of bfloat16, and of the smaller types."""
    if tensor.dtype is None:
        return np.dtype(np.int64)
    if tensor == node.inputs[0] and _blends_integers(node):
        return np.dtype(np.float64)
    return tensor.dtype if tensor.dtype.isbuiltin == 1 else np.dtype(np.float32)


def _blends_integers(node: Node) -> bool:
    blends = node.op in ("Resize", "Upsample") and node.attributes["mode"] != "nearest"
    return blends and np.dtype(next(node.reads).dtype).kind in "iu"


def _compute(node: Node, like: Node, compute: _Compute, inputs: Sequence[Any]) -> Sequence[Any]:
    numbers = {"": 0}  # What pads strings is the empty one.

    def converted(array: Any, tensor: Tensor) -> Any:
        if array.dtype.kind not in "OU":
            return array.astype(tensor.dtype, copy=False)
        flat = [numbers.setdefault(word, len(numbers)) for word in array.flat]
        return np.array(flat, np.int64).reshape(array.shape)

    arrays: list[Any] = [
        t and converted(array, t) for array, t in zip(inputs, like.inputs, strict=True)
    ]
    if node.attributes.get("spatial") == 0:
        return _batch_normalisation_by_element(like, *arrays)
    results = compute(arrays)
    if _blends_integers(node):
        return [_whole(node, results[0], inputs[0].dtype)]
    words = np.array([*numbers], object)
    pairs = zip(node.outputs, results, strict=False)
    return [words[result] if t and t.dtype is None else result for t, result in pairs]


def _batch_normalisation_by_element(like: Node, x: Any, *statistics: Any) -> Sequence[Any]:
    """With `spatial=0`, each element of a sample is a channel."""
    flat = [array.ravel() for array in statistics]
    y: Any = plugins.evaluate(like, [x.reshape(len(x), flat[0].size), *flat])[0]
    return [y.reshape(x.shape)]


def _whole(node: Node, blend: Any, dtype: np.dtype[Any]) -> Any:
    """The standard is silent. onnxruntime cuts a plain linear blend, and rounds the others."""
    if node.attributes["mode"] == "cubic" or node.attributes.get("antialias"):
        return np.rint(blend).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.trunc(blend.round(4))  # A blend of equal values must not fall just short of them.
