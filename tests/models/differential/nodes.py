"""Random nodes for the operators and the corners that `operator_cases` leaves out.

Each function gives inputs and options for `single`. `d.opset` is the version that is being tried.
"""

import numpy as np
from onnx import TensorProto, numpy_helper

from tests.support import operator_cases
from tests.support.operator_cases import F32, I8, I32, I64, U8, window

NODES = {op: [function] for op, function in operator_cases.CASES.items()}


def node(names):
    def register(function):
        for op in names.split():
            NODES.setdefault(op, []).append(function)
        return function

    return register


def words(d, shape, *choices):
    choices = choices or ("a", "The", "cat", "", "b c", " d  e ", "É", "a,b")
    return np.array([d.choice(choices) for _ in range(np.prod(shape, dtype=int))], object).reshape(
        shape
    )


@node("Identity Size NonZero Mish")
def plain(d, op):
    return [d.array(d.shape(d.randint(op == "NonZero", 3))).round()], {}


@node("Celu Elu HardSigmoid LeakyRelu Selu Swish ThresholdedRelu Shrink Gelu IsInf")
def tuned_activation(d, op):
    options = {key: d.pick(0.3, 1.5) for key in ("alpha", "beta", "gamma", "bias", "lambd")}
    options |= {"detect_negative": d.pick(0, 1), "detect_positive": d.pick(0, 1)}
    x = d.wild(d.shape()) if op == "IsInf" else d.array(d.shape()) * d.pick(1, 40)
    return [x], {**options, "approximate": d.pick("none", "tanh")}


@node("And Or Xor Not BitwiseAnd BitwiseOr BitwiseXor BitwiseNot")
def logic(d, op):
    shape, dtype = d.shape(), d.pick(I8, U8, I32, I64) if "Bit" in op else bool
    return [d.array(d.like(shape), dtype) for _ in range(2 - op.endswith("Not"))], {}


@node("BitShift")
def shift(d, op):
    shape, dtype = d.shape(), d.pick(U8, np.uint32, np.uint64)
    inputs = [d.array(shape, dtype, 0, 255), d.array(d.like(shape), dtype, 0, 7)]
    return inputs, {"direction": d.pick("LEFT", "RIGHT")}


@node("TopK")
def top_few(d, op):
    return [d.array([3, 5])], {"k": 2, "outputs": 2} if d.opset < 10 else {"k": [2], "outputs": 2}


@node("Sum Mean Min Max PRelu")
def several(d, op):
    shape, count = d.shape(), d.randint(0, 2) if op in ("Sum", "Mean", "Min", "Max") else 1
    others = [shape if d.opset < 8 else d.like(shape) for _ in range(count)]
    return [d.array(each) for each in (shape, *others)], {}


@node("Cast CastLike")
def cast(d, op):
    x = np.asarray(d.array(d.shape(d.randint(0, 2))) * 20)
    if op == "CastLike":
        return [np.abs(x), d.array([1], d.pick(I32, U8, bool, np.float16))], {}
    numbers = words(d, [5], "1", "-2.5", "1e3", "INF", "-inf", "NaN", "+INF", "0.1")
    return d.pick(
        ([numbers], {"to": d.pick(TensorProto.FLOAT, TensorProto.DOUBLE)}),
        ([words(d, [4], "1", "-7", "9007199254740993", "2.718")], {"to": TensorProto.INT64}),
        ([x.astype(I64)], {"to": TensorProto.STRING}),
        ([np.float32([0.5, -2.25, np.nan, np.inf, -np.inf, 3])], {"to": TensorProto.STRING}),
        ([x * 30], {"to": d.pick(16, 17, 18, 19, 20), "saturate": d.pick(0, 1)}),
    )


@node("BitCast")
def bit_cast(d, op):
    return [d.array(d.shape(d.randint(0, 2)), I32)], {"to": TensorProto.UINT32}


@node("Shape Flatten")
def view(d, op):
    shape = d.shape()
    axis = d.randint(-len(shape) * (d.opset >= 11), len(shape))
    return [d.array(shape)], {"axis": axis, "start": d.randint(-5, 5), "end": d.randint(-5, 5)}


@node("Squeeze Unsqueeze")
def squeeze(d, op):
    shape = d.shape()
    axes = d.axes(shape)
    named = [axis - len(shape) * d.pick(0, d.opset >= 11) for axis in axes]
    if op == "Squeeze":
        x = d.array([1 if axis in axes else dim for axis, dim in enumerate(shape)])
        return [x], d.pick({}, {"axes": named})
    return [d.array([dim for axis, dim in enumerate(shape) if axis not in axes])], {"axes": named}


