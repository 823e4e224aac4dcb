"""The linear models and support vector machines of `ai.onnx.ml`, and how scores become results.

The standard says little of two classes that share one score. There, converters write for
onnxruntime, and so does this follow it.
"""

from collections.abc import Callable, Mapping
from itertools import combinations
from statistics import NormalDist
from typing import Any

import numpy as np

from moorage.plugins import Node
from moorage_cpu._reference.text import each


def rows_of(x: Any) -> Any:
    return np.atleast_2d(x).astype(np.float64)


def transformed(scores: Any, name: str) -> Any:
    """Scores of shape [rows, classes], after the `post_transform` of this name."""
    if name == "NONE":
        return scores
    if name == "LOGISTIC":
        return 1 / (1 + np.exp(-scores))
    if name == "PROBIT":
        return each(_probit, scores, np.float64)
    powers = np.exp(scores - scores.max(1, keepdims=True))
    if name == "SOFTMAX_ZERO":
        powers = np.where(np.abs(scores) > 1e-7, powers, 0)
    return powers / powers.sum(1, keepdims=True)


def _probit(share: float) -> float:
    if 0 < share < 1:
        return NormalDist().inv_cdf(share)
    return {0.0: -np.inf, 1.0: np.inf}.get(share, np.nan)


def classes_of(node: Node) -> Any:
    given = node.attributes
    if given.get("classlabels_strings"):
        return np.array(given["classlabels_strings"], object)
    return np.array(given.get("classlabels_ints") or given.get("classlabels_int64s") or (0, 1))


def for_both_classes(node: Node, score: Any, *, is_share: bool) -> Any:
    """From the column of the second class to both. A share adds up to 1, and a margin to 0."""
    name = node.attributes["post_transform"]
    whole = name == "PROBIT" or (is_share and name == "NONE")
    return transformed(np.hstack([whole - score, score]), name)


def _linear(node: Node, x: Any) -> Any:
    x = rows_of(x)
    weights = np.reshape(node.attributes["coefficients"], (-1, x.shape[1]))
    return x @ weights.T + (node.attributes.get("intercepts") or 0)


def _linear_regressor(node: Node, x: Any) -> list[Any]:
    return [transformed(_linear(node, x), node.attributes["post_transform"])]


def _linear_classifier(node: Node, x: Any) -> list[Any]:
    scores, classes = _linear(node, x), classes_of(node)
    name = node.attributes["post_transform"]
    if scores.shape[1] > 1:
        return [classes[scores.argmax(1)], transformed(scores, name)]
    positive = (scores[:, 0] > 0).astype(np.int64)
    if len(classes) == 2:
        return [classes[positive], for_both_classes(node, scores, is_share=True)]
    return [
        np.where(positive, classes[0], "" if classes.dtype == object else 0),
        transformed(scores, name),
    ]


def _kernel(node: Node, x: Any) -> Any:
    """Of each row with each support vector."""
    vectors = np.reshape(node.attributes["support_vectors"], (-1, x.shape[1]))
    gamma, offset, degree = node.attributes.get("kernel_params") or (0, 0, 0)
    dots = x @ vectors.T
    match node.attributes["kernel_type"]:
        case "POLY":
            return (gamma * dots + offset) ** degree
        case "SIGMOID":
            return np.tanh(gamma * dots + offset)
        case "RBF":
            return np.exp(-gamma * ((x**2).sum(1)[:, None] - 2 * dots + (vectors**2).sum(1)))
    return dots


def _svm_regressor(node: Node, x: Any) -> list[Any]:
    given, x = node.attributes, rows_of(x)
    features = _kernel(node, x) if given["n_supports"] else x
    scores = features @ np.reshape(given["coefficients"], (-1, 1)) + given["rho"][0]
    if given["one_class"]:
        return [np.where(scores > 0, 1, -1)]
    return [transformed(scores, given["post_transform"])]


def _svm_classifier(node: Node, x: Any) -> list[Any]:
    given, classes = node.attributes, classes_of(node)
    name = given["post_transform"]
    if not sum(given.get("vectors_per_class", ())):
        scores = _linear(node, x) + given["rho"][0]
        return [classes[scores.argmax(1)], transformed(scores, name)]
    margins = _margins(node, rows_of(x))
    first, second = np.triu_indices(len(classes), 1)
    winners = np.where(margins > 0, first, second)
    labels = classes[(winners[..., None] == np.arange(len(classes))).sum(1).argmax(1)]
    if given.get("prob_a"):
        wins = (1 / (1 + np.exp(margins * given["prob_a"] + given["prob_b"]))).clip(1e-7, 1 - 1e-7)
        pairwise = np.zeros((len(margins), len(classes), len(classes)))
        pairwise[:, first, second], pairwise[:, second, first] = wins, 1 - wins
        return [labels, transformed(_pairwise_coupling(pairwise), name)]
    if len(classes) == 2:
        return [labels, for_both_classes(node, margins, is_share=False)]
    return [labels, transformed(margins, name)]


def _margins(node: Node, x: Any) -> Any:
    """For each pair of classes, by how much the first wins. The weights lie as in libsvm."""
    kernel, counts = _kernel(node, x), node.attributes["vectors_per_class"]
    weights = np.reshape(node.attributes["coefficients"], (-1, kernel.shape[1]))
    own = np.split(np.arange(kernel.shape[1]), np.cumsum(counts)[:-1])
    columns = [
        kernel[:, own[i]] @ weights[j - 1, own[i]] + kernel[:, own[j]] @ weights[i, own[j]]
        for i, j in combinations(range(len(counts)), 2)
    ]
    return np.stack(columns, axis=1) + node.attributes["rho"]


def _pairwise_coupling(pairwise: Any) -> Any:
    """Each class's probability, from that of its beating each other (Wu, Lin and Weng, 2004).

    This minimises p·Qp among probabilities, a class at a time, and stops where libsvm does.
    """
    count = pairwise.shape[1]
    q = -pairwise * pairwise.transpose(0, 2, 1) + np.eye(count) * (pairwise**2).sum(1)[:, None]
    p = np.full(pairwise.shape[:2], 1 / count)

    def excess() -> Any:
        slopes = np.einsum("nij,nj->ni", q, p)
        return slopes - (p * slopes).sum(1, keepdims=True)

    for _ in range(100):
        unsettled = np.abs(excess()).max(1) >= 0.005 / count
        if not unsettled.any():
            break
        for index in range(count):
            p[:, index] -= unsettled * excess()[:, index] / q[:, index, index]
            p /= p.sum(1, keepdims=True)
    return p


OPERATORS: Mapping[str, Callable[..., list[Any]]] = {
    "LinearClassifier": _linear_classifier,
    "LinearRegressor": _linear_regressor,
    "SVMClassifier": _svm_classifier,
    "SVMRegressor": _svm_regressor,
}
