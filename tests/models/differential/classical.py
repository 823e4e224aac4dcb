"""Random nodes of the domain `ai.onnx.ml`, as scikit-learn's converters write them."""

import numpy as np
from onnx import numpy_helper

from tests.models.differential.nodes import node, words
from tests.support.operator_cases import F32, I64

TRANSFORMS = ("NONE", "NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO")


def floats(d, count):
    return d.array([count]).tolist()


def rows(d):
    return d.array([d.pick(1, 4), 3]) * 2


def labels(d, count, ints):
    return d.pick({ints: [3, 5, 9][:count]}, {"classlabels_strings": ["x", "yy", "z"][:count]})


@node("ArrayFeatureExtractor")
def features(d, op):
    return [d.array(d.pick([4], [2, 4], [2, 1, 4])), d.array(d.pick([2], [1, 3]), I64, 0, 3)], {}


@node("Binarizer Normalizer Scaler")
def scaling(d, op):
    count = d.pick(1, 3)
    options = {"threshold": 0.4, "norm": d.pick("MAX", "L1", "L2")}
    options |= {"offset": floats(d, count), "scale": floats(d, count)}
    return [d.pick(rows(d), rows(d), rows(d)[0], rows(d) * 0)], options


@node("FeatureVectorizer")
def vectoriser(d, op):
    shapes = d.pick([[2, 3], [2, 1]], [[3], [2]], [[2, 2, 2], [2, 2]])
    return [d.array(shape) for shape in shapes], {"inputdimensions": d.ints(2, 1, 4)}


@node("Imputer")
def imputer(d, op):
    x, count, missing = d.array(d.pick([4, 3], [3]), I64, 0, 2), d.pick(1, 3), d.pick(np.nan, 1.0)
    gaps = np.where(x == 1, missing, x).astype(F32)
    return d.pick(
        ([x], {"imputed_value_int64s": d.ints(count, 5, 9), "replaced_value_int64": 1}),
        ([gaps], {"imputed_value_floats": floats(d, count), "replaced_value_float": missing}),
    )


@node("CategoryMapper")
def categories(d, op):
    x = d.pick(words(d, d.shape(2)), d.array(d.shape(2), I64, 0, 3))
    return [x], {"cats_strings": ["a", "cat"], "cats_int64s": [3, 1], "default_string": "none"}


@node("LabelEncoder")
def label_encoder(d, op):
    shape = d.shape(2)
    if d.opset < 2:
        x = d.pick(words(d, shape), d.array(shape, I64, 0, 3))
        default = {"default_int64": 7} if x.dtype == object else {"default_string": "none"}
        return [x], {"classes_strings": ["a", "cat"], **default}
    columns = {"int64": [4, 1, 2], "float": [np.nan, 1.0, 0.5], "string": ["cat", "a", "b c"]}
    key, value = d.pick(*columns), d.pick(*columns)
    x = {"int64": d.array(shape, I64, 0, 4), "float": d.wild(shape), "string": words(d, shape)}[key]
    if d.opset >= 4 and key == "int64" and d.pick(True, False):
        tensors = {"keys": I64([4, 1]), "values": np.float64([0.1, 2]), "default": np.float64([7])}
        return [x], {f"{name}_tensor": numpy_helper.from_array(a) for name, a in tensors.items()}
    options = {f"keys_{key}s": columns[key], f"values_{value}s": columns[value]}
    return [x], options | d.pick({}, {f"default_{value}": columns[value][1]})


@node("OneHotEncoder")
def one_hot(d, op):
    shape = d.shape()
    return d.pick(
        ([d.array(shape, I64, 0, 3)], {"cats_int64s": [3, 1]}),
        ([d.array(shape) * 2], {"cats_int64s": [0, 1]}),
        ([words(d, shape)], {"cats_strings": ["cat", "a"]}),
    )


@node("LinearRegressor LinearClassifier")
def linear(d, op):
    count = d.randint(1, 3)
    options = {"coefficients": floats(d, 3 * count), "intercepts": floats(d, count)}
    options |= {"targets": count, **labels(d, max(count, 2), "classlabels_ints")}
    options |= {"post_transform": d.choice(TRANSFORMS), "outputs": 1 + ("Class" in op)}
    return [d.pick(rows(d), rows(d), rows(d)[0])], options