@node("Reshape")
def reshape_to_nothing(d, op):
    return [d.array([0, 3, 4]), d.pick([3, 4, 0], [0, 12])], {"allowzero": d.pick(0, 1)}


@node("Split")
def split_evenly(d, op):
    count = d.randint(1, 3)
    x = d.array([2, 3 * count - d.pick(0, d.opset >= 18)])
    return [x], {"axis": d.pick(1, -1), "outputs": count, "num_outputs": count}


@node("Pad")
def pad_some_axes(d, op):
    inputs = [d.array([3, 4, 5]), d.ints(4, 0, 2), None, d.pick([0, 2], [-1, 1])]
    return inputs, {"mode": d.pick("constant", "edge", "reflect"), "opset": 18}


@node("CenterCropPad")
def crop(d, op):
    shape = d.shape(empty=False)
    axes = d.axes(shape)
    return [d.array(shape), d.ints(len(axes), 1, 8)], {"axes": axes}


@node("ConstantOfShape")
def filled(d, op):
    value = numpy_helper.from_array(d.array([1], d.pick(F32, I64, bool)))
    return [np.array(d.shape(d.randint(0, 3)), I64)], d.pick({}, {"value": value})


@node("EyeLike")
def eye(d, op):
    return [d.array(d.shape(2))], {"k": d.randint(-4, 4), **d.pick({}, {"dtype": 7})}


@node("Range")
def steps(d, op):
    dtype, ends = d.pick(F32, I32, I64), (*d.ints(2, -9, 9), d.pick(-2, 1, 3))
    return [np.array(value / (4 if dtype == F32 else 1), dtype) for value in ends], {}


@node(
    "ReduceSum ReduceProd ReduceMean ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceSumSquare "
    "ReduceLogSum ReduceLogSumExp"
)
def reduce_everything_or_nothing(d, op):
    x = d.array(d.shape(d.randint(0, 2)))
    options = {"keepdims": d.pick(0, 1), "noop_with_empty_axes": d.pick(0, 1)}
    return [np.asarray(np.abs(x) if op == "ReduceLogSum" else x)], options


@node("CumProd")
def running(d, op):
    return operator_cases.cumsum(d, op)


@node("Einsum")
def long_einsum(d, op):
    return [d.array([3, 3]) for _ in range(4)], {
        "equation": d.pick("ab,bc,cd,de", "ab, ab,b c,cc->")
    }


@node("Det")
def determinant(d, op):
    return [d.array(d.shape(d.randint(0, 2)) + [d.randint(1, 3)] * 2)], {}


@node("Compress")
def compress(d, op):
    shape = d.shape()
    axis = d.axis(shape) if d.opset >= 11 else d.randrange(len(shape))
    options, length = d.pick(({}, np.prod(shape)), ({"axis": axis}, shape[axis]))
    return [d.array(shape), d.array([d.randint(0, length)], bool)], options


@node("Unique")
def unique(d, op):
    shape = d.shape(d.randint(1, 3))
    options = {"sorted": d.pick(0, 1), "outputs": d.randint(1, 4)}
    return [d.array(shape, I8, 0, 2).astype(F32)], options | d.pick({}, {"axis": d.axis(shape)})


@node("NonMaxSuppression")
def suppression(d, op):
    images, kinds, boxes = d.shape(3)
    limits = [[d.randint(0, 5)], [d.pick(0.0, 0.3)], [0.1]][: d.randint(0, 3)]
    inputs = [np.abs(d.array([images, boxes, 4])), d.array([images, kinds, boxes]), *limits]
    return inputs, {"center_point_box": d.pick(0, 1)}


@node("Scatter ScatterElements")
def scatter(d, op):
    indices = np.array([d.sample(range(5), 2) for _ in range(3)]) - d.pick(0, 5 * (d.opset >= 11))
    return [d.array([3, 5]), indices, d.array([3, 2])], {"axis": d.pick(1, -1)}


@node("ScatterND")
def scatter_rows(d, op):
    indices = np.array(d.sample(range(-2, 2), d.randint(0, 3)), I64).reshape(-1, 1)
    options = {"reduction": d.pick("none", "mul", "max", "min")}
    return [d.array([4, 2]), indices, d.array([len(indices), 2])], options


@node("GatherND")
def gather_in_batches(d, op):
    indices = d.array([2, 3, d.pick(1, 2)], I64, -2, 1)
    return [d.array([2, 3, 4]), indices], {"batch_dims": 1}


@node("TensorScatter")
def cache_update(d, op):
    inputs = [d.array([2, 2, 5, 3]), d.array([2, 2, 2, 3]), d.pick(None, d.array([2], I64, 0, 3))]
    return inputs, {"mode": d.pick("linear", "circular")}


