"""Small files for each operator. A seed chooses the options, the sizes and the element type."""

import struct
from dataclasses import dataclass

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from tests.tflite_format.files import File

FLOAT, BYTES = ("float32",), ("float32", "int8", "uint8")
SIGNED = ("float32", "int8")
NUMBERS = ("float32", "int32")
SCALES = {"int8": (0.03, -7), "uint8": (0.03, 120), "int16": (1e-4, 0)}


class Draw(File):
    """A file in one element type, with dice."""

    def __init__(self, seed, dtype, name):
        super().__init__(seed)
        self.dtype, self.name, self.quantised = np.dtype(dtype), name, dtype in SCALES
        self.share, self.steps, self.kernels = 1e-5, int(self.quantised), "optimised"

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def number(self, low, high):
        return int(self.random.integers(low, high, endpoint=True))

    def flag(self):
        return self.pick(False, True)

    def scaled(self, factor=1):
        scale, zero = SCALES.get(self.dtype.name, (None, 0))
        return {"scale": scale and scale * factor, "zero": zero}

    def data(self, *shape, factor=1):
        return self.input(*shape, dtype=self.dtype, **self.scaled(factor))

    def positive(self, *shape):
        return self.feed(np.abs(self.values(shape, self.dtype)) + self.dtype.type(1))

    def image(self, *shape):
        """An input that is held with its channels first, as after a convolution, or else plain."""
        x = self.data(*shape or (2, 4, 6, 3))
        if self.dtype.kind == "b" or self.dtype == np.int32 or self.number(0, 3) == 0:
            return x
        return self.pool("MAX_POOL_2D", x, (1, 1), (1, 1), out=self.result(shape=shape))

    def pool(self, name, x, size, stride, **more):
        window = {"filter_height": size[0], "filter_width": size[1]}
        steps = {"stride_h": stride[0], "stride_w": stride[1]}
        return self.op(name, x, kind="Pool2D", **window, **steps, **more)

    def result(self, factor=1, shape=()):
        return self.tensor(shape, self.dtype, **self.scaled(factor))

    def fixed(self, scale, signed_zero):
        """The result of an operator whose scale the specification fixes."""
        zero = signed_zero + 128 * (self.dtype == np.uint8)
        return self.tensor((), self.dtype, scale if self.quantised else None, zero)

    def activation(self):
        return {"fused_activation_function": self.number(0, 3)}

    def window(self):
        steps = {"stride_h": self.number(1, 3), "stride_w": self.number(1, 2)}
        return {"padding": self.number(0, 1), **steps}

    def dilations(self):
        return {f"dilation_{axis}_factor": self.number(1, 2) for axis in "hw"}

    def filters(self, *shape, axis=0):
        """Weights, by tensor or by channel, and their bias."""
        if not self.quantised:
            return self.weight(*shape), self.weight(shape[axis])
        if self.dtype == np.uint8:
            weights = self.weight(*shape, dtype=np.uint8, scale=0.004, zero=131)
        else:
            scale = self.random.uniform(0.002, 0.006, self.pick(1, shape[axis]))
            values = np.maximum(self.values(shape, np.int8), -127)
            weights = self.constant(values, scale=scale, axis=axis)
        bias = self.values(shape[axis], np.int64 if self.dtype == np.int16 else np.int32) * 300
        return weights, self.constant(bias, scale=weights.scale * self.scaled()["scale"])

    def integers(self, values):
        """Sizes or indices, as a constant or as an input."""
        return self.pick(self.constant, self.constant, self.feed)(np.array(values, np.int32))


@dataclass(frozen=True)
class Case:
    operator: str
    make: object
    dtypes: tuple


CASES = {}


def case(operators, dtypes=FLOAT):
    def register(make):
        for operator in operators.split():
            key = operator if operator not in CASES else f"{operator}-{make.__name__}"
            CASES[key] = Case(operator, make, dtypes)
        return make

    return register


def build(key, seed):
    chosen = CASES[key]
    file = Draw(seed, chosen.dtypes[seed % len(chosen.dtypes)], chosen.operator)
    made = chosen.make(file)
    return file.give(*made) if isinstance(made, list) else file.give(made)


