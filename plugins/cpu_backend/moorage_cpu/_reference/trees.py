"""The tree ensembles of `ai.onnx.ml`. All rows descend a tree together, a level at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from moorage.plugins import Node
from moorage_cpu._reference.predictors import classes_of, for_both_classes, rows_of, transformed

Predictor: TypeAlias = Callable[[Any], list[Any]]

# In the order in which TreeEnsemble numbers them.
_MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER", "LEAF")
_TESTS = (np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal)
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_MEMBER, _LEAF = map(_MODES.index, ("MEMBER", "LEAF"))

_BATCH = 1 << 20
"""How many votes are gathered at once, which bounds the memory in use."""


@dataclass(frozen=True)
class _Forest:
    """The nodes of all trees, numbered through. Each array has an entry for each node."""

    roots: Any
    modes: Any
    features: Any
    thresholds: Any
    children: Any
    """Where a node leads if its test is false, and if it is true."""
    true_if_missing: Any
    votes: Any
    """For each target, with NaN where a node has none."""
    members: Mapping[int, Any] = field(default_factory=dict)

    def scores(self, x: Any, aggregate: str) -> Any:
        x = rows_of(x)
        batches = 1 + len(x) * len(self.roots) * self.votes.shape[1] // _BATCH
        return np.vstack([self._scores(rows, aggregate) for rows in np.array_split(x, batches)])

    def _scores(self, x: Any, aggregate: str) -> Any:
        votes = self.votes[self._leaves(x)]
        if aggregate in ("MIN", "MAX"):
            extremes = (np.fmin if aggregate == "MIN" else np.fmax).reduce(votes, axis=1)
            return np.where(np.isnan(extremes), 0, extremes)
        return np.nansum(votes, axis=1) / (len(self.roots) if aggregate == "AVERAGE" else 1)

    def _leaves(self, x: Any) -> Any:
        """Where each row ends in each tree."""
        at = np.tile(self.roots, (len(x), 1))
        for _ in range(len(self.modes) + 1):
            rows, trees = np.nonzero(self.modes[at] != _LEAF)
            if not rows.size:
                return at
            nodes = at[rows, trees]
            passed = self._test(nodes, x[rows, self.features[nodes]])
            at[rows, trees] = self.children[nodes, passed.astype(np.int64)]
        raise ValueError("one of its trees has a cycle")

    def _test(self, nodes: Any, values: Any) -> Any:
        modes, thresholds = self.modes[nodes], self.thresholds[nodes]
        results = [test(values, thresholds) for test in _TESTS]
        passed = np.choose(modes, results, mode="clip")
        for node in np.unique(nodes[modes == _MEMBER]):
            passed[nodes == node] = np.isin(values[nodes == node], self.members[node])
        return np.where(np.isnan(values), self.true_if_missing[nodes], passed)


def _floats(node: Node, name: str) -> Any:
    """An attribute that is a list of float32, or a tensor where it needs float64."""
    given = node.attributes
    return np.asarray(given.get(f"{name}_as_tensor", given.get(name, ())), np.float64)


def _true_if_missing(node: Node, count: int) -> Any:
    return np.array(node.attributes.get("nodes_missing_value_tracks_true") or [0] * count, bool)


def _listed_forest(node: Node, side: str, width: int, aggregate: str = "SUM") -> _Forest:
    """The older form, in which a node is known by its tree and an id within that."""
    given = node.attributes
    trees = given["nodes_treeids"]
    places = {key: at for at, key in enumerate(zip(trees, given["nodes_nodeids"], strict=True))}
    modes = np.array([_MODES.index(mode.removeprefix("BRANCH_")) for mode in given["nodes_modes"]])

    def children(ids: Sequence[int]) -> list[int]:
        keys = zip(trees, ids, strict=True)
        return [0 if mode == _LEAF else places[key] for key, mode in zip(keys, modes, strict=True)]

    voters = zip(given[f"{side}_treeids"], given[f"{side}_nodeids"], strict=True)
    cells = np.array([places[key] for key in voters]), np.array(given[f"{side}_ids"])
    votes = np.full((len(trees), width), np.nan)
    combine = {"MIN": np.fmin, "MAX": np.fmax}.get(aggregate)
    votes[cells] = np.nan if combine else 0
    (combine or np.add).at(votes, cells, _floats(node, f"{side}_weights"))
    return _Forest(
        roots=np.unique(trees, return_index=True)[1],
        modes=modes,
        features=np.array(given["nodes_featureids"]),
        thresholds=_floats(node, "nodes_values"),
        children=np.transpose(
            [children(given[f"nodes_{way}nodeids"]) for way in ("false", "true")]
        ),
        true_if_missing=_true_if_missing(node, len(trees)),
        votes=votes,
    )


def _regressor(node: Node) -> Predictor:
    given, base = node.attributes, _floats(node, "base_values")
    aggregate = given["aggregate_function"]
    forest = _listed_forest(node, "target", given.get("n_targets", 1), aggregate)

    def predict(x: Any) -> list[Any]:
        scores = forest.scores(x, aggregate) + (base if base.size else 0)
        return [transformed(scores, given["post_transform"])]

    return predict


def _classifier(node: Node) -> Predictor:
    given, classes, base = node.attributes, classes_of(node), _floats(node, "base_values")
    forest = _listed_forest(node, "class", len(classes))
    name, voted_for = given["post_transform"], set(given["class_ids"])
    # Random forests vote with shares, and boosted trees with margins of either sign.
    is_share = name in ("NONE", "PROBIT") and bool((_floats(node, "class_weights") >= 0).all())

    def predict(x: Any) -> list[Any]:
        scores = forest.scores(x, "SUM")
        if len(classes) > 2 or len(voted_for) > 1:
            scores += base if base.size else 0
            return [classes[scores.argmax(1)], transformed(scores, name)]
        score = scores.sum(1, keepdims=True) + (base[-1] if base.size else 0)
        chosen = (score[:, 0] > 0.5 * is_share).astype(np.int64)
        labels = classes[chosen] if len(classes) == 2 else chosen
        return [labels, for_both_classes(node, score, is_share=is_share)]

    return predict


def _ensemble(node: Node) -> Predictor:
    """The newer form, which lists leaves apart. Here they are numbered after the other nodes."""
    given = node.attributes
    modes, weights = given["nodes_modes"], given["leaf_weights"]
    votes = np.full((len(modes) + len(weights), given["n_targets"]), np.nan)
    votes[np.arange(len(modes), len(votes)), given["leaf_targetids"]] = weights
    children = [
        np.add(given[f"nodes_{way}nodeids"], np.multiply(given[f"nodes_{way}leafs"], len(modes)))
        for way in ("false", "true")
    ]
    members = np.asarray(given.get("membership_values", ()), np.float64)
    sets = np.split(members, np.flatnonzero(np.isnan(members)))
    forest = _Forest(
        roots=np.array(given["tree_roots"]),
        modes=np.append(modes, [_LEAF] * len(weights)),
        features=np.array(given["nodes_featureids"]),
        thresholds=given["nodes_splits"].astype(np.float64),
        children=np.transpose(children),
        true_if_missing=_true_if_missing(node, len(modes)),
        votes=votes,
        members=dict(zip(np.flatnonzero(modes == _MEMBER).tolist(), sets, strict=False)),
    )
    aggregate, name = _AGGREGATES[given["aggregate_function"]], _TRANSFORMS[given["post_transform"]]
    return lambda x: [transformed(forest.scores(x, aggregate), name)]


OPERATORS: Mapping[str, Callable[[Node], Predictor]] = {
    "TreeEnsemble": _ensemble,
    "TreeEnsembleClassifier": _classifier,
    "TreeEnsembleRegressor": _regressor,
}
