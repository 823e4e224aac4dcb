"""Expressions of sizes, as plain data, and the polynomials that keep them in one form.

Every integer expression is a polynomial with whole coefficients. Its variables are *atoms*: the
symbols, and whatever a polynomial cannot say, such as a quotient or a maximum. Sums and products
are always multiplied out and sorted, so that `2 * (n + 1)` and `n + 2 + n` are one expression.
"""

from __future__ import annotations

import functools
import itertools
import math
import struct
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, TypeAlias, cast

from moorage._hashing import blake2b


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Expr:
    """An operation on numbers and other expressions. `OPERATIONS` says what each computes.

    A "symbol" has its number as its one argument. A "sum" has a constant, and then a coefficient
    and a term in turn, where a term is an atom or a "product" of atoms.
    """

    op: str
    args: tuple[Any, ...]
    digest: str = field(init=False)
    """It stands for the whole expression, so that comparing deep ones takes no time."""

    def __post_init__(self) -> None:
        digest = blake2b(f"{self.op}{self.args}".encode(), digest_size=12).hexdigest()
        object.__setattr__(self, "digest", digest)

    def __eq__(self, other: object) -> bool:
        return type(other) is Expr and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<size {self.digest}>"


Value: TypeAlias = int | Expr
Monomial: TypeAlias = tuple[Expr, ...]
"""A product of atoms, in order. The empty one is 1."""
Polynomial: TypeAlias = dict[Monomial, int]

_DIGEST = attrgetter("digest")


def _float32(value: float) -> float:
    rounded: float = struct.unpack("f", struct.pack("f", value))[0]
    return rounded


FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "floor": math.floor, "sqrt": math.sqrt, "float32": _float32
}  # fmt: skip
OPERATIONS: Mapping[str, str] = {
    "floordiv": "{} // {}",
    "mod": "{} % {}",
    "min": "{0} if {0} < {1} else {1}",
    "max": "{0} if {0} > {1} else {1}",
    "nonnegative": "1 if {} >= 0 else 0",
    "zero": "0 if {} else 1",
    "where": "{1} if {0} else {2}",
    # On floats, as exporters write for the size of a resized image. `floor` gives an int.
    "fadd": "1.0 * {} + {}",
    "fmul": "1.0 * {} * {}",
    "fdiv": "{} / {}",
    "sqrt": "sqrt({})",
    "float32": "float32({})",
    "floor": "floor({})",
}
"""Each atom but a symbol, as Python."""
APPLY: Mapping[str, Callable[..., Any]] = {
    op: eval(f"lambda a, b=0, c=0: {text.format('a', 'b', 'c')}", dict(FUNCTIONS))
    for op, text in OPERATIONS.items()
}


def polynomial(value: Value) -> Polynomial:
    if not isinstance(value, Expr):
        return {(): value} if value else {}
    if value.op != "sum":
        return {_monomial(value): 1}
    args = value.args
    terms = {_monomial(args[at + 1]): args[at] for at in range(1, len(args), 2)}
    if args[0]:
        terms[()] = args[0]
    return terms


def _monomial(term: Expr) -> Monomial:
    return term.args if term.op == "product" else (term,)


def expression(terms: Polynomial) -> Value:
    """The one form of a polynomial."""
    constant = terms.get((), 0)
    pairs = [
        (coefficient, atoms[0] if len(atoms) == 1 else _product(atoms))
        for atoms, coefficient in terms.items()
        if atoms and coefficient
    ]
    if not pairs:
        return constant
    if len(pairs) > 1:
        pairs.sort(key=lambda pair: pair[1].digest)
    elif not constant and pairs[0][0] == 1:
        return pairs[0][1]
    return Expr("sum", (constant, *itertools.chain.from_iterable(pairs)))


@functools.lru_cache(maxsize=1024)
def _product(atoms: Monomial) -> Expr:
    return Expr("product", atoms)


def affine(value: Value, scale: int, shift: int) -> Value:
    """`scale * value + shift`. Its terms keep their order, so it needs no polynomial."""
    if not isinstance(value, Expr):
        return scale * value + shift
    if not scale:
        return shift
    args: list[Any] = list(value.args) if value.op == "sum" else [0, 1, value]
    args[0] = scale * args[0] + shift
    if scale != 1:
        args[1::2] = [scale * coefficient for coefficient in args[1::2]]
    alone = len(args) == 3 and args[:2] == [0, 1]
    return cast("Expr", args[2]) if alone else Expr("sum", tuple(args))


def added(left: Polynomial, right: Polynomial, scale: int = 1) -> Polynomial:
    """`left + scale * right`."""
    total = dict(left)
    for atoms, coefficient in right.items():
        total[atoms] = total.get(atoms, 0) + scale * coefficient
    return {atoms: coefficient for atoms, coefficient in total.items() if coefficient}


def multiplied(left: Polynomial, right: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for (atoms, first), (others, second) in itertools.product(left.items(), right.items()):
        both = tuple(sorted(atoms + others, key=_DIGEST)) if atoms and others else atoms or others
        total[both] = total.get(both, 0) + first * second
    return {atoms: coefficient for atoms, coefficient in total.items() if coefficient}


def substituted(terms: Polynomial, values: Mapping[Expr, Polynomial]) -> Polynomial:
    """With some of its own atoms replaced. What lies inside an atom stays as it is."""
    total: Polynomial = {}
    for atoms, coefficient in terms.items():
        term: Polynomial = {(): coefficient}
        for atom in atoms:
            term = multiplied(term, values.get(atom, {(atom,): 1}))
        total = added(total, term)
    return total


def exact_quotient(dividend: Polynomial, divisor: Polynomial) -> Polynomial | None:
    """The result of long division, if that leaves no remainder."""

    def rank(atoms: Monomial) -> tuple[int, list[str]]:
        return len(atoms), [atom.digest for atom in reversed(atoms)]

    leading = max(divisor, key=rank)
    quotient: Polynomial = {}
    while dividend:
        top = max(dividend, key=rank)
        atoms = list(top)
        for atom in leading:
            if atom not in atoms:
                return None
            atoms.remove(atom)
        coefficient, remainder = divmod(dividend[top], divisor[leading])
        if remainder:
            return None
        quotient[tuple(atoms)] = coefficient
        dividend = added(dividend, multiplied({tuple(atoms): coefficient}, divisor), -1)
    return quotient


def operands_first(roots: Iterable[Any], done: Container[Expr] = ()) -> Iterator[Expr]:
    """Each expression under `roots` once, after its operands. It leaves out what is `done`."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in roots if type(root) is Expr][::-1]
    while stack:  # a memory plan is deeper than Python's own stack may be
        expr, opened = stack.pop()
        if opened:
            yield expr
        elif expr not in seen and expr not in done:
            seen.add(expr)
            stack.append((expr, True))
            stack += [(arg, False) for arg in expr.args if type(arg) is Expr]


def compute(expr: Expr, known: Mapping[Expr, Any], symbols: tuple[int, ...]) -> Any:
    """The value of an expression whose operands are `known`."""
    args = [known[arg] if type(arg) is Expr else arg for arg in expr.args]
    match expr.op:
        case "symbol":
            return symbols[args[0]]
        case "product":
            return math.prod(args)
        case "sum":
            return args[0] + sum(c * term for c, term in zip(args[1::2], args[2::2], strict=True))
    return APPLY[expr.op](*args)
