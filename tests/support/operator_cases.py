"""Seeded one-node models, in old and new opsets, with the corners that ONNX's own cases omit.

model, feeds = draw("Conv", seed=3)
"""

import numpy as np

from tests.support.dice import Dice
from tests.support.models import single

F32, I32, I64, U8, I8 = np.float32, np.int32, np.int64, np.uint8, np.int8
CASES = {}


def case(names):
    def register(function):
        CASES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def draw(op, seed):
    inputs, options = CASES[op](Dice(f"{op}{seed}"), op)
    return single(op, *inputs, **options)


@case(
    "Abs Neg Sqrt Exp Log Floor Ceil Round Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh "
    "Atanh Erf Sign Reciprocal IsNaN IsInf Relu LeakyRelu Sigmoid Softsign Softplus Elu Selu "
    "HardSwish HardSigmoid ThresholdedRelu Shrink"
)
def unary(d, op):
    return [d.wild(d.shape(d.randint(0, 3)))], {}


@case("Add Sub Mul Div Min Max Equal Less Greater LessOrEqual GreaterOrEqual")
def binary(d, op):
    shape, dtype = d.shape(), d.pick(F32, I32, I64)
    if dtype == F32:
        return [d.wild(d.like(shape)), d.wild(d.like(shape))], {}
    return [d.array(d.like(shape), dtype), np.asarray(d.array(d.like(shape), dtype) | 1)], {}


@case("Mod")
def mod(d, op):
    shape, dtype = d.shape(), d.pick(F32, I32, I64, U8)
    divisor = d.array(shape, dtype) if dtype == F32 else d.array(shape, dtype) | 1
    return [d.array(shape, dtype), divisor], {"fmod": d.pick(1, int(dtype == F32))}


@case("Pow")
def power(d, op):
    shape = d.shape()
    exponent = d.pick(2.0, 3.0, 0.5, d.wild(d.like(shape)), d.array(shape, I64, 0, 4))
    return [d.array(shape), exponent], {}


@case("Clip")
def clip(d, op):
    if d.pick(True, False):
        return [d.array(d.shape())], {"opset": 9, **d.pick({}, {"min": -0.5}, {"max": 0.2})}
    return [d.wild(d.shape()), d.pick(None, -0.5, 0.7), d.pick(None, 0.3)], {}


@case("Cast")
def cast(d, op):
    x = d.array(d.shape(), d.pick(F32, np.float16, I32, I64, U8, bool))
    return [x], {"to": d.pick(1, 3, 6, 7, 9, 10)}


@case("Where")
def where(d, op):
    shape = d.shape()
    return [d.array(d.like(shape), bool), d.wild(d.like(shape)), d.wild(d.like(shape))], {}


def window(d, rank, dilate=True):
    kernel = d.ints(rank, 1, 4)
    options = {"kernel_shape": kernel, "strides": d.ints(rank, 1, 3)}
    if d.random() < 0.3:
        # onnxruntime crops where SAME asks for less than no padding.
        strides = list(map(min, options["strides"], kernel))
        automatic = d.pick("SAME_UPPER", "SAME_LOWER", "VALID")
        return {**options, "strides": strides, "auto_pad": automatic}
    options["pads"] = [d.randrange(taps) for taps in kernel * 2]
    return {**options, "dilations": d.ints(rank, 1, 2)} if dilate else options


@case("Conv ConvTranspose")
def conv(d, op):
    rank, (group, depth, filters) = d.pick(1, 2, 2, 3), d.ints(3, 1, 3)
    options = {**window(d, rank), "group": group, "opset": d.pick(8, 11, 22)}
    x = d.array([d.pick(1, 2), group * depth, *d.ints(rank, 7, 9)])
    channels = (group * filters, depth) if op == "Conv" else (group * depth, filters)
    if op == "ConvTranspose" and "pads" in options:
        options["output_padding"] = [d.randrange(stride) for stride in options["strides"]]
    weights = d.array([*channels, *options["kernel_shape"]])
    return [x, d.pick(weights, weights.tolist()), d.pick(None, d.array([group * filters]))], options


@case("MaxPool AveragePool LpPool")
def pool(d, op):
    rank = d.pick(1, 2, 2, 3)
    options = {**window(d, rank, op != "AveragePool"), "opset": 19}
    if "pads" in options:
        options["ceil_mode"] = d.pick(0, 1)
    if op == "MaxPool":
        options |= {"outputs": d.pick(1, 2), "storage_order": d.pick(0, 1)}
    else:
        options["p" if op == "LpPool" else "count_include_pad"] = d.pick(1, 2 * (op == "LpPool"))
    return [d.array([d.pick(1, 2), d.pick(1, 3), *d.ints(rank, 7, 9)])], options


