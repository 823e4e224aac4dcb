"""From expressions to numbers, for one set of values of the symbols."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from moorage.symbolic._expressions import (
    FUNCTIONS,
    OPERATIONS,
    Expr,
    Value,
    affine,
    operands_first,
)
from moorage.symbolic._sizes import is_symbolic
from moorage.symbolic._trace import Domain

_Value = TypeVar("_Value")
_Function: TypeAlias = Callable[[Sequence[int]], Any]


class Evaluator:
    """A function from the values of the symbols to those of some sizes.

    It is compiled to straight-line Python, in which each distinct expression is computed once.
    """

    def __init__(self, sizes: Iterable[Any]) -> None:
        self._sizes = [size.expr if is_symbolic(size) else size for size in sizes]

    @functools.cached_property
    def symbols(self) -> frozenset[int]:
        """The numbers of those that the sizes depend on."""
        exprs = operands_first(self._sizes, {})
        return frozenset(expr.args[0] for expr in exprs if expr.op == "symbol")

    def __call__(self, symbols: Sequence[int]) -> list[int]:
        values: list[int] = self._all(symbols)
        return values

    def array(self, symbols: Sequence[int]) -> NDArray[np.int64]:
        """The same as an array, which is quicker where many sizes differ by a constant."""
        distinct, positions, constants = self._distinct
        return np.array(distinct(symbols), np.int64)[positions] + constants

    @functools.cached_property
    def _all(self) -> _Function:
        return _function(self._sizes)

    @functools.cached_property
    def _distinct(self) -> tuple[_Function, NDArray[np.intp], NDArray[np.int64]]:
        """Constant terms stay out of the code, so addresses in a new arena need no new code."""
        sums = list(map(_as_sum, self._sizes))
        constants = np.array([each[0] for each in sums], np.int64)
        numbers: dict[tuple[Any, ...], int] = {}
        positions = [numbers.setdefault(each[1:], len(numbers)) for each in sums]
        return _shared_function(tuple(numbers)), np.array(positions, np.intp), constants

    @staticmethod
    def of_domain(domain: Domain) -> Callable[[Sequence[int]], bool]:
        """A function that says whether values of the symbols meet the conditions."""
        names: dict[Expr, str] = {}
        lines = ["try:"]
        for truth, holds in domain.conditions:
            check = f"if {'not ' * holds}{{}}: return False"
            lines += (f" {line}" for line in _lines([truth], names))
            lines.append(f" {check.format(names[truth])}")
        # A condition may divide by something that only a later one keeps from being 0.
        return _compiled(*lines, " return True", "except ArithmeticError: return False")


def _function(results: Sequence[Any]) -> _Function:
    names: dict[Expr, str] = {}
    if not (lines := _lines(results, names)):
        return lambda _: list(results)
    return _compiled(*lines, f"return [{', '.join(_text(each, names) for each in results)}]")


def _as_sum(value: Value) -> tuple[Any, ...]:
    """A constant, and then each coefficient and its term."""
    if not isinstance(value, Expr):
        return (value,)
    return value.args if value.op == "sum" else (0, 1, value)


@functools.lru_cache(maxsize=64)
def _shared_function(sums: tuple[tuple[Any, ...], ...]) -> _Function:
    """For sums without their constants."""
    return _function([affine(Expr("sum", (0, *terms)), 1, 0) if terms else 0 for terms in sums])


def _lines(roots: Iterable[Any], names: dict[Expr, str]) -> list[str]:
    """An assignment for each expression that has no name yet."""
    lines = []
    for expr in operands_first(roots, names):
        args = [_text(arg, names) for arg in expr.args]
        if expr.op == "symbol":
            text = f"symbols[{args[0]}]"
        elif expr.op == "product":
            text = " * ".join(args)
        elif expr.op == "sum":
            pairs = zip(args[1::2], args[2::2], strict=True)
            terms = [term if c == "(1)" else f"{c} * {term}" for c, term in pairs]
            text = " + ".join(terms + args[:1] * bool(expr.args[0]))
        else:
            text = OPERATIONS[expr.op].format(*args)
        names[expr] = f"v{len(names)}"
        lines.append(f"{names[expr]} = {text}")
    return lines


def _text(value: Any, names: dict[Expr, str]) -> str:
    """Only numbers and our own names reach the source."""
    if type(value) is Expr:
        return names[value]
    return f"({float(value)!r})" if isinstance(value, float) else f"({int(value)})"


@functools.lru_cache(maxsize=64)
def _compiled(*lines: str) -> _Function:
    scope: dict[str, Any] = dict(FUNCTIONS)
    exec("\n ".join(["def evaluate(symbols):", *lines]), scope)
    function: _Function = scope.pop("evaluate")
    return function


def evaluated(value: _Value, symbols: Sequence[int]) -> _Value:
    """A copy with an integer for each symbolic size, in tuples, lists, dicts and dataclasses."""
    found: dict[Expr, Any] = {}
    _mapped(value, lambda size: found.setdefault(size.expr, size), {})
    if not found:
        return value
    numbers = dict(zip(found, Evaluator(found.values())(symbols), strict=True))
    result: _Value = _mapped(value, lambda size: numbers[size.expr], {})
    return result


def _mapped(value: Any, change: Callable[[Any], Any], done: dict[int, Any]) -> Any:
    """Whatever holds no symbolic size is returned as it is."""
    if type(value) in (int, str, bool, float) or value is None:
        return value
    if is_symbolic(value):
        return change(value)
    if id(value) not in done:
        done[id(value)] = value
        parts = _parts(value)
        changed = {key: _mapped(part, change, done) for key, part in parts.items()}
        if any(changed[key] is not part for key, part in parts.items()):
            done[id(value)] = _rebuilt(value, changed)
    return done[id(value)]


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value if isinstance(value, dict) else {}


def _rebuilt(value: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(parts.values())
    if isinstance(value, dict):
        return parts
    fresh = object.__new__(type(value))  # `copy` cannot fill a frozen class's inherited slots
    getattr(fresh, "__dict__", {}).update(getattr(value, "__dict__", {}))
    for name, part in parts.items():
        object.__setattr__(fresh, name, part)
    return fresh
