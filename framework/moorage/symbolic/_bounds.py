"""The least and the most that an expression can be, by interval arithmetic."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from moorage.symbolic._expressions import APPLY, Expr, polynomial, substituted

Interval: TypeAlias = tuple[Any, Any]
_ANY = -(2**1024), 2**1024
"""Past every float, for arithmetic that is safe only under conditions that are not known yet."""


class Bounds:
    """Bounds that follow from the symbols' ranges, and from what was learnt since."""

    def __init__(self, ranges: Sequence[Interval]) -> None:
        self._ranges = ranges
        self._learnt: dict[str, Interval] = {}
        self._found: dict[str, Interval] = {}
        """Both go by digest, which is quicker to look up than its expression."""

    def of(self, value: Any) -> Interval:
        if type(value) is not Expr:
            return value, value
        found, waiting = self._found, [value]
        while value.digest not in found:  # no recursion, as a memory plan may be too deep for it
            expr = waiting[-1]
            if unknown := [a for a in expr.args if type(a) is Expr and a.digest not in found]:
                waiting += unknown
            elif waiting.pop().digest not in found:
                least, most = self._derive(expr)
                low, high = self._learnt.get(expr.digest, (least, most))
                found[expr.digest] = max(least, low), min(most, high)
        return found[value.digest]

    def narrow(self, expr: Expr, least: float, most: float) -> None:
        low, high = self.of(expr)
        self._learnt[expr.digest] = self._found[expr.digest] = max(low, least), min(high, most)

    def forget(self) -> None:
        """Work all bounds out again, so that they gain from a narrowing."""
        self._found.clear()

    def _derive(self, expr: Expr) -> Interval:
        if expr.op == "symbol":
            return self._ranges[int(expr.args[0])]
        if expr.op in ("sum", "product"):
            return self._polynomial(expr)
        first, *others = operands = [self.of(arg) for arg in expr.args]
        match expr.op:
            case "zero":
                return int(first == (0, 0)), int(first[0] <= 0 <= first[1])
            case "where":
                sides = others if first[0] != first[1] else [others[0 if first[0] else 1]]
                return min(side[0] for side in sides), max(side[1] for side in sides)
            case "mod":
                return min(others[0][0] + 1, 0), max(others[0][1] - 1, 0)
            case "floordiv" if others[0][0] <= 0 <= others[0][1]:
                return -max(map(abs, first)), max(map(abs, first))
            case "fdiv" if others[0][0] <= 0 <= others[0][1]:
                return _ANY
        # All the other operations only rise, or only fall, with each operand.
        try:
            corners = list(itertools.starmap(APPLY[expr.op], itertools.product(*operands)))
        except (ArithmeticError, ValueError):
            return _ANY
        finite = all(type(corner) is int or math.isfinite(corner) for corner in corners)
        return (min(corners), max(corners)) if finite else _ANY

    def _polynomial(self, expr: Expr) -> Interval:
        if expr.op == "sum" and all(term.op != "product" for term in expr.args[2::2]):
            least = most = expr.args[0]
            for coefficient, term in zip(expr.args[1::2], expr.args[2::2], strict=True):
                low, high = self.of(term)[:: 1 if coefficient > 0 else -1]
                least, most = least + coefficient * low, most + coefficient * high
            return least, most
        terms = polynomial(expr)
        spans = {atom: self.of(atom) for atoms in terms for atom in atoms}
        signs = {coefficient > 0 for atoms, coefficient in terms.items() if atoms}
        if len(signs) == 1 and all(low >= 0 for low, _ in spans.values()):
            least = most = 0
            for atoms, coefficient in terms.items():
                low, high = (
                    coefficient * math.prod(spans[a][end] for a in atoms) for end in (0, 1)
                )
                least, most = least + min(low, high), most + max(low, high)
            return least, most
        # Counting atoms from their least values shows that `a * b - a` is not negative.
        shifts = {atom: {(atom,): 1, (): low} for atom, (low, _) in spans.items() if low}
        shifted = substituted(terms, shifts) if shifts else dict(terms)
        least = most = shifted.pop((), 0)
        for atoms, coefficient in shifted.items():
            reach = coefficient * math.prod(spans[atom][1] - spans[atom][0] for atom in atoms)
            least, most = least + min(reach, 0), most + max(reach, 0)
        return least, most