@case("CEIL COS ELU EXP FLOOR NEG ROUND SIGN SIN SQUARE ZEROS_LIKE")
@case("ABS HARD_SWISH RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1", SIGNED)
def unary(f):
    return f.op(f.name, f.image(), out=f.result(0.7))


@case("LOG RSQRT SQRT")
def of_positives(f):
    return f.op(f.name, f.positive(3, 5))


@case("LOGISTIC TANH", BYTES)
def squashing(f):
    out = f.fixed(1 / 256, -128) if f.name == "LOGISTIC" else f.fixed(1 / 128, 0)
    return f.op(f.name, f.image(), out=out)


@case("GELU", SIGNED)
def gelu(f):
    return f.op(f.name, f.image(), kind="Gelu", approximate=f.flag())


@case("LEAKY_RELU", BYTES)
def leaky_relu(f):
    return f.op(f.name, f.image(), kind="LeakyRelu", alpha=f.pick(0.1, 0.3, 1.5))


def operands(f):
    shape = f.pick((), (3,), (6, 1), (4, 1, 3), (2, 1, 1, 3), (2, 4, 6, 3), (2, 1, 4, 6, 3))
    other = f.data(*shape) if f.flag() else f.weight(*shape, dtype=f.dtype, **f.scaled())
    return [f.image(), other][:: f.pick(1, -1)]


@case("ADD MUL SUB", (*BYTES, "int32"))
def arithmetic(f):
    return f.op(f.name, *operands(f), out=f.result(2), kind=f.name.title(), **f.activation())


@case("MAXIMUM MINIMUM", (*BYTES, "int32"))
@case("SQUARED_DIFFERENCE")
def binary(f):
    return f.op(f.name, *operands(f))


@case("DIV FLOOR_DIV FLOOR_MOD", NUMBERS)
def division(f):
    divisors = f.random.choice([-7, -2, 3, 5], (6, 1)).astype(f.dtype)
    options = {"kind": "Div", **f.activation()} if f.name == "DIV" else {}
    return f.op(f.name, f.image(), f.feed(divisors), **options)


@case("ATAN2")
def atan2(f):
    y, x = (f.random.choice([-2.5, -1, 0, 0.3, 4], (6, 8)).astype(np.float32) for _ in range(2))
    return f.op(f.name, f.feed(y), f.feed(x))


@case("FAKE_QUANT")
def fake_quant(f):
    options = {"min": f.pick(-1.3, 0.0, 0.4), "max": 1.7, "num_bits": f.pick(3, 8)}
    return f.op(f.name, f.image(), kind="FakeQuant", **options)


@case("POW")
def power(f):
    return f.op(f.name, f.positive(3, 4), f.weight(*f.pick((), (4,))))


@case("PRELU", BYTES)
def prelu(f):
    shape = f.pick((3,), (1, 1, 3), (4, 6, 3))
    return f.op(f.name, f.image(), f.weight(*shape, dtype=f.dtype, **f.scaled(0.2)))


@case("ADD_N", NUMBERS)
def add_n(f):
    return f.op(f.name, *(f.image() for _ in range(f.number(2, 4))))


@case("EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL", ("int32", "float32", "int8"))
def comparison(f):
    f.steps = 0
    return f.op(f.name, f.image(), f.data(6, 3), out=f.tensor((), bool))


@case("LOGICAL_AND LOGICAL_NOT LOGICAL_OR", ("bool",))
def logic(f):
    return f.op(f.name, *[f.data(3, 4), f.data(4)][: 1 if f.name == "LOGICAL_NOT" else 2])


@case("SELECT SELECT_V2", SIGNED)
def select(f):
    shape = f.pick((2, 4, 6, 3), (2,) if f.name == "SELECT" else (6, 1), ())
    return f.op(f.name, f.input(*shape, dtype=bool), f.image(), f.image(), out=f.result())


@case("CAST", NUMBERS)
def cast(f):
    return f.op(f.name, f.image(), out=f.tensor((), f.pick("int64", "int32", "float32", "bool")))


@case("QUANTIZE", BYTES)
def quantize(f):
    dtype = f.pick("int8", "uint8")
    return f.op(f.name, f.image(), out=f.tensor((), dtype, 0.021, 3 if dtype == "int8" else 99))


@case("DEQUANTIZE", ("int8", "uint8", "int16", "float16"))
def dequantize(f):
    return f.op(f.name, f.data(2, 5), out=f.tensor())


