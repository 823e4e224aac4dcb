"""The random operators. A node with a `seed` gives the same numbers each time."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from moorage.plugins import Node


def _source(node: Node) -> np.random.RandomState:
    seed = node.attributes.get("seed")
    return np.random.RandomState(None if seed is None else int(seed) % 2**32)


def _shape(node: Node, like: Any) -> Any:
    return node.attributes["shape"] if like is None else like.shape


def _normal(node: Node, like: Any = None) -> list[Any]:
    standard = _source(node).standard_normal(_shape(node, like))
    return [standard * node.attributes["scale"] + node.attributes["mean"]]


def _uniform(node: Node, like: Any = None) -> list[Any]:
    low, high = node.attributes["low"], node.attributes["high"]
    return [_source(node).uniform(low, high, _shape(node, like))]


OPERATORS: Mapping[str, Callable[..., list[Any]]] = {
    "Bernoulli": lambda node, chances: [_source(node).binomial(1, chances.astype(np.float64))],
    "RandomNormal": _normal,
    "RandomNormalLike": _normal,
    "RandomUniform": _uniform,
    "RandomUniformLike": _uniform,
}
