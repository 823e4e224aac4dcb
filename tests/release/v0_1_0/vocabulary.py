"""All that 0.1.0 could hand to a code generator: its types, functions, instructions and tasks."""

import math

import numpy as np

from moorage.plugins import compiler as c

DTYPES = frozenset(
    ["bool", "float16", "float32", "float64"]
    + [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
)


def divide(left, right):
    return left / right if left.dtype.kind == "f" else (left - np.fmod(left, right)) // right


def shift_right(values, bits):
    return np.where(bits < 8 * values.itemsize, values >> bits, 0)


FUNCTIONS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": divide, "rem": np.fmod,
    "min": np.minimum, "max": np.maximum, "neg": np.negative, "abs": np.abs,
    "pow": np.power, "sqrt": np.sqrt, "exp": np.exp, "log": np.log, "tanh": np.tanh,
    "erf": np.frompyfunc(math.erf, 1, 1), "floor": np.floor, "ceil": np.ceil, "round": np.rint,
    "sin": np.sin, "cos": np.cos, "tan": np.tan,
    "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "shl": np.left_shift, "shr": shift_right,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal,
    "where": np.where, "cast": np.asarray,
}  # fmt: skip
FLOATS_ONLY = "pow sqrt exp log tanh erf floor ceil round sin cos tan asin acos atan"

TASKS = (c.Attention, c.Convolution, c.LayerNorm, c.MatMul, c.Pool, c.Softmax)
FIELDS = {
    c.Number: "id dtype varies value",
    c.Argument: "id dtype varies position",
    c.Counter: "id dtype varies loop",
    c.Read: "id dtype varies operand address",
    c.Apply: "id dtype varies function args",
    c.Fold: "id dtype varies function loops body result",
    c.Guard: "id dtype varies index bound status code",
    c.Given: "id dtype varies operand",
    c.Address: "strides base computed",
    c.Nest: "digest rank arguments operands body result store serial",
    c.Epilogue: "digest extras body result",
    c.View: "buffer shape strides",
    c.Window: "kernel strides dilations before after overhang output group",
    c.Attention: "output epilogue packing query key value mask scale",
    c.Convolution: "output epilogue packing input weights window groups exact",
    c.LayerNorm: "output epilogue packing input epsilon",
    c.MatMul: "output epilogue packing input weights",
    c.Pool: "output epilogue packing input window function",
    c.Softmax: "output epilogue packing input",
}
CHOICES = {c.Apply: FUNCTIONS, c.Fold: ("add", "mul", "min", "max")}
CHOICES[c.Pool] = ("max", "mean", "padded_mean")


def check_plain(value):
    """Types are compared exactly: a subclass of `int` that stands for a symbol will not do."""
    kind = type(value)
    if isinstance(value, np.dtype):
        assert value.name in DTYPES, f"0.1.0 had no element type {value}"
    elif kind in FIELDS:
        assert kind not in CHOICES or value.function in CHOICES[kind], f"0.1.0 had no {value}"
        check_meaning(value)
        check_plain(tuple(getattr(value, name) for name in FIELDS[kind].split()))
    elif kind is tuple:
        for item in value:
            check_plain(item)
    else:
        assert kind in (int, float, bool, str, type(None)), f"0.1.0 had no {kind}: {value!r}"


def check_meaning(value):
    match value:
        case c.Apply():
            assert value.dtype != np.float16 or value.function in ("cast", "where"), value
            assert value.dtype.kind == "f" or value.function not in FLOATS_ONLY.split(), value
        case c.View():
            assert all(type(size) is int for size in value.shape + value.strides), value
        case c.Epilogue():
            assert {*value.extras} <= {"scalar", "channel", "full"}, value
            assert {type(each) for each in value.body} <= {c.Given, c.Number, c.Apply}, value
            assert {each.dtype.name for each in value.body} <= {"float32", "bool"}, value


def check_anchor(anchor):
    assert anchor.kind in TASKS, f"0.1.0 had no task {anchor.kind}"
    for size in (*anchor.input, *anchor.output, *anchor.weights):
        assert type(size) in (int, str, type(None)), f"0.1.0 had no size {size!r}"
    assert all(type(n) is int for n in (*anchor.strides, *anchor.dilations, anchor.groups))