@case("DEQUANTIZE")
def narrow_weights(f):
    by_channel = {"dtype": np.int8, "scale": [0.01, 0.02, 0.03, 0.04]}
    weights = f.weight(4, 3, 3, 3, **f.pick({"dtype": np.float16}, by_channel))
    inputs = (f.op(f.name, w, out=f.tensor()) for w in (weights, f.weight(4, dtype=np.float16)))
    return f.op("CONV_2D", f.data(1, 5, 5, 3), *inputs, kind="Conv2D", **f.window())


@case("DENSIFY")
def densify(f):
    """Rows of blocks, compressed as the converter does it."""
    rows, columns = f.pick((1, 1), (1, 4), (2, 2))
    blocks = f.values((6 // rows, 8 // columns, rows, columns))
    kept = f.random.random(blocks.shape[:2]) < 0.4
    kept[0, 0] = True
    sparse = f.constant(blocks[kept])
    levels = [schema.DimensionMetadataT() for _ in range(2 if columns == 1 else 4)]
    for level, size in zip(levels, blocks.shape, strict=False):
        level.denseSize = size
    kind = f.pick("Int32Vector", "Uint16Vector", "Uint8Vector")
    segments, indices = (getattr(schema, f"{kind}T")() for _ in range(2))
    segments.values = [0, *np.cumsum(kept.sum(1)).tolist()]
    indices.values = np.nonzero(kept)[1].tolist()
    compressed = levels[1]
    compressed.format, compressed.arraySegments, compressed.arrayIndices = 1, segments, indices
    compressed.arraySegmentsType = getattr(schema.SparseIndexVector, kind)
    compressed.arrayIndicesType = compressed.arraySegmentsType
    layout = f.entry(sparse).sparsity = schema.SparsityParametersT()
    layout.traversalOrder, layout.dimMetadata = list(range(len(levels))), levels
    layout.blockMap = [0, 1][: len(levels) - 2]
    f.entry(sparse).shape = [6, 8]
    return f.op("ADD", f.data(6, 8), f.op(f.name, sparse, out=f.tensor((6, 8))))


@case("CONV_2D", (*BYTES, "int16"))
def conv_2d(f):
    groups = f.pick(1, 1, 2)
    weights, bias = f.filters(6, f.number(1, 3), f.number(1, 3), 4 // groups)
    options = f.window() | f.dilations() | f.activation()
    x = f.image(2, 7, 8, 4)
    return f.op(f.name, x, weights, bias, out=f.result(2), kind="Conv2D", **options)


@case("DEPTHWISE_CONV_2D", BYTES)
def depthwise_conv_2d(f):
    multiplier = f.number(1, 3)
    weights, bias = f.filters(1, f.number(1, 3), f.number(1, 3), 4 * multiplier, axis=3)
    options = f.window() | f.dilations() | f.activation() | {"depth_multiplier": multiplier}
    x = f.image(2, 7, 8, 4)
    return f.op(f.name, x, weights, bias, out=f.result(), kind="DepthwiseConv2D", **options)


@case("DEPTHWISE_CONV_2D")
def of_one_pixel(f):
    options = {"stride_h": 1, "stride_w": f.pick(1, 1, 2), "depth_multiplier": 1, **f.activation()}
    return f.op(
        f.name, f.image(), *f.filters(1, 1, 1, 3, axis=3), kind="DepthwiseConv2D", **options
    )


@case("CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED")
def dynamic_range(f):
    """LiteRT rounds the activations to 8 bits as it goes, which these whole numbers survive."""
    values = np.maximum(f.values((1, 5, 5, 4), np.int8), -127).astype(np.float32)
    values.flat[:2] = -127, 127
    kind, shape, axis = {
        "CONV_2D": ("Conv2D", (3, 2, 2, 4), 0),
        "DEPTHWISE_CONV_2D": ("DepthwiseConv2D", (1, 2, 2, 4), 3),
        "FULLY_CONNECTED": ("FullyConnected", (3, 100), 0),
    }[f.name]
    if f.name != "FULLY_CONNECTED":
        values.flat[1] = 128
    scale = f.random.uniform(0.01, 0.02, shape[axis])
    weights = f.constant(np.maximum(f.values(shape, np.int8), -127), scale=scale, axis=axis)
    options = {} if f.name == "FULLY_CONNECTED" else f.window()
    return f.op(f.name, f.feed(values), weights, f.weight(shape[axis]), kind=kind, **options)


@case("FULLY_CONNECTED", ("int8",))
def four_bits(f):
    weights = f.constant(f.values((4, 8), np.int8), scale=0.05)
    f.entry(weights).type, f.entry(weights).shape = schema.TensorType.INT4, [4, 16]
    return f.op(f.name, f.data(2, 16), weights, None, out=f.result(2), kind="FullyConnected")


@case("CONV_3D")
def conv_3d(f):
    options = f.window() | f.activation() | {"stride_d": f.number(1, 2)}
    options |= f.dilations() | {"dilation_d_factor": f.number(1, 2)}
    weights, bias = f.filters(2, 3, 2, 3, 4, axis=4)
    return f.op(f.name, f.data(1, 4, 6, 5, 3), weights, bias, kind="Conv3D", **options)


@case("TRANSPOSE_CONV", BYTES)
def transpose_conv(f):
    kernel, window = np.array([f.number(1, 4), f.number(2, 3)]), f.window()
    strides, size = np.array([window["stride_h"], window["stride_w"]]), np.array([4, 3])
    least = (size - 1) * strides + (kernel if window["padding"] else 1)
    shape = f.integers([2, *(least + f.random.integers(strides)), 5])
    weights, bias = f.filters(5, *kernel, 4)
    inputs = shape, weights, f.image(2, 4, 3, 4), *[bias][: f.number(0, 1)]
    return f.op(f.name, *inputs, out=f.result(2), kind="TransposeConv", **window, **f.activation())


@case("Convolution2DTransposeBias")
def mediapipe_transpose_conv(f):
    """Only XNNPACK has it, and that must be told each shape."""
    f.kernels, same, strides = "xnnpack", f.flag(), np.array([f.number(1, 2), f.number(1, 2)])
    kernel = np.array([f.number(2, 4), f.number(2, 3)])
    size = np.array([4, 3]) * strides + (0 if same else kernel - strides)
    options = struct.pack("<3i", 1 if same else 2, *strides[::-1])
    out = f.tensor((1, *size.tolist(), 5))
    return f.op(f.name, f.data(1, 4, 3, 4), *f.filters(5, *kernel, 4), out=out, custom=options)


@case("FULLY_CONNECTED", BYTES)
def fully_connected(f):
    keep = f.flag()
    x = f.pick(lambda: f.data(3, 6), lambda: f.data(2, 3, 6), lambda: f.image(2, 2, 3, 6))()
    weights, bias = f.filters(5, 6 if keep else f.pick(6, 18))
    options = {"keep_num_dims": keep, **f.activation()}
    bias = f.pick(bias, bias, None)
    return f.op(f.name, x, weights, bias, out=f.result(2), kind="FullyConnected", **options)


@case("BATCH_MATMUL", SIGNED)
def batch_matmul(f):
    adj_x, adj_y = f.flag(), f.flag()
    a = f.data(2, 3, *(4, 5)[:: -1 if adj_x else 1])
    b = f.data(*f.pick((), (3,), (2, 1)), *(5, 6)[:: -1 if adj_y else 1])
    return f.op(f.name, a, b, out=f.result(8), kind="BatchMatMul", adj_x=adj_x, adj_y=adj_y)


@case("AVERAGE_POOL_2D MAX_POOL_2D", BYTES)
@case("L2_POOL_2D")
def pooling(f):
    size = f.pick((2, 2), (3, 2), (1, 3), (5, 6))
    stride = f.pick((1, 1), (2, 2), (2, 1), size)
    x = f.image(2, 5, 6, 3)
    return f.pool(f.name, x, size, stride, padding=f.number(0, 1), **f.activation())


@case("LOCAL_RESPONSE_NORMALIZATION")
def local_response(f):
    options = {"radius": f.number(1, 3), "bias": 2.0, "alpha": 0.3, "beta": f.pick(0.5, 0.75)}
    return f.op(f.name, f.image(1, 2, 3, 7), kind="LocalResponseNormalization", **options)


@case("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", BYTES)
def resize(f):
    options = f.pick({}, {"align_corners": True}, {"half_pixel_centers": True})
    size = f.integers(f.pick((8, 12), (7, 5), (2, 3), (1, 9)))
    return f.op(f.name, f.image(), size, kind=f.name.title().replace("_", ""), **options)


@case("DEPTH_TO_SPACE SPACE_TO_DEPTH", BYTES)
def depth_and_space(f):
    size, kind = f.number(2, 3), f.name.title().replace("_", "")
    return f.op(f.name, f.image(2, size, 2 * size, 2 * size * size), kind=kind, block_size=size)


@case("SPACE_TO_BATCH_ND", BYTES)
def space_to_batch(f):
    if f.number(0, 2) == 0:
        return f.op(f.name, f.data(2, 5, 3), [3], [[1, 3]])
    blocks, edges = f.pick(([2, 2], [[0, 0], [0, 0]]), ([3, 2], [[2, 0], [1, 3]]))
    return f.op(f.name, f.image(), blocks, f.integers(edges))


@case("BATCH_TO_SPACE_ND", BYTES)
def batch_to_space(f):
    if f.number(0, 2) == 0:
        return f.op(f.name, f.data(6, 5, 3), [3], [[1, 3]])
    blocks, edges = f.pick(([2, 2], [[0, 0], [0, 0]]), ([3, 2], [[2, 0], [1, 3]]))
    return f.op(f.name, f.image(12, 2, 3, 2), blocks, f.integers(edges))


@case("MEAN REDUCE_MAX REDUCE_MIN SUM", BYTES)
@case("REDUCE_PROD", FLOAT)
@case("REDUCE_ALL REDUCE_ANY", ("bool",))
def reduction(f):
    axes = f.pick([1, 2], [2, 1], [-1], 1, [0, 3], [1, 1, -3], [0, 1, 2, 3])
    out = f.result({"SUM": 4, "MEAN": 0.5}.get(f.name, 1))
    return f.op(f.name, f.image(2, 2, 3, 3), axes, out=out, kind="Reducer", keep_dims=f.flag())


@case("ARG_MAX ARG_MIN", BYTES)
def extreme(f):
    f.steps, dtype = 0, f.pick("int32", "int64")
    options = {"output_type": getattr(schema.TensorType, dtype.upper())}
    kind = f.name.title().replace("_", "")
    return f.op(f.name, f.image(), f.number(-4, 3), out=f.tensor((), dtype), kind=kind, **options)


@case("TOPK_V2", BYTES)
def top_k(f):
    f.steps, out = 0, [f.result(), f.tensor((), np.int32)]
    return f.op(f.name, f.image(1, 2, 2, 9), f.integers(f.number(1, 5)), out=out)


@case("CUMSUM", NUMBERS)
def cumsum(f):
    options = {"exclusive": f.flag(), "reverse": f.flag()}
    return f.op(f.name, f.image(), f.number(-4, 3), kind="Cumsum", **options)


@case("SOFTMAX", BYTES)
def softmax(f):
    x = f.image() if f.flag() else f.data(3, 10)
    return f.op(f.name, x, out=f.fixed(1 / 256, -128), kind="Softmax", beta=f.pick(1.0, 0.4))


@case("LOG_SOFTMAX", BYTES)
def log_softmax(f):
    return f.op(f.name, f.image(), out=f.fixed(16 / 256, 127))


@case("L2_NORMALIZATION", BYTES)
def l2_normalization(f):
    x = f.image() if f.quantised or f.flag() else f.feed(np.zeros((2, 3), np.float32))
    return f.op(f.name, x, out=f.fixed(1 / 128, 0), kind="L2Norm")


@case("RESHAPE", BYTES)
def reshape(f):
    x = f.image(2, 1, 6, 3)
    shape = f.pick([2, 6, 3], [2, 6, 1, 3], [-1, 18], [36], [2, 3, -1], [1, 2, 6, 3, 1], [-1, 6, 3])
    if f.flag():
        return f.op(f.name, x, f.integers(shape))
    return f.op(f.name, x, kind="Reshape", new_shape=shape)


@case("SQUEEZE", BYTES)
def squeeze(f):
    dims = f.pick([], [0], [-2], [2, 0])
    return f.op(f.name, f.image(1, 4, 1, 3), kind="Squeeze", squeeze_dims=dims)


@case("EXPAND_DIMS", BYTES)
def expand_dims(f):
    return f.op(f.name, f.image(), f.number(-5, 4))


@case("TRANSPOSE", BYTES)
def transpose(f):
    return f.op(f.name, f.image(), f.random.permutation(4).tolist())


@case("CONCATENATION", BYTES)
def concatenation(f):
    parts = [f.image(), f.data(2, 4, 6, 3, factor=f.pick(1, 2) if f.dtype == np.uint8 else 1)]
    return f.op(f.name, *parts, parts[0], kind="Concatenation", axis=f.number(-4, 3))


@case("PACK", BYTES)
def pack(f):
    return f.op(f.name, f.image(), f.image(), kind="Pack", values_count=2, axis=f.number(-5, 4))


@case("PAD PADV2", BYTES)
def pad(f):
    filler = [f.weight(1, dtype=f.dtype, **f.scaled())] * (f.name == "PADV2")
    return f.op(f.name, f.image(), f.integers(f.random.integers(0, 3, (4, 2))), *filler)


@case("PAD", BYTES)
def before_a_convolution(f):
    x = f.op(f.name, f.image(), [[0, 0], [1, 0], [2, 1], [0, 0]])
    options = {"padding": 1, "stride_h": 2, "stride_w": 1}
    return f.op("CONV_2D", x, *f.filters(4, 3, 3, 3), out=f.result(2), kind="Conv2D", **options)


@case("MIRROR_PAD", SIGNED)
def mirror_pad(f):
    edges = [[0, 1], *f.random.integers(0, 3, (3, 2)).tolist()]
    return f.op(f.name, f.image(), edges, kind="MirrorPad", mode=f.number(0, 1))


@case("TILE", BYTES)
def tile(f):
    return f.op(f.name, f.image(), f.integers(f.random.integers(1, 3, 4)))


@case("BROADCAST_TO", SIGNED)
def broadcast_to(f):
    return f.op(f.name, f.data(3, 1), f.integers(f.pick([3, 4], [2, 3, 5])))


@case("BROADCAST_ARGS")
def broadcast_args(f):
    return f.op(f.name, f.feed(np.int32(f.pick([3, 1], [2, 1, 4], [1]))), f.integers([1, 4]))


@case("FILL", NUMBERS)
def fill(f):
    return f.op(f.name, f.integers([2, 3]), f.data(), out=f.result())


@case("RANK SHAPE")
def shape(f):
    if f.name == "RANK":
        x = f.op(f.name, f.image(), out=f.tensor((), np.int32))
        return f.op("ADD", x, f.input(2, dtype=np.int32))
    dtype = f.pick("int32", "int64")
    code = getattr(schema.TensorType, dtype.upper())
    return f.op(f.name, f.image(), out=f.tensor((), dtype), kind="Shape", out_type=code)


@case("RANGE", NUMBERS)
def counting(f):
    return f.op(f.name, *(f.feed(np.array(n, f.dtype)) for n in f.pick((0, 7, 2), (5, -4, -3))))


@case("SLICE", BYTES)
def slicing(f):
    begin = f.random.integers(0, 2, 4)
    return f.op(f.name, f.image(), f.integers(begin), f.integers(f.random.choice([1, -1], 4)))


@case("STRIDED_SLICE", BYTES)
def strided_slice(f):
    masks = f.pick(
        {},
        {"begin_mask": f.number(0, 15), "end_mask": f.number(0, 15)},
        {"shrink_axis_mask": f.number(1, 7)},
        {"ellipsis_mask": 1 << f.number(0, 2)},
        {"new_axis_mask": 1 << f.number(0, 2)},
        {"ellipsis_mask": 2, "new_axis_mask": 1, "shrink_axis_mask": 4},
    )
    single = masks.get("shrink_axis_mask", 0)
    choices = [(0, 2, 1), (-1, 9, 1), (1, -9, -1), (0, 5, 2)]
    entries = [f.pick(*choices[: 2 if single >> i & 1 else 4]) for i in range(f.number(3, 4))]
    begin, end, strides = map(list, zip(*entries, strict=True))
    bounds = f.integers(begin), f.integers(end)
    return f.op(f.name, f.image(), *bounds, strides, kind="StridedSlice", **masks)


@case("STRIDED_SLICE")
def by_offset(f):
    return f.op(f.name, f.data(5, 6), [1, 2], [2, 3], [1, 1], kind="StridedSlice", offset=True)


@case("REVERSE_V2", BYTES)
def reverse(f):
    return f.op(f.name, f.image(), f.pick([0], [-1], [1, 2]))


@case("SPLIT", BYTES)
def split(f):
    axis, count = f.pick((1, 2), (2, 3), (-1, 3), (0, 1))
    out = [f.result() for _ in range(count)]
    return f.op(f.name, axis, f.image(), out=out, kind="Split", num_splits=count)


@case("SPLIT_V", BYTES)
def split_v(f):
    axis, sizes = f.pick((2, [1, 5]), (-2, [2, -1, 1]), (3, [-1, 1]))
    out, sizes = [f.result() for _ in sizes], f.integers(sizes)
    return f.op(f.name, f.image(), sizes, axis, out=out, kind="SplitV", num_splits=len(out))


@case("UNPACK", BYTES)
def unpack(f):
    axis = f.number(-4, 3)
    out = [f.result() for _ in range((2, 4, 6, 3)[axis])]
    return f.op(f.name, f.image(), out=out, kind="Unpack", num=len(out), axis=axis)


@case("GATHER", BYTES)
def gather(f):
    batch = f.number(0, 1)
    axis, shape = (1, (2, 5)) if batch else (f.number(-4, 3), f.pick((), (3,), (2, 2)))
    indices = f.integers(f.random.integers(0, 2, shape))
    return f.op(f.name, f.image(), indices, kind="Gather", axis=axis, batch_dims=batch)


@case("GATHER_ND", BYTES)
def gather_nd(f):
    return f.op(f.name, f.image(), f.integers(f.random.integers(0, 2, (3, f.number(1, 4)))))


@case("SCATTER_ND", NUMBERS)
def scatter_nd(f):
    depth = f.number(1, 2)
    indices, updates = f.integers(f.random.integers(0, 3, (5, depth))), f.data(5, *(3, 4)[depth:])
    return f.op(f.name, indices, updates, f.integers([3, 4]), out=f.result())


@case("DYNAMIC_UPDATE_SLICE", SIGNED)
def dynamic_update_slice(f):
    start = f.integers(f.random.integers(-1, 6, 4))
    return f.op(f.name, f.image(), f.data(2, 1, f.number(1, 4), 2), start)


@case("REVERSE_SEQUENCE", NUMBERS)
def reverse_sequence(f):
    batch, time = f.pick((0, 1), (0, 2), (3, 1))
    lengths = f.integers(f.random.integers(0, 5, (2, 4, 6, 3)[batch]))
    return f.op(f.name, f.image(), lengths, kind="ReverseSequence", batch_dim=batch, seq_dim=time)


@case("EMBEDDING_LOOKUP")
def embedding_lookup(f):
    table = f.weight(5, 4, **f.pick({}, {"dtype": np.int8, "scale": 0.02}))
    return f.op(f.name, f.feed(np.int32([4, 0, 2])), table, out=f.tensor())


@case("ONE_HOT", NUMBERS)
def one_hot(f):
    indices, values = f.feed(np.int32([[0, -1, 3], [2, 9, 1]])), (f.data(), f.data())
    return f.op(f.name, indices, 4, *values, out=f.result(), kind="OneHot", axis=f.number(-1, 2))


@case("WHERE", ("bool",))
def where(f):
    return f.op(f.name, f.data(*f.pick((9,), (3, 4))), out=f.tensor((), np.int64))


@case("CAST COMPLEX_ABS IMAG REAL RFFT2D")
def spectrum(f):
    length = f.pick(8, 16, 32)
    x = f.op("RFFT2D", f.data(3, 1, 16), [1, length], out=f.tensor((), np.complex64))
    if f.flag():
        x = f.op("RESHAPE", x, [3, length // 2 + 1])
    else:
        x = f.op("SQUEEZE", x, kind="Squeeze", squeeze_dims=[-2])
    return f.op("COMPLEX_ABS" if f.name == "RFFT2D" else f.name, x, out=f.tensor())


@case("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(f):
    coupled, peeping, projected, time_major = (f.flag() for _ in range(4))
    width = 3 if projected else 5

    def gates(*shape, count=4):
        return [None if coupled and not gate else f.weight(*shape) for gate in range(count)]

    state = [f.tensor((2, width)), f.tensor((2, 5))]
    for each in state:
        f.entry(each).isVariable = True
    inputs = [f.data(*(6, 2)[:: 1 if time_major else -1], 4), *gates(5, 4), *gates(5, width)]
    inputs += gates(5, count=3) if peeping else [None] * 3
    inputs += [*gates(5), *((f.weight(3, 5), f.weight(3)) if projected else (None, None))]
    options = {"cell_clip": f.pick(0.0, 0.5), "proj_clip": f.pick(0.0, 0.8)}
    options |= {"time_major": time_major, "fused_activation_function": f.pick(4, 4, 3)}
    return f.op(f.name, *inputs, *state, *[None] * 4, kind="UnidirectionalSequenceLSTM", **options)


def subgraph(f, name):
    inner = f.branch()
    return inner.give(inner.op(name, inner.input(2, 3), inner.weight(3), out=inner.tensor((2, 3))))


@case("IF")
def branches(f):
    options = {"then_subgraph_index": subgraph(f, "ADD").index}
    options["else_subgraph_index"] = subgraph(f, "MUL").index
    return f.op(f.name, f.input(1, dtype=bool), f.data(2, 3), out=f.result(), kind="If", **options)


@case("STABLEHLO_COMPOSITE")
def composite(f):
    options = {
        "decomposition_subgraph_index": subgraph(f, "MUL").index,
        "composite_attributes": [0],
    }
    out = f.op(f.name, f.data(2, 3), kind="StableHLOComposite", **options)
    f.graph.operators[-1].builtinOptions2.name = "example.scale"
    return out


@case("WHILE")
def loop(f):
    test, body = f.branch(), f.branch()
    turn, _ = test.input(dtype=np.int32), test.input(2, 3)
    test.give(test.op("LESS", turn, 4, out=test.tensor((), bool)))
    turn, x = body.input(dtype=np.int32), body.input(2, 3)
    body.give(body.op("ADD", turn, 1), body.op("MUL", x, body.weight(3), out=body.tensor((2, 3))))
    inputs = f.feed(np.array(f.pick(0, 3, 4), np.int32)), f.data(2, 3)
    options = {"cond_subgraph_index": test.index, "body_subgraph_index": body.index}
    return f.op(f.name, *inputs, out=[f.like(each) for each in inputs], kind="While", **options)


@case("NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5")
def suppression(f):
    fifth = f.name.endswith("5")
    limits = [f.pick(0.1, 0.5), f.pick(-9, 0.5, 9), *[0] * fifth]
    out = [f.tensor((), np.int32), *[f.tensor()] * fifth, f.tensor((), np.int32)]
    inputs = f.data(20, 4), f.data(20), f.pick(3, 25), *map(f.constant, np.float32(limits))
    return f.op(f.name, *inputs, out=out)


@case("TFLite_Detection_PostProcess", ("float32", "float32", "uint8"))
def detection(f):
    count, classes, regular = 40, 3, f.flag()
    options = {
        "max_detections": f.pick(5, 30),
        "max_classes_per_detection": 1 if regular or f.quantised else f.number(1, 2),
        "detections_per_class": f.pick(2, 100),
        "num_classes": classes,
        "use_regular_nms": regular,
        "nms_score_threshold": f.pick(0.0, 1.5, 9.0),
        "nms_iou_threshold": f.pick(0.2, 0.6),
        "y_scale": 10.0,
        "x_scale": 9.0,
        "h_scale": 5.0,
        "w_scale": 4.0,
    }
    f.rows_each = options["max_classes_per_detection"]
    anchors = f.random.uniform(0.2, 0.8, (count, 4))
    if f.quantised:
        anchors = f.constant((anchors * 255).astype(np.uint8), scale=1 / 255)
    else:
        anchors = f.constant(anchors.astype(np.float32))
    boxes, scores = f.data(1, count, f.pick(4, 6)), f.data(1, count, classes + f.number(0, 1))
    out = [f.tensor() for _ in range(4)]
    return f.op(f.name, boxes, scores, anchors, out=out, custom=flexbuffers.Dumps(options))
