"""Where `reference` and onnxruntime are known to differ, and where they cannot be compared."""

import numpy as np

KNOWN = {}
"""By name: the operators, and a function that picks the draws and whose docstring is the reason."""


UNCOMPARED = {
    "onnxruntime's newest opset is 28": "DequantizePacked Expm1 GeGLU GroupedMatMul Log1p "
    "LogCumSumExp Pack Unpack",
    "onnxruntime has no kernel": "Adagrad Adam FlexAttention ImageDecoder Momentum SwiGLU",
    "random, so only distributions are compared": "Bernoulli RandomNormal RandomNormalLike "
    "RandomUniform RandomUniformLike",
    "`reference` does not take it": "Gradient MaxRoiPool Multinomial",
    "a network cannot take a map": "CastMap DictVectorizer",
    "no backend sees it, and test_classifiers.py holds it": "ZipMap",
    "the reader makes it a constant": "Constant",
}
"""By reason, the operators that have no draws."""

NEWEST_OPSET = 28
BORROWED = {
    ("DequantizeLinear", 28): 25,
    ("GlobalLpPool", 22): 21,
    ("Optional", 28): 18,
    ("OptionalGetElement", 28): 18,
    ("OptionalHasElement", 28): 18,
    ("QuantizeLinear", 28): 25,
    ("RoiAlign", 22): 21,
}
"""Versions that only add types, and have no kernel in onnxruntime. It runs this opset instead."""


def known(names):
    def register(applies):
        KNOWN[applies.__name__] = (names.split(), applies)
        return applies

    return register


def excused(trial):
    return any(trial.op in ops and applies(trial) for ops, applies in KNOWN.values())


def is_empty(trial):
    return any(isinstance(x, np.ndarray) and not x.size for x in trial.inputs)


def has_integers(trial):
    return trial.inputs[0].dtype.kind in "iu"


@known("Einsum FeatureVectorizer GRU Unique Scan")
def onnxruntime_crashes_on_nothing(trial):
    """It aborts the process on these inputs without elements."""
    return is_empty(trial)


@known("LSTM RNN")
def the_state_after_no_steps(trial):
    """It is the initial state. onnxruntime gives zeros."""
    return is_empty(trial)


@known("BatchNormalization")
def statistics_of_no_samples(trial):
    """The standard does not define them. The mean of nothing is 0 here, and NaN there."""
    return trial.attributes.get("training_mode") and is_empty(trial)


@known("AveragePool")
def a_dilated_window_that_hangs_over(trial):
    """The standard's node tests count the part past the padding, and onnxruntime does not."""
    given = trial.attributes
    dilated = max(given.get("dilations", [1])) > 1
    return dilated and given.get("ceil_mode") and given.get("count_include_pad")


@known("Clip")
def an_infinity_with_no_bound_on_its_side(trial):
    """It stays infinite on every backend, as in ONNX's evaluator. onnxruntime makes it finite."""
    bounded = len(trial.inputs) == 3 and trial.inputs[1] is not None
    return not bounded and np.isinf(trial.inputs[0].astype(float)).any()


@known("Compress")
def a_condition_longer_than_the_input(trial):
    """The standard allows only a shorter one. onnxruntime ignores the excess."""
    x, axis = trial.inputs[0], trial.attributes.get("axis")
    return len(trial.inputs[1]) > (x.size if axis is None else x.shape[axis])


@known("DFT")
def an_inverse_whose_bins_do_not_fit_its_length(trial):
    """The standard cuts or pads them to `dft_length // 2 + 1`. onnxruntime does not."""
    x, length, axis = [*trial.inputs, None, None][:3]
    axis = axis or trial.attributes.get("axis", 1 if trial.opset < 20 else -2)
    real = trial.attributes["inverse"] and trial.attributes["onesided"]
    return real and length and x.shape[axis] != length // 2 + 1