@case("GlobalAveragePool GlobalMaxPool GlobalLpPool")
def global_pool(d, op):
    return [d.array(d.shape(d.pick(3, 4, 5), empty=False))], {}


@case("MatMul")
def matmul(d, op):
    batch, (rows, depth, columns), dtype = d.shape(2, False), d.shape(3), d.pick(F32, F32, I32)
    a, b = [*d.like(batch), rows, depth], [*d.like(batch), depth, columns]
    vector = [[depth]] * (rows * depth * columns > 0)
    return [d.array(d.pick(a, a, *vector), dtype), d.array(d.pick(b, b, *vector), dtype)], {}


@case("Gemm")
def gemm(d, op):
    (rows, depth, columns), (left, right) = d.shape(3, False), d.ints(2, 0, 1)
    a, b = [rows, depth][:: 1 - 2 * left], [depth, columns][:: 1 - 2 * right]
    options = {"transA": left, "transB": right, "alpha": d.pick(1.0, 0.3), "beta": d.pick(1.0, 2.0)}
    return [d.array(a), d.array(b), d.array(d.like([rows, columns]))], {**options, "opset": 7}


@case("Einsum")
def einsum(d, op):
    equation = d.pick(
        "ij,jk", "bij,bkj->bik", "ii->i", "ji", "...ij,j->...i", "ij,jk,kl->li", "i,i"
    )
    dims = dict(zip("bijkl.", d.shape(6, False), strict=True))
    words = equation.replace("...", ".").partition("->")[0].split(",")
    return [d.array([dims[label] for label in word]) for word in words], {"equation": equation}


@case(
    "ReduceSum ReduceProd ReduceMean ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceSumSquare "
    "ReduceLogSum ReduceLogSumExp"
)
def reduction(d, op):
    shape, options = d.shape(), {"keepdims": d.pick(0, 1)}
    x = np.abs(d.array(shape)) + 1
    if d.pick(True, False):
        return [x], {**options, "opset": 11, **d.pick({}, {"axes": d.axes(shape)})}
    return [x, d.axes(shape)], {**options, "opset": 18}


@case("ArgMax ArgMin")
def arg(d, op):
    shape = d.shape(empty=False)
    options = {"axis": d.axis(shape), "keepdims": d.pick(0, 1), "select_last_index": d.pick(0, 1)}
    return [d.array(shape, I32, 0, 3).astype(d.pick(I32, F32))], options


@case("TopK")
def top_k(d, op):
    shape = d.shape(d.pick(1, 2), empty=False)
    axis = d.axis(shape)
    shape[axis] = d.pick(1, 2, 7, 8, 37, 300)
    x = d.array(shape, I32).astype(d.pick(I32, F32))
    count = d.randint(0, min(shape[axis], d.pick(2, 9, 37)))
    return [x, [count]], {"axis": axis, "largest": d.pick(0, 1), "outputs": 2}


@case("CumSum")
def cumsum(d, op):
    shape, options = d.shape(), {"exclusive": d.pick(0, 1), "reverse": d.pick(0, 1)}
    return [d.array(shape, d.pick(F32, I64)), d.axis(shape)], options


@case("Softmax LogSoftmax Hardmax")
def softmax(d, op):
    shape = d.shape()
    return [d.array(shape) * d.pick(1, 50)], {"axis": d.axis(shape), "opset": d.pick(11, 13)}


@case("BatchNormalization InstanceNormalization")
def by_channel(d, op):
    shape = d.shape(d.pick(3, 4), empty=False)
    count = 4 if op == "BatchNormalization" else 2
    parameters = [np.abs(d.array(shape[1:2])) + 0.1 for _ in range(count)]
    return [d.array(shape), *parameters], {"epsilon": 0.01, "opset": d.pick(7, 9, 15)}


@case("LayerNormalization")
def layer_normalisation(d, op):
    shape = d.shape(empty=False)
    axis = d.axis(shape)
    inputs = [d.array(shape), d.array(shape[axis:]), d.pick(None, d.array(shape[axis:]))]
    return inputs, {"axis": axis, "epsilon": 0.01, "outputs": d.pick(1, 3)}


@case("LRN")
def lrn(d, op):
    return [d.array(d.shape(4, empty=False))], {
        "size": d.pick(1, 3, 5),
        "alpha": 0.3,
        "beta": d.pick(0.75, 0.6),
    }


@case("Transpose")
def transpose(d, op):
    shape = d.shape()
    return [d.array(shape)], d.pick({}, {"perm": d.sample(range(len(shape)), len(shape))})


@case("Reshape")
def reshape(d, op):
    shape = d.shape(3, empty=False)
    return [d.array(shape), d.pick([-1], [0, -1], shape[::-1], [1, -1, 1, shape[0]])], {}


