"""Checks of a code generator's corners: each function at its edges, and indices out of range."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from onnx import helper

from moorage.errors import InputError
from moorage.graph.values import Array
from moorage.plugins.compiler import Compiler
from moorage.testing._case import Case
from moorage.testing._model_builder import ModelBuilder
from moorage.testing._rig import rig_of
from moorage.testing._subject import Trial
from moorage.testing._verdict import ConformanceError, NotChecked, during, expect, explain

_Step: TypeAlias = tuple[str, str, dict[str, Any]]
"""An operator, a letter for each of its operands, and its attributes."""

_USUAL = ("float32", "float64", "bool", "int8", "uint8", "int32", "int64", "uint64")
_RARE = ("float16", "int16", "uint16", "uint32")
_FLOATS = (0, 0.001, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 7.7, 20, math.inf)
_MATHS = "Sqrt Exp Log Tanh Erf Floor Ceil Round Sin Cos Tan Asin Acos Atan IsNaN"


def nests(trial: Trial) -> str:
    """Each function, fold, literal and cast is right in each type, at the edges of its range."""
    if not isinstance(trial.opened.backend, Compiler):
        raise NotChecked("The backend is no `Compiler`.")
    cases: list[Case] = []
    for dtype in (*_USUAL, *_RARE) if trial.subject.full else _USUAL:
        if trial.takes(together := _functions(dtype)):
            cases.append(together)
        else:
            cases += trial.taken(_functions(dtype, only) for only in range(len(_steps(dtype))))
    if trial.subject.full:
        cases += trial.taken([_long_sum()])
    count = sum(len(case.model.graph.output) for case in cases)
    return f"{count} pairs of a function and a type, in {trial.sweep(cases, trial.verify)}"


def _steps(dtype: str) -> list[_Step]:
    """The operands are those of `_operands`."""
    kind = np.dtype(dtype).kind
    steps: list[_Step] = [("Equal", "ab", {}), ("Where", "tab", {})]
    targets = ("bool", "float32", "float64", "int8", "int32", "uint32", "int64", "uint64")
    for target in (name for name in targets if name != dtype):
        source = "a" if kind != "f" or target[0] in "bf" else target[0]
        steps.append(("Cast", source, {"to": helper.np_dtype_to_tensor_dtype(np.dtype(target))}))
    if kind == "b":
        return [*steps, ("Not", "a", {}), *((op, "ab", {}) for op in ("And", "Or", "Xor"))]
    steps += [(op, "ab", {}) for op in ("Add", "Sub", "Mul", "Min", "Max", "Less", "LessOrEqual")]
    steps += [("Div", "ab", {}), ("Mod", "ab", {"fmod": 1}), ("Abs", "a", {})]
    steps += [("Neg", "a", {})] * (kind != "u") + [("Sub", "ak", {}), ("Max", "al", {})]
    folds = ("Max", "Min", "Sum", "Prod")[: {"int8": 2, "int16": 0}.get(dtype.removeprefix("u"))]
    steps += [(f"Reduce{name}", "rx", {}) for name in folds]  # those that ONNX has for the type
    if kind == "f":
        return [*steps, ("Pow", "ab", {}), *((op, "a", {}) for op in _MATHS.split())]
    steps += [(f"Bitwise{name}", "ab", {}) for name in ("And", "Or", "Xor")]
    shifts: list[_Step] = [("BitShift", "ab", {"direction": way}) for way in ("LEFT", "RIGHT")]
    return [*steps, ("BitwiseNot", "a", {}), *shifts * (kind == "u")]


def _operands(dtype: np.dtype[Any]) -> dict[str, Array]:
    """`a` and `b` have all pairs of edges. `k` and `l` are literals, and `r` has rows to fold."""
    edges: Sequence[float]
    rows: Sequence[Sequence[float]] = [[2, 3, 5], [7, 1, 3], [-2, -3, -5]]
    if dtype.kind == "f":
        edges, literals = [*_FLOATS, *np.negative(_FLOATS), math.nan], (1 / 3, -math.inf)
        rows = [*rows, [1, math.nan, 2], [math.nan, 1, 2], [math.inf] * 3, [-math.inf] * 3]
    elif dtype.kind == "b":
        edges, literals, rows = [0, 1], (0, 1), [[0]]
    else:
        least, most, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).bits
        edges = [0, 1, 2, 7, bits - 1, bits, bits + 1, most // 2 + 2, most]
        edges += [least, -7, -2, -1] * (dtype.kind == "i")
        literals = (most - 2, least + 1)
        rows = [*rows[: 3 if least else 2], [most, 0, 0], [most, most - 1, most - 2]]
    a, b = np.meshgrid(np.array(edges, dtype), np.array(edges, dtype))
    operands = {"a": a, "b": b, "t": np.indices(a.shape).sum(0) % 2 == 0, "x": np.array([1])}
    operands |= {"k": np.array(literals[0], dtype), "l": np.array(literals[1], dtype)}
    operands["r"] = np.array(rows, dtype)
    if dtype.kind == "f":  # these are in range for each signed type, and for each unsigned one
        operands["i"] = np.array([-128, -2.7, -0.5, 0, 0.5, 2.5, 2.7, 127.5], dtype)
        operands["u"] = np.array([0, 0.7, 2.5, min(4e9, float(np.finfo(dtype).max))], dtype)
    return operands


@cache
def _functions(dtype: str, only: int | None = None) -> Case:
    """One model with a node for each step, since compiling many small ones takes long."""
    net, operands = ModelBuilder(dtype, opset=21), _operands(np.dtype(dtype))
    steps = _steps(dtype) if only is None else [_steps(dtype)[only]]
    used = dict.fromkeys(letter for _, letters, _ in steps for letter in letters)
    names = {k: (net.stored if k in "klx" else net.fed)(operands[k]) for k in used}
    outputs = []
    for op, letters, attributes in steps:
        result = net.node(op, *(names[letter] for letter in letters), **attributes)
        if op in ("Div", "Mod") and np.dtype(dtype).kind != "f":
            # By 0, and the least integer by -1, may give anything, but must not trap.
            a, b = operands["a"], operands["b"]
            defined = (b != 0) & ((a != np.iinfo(dtype).min) | (b.astype(float) != -1))
            result = net.node(
                "Mul", result, net.fed(defined.astype(dtype)), name=f"masked_{result}"
            )
        outputs.append(result)
    subject = "each function" if only is None else f"{steps[0][0]} (step {only})"
    return net.case(f"{subject} at the edges of {dtype}", outputs, oracle="formulas", each=True)


def _long_sum() -> Case:
    net = ModelBuilder()
    net.node("ReduceSum", net.fed(np.full((2, 1 << 18), 0.6, np.float32)), net.stored([1]))
    return net.case("a sum so long that a running float32 total drifts", oracle="formulas")


def indices(trial: Trial) -> str:
    """An index that is out of range reaches nothing outside its tensor. A generator reports it."""

    def check(case: Case) -> None:
        *_, name = case.inputs
        for wrong in (5, -6, 8):
            places = case.inputs[name].copy()
            places.flat[-1] = wrong
            with during(f"With the index {wrong}, on an axis of size 5"):
                _check_refused(trial, replace(case, inputs={**case.inputs, name: places}))
        trial.verify(case)

    return trial.sweep(list(trial.taken(indexing())), check)


def _check_refused(trial: Trial, case: Case) -> None:
    rig = rig_of(trial, case)
    status = getattr(rig.program.data, "status", None)
    guarded = isinstance(trial.opened.backend, Compiler) and status is not None
    advice = " A `Guard` must give 0 for such an index, and store its code." * guarded
    with rig.bound() as bound:
        bound.reset()
        raised = None
        try:
            bound.run()
        except Exception as error:
            raised = error
        try:
            rig.check_contained(bound, finished=guarded or raised is None)
        except ConformanceError as error:
            raise ConformanceError(f"{error}{advice}") from None
    if guarded:
        culprit = case.model.graph.node[-1].name
        told = "raised nothing" if raised is None else f"raised {explain(raised)!r}"
        expect(
            isinstance(raised, InputError) and repr(culprit) in str(raised),
            f"the run {told}, and `Status.check` should have blamed node {culprit!r}.{advice}",
        )


@cache
def indexing() -> tuple[Case, ...]:
    return tuple(_indexing_cases())


def _indexing_cases() -> Iterator[Case]:
    """The last input of each has the indices of the last node."""
    places = np.array([[0, -1, 2], [-5, 1, 3]])
    for op, shape, index, updates, attributes in (
        ("Gather", (5, 3), places, None, {}),
        ("GatherElements", (2, 5), places.astype(np.int32), None, {"axis": 1}),
        ("GatherND", (5, 3), places.reshape(6, 1), None, {}),
        ("ScatterElements", (2, 5), places, (2, 3), {"axis": 1}),
        ("ScatterND", (5, 3), places[0].reshape(3, 1), (3, 3), {}),
    ):
        net = ModelBuilder()
        data, more = net.input(*shape), [net.input(*updates)] if updates else []
        net.node(op, data, net.fed(index), *more, **attributes)
        yield net.case(f"{op} with indices from an input", oracle="formulas")
    net = ModelBuilder()
    rows = net.node("Gather", net.input(7, 5), net.fed(places[0]))
    net.node("Gather", rows, net.fed(places), axis=1)
    yield net.case("the second of two Gathers")