@node("SVMRegressor SVMClassifier")
def support_vectors(d, op):
    classes = d.pick(2, 3)
    pairs, count = classes * (classes - 1) // 2, 2 * classes
    options = {
        "kernel_type": d.pick("LINEAR", "POLY", "RBF", "SIGMOID"),
        "kernel_params": [0.3, 0.5, 2.0],
        "support_vectors": floats(d, 3 * count),
    }
    if op == "SVMRegressor":
        options |= {"coefficients": floats(d, count), "rho": floats(d, 1), "n_supports": count}
        return [rows(d)], {**options, "one_class": d.pick(0, 1)}
    options |= {"coefficients": floats(d, (classes - 1) * count), "rho": floats(d, pairs)}
    options |= d.pick({}, {"prob_a": floats(d, pairs), "prob_b": floats(d, pairs)})
    options |= {"vectors_per_class": [2] * classes, **labels(d, classes, "classlabels_ints")}
    return [rows(d)], {**options, "outputs": 2}


@node("TreeEnsembleRegressor TreeEnsembleClassifier")
def forest(d, op):
    """Two trees, in each of which node 0 leads to 1 and 2, and node 1 to 3 and 4."""
    modes = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
    x = d.array([6, 3], I64, -1, 1).astype(F32)
    x[0, d.randrange(3)] = np.nan
    options = {
        "nodes_treeids": [0] * 5 + [1] * 5,
        "nodes_nodeids": [0, 1, 2, 3, 4] * 2,
        "nodes_truenodeids": [1, 3, 0, 0, 0] * 2,
        "nodes_falsenodeids": [2, 4, 0, 0, 0] * 2,
        "nodes_featureids": d.ints(10, 0, 2),
        "nodes_values": [float(value) for value in d.ints(10, -1, 1)],
        "nodes_modes": [d.choice(modes), d.choice(modes), *["LEAF"] * 3] * 2,
        "post_transform": d.choice(TRANSFORMS),
        **d.pick({}, {"nodes_missing_value_tracks_true": d.ints(10, 0, 1)}),
    }
    side, width = "class" if "Class" in op else "target", d.randint(1, 3)
    leaves = [(tree, leaf, i) for tree in (0, 1) for leaf in (2, 3, 4) for i in range(width)]
    for name, column in zip(("treeids", "nodeids", "ids"), zip(*leaves, strict=True), strict=True):
        options[f"{side}_{name}"] = column
    weights = d.array([len(leaves)])
    shares = side == "class" and options["post_transform"] == "NONE" and d.pick(True, False)
    options[f"{side}_weights"] = (np.abs(weights) % 0.5 if shares else weights).tolist()
    options |= {} if shares else d.pick({}, {"base_values": floats(d, width)})
    options |= {"n_targets": width, "aggregate_function": d.pick("SUM", "AVERAGE", "MIN", "MAX")}
    options |= labels(d, max(width, 2), "classlabels_int64s")
    return [x], {**options, "outputs": 1 + (side == "class")}


@node("TreeEnsemble")
def ensemble(d, op):
    options = {
        "n_targets": 2,
        "aggregate_function": d.randint(0, 3),
        "post_transform": d.pick(0, 0, 0, 1, 2, 3),
        "tree_roots": [0, 2],
        "nodes_featureids": d.ints(3, 0, 2),
        "nodes_modes": numpy_helper.from_array(np.uint8([6, *d.ints(2, 0, 3)])),
        "membership_values": numpy_helper.from_array(F32([0, 1, np.nan])),
        "nodes_splits": numpy_helper.from_array(d.array([3])),
        "nodes_truenodeids": [1, 0, 3],
        "nodes_trueleafs": [0, 1, 1],
        "nodes_falsenodeids": [2, 1, 4],
        "nodes_falseleafs": [1, 1, 1],
        "leaf_targetids": d.ints(5, 0, 1),
        "leaf_weights": numpy_helper.from_array(d.array([5])),
    }
    return [rows(d).round()], options
