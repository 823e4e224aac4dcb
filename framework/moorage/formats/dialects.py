"""What exporters write and ONNX Runtime takes, though the standard does not, in standard operators.

That is the experimental operators of ONNX's first opsets, and STFT of [batch, samples].
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from moorage.errors import ModelError
from moorage.graph.values import Node

_END = 2**63 - 1


class _Body:
    """A function in the making, which stands for `node`. Its inputs are "0", "1" and so on."""

    def __init__(self, node: Node) -> None:
        self.node, self.source = node, next(node.reads)
        self.nodes: list[onnx.NodeProto] = []
        self._names = (f"{node.name}/{number}" for number in itertools.count())

    def __call__(self, op: str, *inputs: str, **attributes: Any) -> str:
        result = next(self._names)
        self.nodes.append(helper.make_node(op, inputs, [result], **attributes))
        return result

    def constant(self, value: Any, dtype: Any = None) -> str:
        array = np.asarray(value, dtype or self.source.dtype)
        return self("Constant", value=numpy_helper.from_array(array))

    def number(self, name: str, default: float | None = None) -> str:
        value = self.node.attributes.get(name, default)
        self.require(isinstance(value, int | float), f"attribute {name!r} must be a number")
        return self.constant(value)

    def listed(self, name: str, kind: type) -> tuple[Any, ...]:
        values = self.node.attributes.get(name, ())
        sound = isinstance(values, tuple) and all(isinstance(value, kind) for value in values)
        self.require(sound, f"attribute {name!r} must be a list of {kind.__name__}")
        return tuple(values)

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            raise ModelError(f"{self.node} is not valid: {problem}.")

    def image(self) -> tuple[Any, ...]:
        """The shape of the input, as far as it is known."""
        shape = (None,) * 4 if self.source.shape is None else self.source.shape
        self.require(len(shape) == 4, "its input must have 4 dimensions")
        return shape


def _scale(body: _Body) -> str:
    return body("Mul", "0", body.number("scale", 1))


def _affine(body: _Body) -> str:
    return body("Add", body("Mul", "0", body.number("alpha", 1)), body.number("beta", 0))


def _image_scaler(body: _Body) -> str:
    bias, channels = body.listed("bias", float), body.image()[1]
    fits = not bias or not isinstance(channels, int) or len(bias) == channels
    body.require(fits, "it needs a bias for each channel")
    return body("Add", _scale(body), body.constant(np.reshape(bias or 0, (-1, 1, 1))))


def _crop(body: _Body) -> str:
    border, extent = body.listed("border", int), body.listed("scale", int)
    sound = len(border) == 4 and len(extent) in (0, 2) and min(border + extent) >= 0
    body.require(sound, "it needs 4 borders, and perhaps a height and a width, none negative")
    left, top, right, bottom = border
    ends = [top + extent[0], left + extent[1]] if extent else [-bottom or _END, -right or _END]
    needed = ends if extent else [top + bottom, left + right]
    for dim, least in zip(body.image()[2:], needed, strict=True):
        body.require(least <= (dim if isinstance(dim, int) else _END), "its input is too small")
    return body("Slice", "0", starts=[top, left], ends=ends, axes=[2, 3])


def _scaled(function: str) -> Callable[[_Body], str]:
    def define(body: _Body) -> str:
        inner = body(function, body("Mul", "0", body.number("beta")))
        return body("Mul", inner, body.number("alpha"))

    return define


def _thresholded_relu(body: _Body) -> str:
    """Where came only with opset 9. The Clip keeps -inf away from the product with 0."""
    alpha = body.number("alpha", 1)
    code = helper.np_dtype_to_tensor_dtype(np.dtype(body.source.dtype))
    above = body("Cast", body("Greater", "0", alpha), to=code)
    return body(
        "Mul", above, body("Clip", "0", min=float(body.node.attributes.get("alpha", 1)), max=np.inf)
    )


def _mean_variance(body: _Body) -> str:
    body.image()
    given = body.node.attributes
    axes = [0, 1, 2, 3] if given.get("across_channels") else [0, 2, 3]
    centred = body("Sub", "0", body("ReduceMean", "0", axes=axes))
    if not given.get("normalize_variance", 1):
        return centred
    variance = body("ReduceMean", body("Mul", centred, centred), axes=axes)
    return body("Div", centred, body("Sqrt", variance))


def _constant_slice(body: _Body) -> str | None:
    """Slice took its bounds as attributes then. With others, DynamicSlice has formulas."""
    _, *bounds = body.node.reads
    if not all(t.constant and t.dtype is not None and t.dtype.kind == "i" for t in bounds):
        return None
    given = zip(("starts", "ends", "axes"), bounds, strict=False)
    return body("Slice", "0", **{name: t.value().ravel().tolist() for name, t in given if t.nbytes})


def _stft(body: _Body) -> str | None:
    if len(body.source.shape or ()) != 2:
        return None
    signal = body("Unsqueeze", "0", body.constant([2], np.int64))
    return body("STFT", signal, *map(str, range(1, len(body.node.inputs))), **body.node.attributes)


_STANDARD_FORMS: Mapping[str, tuple[range, Callable[[_Body], str | None]]] = {
    "Affine": (range(10), _affine),
    "Crop": (range(10), _crop),
    "DynamicSlice": (range(10), _constant_slice),
    "ImageScaler": (range(10), _image_scaler),
    "MeanVarianceNormalization": (range(9), _mean_variance),
    "ParametricSoftplus": (range(10), _scaled("Softplus")),
    "STFT": (range(17, 2**31), _stft),
    "Scale": (range(10), _scale),
    "ScaledTanh": (range(10), _scaled("Tanh")),
    "ThresholdedRelu": (range(10), _thresholded_relu),
}


def is_known(node: Node) -> bool:
    """Whether this module may have a standard form for the node."""
    return (
        not node.domain and node.op in _STANDARD_FORMS and node.opset in _STANDARD_FORMS[node.op][0]
    )


def standard_form(node: Node) -> onnx.FunctionProto | None:
    """The node in standard operators of its opset, if it is not one itself."""
    source = node.input(0)
    if not is_known(node) or source is None or source.dtype is None or len(node.outputs) != 1:
        return None
    body = _Body(node)
    takes_any = node.op in ("Crop", "DynamicSlice", "STFT")
    body.require(takes_any or source.dtype.kind == "f", "its input must hold floats")
    with np.errstate(over="ignore"):
        result = _STANDARD_FORMS[node.op][1](body)
    inputs = [str(position) for position in range(len(node.inputs))]
    return onnx.FunctionProto(input=inputs, output=[result], node=body.nodes) if result else None
