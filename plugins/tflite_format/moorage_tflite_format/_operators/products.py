"""Convolutions and matrix products."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np

from moorage_tflite_format._file import Array, Quantisation
from moorage_tflite_format._layer import Layer, Translator
from moorage_tflite_format._operators.images import SAME, auto_pad, image, steps
from moorage_tflite_format._tensors import CHANNELS_FIRST, Axes, plain

_LAST_AXIS_FIRST = (3, 0, 1, 2)
_VOLUME, _VOLUME_FILTER = (0, 4, 1, 2, 3), (4, 3, 0, 1, 2)


def _weights(layer: Layer, axes: Axes, source: int = 0) -> str:
    tensor = layer.input(1)
    if tensor.constant and tensor.dtype == np.uint8 and layer.input(source).dtype == np.float32:
        return layer.tensors.real(layer.tensors.signed(tensor), axes)
    return layer.real(1, axes)


def _bias(layer: Layer, position: int, source: int = 0) -> str | None:
    """LiteRT adds integers to the sum as they are, so their scale is that of the products."""
    if not layer.has(position):
        return None
    bias, first, second = layer.input(position), *(layer.input(i).quantisation for i in (source, 1))
    if not (first and second and bias.dtype.kind == "i"):
        return layer.real(position)
    layer.require(not first.scale.ndim and layer.rank(position) == 1, "its scales do not fit")
    with np.errstate(over="ignore"):
        scale = np.asarray(first.scale * second.scale)
    return layer.tensors.real(bias, plain(1), Quantisation(scale, np.zeros_like(scale, bias.dtype)))


def _channels(layer: Layer) -> int | None:
    shape = layer.input(0).shape
    return shape[-1] if len(shape) == 4 else None


def _convolve(layer: Layer, filter_axes: Axes, groups: int) -> None:
    result = layer.graph(
        "Conv",
        image(layer),
        _weights(layer, filter_axes),
        _bias(layer, 2),
        group=groups,
        auto_pad=auto_pad(layer),
        strides=steps(layer, "stride_h", "stride_w"),
        dilations=steps(layer, "dilation_h_factor", "dilation_w_factor"),
    )
    layer.set_output(result, CHANNELS_FIRST)


def _conv_2d(layer: Layer) -> None:
    """A filter with fewer channels than the image makes groups."""
    each = layer.sizes(1, 4)[3]
    _convolve(layer, CHANNELS_FIRST, max((_channels(layer) or each) // each, 1))


def _depthwise_conv_2d(layer: Layer) -> None:
    """As in LiteRT, the shapes overrule `depth_multiplier`, which some converters got wrong."""
    _, *window, filters = layer.sizes(1, 4)
    channels = _channels(layer) or filters // max(layer.options["depth_multiplier"], 1)
    is_float = layer.input(0).dtype == np.float32
    if is_float and {*window, *steps(layer, "stride_h", "stride_w")} == {1} and filters == channels:
        _scale_channels(layer)
    else:
        _convolve(layer, _LAST_AXIS_FIRST, channels)


def _scale_channels(layer: Layer) -> None:
    """Early converters wrote a lone batch normalisation so. As arithmetic, it can be fused."""
    result = layer.graph("Mul", image(layer), _weights(layer, CHANNELS_FIRST))
    if layer.has(2):
        result = layer.graph("Add", result, layer.real(2, CHANNELS_FIRST))
    layer.set_output(result, CHANNELS_FIRST)


def _conv_3d(layer: Layer) -> None:
    layer.require(layer.rank(0) == layer.rank(1) == 5, "it needs 5 dimensions")
    result = layer.graph(
        "Conv",
        layer.real(0, _VOLUME),
        layer.real(1, _VOLUME_FILTER),
        _bias(layer, 2),
        auto_pad=auto_pad(layer),
        strides=steps(layer, *(f"stride_{axis}" for axis in "dhw")),
        dilations=steps(layer, *(f"dilation_{axis}_factor" for axis in "dhw")),
    )
    layer.set_output(result, _VOLUME)


def _transpose_conv(layer: Layer) -> None:
    """The gradient of a convolution whose input has the shape that the first input gives."""
    graph, kernel = layer.graph, np.array(layer.sizes(1, 4)[1:3])
    strides, same = np.array(steps(layer, "stride_h", "stride_w")), layer.options["padding"] == SAME
    inputs = image(layer, 2), _weights(layer, _LAST_AXIS_FIRST, 2), _bias(layer, 3, 2)
    if layer.constant(0) is not None:
        size = np.array(layer.integers(0, 4)[1:3])
        count = -(-size // strides) if same else (size - kernel) // strides + 1
        stated = layer.tensors.shape(layer.input(2))[1:3]
        if any(own not in (None, due) for own, due in zip(stated, count, strict=False)):
            layer.refuse("a convolution of its output would not have its input's size")
        _spread(layer, inputs, strides, (count - 1) * strides + kernel - size)
        return
    whole = graph("ConvTranspose", *inputs, strides=strides, output_padding=strides - 1)
    wanted = graph("Slice", layer.vector(0), [1], [3])
    excess = graph("Sub", graph("Sub", graph("Shape", whole, start=2), strides - 1), wanted)
    start = graph("Div", graph("Max", excess, [0]), [2])
    layer.set_output(
        graph("Slice", whole, start, graph("Add", start, wanted), [2, 3]), CHANNELS_FIRST
    )


def _mediapipe_transpose_conv(layer: Layer) -> None:
    """Its options are the bytes of a C struct, in which 1 is SAME padding and 2 is VALID."""
    layer.require(len(layer.operator.custom_options) >= 12, "its options are cut short")
    padding, across, down = struct.unpack_from("<3i", layer.operator.custom_options)
    layer.require(padding in (1, 2) and min(across, down) > 0, "its options are out of range")
    kernel, strides = np.array(layer.sizes(1, 4)[1:3]), np.array([down, across])
    inputs = image(layer), _weights(layer, _LAST_AXIS_FIRST), _bias(layer, 2)
    excess = np.maximum(kernel - strides, 0) if padding == 1 else np.zeros(2, np.int64)
    _spread(layer, inputs, strides, excess)


def _spread(layer: Layer, inputs: Sequence[str | None], strides: Array, excess: Array) -> None:
    """A transposed convolution, less `excess` rows and columns. The odd one goes from the end."""
    cut = np.maximum(excess, 0)
    result = layer.graph(
        "ConvTranspose",
        *inputs,
        strides=strides.tolist(),
        pads=[*(cut // 2).tolist(), *(cut - cut // 2).tolist()],
        output_padding=(cut - excess).tolist(),
    )
    layer.set_output(result, CHANNELS_FIRST)


def _fully_connected(layer: Layer) -> None:
    """The input is taken as rows of the weights' length, whatever its shape."""
    if layer.options["weights_format"]:
        layer.refuse("its weights are shuffled")
    graph, (units, depth), rank = layer.graph, layer.sizes(1, 2), layer.rank()
    rows = source = layer.stored()
    if layer.tensors.shape(layer.input(0))[1:] != (depth,):
        rows = graph("Reshape", source, [-1, depth])
    real = layer.tensors.dequantised(layer.input(0), rows)
    result = graph("Gemm", real, _weights(layer, plain(2)), _bias(layer, 2), transB=1)
    if not layer.options["keep_num_dims"] or rank == 2:
        layer.set_output(result, plain(2))
        return
    shape = graph.vector(graph("Shape", source, end=-1), units)
    layer.set_stored_output(graph("Reshape", layer.finished(result), shape), plain(rank))


def _batch_matmul(layer: Layer) -> None:
    def factor(position: int, turned: bool) -> str:
        layer.require(layer.rank(position) >= 2, "its inputs must be matrices")
        *batch, rows, columns = layer.plain(position)
        return layer.real(position, (*batch, columns, rows) if turned else None)

    factors = factor(0, layer.options["adj_x"]), factor(1, layer.options["adj_y"])
    layer.set_output(layer.graph("MatMul", *factors), plain(max(layer.rank(0), layer.rank(1))))


TABLE: dict[str, Translator] = {
    "BATCH_MATMUL": _batch_matmul,
    "CONV_2D": _conv_2d,
    "CONV_3D": _conv_3d,
    "Convolution2DTransposeBias": _mediapipe_transpose_conv,
    "DEPTHWISE_CONV_2D": _depthwise_conv_2d,
    "FULLY_CONNECTED": _fully_connected,
    "TRANSPOSE_CONV": _transpose_conv,
}
