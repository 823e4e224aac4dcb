"""One run of some code on symbolic sizes, and the conditions under which its result holds."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any, TypeVar

from moorage.symbolic._algebra import Algebra
from moorage.symbolic._bounds import Bounds
from moorage.symbolic._expressions import (
    Expr,
    Polynomial,
    Value,
    compute,
    expression,
    operands_first,
    polynomial,
    substituted,
)

_Result = TypeVar("_Result")
_TYPICAL = 1 << 12

current: ContextVar[Trace | None] = ContextVar("trace", default=None)


@dataclass(frozen=True, slots=True)
class Domain:
    """The values of the symbols for which something holds."""

    ranges: tuple[tuple[int, int], ...] = ()
    """The least and the most of each symbol. Whoever gives the symbols checks these."""
    conditions: tuple[tuple[Expr, bool], ...] = ()
    """Truths, each with the value that it must have."""
    example: tuple[int, ...] = ()
    """The values that it was traced for."""
    pinned: bool = False
    """Whether some code needed a plain integer, so that a condition fixes its value."""


class Trace:
    """Follows the path that code takes for one example of the symbols, and records why."""

    def __init__(
        self,
        example: Sequence[int],
        ranges: Sequence[tuple[int, int]],
        equalities: Mapping[Expr, Value] | None = None,
    ) -> None:
        """`equalities` come from an earlier trace of the same example, and are conditions too."""
        self._example, self._ranges = tuple(example), tuple(ranges)
        self._bounds = Bounds(self._ranges)
        self._conditions: dict[Expr, bool] = {}
        self._pinned = False
        self._values: dict[Expr, Any] = {}
        self._large = tuple(min(max(_TYPICAL, least), most) for least, most in self._ranges)
        self._typical: dict[Expr, Any] = {}
        self.results: dict[tuple[object, ...], Any] = {}
        """What each operation gave. A model's layers repeat, and so does their arithmetic."""
        self.algebra = Algebra(self._bounds, {})
        for atom, value in (equalities or {}).items():
            self.decide(self.algebra.eq(atom, value))
        self.algebra = Algebra(self._bounds, equalities or {})

    @classmethod
    def within(cls, domain: Domain) -> Trace:
        """A trace that starts with all that is known in a domain."""
        trace = cls(domain.example, domain.ranges)
        for truth, holds in domain.conditions:
            trace._record(truth, holds)
        return trace

    def again(self) -> Trace:
        """A second trace of the same example, which knows from its start which sizes are equal."""
        trace = Trace(self._example, self._ranges, self.equalities())
        trace._pinned = self._pinned  # what is pinned here is a plain number there
        return trace

    @property
    def domain(self) -> Domain:
        return Domain(self._ranges, tuple(self._conditions.items()), self._example, self._pinned)

    def run(self, work: Callable[..., _Result], *arguments: Any) -> _Result:
        """Call `work`. Its arithmetic and its comparisons of sizes come here."""
        context = copy_context()
        context.run(current.set, self)
        return context.run(work, *arguments)

    def decide(self, value: Value) -> bool:
        """Whether the example's value is other than 0, which is a condition from now on."""
        if not isinstance(value, Expr):
            return bool(value)
        holds = bool(self._at(value, self._example, self._values))
        if value.op == "sum" and value.args[:2] == (1, -1) and len(value.args) == 3:
            negated = value.args[2]
            if negated.op in ("zero", "nonnegative"):
                self._record(negated, not holds)
                return holds
        if value.op in ("zero", "nonnegative"):
            self._record(value, holds)
        else:
            self.decide(self.algebra.eq(value, 0))
        return holds

    def pin(self, value: Expr) -> Any:
        """The example's value, which is a condition from now on."""
        found = self._at(value, self._example, self._values)
        if isinstance(found, float):
            for symbol in (each for each in operands_first([value]) if each.op == "symbol"):
                self.pin(symbol)
        elif isinstance(truth := self.algebra.eq(value, found), Expr):
            self._pinned = True
            self.decide(truth)
        return found

    def typical(self, value: Expr) -> Any:
        """The value where all symbols are large. It is the same whichever example is traced."""
        try:
            return self._at(value, self._large, self._typical)
        except (ArithmeticError, ValueError):
            return 0

    def equalities(self) -> dict[Expr, Value]:
        """Atoms that the conditions make equal to something else, such as another input's length.

        A second trace that replaces them sees which sizes are the same.
        """
        equations = [t.args[0] for t, holds in self._conditions.items() if t.op == "zero" and holds]
        age = {expr: number for number, expr in enumerate(self._values)}
        solved: dict[Expr, Polynomial] = {}
        for equation in equations:
            terms = substituted(polynomial(equation), solved)
            if solutions := _solutions(terms):
                atom = max(solutions, key=lambda atom: _substitution_rank(atom, age))
                latest = {atom: solutions[atom]}
                solved = {old: substituted(value, latest) for old, value in solved.items()} | latest
        return {atom: expression(value) for atom, value in solved.items()}

    def _record(self, truth: Expr, holds: bool) -> None:
        least, most = self._bounds.of(truth)
        if least == most:
            return
        self._conditions[truth] = holds
        self._bounds.narrow(truth, int(holds), int(holds))
        terms = polynomial(truth.args[0])
        edge = -terms.pop((), 0)
        subject = expression(terms)
        assert isinstance(subject, Expr)
        low, high = self._bounds.of(subject)
        if truth.op == "nonnegative":
            self._bounds.narrow(subject, *((edge, math.inf) if holds else (-math.inf, edge - 1)))
        elif holds:
            self._bounds.narrow(subject, edge, edge)
        else:
            self._bounds.narrow(subject, low + (low == edge), high - (high == edge))
        if subject.op not in ("sum", "product") and self._bounds.of(subject) != (low, high):
            self._bounds.forget()
            self.results.clear()

    @staticmethod
    def _at(value: Expr, symbols: tuple[int, ...], known: dict[Expr, Any]) -> Any:
        if value not in known:
            for expr in operands_first([value], known):
                known[expr] = compute(expr, known, symbols)
        return known[value]


def _solutions(terms: Polynomial) -> dict[Expr, Polynomial]:
    """The ways to solve `terms = 0` for an atom, which must rise with all the others."""
    solutions = {}
    for atoms, sign in terms.items():
        if len(atoms) == 1 and abs(sign) == 1:
            rest = {others: -sign * c for others, c in terms.items() if others != atoms}
            if all(c > 0 and atoms[0] not in others for others, c in rest.items() if others):
                solutions[atoms[0]] = rest
    return solutions


def _substitution_rank(atom: Expr, age: Mapping[Expr, int]) -> tuple[int, int]:
    """Of two atoms, the later one gives way. Symbols are the earliest."""
    return (0, atom.args[0]) if atom.op == "symbol" else (1, age.get(atom, 0))
