"""Symbolic sizes compute what Python's integers do, wherever their conditions hold."""

import operator

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from moorage.errors import StateError
from moorage.symbolic import (
    Evaluator,
    Trace,
    bounds,
    evaluated,
    floating,
    known,
    maximum,
    minimum,
    symbols,
    where,
)

RANGES = [(0, 12), (1, 9), (-6, 6)]
FUNCTIONS = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod),
    *(minimum, maximum, min, max, operator.lt, operator.ge, operator.eq, operator.ne),
    lambda a, b: where(a > b, a + 1, b * 2),
    lambda a, b: a if a == b else abs(b),
    lambda a, b: (a > 0) & (b <= 3) | (a == b),
    lambda a, b: -(-a // 4) + (b + 1) // 2 // 3,
    lambda a, b: int(a) + b.bit_length(),
    lambda a, b: 7 if known(a >= b) and a < b else 0,
]
points = st.tuples(*(st.integers(*each) for each in RANGES))
programs = st.lists(
    st.tuples(st.sampled_from(FUNCTIONS), st.integers(0, 99), st.integers(0, 99)), max_size=8
)


def results(program, inputs):
    values = [*inputs, 2, -3, 4]
    for function, left, right in program:
        values.append(function(values[left % len(values)], values[right % len(values)]))
    return values


def traced(program, example, equalities=None):
    trace = Trace(example, RANGES, equalities)
    try:
        return trace, trace.run(lambda: results(program, symbols()))
    except ZeroDivisionError:
        assume(False)


@settings(max_examples=1500)
@given(programs, points, st.lists(points, max_size=8), st.booleans())
def test_a_trace_is_right_for_every_point_of_its_domain(program, example, others, twice):
    trace, sizes = traced(program, example)
    if twice:
        trace, sizes = traced(program, example, trace.equalities())
    holds, evaluate = Evaluator.of_domain(trace.domain), Evaluator(sizes)
    limits = Trace.within(trace.domain).run(lambda: list(map(bounds, sizes)))
    assert holds(example)
    for point in filter(holds, (example, *others)):
        expected = results(program, point)
        assert evaluate(point) == expected == evaluated(sizes, point)
        assert all(low <= each <= high for each, (low, high) in zip(expected, limits, strict=True))


def test_equal_sizes_are_known_to_be_equal_without_a_condition():
    def facts():
        n, m, _ = symbols()
        return [
            2 * (n + 1) == n + 2 + n,
            m * (n + 3) * 64 // (n + 3) == 64 * m,
            ((n + 1) // 2 + 1) // 2 == -(-n // 4),
            (64 * n * m + 128) % 64 == 0,
            m * n >= n,
        ]

    trace = Trace((5, 2, 0), RANGES)
    assert trace.run(facts) == [True] * 5
    assert trace.domain.conditions == ()


@pytest.mark.parametrize(
    "pin", [int, float, range, hash, np.zeros, lambda n: n / 2, lambda n: [0] * n]
)
def test_whatever_needs_a_plain_number_pins_the_size(pin):
    trace = Trace((5, 2, 0), RANGES)
    trace.run(lambda: pin(symbols()[0]))
    holds = Evaluator.of_domain(trace.domain)
    assert trace.domain.pinned and holds((5, 9, 1)) and not holds((6, 2, 0))


def test_a_size_has_no_value_outside_its_trace():
    size = Trace((5, 2, 0), RANGES).run(symbols)[0]
    assert evaluated({"a": (size * 3 + 1, "text")}, (2, 0, 0)) == {"a": (7, "text")}
    with pytest.raises(StateError, match="no value here"):
        bool(size > 3)


def test_floats_that_only_a_condition_keeps_finite_survive_a_second_trace():
    def work():
        n, m = symbols()
        assert 0 < n < 1000
        grown = floating("float32", floating("fmul", n * n * n, 1.5))
        halved = floating("floor", floating("fdiv", grown, floating("fadd", n, 0.0)))
        assert halved == m
        return halved

    first = Trace((4, 24), [(0, 2**63 - 1)] * 2)
    first.run(work)
    assert evaluated(first.again().run(work), (6, 54)) == 54
