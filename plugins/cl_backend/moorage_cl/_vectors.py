"""The source of a kernel that works on vectors: its loads and stores, and its epilogue."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from string import Template
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from moorage.plugins.compiler import Apply, Epilogue, Given, Instruction, Number, Parameter, View
from moorage_cl._dispatch import kernel_file
from moorage_cl._expressions import call, element_type, literal, parameter, value_type

if TYPE_CHECKING:
    from moorage_cl._device import Limits

DType: TypeAlias = np.dtype[Any]

_VERBS = ("read", "gather", "load", "load_some", "store_some")
_EXTRAS = {
    "scalar": "read_{name}(t->{name})",
    "channel": "load_some_{name}(t->{name} + channel, count, 0)",
    "full": "load_some_{name}(t->{name} + at, count, 0)",
}


def operand_types(views: Mapping[str, View | DType], epilogue: Epilogue) -> dict[str, str]:
    """A dispatch's `operands`: these buffers, and then the epilogue's."""
    given = {line.operand: line.dtype for line in epilogue.body if isinstance(line, Given)}
    extras = {name: given.get(at, np.dtype(np.float32)) for at, name in enumerate(epilogue.buffers)}
    dtypes = {name: each.dtype if isinstance(each, View) else each for name, each in views.items()}
    return {name: element_type(dtype) for name, dtype in (dtypes | extras).items()}


def vector_source(
    limits: Limits,
    operands: Mapping[str, str],
    epilogue: Epilogue,
    *files: str,
    also: Iterable[str] = (),
) -> str:
    """These files, after what they need to reach `operands` and elements of the types in `also`."""
    elements = dict.fromkeys((*operands.values(), *also))
    halves = "half" in elements or any(line.dtype == np.float16 for line in epilogue.body)
    lines = [f"#define NATIVE_HALVES {int(limits.halves and halves)}", kernel_file("vectors")]
    lines += map(_access, elements)
    for name, element in operands.items():
        lines.append(f"#define {name}_element {element}")
        lines += (f"#define {verb}_{name} {verb}_{element}" for verb in _VERBS)
    return "\n".join([*lines, _epilogue_function(epilogue), *map(kernel_file, files)])


@functools.cache
def _access(element: str) -> str:
    floats = element in ("float", "half")
    scalar, vector, lanes = ("float", "real", "Lanes") if floats else ("int", "whole", "WholeLanes")
    names = {"element": element, "scalar": scalar, "vector": vector, "lanes": lanes}
    return Template(kernel_file("access")).substitute(names, is_half=int(element == "half"))


def _vector_type(dtype: DType) -> str:
    return "real" if dtype.kind == "f" else "whole"


def _epilogue_function(epilogue: Epilogue) -> str:
    """`epilogue`, on a vector of results of which `count` are real."""
    dtypes = {line.id: line.dtype for line in epilogue.body}
    own = (line.dtype for line in epilogue.body if isinstance(line, Given) and line.operand is None)
    given = f"const Task *t, {_vector_type(next(own, np.dtype(np.float32)))} own"
    lines = [
        f"typedef {_vector_type(epilogue.dtype)} outcome;",
        f"INLINE outcome epilogue({given}, index at, index channel, index count) {{",
    ]
    for line in epilogue.body:
        if (
            isinstance(line, Apply)
            and line.function != "cast"
            and dtypes[line.args[-1]].kind in "iu"
        ):
            lines += _by_lane(line, dtypes[line.args[-1]])
        else:
            value = _vector(line, epilogue, dtypes)
            lines.append(f"    const {_vector_type(line.dtype)} v{line.id} = {value};")
    return "\n".join([*lines, f"    return v{epilogue.result};", "}", ""])


def _by_lane(line: Apply, dtype: DType) -> list[str]:
    """Integers wrap and trap in ways that only the scalar forms guard against."""
    value = call(line.function, [f"((WholeLanes){{v{arg}}}).lane[i]" for arg in line.args], dtype)
    stored = f"-({value})" if line.dtype.kind == "b" else f"({value_type(line.dtype)})({value})"
    return [
        f"    WholeLanes w{line.id};",
        f"    UNROLL for (int i = 0; i < WIDTH; i++) w{line.id}.lane[i] = {stored};",
        f"    const whole v{line.id} = w{line.id}.all;",
    ]


def _vector(instruction: Instruction, epilogue: Epilogue, dtypes: Mapping[int, DType]) -> str:
    match instruction:
        case Given(operand=None):
            return "own"
        case Given(operand=int(operand)):
            return _EXTRAS[epilogue.extras[operand]].format(name=epilogue.buffers[operand])
        case Number(value=value, dtype=dtype):
            return str(-int(value)) if dtype.kind == "b" else literal(value, dtype)
        case Parameter():
            return parameter(instruction)
        case Apply(function="cast", args=(arg,), dtype=dtype):
            return _cast(f"v{arg}", dtypes[arg], dtype)
        case Apply(function=function, args=args):
            return call(function, [f"v{arg}" for arg in args], dtypes[args[-1]])
    raise AssertionError(f"An epilogue cannot hold {instruction}")


def _cast(value: str, source: DType, target: DType) -> str:
    if source == target:
        return value
    if target.kind == "b":
        return f"{value} != 0"
    if source.kind == "b":
        return f"{value} ? ({_vector_type(target)})1 : ({_vector_type(target)})0"
    if target.kind == "f":
        wide = f"VECTOR(convert_float)({value})"
        return f"rounded_to_half({wide})" if target == np.float16 else wide
    if source.kind == "f":
        value = f"JOIN(VECTOR(convert_int), _sat)({value})"
    return f"VECTOR(convert_int)(VECTOR(convert_{value_type(target)})({value}))"
