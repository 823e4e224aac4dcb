"""Sizes as expressions, for a backend that declares the capability `symbolic_sizes`."""

from moorage.symbolic import (
    Evaluator,
    SymInt,
    bounds,
    evaluated,
    known,
    maximum,
    minimum,
    typical,
    where,
)

__all__ = [
    "Evaluator",
    "SymInt",
    "bounds",
    "evaluated",
    "known",
    "maximum",
    "minimum",
    "typical",
    "where",
]
