"""The operators of `ai.onnx.ml` that prepare features: encoders, scalers and the like."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from moorage.plugins import Node
from moorage_cpu._reference.text import each


def _vectorise(node: Node, *inputs: Any) -> list[Any]:
    blocks = []
    for x, width in zip(
        map(np.atleast_2d, inputs), node.attributes["inputdimensions"], strict=True
    ):
        rows = x.reshape(len(x), math.prod(x.shape[1:]))[:, :width]
        blocks.append(np.pad(rows, [(0, 0), (0, width - rows.shape[1])]))
    return [np.concatenate(blocks, axis=1, dtype=np.float32)]


def _impute(node: Node, x: Any) -> list[Any]:
    kind = "float" if x.dtype.kind == "f" else "int64"
    gap, fills = (node.attributes[k] for k in (f"replaced_value_{kind}", f"imputed_value_{kind}s"))
    return [np.where(np.isnan(x) if math.isnan(gap) else x == gap, fills, x)]


def _normalise(node: Node, x: Any) -> list[Any]:
    x, norm = x.astype(np.float64), node.attributes["norm"]
    if norm == "MAX":
        divisor = x.max(-1, keepdims=True, initial=-np.inf)
    else:
        divisor = np.linalg.norm(x, {"L1": 1, "L2": 2}[norm], -1, keepdims=True)
    return [x / np.where(divisor == 0, 1, divisor)]


def _scale(node: Node, x: Any) -> list[Any]:
    offset, scale = node.attributes.get("offset", 0.0), node.attributes.get("scale", 1.0)
    return [((x - np.asarray(offset)) * scale).astype(np.float32)]


def _looked_up(node: Node, x: Any, keys: Any, values: Any, default: Any) -> list[Any]:
    def key(item: Any) -> Any:
        return None if item != item else item  # Any NaN matches any other.

    table = dict(zip(map(key, keys), values, strict=True))
    dtype = next(node.writes).dtype
    return [each(lambda item: table.get(key(item), default), x, object if dtype is None else dtype)]


def _map_categories(node: Node, x: Any) -> list[Any]:
    """From strings to integers, or back. The first LabelEncoder numbers its strings from 0."""
    given = node.attributes
    words = given.get("cats_strings") or given["classes_strings"]
    numbers = given.get("cats_int64s") or range(len(words))
    if x.dtype == object:
        return _looked_up(node, x, words, numbers, given["default_int64"])
    return _looked_up(node, x, numbers, words, given["default_string"])


def _encode_labels(node: Node, x: Any) -> list[Any]:
    if node.opset < 2:
        return _map_categories(node, x)
    given = node.attributes
    keys, values = (next(k for k in given if k.startswith(side)) for side in ("keys_", "values_"))
    dtype = next(node.writes).dtype
    kind = "string" if dtype is None else "float" if dtype.kind == "f" else "int64"
    default = (
        given["default_tensor"].item() if "default_tensor" in given else given[f"default_{kind}"]
    )
    return _looked_up(node, x, given[keys], given[values], default)


def _one_hot(node: Node, x: Any) -> list[Any]:
    given = node.attributes
    if "cats_strings" in given:
        hot = x[..., None] == np.array(given["cats_strings"], object)
    else:
        hot = x.astype(np.int64)[..., None] == np.array(given["cats_int64s"])
    if not given["zeros"] and not hot.any(-1).all():
        raise ValueError(f"{x[~hot.any(-1)][0]!r} is not among its categories")
    return [hot]


OPERATORS: Mapping[str, Callable[..., list[Any]]] = {
    "CategoryMapper": _map_categories,
    "FeatureVectorizer": _vectorise,
    "Imputer": _impute,
    "LabelEncoder": _encode_labels,
    "Normalizer": _normalise,
    "OneHotEncoder": _one_hot,
    "Scaler": _scale,
}
