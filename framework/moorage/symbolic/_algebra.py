"""Arithmetic on expressions. Each result is simplified, so that equal sizes tend to look equal."""

import math
from collections.abc import Mapping
from typing import Any, cast

from moorage.symbolic._bounds import Bounds, Interval
from moorage.symbolic._expressions import (
    APPLY,
    Expr,
    Polynomial,
    Value,
    added,
    affine,
    exact_quotient,
    expression,
    multiplied,
    polynomial,
)


class Algebra:
    """Builds simplified expressions.

    Without `bounds`, it uses only what holds for all integers. A truth is 1 or 0.
    """

    def __init__(self, bounds: Bounds | None, equalities: Mapping[Expr, Value]) -> None:
        """Each atom among `equalities` is replaced whenever it is made."""
        self._bounds, self._equalities = bounds, equalities

    def bounds(self, value: Any) -> Interval:
        if type(value) is not Expr:
            return value, value
        return self._bounds.of(value) if self._bounds else (-math.inf, math.inf)

    def atom(self, op: str, *args: Any) -> Any:
        if op != "symbol" and not any(type(arg) is Expr for arg in args):
            return APPLY[op](*args)
        expr = Expr(op, args)
        if expr in self._equalities:
            return self._equalities[expr]
        least, most = self.bounds(expr)
        return least if least == most else expr

    def add(self, left: Value, right: Value) -> Value:
        if not isinstance(right, Expr):
            return affine(left, 1, right)
        return expression(added(polynomial(left), polynomial(right)))

    def sub(self, left: Value, right: Value) -> Value:
        if not isinstance(right, Expr):
            return affine(left, 1, -right)
        if not isinstance(left, Expr):
            return affine(right, -1, left)
        return expression(added(polynomial(left), polynomial(right), -1))

    def mul(self, left: Value, right: Value) -> Value:
        if not isinstance(right, Expr):
            return affine(left, right, 0)
        return expression(multiplied(polynomial(left), polynomial(right)))

    def floordiv(self, left: Value, right: Value) -> Value:
        if isinstance(right, Expr):
            common = math.gcd(*polynomial(right).values())  # `n * m // (2 * n)` is `m // 2`
            divisor = {atoms: c // common for atoms, c in polynomial(right).items()}
            if (quotient := exact_quotient(polynomial(left), divisor)) is None:
                return cast("Value", self.atom("floordiv", left, right))
            return self.floordiv(expression(quotient), common)
        if right < 0:
            return self.floordiv(self.sub(0, left), -right)
        terms = polynomial(left)
        whole = {atoms: c // right for atoms, c in terms.items() if not atoms or c % right == 0}
        rest = added(terms, whole, -right)
        return self.add(expression(whole), self._fraction(rest, right))

    def _fraction(self, terms: Polynomial, divisor: int) -> Value:
        """The quotient of terms that the divisor does not go into."""
        constant = terms.pop((), 0)
        if not terms:
            return 0
        if max(terms.values()) < 0:  # one form for both ways to round up
            opposite = added({(): divisor - 1 - constant}, terms, -1)
            return self.sub(0, self.floordiv(expression(opposite), divisor))
        common = math.gcd(divisor, *terms.values())
        inner = expression({atoms: c // common for atoms, c in terms.items()})
        constant, divisor = constant // common, divisor // common
        if isinstance(inner, Expr) and inner.op == "floordiv" and type(inner.args[1]) is int:
            dividend, first = inner.args  # halving twice is one division by four
            return self.floordiv(self.add(dividend, constant * first), first * divisor)
        quotient: Value = self.atom("floordiv", self.add(inner, constant), divisor)
        return quotient

    def mod(self, left: Value, right: Value) -> Any:
        if isinstance(right, Expr):
            exact = exact_quotient(polynomial(left), polynomial(right)) is not None
            return 0 if exact else self.atom("mod", left, right)
        rest = expression({atoms: c % right for atoms, c in polynomial(left).items()})
        least, most = self.bounds(rest)
        return rest if least >= 0 and most < right else self.atom("mod", rest, right)

    def min(self, left: Value, right: Value) -> Any:
        return self._extreme("min", left, right, self.sub(right, left))

    def max(self, left: Value, right: Value) -> Any:
        return self._extreme("max", left, right, self.sub(left, right))

    def _extreme(self, op: str, left: Value, right: Value, lead: Value) -> Any:
        """`lead` is how far the left one is ahead."""
        least, most = self.bounds(lead)
        if least >= 0 or most <= 0:
            return left if least >= 0 else right
        for outer, inner in ((left, right), (right, left)):
            if isinstance(outer, Expr) and outer.op == op and inner in outer.args:
                return outer
        return self.atom(op, *sorted((left, right), key=repr))

    def where(self, truth: Value, yes: Value, no: Value) -> Any:
        least, most = self.bounds(truth)
        if least == most or yes == no:
            return yes if least else no
        return self.atom("where", truth, yes, no)

    def ge(self, left: Value, right: Value) -> Any:
        terms, constant, common = self._difference(left, right)
        if not terms:
            return int(constant >= 0)
        terms = {atoms: c // common for atoms, c in terms.items()}
        if common > 0:
            return self.atom("nonnegative", expression(terms | {(): constant // common}))
        below = expression(terms | {(): -(constant // -common) - 1})
        return self.sub(1, self.atom("nonnegative", below))

    def eq(self, left: Value, right: Value) -> Any:
        terms, constant, common = self._difference(left, right)
        if not terms or constant % common:
            return int(not terms and not constant)
        terms = {atoms: c // common for atoms, c in (terms | {(): constant}).items()}
        return self.atom("zero", expression(terms))

    @staticmethod
    def _difference(left: Value, right: Value) -> tuple[Polynomial, int, int]:
        """Its terms, its constant, and a common factor that leaves the first term positive."""
        terms = added(polynomial(left), polynomial(right), -1)
        constant = terms.pop((), 0)
        first = min(terms, key=repr, default=())
        return terms, constant, math.gcd(*terms.values()) * (-1 if terms.get(first, 0) < 0 else 1)
