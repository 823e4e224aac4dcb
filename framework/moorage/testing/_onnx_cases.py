"""ONNX's own operator tests, as cases."""

import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from moorage.testing._case import Case

_RANDOM = ("Random", "Bernoulli", "Multinomial")
_COMMON = frozenset(
    {"AveragePool", "Cast", "Clip", "Concat", "ConvTranspose", "Div", "Gather", "Pad"}
    | {"LayerNormalization", "ReduceMean", "Resize", "Sigmoid", "Slice", "Transpose", "Where"}
)
"""These go first, so that a check that runs out of time has seen them."""
_WRONG_IN_ONNX_1_23 = frozenset(
    {
        "test_maxunpool_export_with_output_shape",
        "test_resize_downsample_scales_cubic_align_corners",
        "test_resize_downsample_scales_linear_align_corners",
    }
)
"""onnx 1.24 corrected what these expect. A backend that is right would fail the old ones."""


def is_onnx_1_23() -> bool:
    """Whether that release is installed. The kit steers clear of its wrong answers."""
    return onnx.__version__.startswith("1.23.")


@cache
def by_operator() -> Mapping[str, Sequence[Case]]:
    """The cases of one node on plain arrays. For each operator, large float32 ones come first."""
    cases: dict[str, list[Case]] = {}
    for case in filter(None, map(_case, _generate())):
        cases.setdefault(case.model.graph.node[0].op_type, []).append(case)
    return {op: tuple(sorted(cases[op], key=_rank)) for op in sorted(cases, key=_place)}


def _generate() -> Sequence[Any]:
    state = np.random.get_state()  # onnx seeds the global generator, which is the caller's
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return load_model_tests(kind="node")
    finally:
        np.random.set_state(state)


def _case(test: Any) -> Case | None:
    graph = test.model.graph
    if len(graph.node) != 1 or graph.node[0].op_type.startswith(_RANDOM):
        return None
    if test.name in _WRONG_IN_ONNX_1_23 and is_onnx_1_23():
        return None
    inputs, outputs = (list(map(_array, values)) for values in test.data_sets[0])
    if "training_dropout" in test.name or not inputs or not all(map(_plain, (*inputs, *outputs))):
        return None
    feeds = {value.name: np.asarray(x) for value, x in zip(graph.input, inputs, strict=True)}
    return Case(test.name, test.model, feeds, tuple(map(np.asarray, outputs)))


def _array(value: Any) -> Any:
    """The cases of Cast come as protobuf messages."""
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _plain(value: object) -> bool:
    if not isinstance(value, np.ndarray | np.generic):
        return False
    return value.dtype.isbuiltin == 1 and value.dtype.kind in "biuf"


def _place(op: str) -> tuple[bool, str]:
    return op not in _COMMON, op


def _rank(case: Case) -> tuple[bool, int, str]:
    first = next(iter(case.inputs.values()))
    return first.dtype != np.float32, -min(first.size, 60), case.name
