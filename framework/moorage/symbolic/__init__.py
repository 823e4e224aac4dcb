"""Sizes as expressions, so that one program can serve many shapes.

Code that was written for integers runs once on `SymInt`s, inside a `Trace`. Its arithmetic builds
expressions of the model's open sizes, and each branch that it takes records a *condition*. What it
made then holds for every shape that meets them, and an `Evaluator` fills in the numbers.
"""

from moorage.symbolic._evaluation import Evaluator, evaluated
from moorage.symbolic._sizes import (
    SymFloat,
    SymInt,
    bounds,
    fingerprint,
    floating,
    is_symbolic,
    known,
    maximum,
    minimum,
    pinned,
    same,
    symbol,
    symbols,
    typical,
    where,
)
from moorage.symbolic._trace import Domain, Trace

__all__ = [
    "Domain",
    "Evaluator",
    "SymFloat",
    "SymInt",
    "Trace",
    "bounds",
    "evaluated",
    "fingerprint",
    "floating",
    "is_symbolic",
    "known",
    "maximum",
    "minimum",
    "pinned",
    "same",
    "symbol",
    "symbols",
    "typical",
    "where",
]
