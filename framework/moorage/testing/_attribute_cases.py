"""A case for each attribute that ONNX's own cases leave out, or set where it changes nothing.

`onnx.reference` ignores several of these attributes, so the operators' formulas are the oracle.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx.parser
from onnx import TensorProto

from moorage.graph.values import Array
from moorage.testing._case import Case
from moorage.testing._model_builder import ModelBuilder, Operand

_IMAGE = (1, 4, 9, 8)
_BLOCK = (3, 4, 5)
_WINDOWS: Sequence[dict[str, Any]] = (
    {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 2]},
    {"strides": [2, 3], "auto_pad": "SAME_UPPER"},
    {"strides": [2, 3], "auto_pad": "SAME_LOWER"},
    {"strides": [2, 3], "auto_pad": "VALID"},
)
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")


@cache
def variations() -> tuple[Case, ...]:
    groups = (_convolutions(), _pools(), _recurrent(), _reductions(), _older(), _others())
    return tuple(case for group in groups for case in group)


def _case(
    op: str, *operands: Operand, opset: int = 21, outputs: int = 1, **attributes: Any
) -> Case:
    net = ModelBuilder(opset=opset)
    net.nodes(op, net.operands(*operands), outputs, attributes)
    listed = ", ".join(f"{name}={value}" for name, value in attributes.items())
    return net.case(f"{op}-{opset} with {listed}", oracle="formulas")


def _whole(dtype: str, *shape: int) -> Array:
    return np.random.default_rng(len(shape)).integers(0, 20, shape).astype(dtype)


def _floats(*values: Any) -> Array:
    return np.array(values[0] if len(values) == 1 else values, np.float32)


def _convolutions() -> Iterator[Case]:
    image, filters = _whole("uint8", *_IMAGE), _whole("uint8", 6, 2, 3, 2)
    scale, zero = _floats(0.125), np.array(9, np.uint8)
    for window in _WINDOWS:
        yield _case("Conv", _IMAGE, (5, 4, 3, 2), kernel_shape=[3, 2], **window)
        yield _case("ConvInteger", image, filters, zero, zero, group=2, **window)
        quantised = (image, scale, zero, filters, scale, zero, _floats(0.5), zero)
        yield _case("QLinearConv", *quantised, group=2, **window)
        yield _case("ConvTranspose", _IMAGE, (4, 3, 3, 4), **window)
    yield _case("Conv", _IMAGE, (6, 2, 3, 2), (6,), group=2)
    yield _case("Conv", _IMAGE, (5, 4, 2, 3), dilations=[3, 1], strides=[1, 2])
    offsets = (1, 8, 3, 3)
    settings: dict[str, Any] = {"strides": [3, 2], "dilations": [1, 2], "group": 2}
    yield _case("DeformConv", _IMAGE, (6, 2, 2, 2), offsets, opset=19, **settings)


def _pools() -> Iterator[Case]:
    for op in ("MaxPool", "AveragePool", "LpPool"):
        for window in _WINDOWS:
            yield _case(op, _IMAGE, kernel_shape=[2, 3], **window)
        yield _case(op, _IMAGE, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1)
    padded: dict[str, Any] = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    yield _case("AveragePool", _IMAGE, count_include_pad=1, **padded)
    yield _case("AveragePool", _IMAGE, count_include_pad=1, ceil_mode=1, **padded)
    yield _case("GlobalLpPool", _IMAGE, p=3)
    places = np.array([[[[0, 2], [6, 8]]]])
    yield _case("MaxUnpool", (1, 1, 2, 2), places, **padded)
    box, first = _floats([[2, 2, 12, 10]]), np.array([0])
    yield _case("RoiAlign", _IMAGE, box, first, spatial_scale=0.5, output_height=2, output_width=3)


def _recurrent() -> Iterator[Case]:
    for op, gates, activations in (
        ("RNN", 1, ["HardSigmoid"]),
        ("GRU", 3, ["HardSigmoid", "Softsign"]),
        ("LSTM", 4, ["HardSigmoid", "Softsign", "Relu"]),
    ):
        operands = ((4, 2, 3), (1, gates * 5, 3), (1, gates * 5, 5), (1, gates * 10))
        shaped: dict[str, Any] = {"activation_alpha": [0.4], "activation_beta": [0.3]}
        own = {"GRU": {"linear_before_reset": 1}, "LSTM": {"input_forget": 1}}.get(op, {})
        for attributes in ({"activations": activations, **shaped}, {"clip": 0.4, **own}):
            yield _case(op, *operands, hidden_size=5, **attributes)


def _reductions() -> Iterator[Case]:
    positive = _whole("float32", *_BLOCK) / 8 + 0.5
    for name in _REDUCTIONS:
        yield _case(f"Reduce{name}", positive, noop_with_empty_axes=1)
        yield _case(f"Reduce{name}", positive, axes=[0, 2], keepdims=0, opset=13)
    yield _case("ReduceSum", positive, axes=[1], opset=11)


def _older() -> Iterator[Case]:
    """Attributes that later opsets made inputs, or gave another meaning."""
    yield _case("Clip", _BLOCK, min=-0.5, max=0.25, opset=10)
    yield _case("Pad", _BLOCK, pads=[0, 1, 2, 1, 0, 1], value=1.5, opset=10)
    yield _case("Pad", _BLOCK, pads=[0, 1, 2, 1, 0, 1], mode="reflect", opset=10)
    yield _case("Slice", _BLOCK, starts=[1, 2], ends=[3, 4], axes=[2, 1], opset=9)
    yield _case("Split", _BLOCK, split=[1, 3], axis=1, outputs=2, opset=11)
    yield _case("Squeeze", (1, 3, 1), axes=[2], opset=11)
    yield _case("Unsqueeze", _BLOCK, axes=[1], opset=11)
    yield _case("TopK", _BLOCK, k=2, axis=1, outputs=2, opset=9)
    yield _case("Upsample", _IMAGE, scales=[1.0, 1.0, 2.0, 3.0], mode="linear", opset=7)
    yield _case("Scatter", (2, 4), np.array([[1, 3]]), (1, 2), axis=1, opset=10)
    for op in ("Softmax", "LogSoftmax", "Hardmax"):
        yield _case(op, _BLOCK, axis=0, opset=11)


def _others() -> Iterator[Case]:
    spread, length = _floats(0.5, 1, 2, 0.25), np.array(10)
    statistics = ((4,), (4,), (4,), spread)
    yield _case("BatchNormalization", _IMAGE, *statistics, epsilon=0.5)
    yield _case("BatchNormalization", _IMAGE, *statistics, momentum=0.5, training_mode=1, outputs=3)
    yield _case("InstanceNormalization", _IMAGE, (4,), (4,), epsilon=0.5)
    yield _case("LayerNormalization", _BLOCK, (5,), (5,), epsilon=0.5)
    yield _case("RMSNormalization", _BLOCK, (5,), epsilon=0.5, opset=23)
    yield _case("LRN", _IMAGE, size=3, alpha=0.9, beta=0.5, bias=2.0)
    yield _case("Swish", _BLOCK, alpha=0.3, opset=24)
    yield _case("TopK", _BLOCK, np.array([2]), axis=1, outputs=2)
    yield _case("STFT", (1, 24, 1), np.array(4), (8,), onesided=0)
    yield _case("TensorScatter", _BLOCK, (3, 4, 2), np.array([0, 3, 1]), axis=2, opset=24)
    for op in ("BlackmanWindow", "HammingWindow", "HannWindow"):
        yield _case(op, length, output_datatype=TensorProto.DOUBLE)
    zeros = np.array([1, 2, 3, 4], np.uint8)
    yield _case("QuantizeLinear", _whole("float32", 4, 4) + 0.1, spread, zeros, axis=0)
    yield _case("QuantizeLinear", _BLOCK, _floats(0.125), output_dtype=TensorProto.INT8)
    yield _case("DequantizeLinear", _whole("uint8", 4, 4), spread, zeros, axis=0)
    half = TensorProto.FLOAT16
    yield _case("DequantizeLinear", zeros, _floats(0.125), output_dtype=half, opset=23)
    boxes = _floats([[[0, 0, 2, 2], [1, 0, 2, 2], [5, 5, 6, 6], [4, 4, 1, 1]]])
    scores, limits = _floats([[[0.9, 0.8, 0.7, 0.6]]]), (np.array([4]), _floats([0.4]))
    yield _case("NonMaxSuppression", boxes, scores, *limits, center_point_box=1)
    if onnx.defs.has("GeGLU"):
        yield _case(
            "GeGLU", _floats(-2.7, -2.2, -1.9), _floats(9, 9, 9), approximate="tanh", opset=29
        )
    bands = (np.array(4), np.array(16), np.array(8000), _floats(0), _floats(4000))
    yield _case("MelWeightMatrix", *bands, output_datatype=TensorProto.DOUBLE)
    grams: dict[str, Any] = {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0}
    grams |= {"ngram_counts": [0], "ngram_indexes": [0, 1], "pool_int64s": [3, 5]}
    yield _case("TfIdfVectorizer", np.array([3, 5, 3]), mode="TFIDF", weights=[0.5, 3.0], **grams)
    yield scan()


@cache
def scan() -> Case:
    """Running totals of columns from the last, which come out as columns, the latest first."""
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        totals (float[3] start, float[3, 4] x) => (float[3] end, float[3, 4] y) {
            end, y = Scan <
                num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                scan_output_axes = [1], scan_output_directions = [1],
                body = turn (float[3] before, float[3] column) => (float[3] after, float[3] kept) {
                    after = Add (before, column)
                    kept = Identity (after)
                }
            > (start, x)
        }""")
    start, x = _floats(1, 2, 3), _whole("float32", 3, 4)
    y = start[:, None] + x[:, ::-1].cumsum(1)[:, ::-1]
    return Case(
        "Scan backwards along axis 1", model, {"start": start, "x": x}, (y[:, 0], y), "NumPy"
    )