@case("Concat")
def concat(d, op):
    before, after = d.shape(d.pick(0, 1)), d.shape(d.pick(0, 2))
    return [d.array([*before, dim, *after]) for dim in d.shape()], {"axis": len(before)}


@case("Split")
def split(d, op):
    parts = d.shape(3)
    x, options = d.array([2, sum(parts), 3]), {"axis": 1, "outputs": 3}
    return d.pick(([x, parts], options), ([x], {**options, "split": parts, "opset": 11}))


@case("Slice")
def slice_(d, op):
    shape = d.shape()
    axes = d.axes(shape)
    starts, ends = ([d.pick(*range(-6, 7), 2**62, -(2**63)) for _ in axes] for _ in range(2))
    if d.random() < 0.2:
        return [d.array(shape)], {"starts": starts, "ends": ends, "axes": axes, "opset": 9}
    return [d.array(shape), starts, ends, axes, [d.pick(1, 1, -1, 2, -3) for _ in axes]], {}


@case("Expand Tile")
def repeat(d, op):
    shape = d.shape(empty=False)
    if op == "Tile":
        return [d.array(shape), d.ints(len(shape), 0, 3)], {}
    return [d.array(d.like(shape)), [d.pick(dim, dim, 1) for dim in shape]], {}


@case("Pad")
def pad(d, op):
    rank, mode = d.randint(1, 3), d.pick("constant", "reflect", "edge", "wrap")
    x, pads = d.array(d.ints(rank, 5, 7)), d.ints(2 * rank, -1, 2)
    if mode != "wrap" and d.random() < 0.3:
        return [x], {"pads": pads, "mode": mode, "value": 1.5, "opset": 10}
    return [x, pads, d.pick(None, 1.5)], {"mode": mode, "opset": 19}


@case("Gather")
def gather(d, op):
    shape = d.shape(empty=False)
    axis = d.axis(shape)
    indices = d.array(d.shape(d.randint(0, 2)), d.pick(I32, I64), -shape[axis], shape[axis] - 1)
    return [d.array(shape), indices], {"axis": axis}


@case("GatherElements ScatterElements")
def by_element(d, op):
    shape = d.shape(empty=False)
    axis = d.axis(shape)
    indices = d.array([d.randint(1, dim) for dim in shape], I64, -shape[axis], shape[axis] - 1)
    if op == "GatherElements":
        return [d.array(shape), indices], {"axis": axis}
    options = {"axis": axis, "reduction": d.pick("add", "mul", "max", "min"), "opset": 18}
    return [d.array(shape), indices, d.array(indices.shape)], options


@case("GatherND ScatterND")
def by_row(d, op):
    shape, rows, depth = d.ints(3, 3, 5), d.shape(d.randint(0, 2)), d.randint(1, 3)
    inputs = [d.array(shape), d.array([*rows, depth], I64, -3, 2)]
    if op == "GatherND":
        return inputs, {}
    return [*inputs, d.array(rows + shape[depth:])], {"reduction": "add"}


@case("Upsample")
def upsample(d, op):
    scales = [1.0, 1.0, d.pick(1.0, 2.0, 1.5), d.pick(2.0, 3.0, 1.7)]
    x, mode = d.array(d.shape(4, empty=False)), d.pick("nearest", "linear")
    if d.pick(True, False):
        return [x], {"scales": scales, "mode": mode, "opset": 7}
    return [x, scales], {"mode": mode, "opset": 9}


@case("Resize")
def resize(d, op):
    x, mode = d.array([1, 2, *d.ints(2, 4, 9)]), d.pick("nearest", "nearest", "linear", "cubic")
    scales = [1.0, 1.0, d.pick(0.5, 0.6, 2.0, 1.5), d.pick(1.0, 0.75, 3.0, 1.7)]
    if mode != "cubic" and d.random() < 0.2:
        return [x, scales], {"mode": mode, "opset": 10}
    transforms = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    options = {
        "mode": mode,
        "coordinate_transformation_mode": d.choice(transforms),
        "nearest_mode": d.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
        "exclude_outside": d.pick(0, int(mode == "cubic")),
    }
    return [x, None, *d.pick([scales], [None, [1, 2, *d.ints(2, 2, 14)]])], options


@case("GridSample")
def grid_sample(d, op):
    options = {
        "mode": d.pick("linear", "nearest", "cubic"),
        "padding_mode": d.pick("zeros", "border", "reflection"),
        "align_corners": d.pick(0, 1),
    }
    return [d.array([2, 2, *d.ints(2, 2, 6)]), d.array([2, 3, 4, 2])], {**options, "opset": 20}