@known("Dropout")
def the_mask_of_an_old_dropout(trial):
    """Nothing is dropped, so it is all true. Before opset 12, onnxruntime's is all false."""
    return trial.opset < 12 and trial.call.outputs == 2


@known("Gather")
def rows_of_strings(trial):
    """onnxruntime copies only the first string of each."""
    x, axis = trial.inputs[0], trial.attributes["axis"]
    return x.dtype == object and axis % x.ndim < x.ndim - 1


@known("ReduceProd")
def a_product_that_overflows(trial):
    """The standard is silent. Here it wraps, as Mul does, and there it saturates."""
    return has_integers(trial) and np.abs(trial.inputs[0].astype(float)).prod() >= 2**31


@known("ReduceLogSumExp")
def a_logarithm_of_integers(trial):
    """onnxruntime cuts each power to an integer. Opset 28 removed these types."""
    return has_integers(trial)


@known("SplitToSequence")
def keepdims_beside_a_size(trial):
    """The standard ignores it if `split` is given. onnxruntime obeys it if that is a scalar."""
    node = trial.ours[0].graph.node[0]
    sizes = trial.ours[1].get(node.input[1])
    return sizes is not None and not sizes.ndim and not node.attribute[1].i


@known("LinearRegressor TreeEnsembleRegressor LinearClassifier TreeEnsembleClassifier")
def the_transform_of_a_single_score(trial):
    """The standard applies `post_transform`. onnxruntime skips most of them."""
    given = trial.attributes
    columns = given.get("intercepts") or {*given.get("target_ids", given.get("class_ids", ()))}
    boosted = given["post_transform"] == "LOGISTIC" and min(given.get("class_weights", [0])) < 0
    return len(columns) == 1 and given["post_transform"] != "NONE" and not boosted


@known("TreeEnsembleClassifier")
def two_classes_with_a_score_each(trial):
    """The standard takes the top class. onnxruntime gives 0 or 1, by the sign of one score."""
    return len(set(trial.attributes["class_ids"])) == 2


@known("TreeEnsembleRegressor TreeEnsembleClassifier")
def a_missing_value_at_a_test_for_inequality(trial):
    """It follows `nodes_missing_value_tracks_true`. In onnxruntime it is always unequal."""
    return "BRANCH_NEQ" in trial.attributes["nodes_modes"] and np.isnan(trial.inputs[0]).any()


@known("Imputer LinearRegressor LinearClassifier")
def a_row_without_features(trial):
    """It does not fit the attributes, and is refused. onnxruntime lets it pass."""
    return not trial.inputs[0].shape[-1]


@known("LabelEncoder")
def not_a_number_as_a_key(trial):
    """The standard matches it, by its bits. onnxruntime does only from opset 4."""
    return trial.opset < 4 and "keys_floats" in trial.attributes and np.isnan(trial.inputs[0]).any()


@known("TreeEnsemble")
def the_numbers_of_transforms(trial):
    """In the standard 1 is SOFTMAX and 2 is LOGISTIC. onnxruntime has them the other way round."""
    return trial.attributes["post_transform"] in (1, 2)


@known("ScatterElements ScatterND")
def updates_that_collide(trial):
    """Without a reduction, the standard leaves open which one stays."""
    if trial.attributes.get("reduction", "none") != "none":
        return False
    x, indices = trial.inputs[:2]
    if not indices.size:
        return False
    if trial.op == "ScatterND":
        rows = indices.reshape(-1, indices.shape[-1]) % np.maximum(x.shape[: indices.shape[-1]], 1)
        return len(np.unique(rows, axis=0)) < len(rows)
    axis = trial.attributes["axis"]
    return not np.diff(np.sort(indices % max(x.shape[axis], 1), axis), axis=axis).all()


@known("ScatterElements ScatterND")
def arithmetic_on_strings(trial):
    """The standard does not define it."""
    return trial.inputs[0].dtype == object and trial.attributes.get("reduction", "none") != "none"