@node("ReverseSequence")
def reverse(d, op):
    shape, time = d.shape(d.pick(2, 3), empty=False), d.pick(0, 1)
    lengths = d.array([shape[1 - time]], I64, 0, shape[time])
    return [d.array(shape), lengths], {"time_axis": time, "batch_axis": 1 - time}


@node("Dropout")
def dropout(d, op):
    x, options = d.array(d.shape()), {"outputs": d.pick(1, 2)}
    if d.opset < 12:
        return [x], {**options, "ratio": 0.3, "opset": d.opset}
    return [x, *d.pick([], [0.3], [None, np.array(False)], [0.0, np.array(True)])], options


@node("BatchNormalization")
def batch_statistics(d, op):
    shape = d.shape(d.pick(2, 3, 4), empty=False)
    shape[0] += 2
    own = shape[1:] if d.opset < 9 else shape[1:2]
    inputs = [d.array(shape), *(np.abs(d.array(own)) + 0.1 for _ in range(4))]
    training = {"training_mode": 1, "outputs": 3, "momentum": 0.7} if d.opset >= 14 else {}
    return inputs, {"spatial": 0, **training}


@node("LpNormalization MeanVarianceNormalization RMSNormalization GroupNormalization")
def normalisation(d, op):
    x, axis = d.array([2, 4, 3, 5]), d.randint(-4, 3)
    channels = [2 if d.opset < 21 else 4]
    extra = {"RMS": [x.shape[axis:]], "Gro": [channels, channels]}.get(op[:3], [])
    options = {"axis": axis, "p": d.pick(1, 2), "num_groups": 2, "epsilon": 0.01}
    return [x, *map(d.array, extra)], options | d.pick({}, {"axes": [2, 3]})


@node("LayerNormalization")
def stashed(d, op):
    return [d.array([3, 4]), d.array([4]), d.array([4])], {"stash_type": d.pick(1, 16)}


@node("AveragePool")
def dilated_average(d, op):
    flags = {"ceil_mode": d.pick(0, 1), "count_include_pad": d.pick(0, 1)}
    options = window(d, 2)
    return [d.array([1, 2, 8, 9])], options | (flags if "pads" in options else {})


@node("GlobalLpPool")
def global_norm(d, op):
    return [d.array([2, 3, 4, 2])], {"p": d.pick(1, 3)}


@node("MaxUnpool")
def unpool(d, op):
    indices = np.array(d.sample(range(32), 8)).reshape(1, 2, 2, 2)
    return [d.array([1, 2, 2, 2]), indices], {"kernel_shape": [2, 2], "strides": [2, 2]}


@node("ConvTranspose")
def transposed_to_a_size(d, op):
    options = {"strides": [2, 2], "output_shape": d.ints(2, 7, 10)}
    return [d.array([1, 2, 4, 4]), d.array([2, 3, 3, 3])], options


@node("DeformConv")
def deformed(d, op):
    inputs = [d.array(shape) for shape in ([1, 2, 4, 4], [3, 2, 2, 2], [1, 8, 3, 3])]
    return [*inputs, d.pick(None, d.array([3])), d.pick(None, d.array([1, 4, 3, 3]))], {}


@node("Resize")
def resize_with_options(d, op):
    transform = d.pick("half_pixel", "half_pixel_symmetric", "tf_crop_and_resize", "asymmetric")
    options = {
        "mode": d.pick("linear", "cubic", "nearest"),
        "coordinate_transformation_mode": transform,
        "extrapolation_value": 7.0,
        "cubic_coeff_a": -0.5,
    }
    region, x = np.float32([0, 0, 0.11, -0.23, 1, 1, 0.83, 1.07]), d.array([1, 2, 7, 9])
    if d.opset >= 18 and "crop" not in transform and d.pick(True, False):
        options |= {"axes": [2, 3], "keep_aspect_ratio_policy": d.pick("stretch", "not_larger")}
        options["antialias"] = int(options["mode"] != "nearest")
        return [x, None, None, d.ints(2, 3, 12)], options
    return [x, region, np.float32([]), [1, 2, *d.ints(2, 2, 12)]], options


@node("Upsample Resize")
def blend_integers(d, op):
    x = d.array([1, 1, 3, 4], d.pick(I32, U8), 0, 15) * 16
    return [x, [1.0, 1.0, 2.0, 2.0]], {"mode": "linear", "opset": 10 if op == "Resize" else 9}