@case("RNN GRU LSTM")
def recurrent(d, op):
    (steps, batch, depth, hidden), gates = d.ints(4, 1, 4), {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    direction = d.pick("forward", "reverse", "bidirectional")
    ways, width = 1 + (direction == "bidirectional"), gates * hidden
    required = [[steps, batch, depth], [ways, width, depth], [ways, width, hidden]]
    optional = [d.array([ways, 2 * width]), d.array([batch], I32, 1, steps)]
    optional += [d.array([ways, batch, hidden]) for _ in range(1 + (op == "LSTM"))]
    options = {"hidden_size": hidden, "direction": direction, **d.pick({}, {"clip": 0.7})}
    if op == "LSTM":
        optional.append(d.array([ways, 3 * hidden]))
        options["input_forget"] = d.pick(0, 1)
    if op == "GRU":
        options["linear_before_reset"] = d.pick(0, 1)
    inputs = [*map(d.array, required), *(d.pick(None, array) for array in optional)]
    return inputs, {**options, "outputs": 2 + (op == "LSTM")}


@case("QuantizeLinear DequantizeLinear")
def quantise(d, op):
    shape, dtype = d.shape(empty=False), d.pick(U8, I8)
    axis = d.axis(shape)
    own = d.pick([], [shape[axis]])
    x = d.array(shape) * 9 if op == "QuantizeLinear" else d.array(shape, dtype, -128, 127)
    scale = np.asarray(np.abs(d.array(own)) + 0.05, F32)
    return [x, scale, d.array(own, dtype)], {"axis": axis}


@case("DynamicQuantizeLinear")
def dynamic_quantise(d, op):
    return [d.array(d.shape(empty=False)) * d.pick(0, 1, 1, 9) + d.pick(0, 0, 5)], {"outputs": 3}


@case("MatMulInteger")
def matmul_integer(d, op):
    (rows, depth, columns), dtype = d.shape(3, empty=False), d.pick(U8, I8)
    a, b = d.array([2, rows, depth], U8, 0, 127), d.array([depth, columns], dtype, -128, 127)
    return [a, b, d.array([], U8), d.array(d.pick([], [columns]), dtype)], {}


@case("ConvInteger QLinearConv")
def conv_integer(d, op):
    (group, depth, filters), options = d.ints(3, 1, 2), window(d, 2)
    x = d.array([1, group * depth, 7, 8], U8, 0, 127)
    weights = d.array([group * filters, depth, *options["kernel_shape"]], U8, 0, 127)
    options["group"], zeros = group, [d.array([], U8) for _ in range(3)]
    if op == "ConvInteger":
        return [x, weights, *zeros[:2]], options
    scales = np.abs(d.array(d.pick([1], [group * filters]))) / 9
    bias = d.array([group * filters], I32, -99, 99)
    return [x, 0.02, zeros[0], weights, scales, zeros[1], 0.7, zeros[2], bias], options


@case("STFT")
def stft(d, op):
    length = d.pick(4, 7, 16)
    return [d.array([2, 30, 1]), d.randint(1, 5), d.pick(None, d.array([length])), length], {}


@case("RoiAlign")
def roi_align(d, op):
    boxes = np.sort(d.array([3, 2, 2]) * 4 + 3, axis=1).reshape(3, 4)
    options = {"sampling_ratio": d.pick(1, 2), "output_height": 2, "output_width": 3}
    inputs = [d.array([2, 2, 5, 6]), boxes, d.array([3], I64, 0, 1)]
    return inputs, {**options, "spatial_scale": 0.8, "opset": d.pick(10, 16)}


@case("Col2Im")
def column_to_image(d, op):
    (height, width), stride = d.ints(2, 3, 6), d.pick(1, 2)
    blocks = (height // stride + 1) * ((width - 3) // stride + 1)
    options = {"strides": [stride] * 2, "pads": [2, 0, 1, 0], "opset": 18}
    return [d.array([2, 18, blocks]), [height, width], [3, 3]], options


@case("SoftmaxCrossEntropyLoss")
def loss(d, op):
    rest = d.ints(d.pick(0, 2), 1, 3)
    labels = d.array([4, *rest], I64, -1, 2)
    labels.flat[0] = 0
    options = {"ignore_index": -1, "reduction": d.pick("none", "sum", "mean")}
    return [d.array([4, 3, *rest]), labels, *d.pick([], [np.abs(d.array([3]))])], options


@case("DepthToSpace SpaceToDepth")
def blocks(d, op):
    options = {"mode": d.pick("DCR", "CRD")} if op == "DepthToSpace" else {}
    return [d.array([d.pick(1, 2), 36, 6, 12])], {**options, "blocksize": d.pick(1, 2, 3)}


@case("OneHot")
def one_hot(d, op):
    shape = d.shape(empty=False)
    return [d.array(shape, I64, -6, 6), d.randint(1, 5), d.array([2])], {"axis": d.axis(shape)}


@case("Trilu")
def trilu(d, op):
    return [d.array(d.shape(d.pick(2, 3))), d.randint(-3, 3)], {"upper": d.pick(0, 1)}
