"""`SymInt`, a size that stands for many, and the functions that choose without a branch.

All the functions take plain integers too. They are typed for `int`, as is the code that uses them.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from moorage.errors import StateError
from moorage.symbolic._algebra import Algebra
from moorage.symbolic._expressions import Expr
from moorage.symbolic._trace import Trace, current

_UNTRACED = Algebra(None, {})
_LARGEST_FLOAT = 1e30


def _trace() -> Trace:
    if (trace := current.get()) is None:
        raise StateError(
            "A symbolic size has no value here. Compare sizes in `specialise`, or evaluate them."
        )
    return trace


def _apply(name: str, *values: Any) -> Any:
    trace = current.get()
    key = (name, *[value.expr.digest if type(value) is SymInt else value for value in values])
    if trace is None or (result := trace.results.get(key)) is None:
        operands = [each.expr if type(each) is SymInt else operator.index(each) for each in values]
        result = _wrapped(getattr(trace.algebra if trace else _UNTRACED, name)(*operands))
        if trace is not None:
            trace.results[key] = result
    return result


def _wrapped(value: Any) -> Any:
    return SymInt(value) if type(value) is Expr else value


def _binary(name: str, compute: Callable[[Any, Any], Any]) -> Callable[[SymInt, Any], Any]:
    """An operator. With anything but an integer, the size is pinned and acts as an `int`."""

    def method(self: SymInt, other: Any) -> Any:
        if type(other) in (SymInt, int, bool) or isinstance(other, np.integer):
            return compute(self, other)
        if isinstance(other, float | np.floating):
            return getattr(float(self), name)(other)
        return NotImplemented

    return method


def _product(size: SymInt, factor: Any) -> Any:
    return size if type(factor) is int and factor == 1 else _apply("mul", size, factor)


def _sum(size: SymInt, term: Any) -> Any:
    return size if type(term) is int and not term else _apply("add", size, term)


def _divided(name: str, dividend: Any, divisor: Any) -> Any:
    if type(divisor) is SymInt and current.get() is None:
        return _apply(name, dividend, divisor)
    if not divisor:
        raise ZeroDivisionError("integer division or modulo by zero")
    return _apply(name, dividend, divisor)


def _truth(value: Any) -> Any:
    """What is settled is a `bool`, as it would be with integers."""
    if type(value) is not SymInt:
        return bool(value)
    least, most = bounds(value)
    return bool(least) if least == most else value


def _bitwise(name: str, compute: Callable[[int, int], int]) -> Callable[[Any, Any], Any]:
    def combine(left: Any, right: Any) -> Any:
        truths = all(bounds(side)[0] >= 0 and bounds(side)[1] <= 1 for side in (left, right))
        return _truth(_apply(name, left, right)) if truths else compute(int(left), int(right))

    return combine


class SymInt:
    """An integer that depends on the model's open sizes.

    `+`, `-`, `*`, `//` and `%` give another. So does a comparison, as 1 or 0, and `&` and `|` join
    two of those. Branching on one takes the side that the shape at hand takes, and limits the
    result to shapes that would do the same. `int`, `float`, `range`, `hash` and NumPy *pin* it: the
    result then holds for this one value.
    """

    __slots__ = ("expr",)
    __array_priority__ = 100  # NumPy's scalars then leave their arithmetic to this class

    def __init__(self, expr: Expr) -> None:
        self.expr = expr

    __add__ = __radd__ = _binary("__add__", _sum)
    __sub__ = _binary("__sub__", lambda a, b: _apply("sub", a, b))
    __rsub__ = _binary("__rsub__", lambda a, b: _apply("sub", b, a))
    __floordiv__ = _binary("__floordiv__", lambda a, b: _divided("floordiv", a, b))
    __rfloordiv__ = _binary("__rfloordiv__", lambda a, b: _divided("floordiv", b, a))
    __mod__ = _binary("__mod__", lambda a, b: _divided("mod", a, b))
    __rmod__ = _binary("__rmod__", lambda a, b: _divided("mod", b, a))
    __mul__ = __rmul__ = _binary("__mul__", _product)
    __truediv__ = _binary("__truediv__", lambda a, b: int(a) / int(b))
    __rtruediv__ = _binary("__rtruediv__", lambda a, b: int(b) / int(a))
    __ge__ = _binary("__ge__", lambda a, b: _truth(_apply("ge", a, b)))
    __le__ = _binary("__le__", lambda a, b: _truth(_apply("ge", b, a)))
    __gt__ = _binary("__gt__", lambda a, b: _truth(_apply("ge", a, b + 1)))
    __lt__ = _binary("__lt__", lambda a, b: _truth(_apply("ge", b, a + 1)))
    __eq__ = _binary("__eq__", lambda a, b: _truth(_apply("eq", a, b)))
    __ne__ = _binary("__ne__", lambda a, b: _truth(1 - _apply("eq", a, b)))
    __and__ = __rand__ = _binary("__and__", _bitwise("min", operator.and_))
    __or__ = __ror__ = _binary("__or__", _bitwise("max", operator.or_))

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return _apply("max", self, -self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __pow__(self, exponent: int) -> Any:
        return math.prod([self] * exponent) if exponent >= 0 else int(self) ** exponent

    def __bool__(self) -> bool:
        least, most = bounds(self)
        return least > 0 or most < 0 or (least != most and _trace().decide(self.expr))

    def __index__(self) -> int:
        value: int = _trace().pin(self.expr)
        return value

    def __float__(self) -> float:
        return float(int(self))

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(self.expr)

    def bit_length(self) -> int:
        """It holds for the sizes between the same two powers of two."""
        return next(bits for bits in itertools.count() if abs(self) < 1 << bits)


class SymFloat:
    """A float that a model computes from its sizes. `floating` makes one, and `float` pins it."""

    __slots__ = ("expr",)

    def __init__(self, expr: Expr) -> None:
        self.expr = expr

    def __float__(self) -> float:
        return float(_trace().pin(self.expr))


def floating(op: str, *values: Any) -> Any:
    """One of the `OPERATIONS` on floats. It pins operands that might fail, and then gives None if
    they do.
    """
    if any(value is None for value in values):
        return None
    algebra = _trace().algebra if any(map(is_symbolic, values)) else _UNTRACED
    operands = [value.expr if is_symbolic(value) else value for value in values]
    spans = [algebra.bounds(operand) for operand in operands]
    safe = all(-_LARGEST_FLOAT < end < _LARGEST_FLOAT for span in spans for end in span)
    least, most = spans[-1]
    if not safe or (op == "fdiv" and least < 1e-6 and most > -1e-6) or (op == "sqrt" and least < 0):
        operands = [float(value) for value in values]
    try:
        result = algebra.atom(op, *operands)
    except (ArithmeticError, ValueError):
        return None
    return (SymInt if op == "floor" else SymFloat)(result) if type(result) is Expr else result


def symbols() -> list[int]:
    """The symbols of the trace that is under way."""
    trace = _trace()
    return [_wrapped(trace.algebra.atom("symbol", n)) for n in range(len(trace.domain.ranges))]


def symbol(number: int) -> int:
    """A symbol by its number, outside any trace."""
    result: int = _wrapped(Expr("symbol", (number,)))
    return result


def is_symbolic(value: object) -> bool:
    return type(value) in (SymInt, SymFloat)


def pinned(value: Any) -> Any:
    """The plain number for the shape at hand."""
    return float(value) if type(value) is SymFloat else int(value) if is_symbolic(value) else value


def known(truth: object) -> bool:
    """Whether a comparison is sure to hold for every shape. It adds no condition.

    Use it to choose a shortcut, where the long way is right in either case.
    """
    return bounds(truth)[0] > 0 if type(truth) is SymInt else bool(truth)


def same(left: Sequence[int], right: Sequence[int]) -> bool:
    """Whether two shapes are `known` to be equal."""
    return len(left) == len(right) and all(
        a is b or known(a == b) for a, b in zip(left, right, strict=True)
    )


def where(truth: object, yes: int, no: int) -> int:
    """`yes if truth else no`, decided in each run."""
    result: int = _apply("where", truth, yes, no) if type(truth) is SymInt else yes if truth else no
    return result


def minimum(*sizes: int) -> int:
    """`min`, decided in each run."""
    return _extreme("min", min, sizes)


def maximum(*sizes: int) -> int:
    """`max`, decided in each run."""
    return _extreme("max", max, sizes)


def _extreme(name: str, plain: Callable[[Sequence[int]], int], sizes: Sequence[int]) -> int:
    if SymInt not in map(type, sizes):
        return plain(sizes)
    result: int = functools.reduce(functools.partial(_apply, name), sizes)
    return result


def bounds(size: Any) -> tuple[int, int]:
    """The least and the most that a size can be, as far as is known."""
    if type(size) is not SymInt:
        return size, size
    trace = current.get()
    return (trace.algebra if trace else _UNTRACED).bounds(size.expr)


def typical(size: Any) -> int:
    """A size where the open ones are large, for a choice that only affects speed.

    It adds no condition, and does not depend on the shape at hand.
    """
    result: int = _trace().typical(size.expr) if type(size) is SymInt else size
    return result


def fingerprint(value: Any) -> Hashable:
    """Sizes, in tuples and in dataclasses with slots, as a key for a dict. It pins none."""
    if isinstance(value, tuple):
        return tuple([item if type(item) is int else fingerprint(item) for item in value])
    if (
        names := getattr(value, "__dataclass_fields__", None)
        if not hasattr(value, "__dict__")
        else None
    ):
        return type(value), *[fingerprint(getattr(value, name)) for name in names]
    key: Hashable = value.expr if is_symbolic(value) else value
    return key