@node("RoiAlign")
def regions(d, op):
    count = d.pick(0, 1, 3)
    boxes = np.sort(d.array([count, 2, 2]) * 4 + 3, axis=1).reshape(count, 4)
    options = {
        "mode": d.pick("avg", "max"),
        "sampling_ratio": d.pick(0, 0, 2),
        "output_height": d.pick(1, 2),
        "output_width": 3,
        "spatial_scale": d.pick(1.0, 0.6),
        **d.pick({}, {"coordinate_transformation_mode": "output_half_pixel"}),
    }
    return [d.array([2, 2, 5, 6]), boxes, d.array([count], I64, 0, 1)], options


@node("AffineGrid")
def affine_grid(d, op):
    rank = d.pick(2, 3)
    inputs = [d.array([2, rank, rank + 1]), [2, 1, *d.ints(rank, 2, 4)]]
    return inputs, {"align_corners": d.pick(0, 1)}


@node("RNN GRU LSTM")
def activations(d, op):
    inputs, options = operator_cases.recurrent(d, op)
    count = {"RNN": 1, "GRU": 2, "LSTM": 3}[op] * len(inputs[1])
    names = [d.pick("Relu", "Tanh", "Sigmoid", "Softsign") for _ in range(count)]
    return inputs, {**options, "activations": names}


@node("QLinearMatMul")
def quantised_product(d, op):
    a, b = d.array([2, 3, 4], U8, 0, 127), d.array([4, 5], U8, 0, 127)
    zeros = [d.array([], U8) for _ in range(3)]
    return [a, 0.021, zeros[0], b, 0.033, zeros[1], 0.17, zeros[2]], {}


@node("QuantizeLinear DequantizeLinear")
def quantise_in_blocks(d, op):
    x = d.array([2, 5]) * 9 if op == "QuantizeLinear" else d.array([2, 5], I8)
    return [x, np.abs(d.array([2, 3])) + 0.1, d.array([2, 3], I8)], {"axis": 1, "block_size": 2}


@node("NegativeLogLikelihoodLoss")
def likelihood(d, op):
    return operator_cases.loss(d, op)


@node("BlackmanWindow HammingWindow HannWindow")
def taper(d, op):
    return [np.array(d.randint(2, 9))], {"periodic": d.pick(0, 1), "output_datatype": d.pick(1, 11)}


@node("MelWeightMatrix")
def mel(d, op):
    sizes = [np.array(size) for size in (d.pick(4, 8), d.pick(16, 400), 16000)]
    return [*sizes, d.pick(0.0, 120.0), d.pick(4000.0, 7600.0)], {}


@node("DFT")
def fourier(d, op):
    shape, inverse = [2, *d.ints(d.pick(1, 2), 2, 8)], d.pick(0, 1)
    onesided, axis = d.pick(0, 1), d.pick({}, {"axis": 1}, {"axis": -2})
    parts = 1 + inverse if onesided else d.pick(1, 2)
    options = {"inverse": inverse, "onesided": onesided, **axis}
    return [d.array([*shape, parts]), d.pick(None, d.randint(2, 9))], options


@node("Attention")
def attention(d, op):
    heads, old = d.pick(1, 2), d.pick(0, 0, 2)
    q, k, v = d.array([2, 2, 3, 4]), d.array([2, heads, 3, 4]), d.array([2, heads, 3, 4])
    mask = d.pick(None, d.array([3, 3 + old]), np.tri(3, 3 + old, old, dtype=bool))
    past = [d.array([2, heads, old, 4]) for _ in range(2 * bool(old))]
    options = {"is_causal": d.pick(0, 1), **d.pick({}, {"scale": 0.3}, {"softcap": 2.0})}
    return [q, k, v, mask, *past], {**options, "outputs": 1 + len(past)}


@node("RotaryEmbedding")
def rotary(d, op):
    inputs = [d.array([2, 2, 3, 4]), d.array([6, 2]), d.array([6, 2]), d.array([2, 3], I64, 0, 5)]
    return inputs, {"interleaved": d.pick(0, 1)}


@node("CausalConvWithState")
def causal_conv(d, op):
    optional = [d.pick(None, d.array(shape)) for shape in ([3], [2, 3, 2])]
    options = {"activation": d.pick("none", "silu"), "outputs": 2}
    return [d.array([2, 3, d.pick(1, 5)]), d.array([3, 1, 3]), *optional], options


@node("LinearAttention")
def linear_attention(d, op):
    rule, steps = d.pick("linear", "gated", "delta", "gated_delta"), d.pick(1, 3)
    decay = -np.abs(d.array([2, steps, 2])) if "gated" in rule else None
    beta = np.abs(d.array([2, steps, 2])) / 4 if "delta" in rule else None
    inputs = [*(d.array([2, steps, 8]) for _ in range(3)), d.pick(None, d.array([2, 2, 4, 4]))]
    options = {"update_rule": rule, "q_num_heads": 2, "kv_num_heads": 2, "outputs": 2}
    return [*inputs, decay, beta], options
