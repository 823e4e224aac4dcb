"""The compiler's values as OpenCL C: one table of functions for nests and epilogues."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from moorage.plugins.compiler import (
    Function,
    Parameter,
)

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_ANY = {
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "where": "{0} ? {1} : {2}",
}
_FLOAT = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "rem": "fmod({0}, {1})",
    "min": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "max": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "neg": "-{0}",
    "abs": "fabs({0})",
    "round": "rint({0})",
}
# Signed overflow is undefined in C, so whatever may wrap is done unsigned.
_INTEGER = {
    "add": "({U}){0} + ({U}){1}",
    "sub": "({U}){0} - ({U}){1}",
    "mul": "({U}){0} * ({U}){1}",
    "div": "{1} == 0 ? 0 : {0} / {1}",
    "rem": "{1} == 0 ? 0 : {0} % {1}",
    "min": "min({0}, {1})",
    "max": "max({0}, {1})",
    "neg": "-({U}){0}",
    "abs": "abs({0})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "shl": "({U}){1} < {bits} ? ({U}){0} << {1} : 0",
    "shr": "({U}){1} < {bits} ? {0} >> {1} : 0",
}
_SIGNED = _INTEGER | {
    "div": "{1} == 0 ? 0 : {1} == -1 ? -({U}){0} : {0} / {1}",
    "rem": "{1} == 0 || {1} == -1 ? 0 : {0} % {1}",
}
# True is 1 in a scalar and -1 in a vector, so nothing here leans on its value.
_BOOL = dict.fromkeys(("and", "min", "mul"), "{0} && {1}") | {
    **dict.fromkeys(("or", "max", "add"), "{0} || {1}"),
    "xor": "{0} != {1}",
    "not": "!{0}",
    "lt": "!{0} && {1}",
    "le": "!{0} || {1}",
}
_BY_KIND = {"f": _ANY | _FLOAT, "i": _ANY | _SIGNED, "u": _ANY | _INTEGER, "b": _ANY | _BOOL}


def value_type(dtype: np.dtype[Any]) -> str:
    if dtype.kind == "f":
        return "double" if dtype.itemsize == 8 else "float"
    return ("" if dtype.kind == "i" else "u") + _INTEGERS[dtype.itemsize]


def element_type(dtype: np.dtype[Any]) -> str:
    return "half" if dtype == np.float16 else value_type(dtype)


def literal(value: int | float | bool, dtype: np.dtype[Any]) -> str:
    if dtype.kind != "f":
        return f"({value_type(dtype)}){int(value) % 2**64:#x}UL"
    with np.errstate(over="ignore"):
        number = float(dtype.type(value))
    if math.isnan(number):
        return "NAN"
    if math.isinf(number):
        return "INFINITY" if number > 0 else "-INFINITY"
    return number.hex() + ("" if dtype.itemsize == 8 else "f")


def parameter(given: Parameter) -> str:
    """Its bits are among the task's numbers, by the name that `Dispatch.given` gives them."""
    bits = f"({_INTEGERS[given.dtype.itemsize]})t->p{given.position}_bits"
    return f"as_{value_type(given.dtype)}({bits})"


def call(function: Function, args: Sequence[str], dtype: np.dtype[Any]) -> str:
    """Any function but `cast`, on variables of which the last has this dtype."""
    pattern = _BY_KIND[dtype.kind].get(function)
    if pattern is None:  # OpenCL has it under the same name
        return f"{function}({', '.join(args)})"
    return pattern.format(
        *args, U="ulong" if dtype.itemsize == 8 else "uint", bits=dtype.itemsize * 8
    )


def cast(value: str, source: np.dtype[Any], target: np.dtype[Any]) -> str:
    if target.kind == "b":
        return f"{value} != 0"
    if target == np.float16:
        return f"half_from_{'double' if source == np.float64 else 'float'}({value})"
    if source.kind == "f" and target.kind != "f":
        # A plain cast of a float out of range is undefined, and the result may become an index.
        return f"convert_{'ulong' if target == np.uint64 else 'long'}_sat({value})"
    return value
