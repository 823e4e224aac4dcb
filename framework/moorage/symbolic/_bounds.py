"""The least and the most that an expression can be, by interval arithmetic."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias, cast

from moorage.symbolic._expressions import APPLY, Expr, operands_first, polynomial, substituted

Interval: TypeAlias = tuple[Any, Any]


class Bounds:
    """Bounds that follow from the symbols' ranges, and from what was learnt since."""

    def __init__(self, ranges: Sequence[Interval]) -> None:
        self._ranges = ranges
        self._learnt: dict[Expr, Interval] = {}
        self._found: dict[Expr, Interval] = {}

    def of(self, value: Any) -> Interval:
        if type(value) is not Expr:
            return value, value
        if (found := self._found.get(value)) is None:
            for expr in operands_first([value], self._found):
                least, most = self._derive(expr)
                low, high = self._learnt.get(expr, (least, most))
                found = self._found[expr] = max(least, low), min(most, high)
        return cast("Interval", found)

    def narrow(self, expr: Expr, least: float, most: float) -> None:
        low, high = self.of(expr)
        self._learnt[expr] = self._found[expr] = max(low, least), min(high, most)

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
        # All the other operations only rise, or only fall, with each operand.
        corners = list(itertools.starmap(APPLY[expr.op], itertools.product(*operands)))
        return min(corners), max(corners)

    def _polynomial(self, expr: Expr) -> Interval:
        terms = polynomial(expr)
        spans = {atom: self.of(atom) for atoms in terms for atom in atoms}
        signs = {coefficient > 0 for atoms, coefficient in terms.items() if atoms}
        linear = all(len(atoms) <= 1 for atoms in terms)
        if linear or (len(signs) == 1 and all(low >= 0 for low, _ in spans.values())):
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
