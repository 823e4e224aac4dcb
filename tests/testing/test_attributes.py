"""The default check varies every attribute, so a backend that ignores one fails."""

from collections import defaultdict
from dataclasses import replace
from functools import cache

import onnx
import onnxruntime
import pytest

from moorage.testing import _onnx_cases, _selection, check_backend
from moorage.testing._attribute_cases import variations
from tests.support.backends import EvaluatingBackend, HostPlugin

NO_EFFECT = {
    "hidden_size": "the weights' shape says it",
    "kernel_shape": "so it does of a convolution",
    "num_outputs": "the node's outputs say it",
    "chunk_size": "a hint for speed",
    "sorted": "without it, any order is right",
    "seed": "only random results depend on it",
    "stash_type": "a precision",
    "precision": "a precision",
    "softmax_precision": "a precision",
    "saturate": "only for 8-bit floats",
    "round_mode": "only for 8-bit floats",
    "pool_strings": "only for strings",
}


@cache
def selected():
    published = _onnx_cases.by_operator().values()
    chosen = [c for cases in published for c in _selection.enough(cases, lambda c: c.undisputed)]
    by_operator = defaultdict(list)
    for case in (*variations(), *chosen):
        by_operator[case.model.graph.node[0].op_type].append(case)
    return by_operator


def test_each_attribute_has_a_case_whose_result_depends_on_it():
    missing = [
        f"{op}.{name}"
        for op, cases in selected().items()
        if onnx.defs.has(op)
        for name in onnx.defs.get_schema(op).attributes.keys() - NO_EFFECT.keys()
        if not any(
            _selection.matters(case, name)
            for case in cases
            if any(each.name == name for each in case.model.graph.node[0].attribute)
        )
    ]
    assert not missing


def test_onnxruntime_agrees_with_the_cases_that_have_our_own_formulas_as_their_oracle():
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    lacking, wrong = [], []
    for case in variations():
        assert case.graph, case.name
        try:
            session = onnxruntime.InferenceSession(case.model.SerializeToString(), options)
            outputs = session.run(list(case.expected), dict(case.inputs))
        except Exception:
            lacking.append(case.name)
            continue
        try:
            case.verify(dict(zip(case.expected, outputs, strict=True)))
        except AssertionError as error:
            wrong.append(f"{case.name}: {error}")
    assert not wrong
    assert len(lacking) <= 3, lacking


@pytest.mark.parametrize(
    ("op", "attribute"),
    [
        ("AveragePool", "count_include_pad"),
        ("LayerNormalization", "epsilon"),
        ("BatchNormalization", "epsilon"),
        ("Pad", "mode"),
        ("Gemm", "beta"),
        ("LSTM", "clip"),
        ("ArgMax", "select_last_index"),
        ("Resize", "cubic_coeff_a"),
        ("CumSum", "reverse"),
    ],
)
def test_a_backend_that_ignores_one_fails_on_a_case_that_names_the_operator(op, attribute):
    class Ignoring(EvaluatingBackend):
        def compute(self, node, values):
            default = onnx.defs.get_schema(op).attributes[attribute].default_value
            kept = {k: v for k, v in node.attributes.items() if k != attribute}
            if default.type:
                value = onnx.helper.get_attribute_value(default)
                kept[attribute] = value.decode() if isinstance(value, bytes) else value
            return super().compute(replace(node, attributes=kept), values)

    plugin = HostPlugin(lambda: Ignoring("suspect", {op}))
    (result,) = check_backend("suspect", plugin=plugin, only=["operators"]).results
    assert result.state == "failed"
    assert any(f" {attribute}=" in each.detail for each in result.failures), result.detail
