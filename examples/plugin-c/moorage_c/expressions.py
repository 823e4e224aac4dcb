"""Types, numbers and functions, as C."""

import math

import numpy as np

TYPES = {"bool": "bool", "float32": "float", "float64": "double"} | {
    f"{kind}{bits}": f"{kind}{bits}_t" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}
FUNCTIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "neg": "-{0}",
    "min": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "max": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "where": "{0} ? {1} : {2}",
    "cast": "{0}",
}
ON_FLOATS = {
    "div": "{0} / {1}",
    "rem": "fmod({0}, {1})",
    "abs": "fabs({0})",
    "pow": "pow({0}, {1})",
    "round": "rint({0})",
}
ON_UNSIGNED = {
    "div": "{1} == 0 ? 0 : {0} / {1}",
    "rem": "{1} == 0 ? 0 : {0} % {1}",
    "abs": "{0}",
    "not": "~{0}",
    "shl": "{1} < 8 * sizeof {0} ? {0} << {1} : 0",
    "shr": "{1} < 8 * sizeof {0} ? {0} >> {1} : 0",
}
ON_SIGNED = ON_UNSIGNED | {  # the least integer over -1 would trap
    "div": "{1} == 0 ? 0 : {1} == -1 ? -{0} : {0} / {1}",
    "rem": "{1} == 0 || {1} == -1 ? 0 : {0} % {1}",
    "abs": "{0} < 0 ? -{0} : {0}",
}
BY_KIND = {"f": ON_FLOATS, "u": ON_UNSIGNED, "i": ON_SIGNED, "b": {"not": "!{0}"}}


def apply(function, args, dtype, source):
    """`dtype` is the result's, and `source` the first argument's."""
    if function == "cast" and source.kind == "f" and dtype.kind in "iu":
        limits = np.iinfo(dtype)  # outside these, C's cast is undefined
        inside = f"trunc({args[0]}) >= {limits.min}.0 && {args[0]} < {limits.max + 1}.0"
        return f"{inside} ? ({TYPES[dtype.name]}){args[0]} : 0"
    known = FUNCTIONS | BY_KIND[dtype.kind]
    return known.get(function, function + "({0})").format(*args)  # else it is in <tgmath.h>


def number(value, dtype):
    if dtype.kind != "f":
        return f"{int(value) % 2**64}ull"
    if math.isnan(value):
        return "NAN"
    return float(value).hex().replace("inf", "INFINITY")


def identity(function, dtype):
    """What a fold over nothing gives."""
    limits = None if dtype.kind == "f" else np.iinfo(dtype)
    least, most = (limits.min, limits.max) if limits else (-math.inf, math.inf)
    return number({"add": 0, "mul": 1, "min": most, "max": least}[function], dtype)
