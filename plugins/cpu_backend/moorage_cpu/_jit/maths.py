"""Elementary functions on vectors of float32, within 4 units in the last place.

The polynomials are least-squares fits at Chebyshev points, lowest power first.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from moorage_cpu._jit.values import FLOAT, INT32, INT64, Value

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds a small float to an integer. The sum's low bits are then the exponent field
# of two to that power.
_ROUNDER = 1.5 * 2**23 + 127

_EXP = (1.0, 1.0, 0.5, 0.16666517, 0.04166627, 0.008369144, 0.0013946195)
_TANH = (-0.33333296, 0.13331749, -0.053761173, 0.020700052, -0.0057657924)
# log2(1 - erf(x)) / x up to 4, and (2**x - 1) / x within a half of 0.
_LOG_ERFC = (
    -1.6279072, -0.91843927, -0.14837497, 0.028048472,
    -5.9752114e-4, -1.5495144e-3, 4.456167e-4, -4.2746018e-5,
)  # fmt: skip
_EXP2_LESS_ONE = (0.6931472, 0.2402265, 0.05550357, 0.009618057, 0.0013390867, 1.5461448e-4)
_ATANH = (2 / 3, 2 / 5, 2 / 7, 2 / 9)
# sin(x) / x up to a quarter turn, in powers of x * x.
_SIN = (1.0, -0.166666666, 0.00833333107, -0.000198408638, 2.75251889e-06, -2.38858632e-08)
# Pi in two doubles. The first has 29 bits, so its product with a count of half turns is exact.
_PI_HIGH = math.floor(math.pi * 2**27) / 2**27
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)
LARGEST_ANGLE = 2.0**20
"""`sin` and `cos` hold below this size."""


def exp(x: Value) -> Value:
    k = x.k
    # Arithmetic that underflows is slow, so what must give 0 is kept out of it.
    vanishes = x < -104.0
    fraction, rounded = _split_exp(k.select(vanishes, 0.0, k.min(x, 89.0)))
    return k.select(vanishes, 0.0, _scale(fraction, rounded))


def exp_of_nonpositive(x: Value) -> Value:
    """`exp` for what is not positive, and quicker. It gives 0 in place of a result below 1e-30."""
    return x.k.select(x < -69.0, 0.0, _exp_in_range(x.k.max(x, -69.0)))


def log(x: Value) -> Value:
    k = x.k
    tiny = x < 2.0**-126
    bits = k.select(tiny, x * 2.0**24, x).convert("bitcast", INT32)
    # x = mantissa * 2**power, with the mantissa between sqrt(1/2) and sqrt(2).
    power = (bits - 0x3F3504F3) >> 23
    f = (bits - (power << 23)).convert("bitcast", FLOAT) - 1.0
    exponent = k.select(tiny, power - 24, power).convert("sitofp", FLOAT)
    s = f / (f + 2.0)
    series = k.fma(s, k.fma(s * s, _polynomial(s * s, _ATANH), -f), f)
    result = k.fma(exponent, _LN2_HIGH, k.fma(exponent, _LN2_LOW, series))
    special = k.select(x < 0.0, math.nan, k.select(x.equals(0.0), -math.inf, x))
    return k.select((x > 0.0) & (x < math.inf), result, special)


def tanh(x: Value) -> Value:
    k, size = x.k, x.k.intrinsic("fabs", x)
    near = k.fma(size * (x * x), _polynomial(x * x, _TANH), size)
    far = 1.0 - 2.0 / (_exp_in_range(k.min(size, 10.0) * 2.0) + 1.0)
    return k.intrinsic("copysign", k.select(size < 0.625, near, far), x)


def erf(x: Value) -> Value:
    k, size = x.k, x.k.min(x.k.intrinsic("fabs", x), 4.0)
    logarithm = _polynomial(size, _LOG_ERFC)
    rounded = k.fma(size, logarithm, _ROUNDER)
    rest, scale = k.fma(size, logarithm, _ROUNDER - rounded), _two_to(rounded)
    # 1 - scale * 2**rest, in a form that keeps its precision near 0.
    result = k.fma(-scale, rest * _polynomial(rest, _EXP2_LESS_ONE), 1.0 - scale)
    return k.intrinsic("copysign", result, x)


def sin(x: Value) -> Value:
    return _sine(x, 0.0)


def cos(x: Value) -> Value:
    return _sine(x, 0.5)


def _sine(x: Value, half_turns: float) -> Value:
    """The sine of `x + half_turns * pi`. Whole half turns are taken off in double precision."""
    k, angle, rounder = x.k, x.convert("fpext", np.dtype(np.float64)), 1.5 * 2**52
    rounded = k.fma(angle, 1 / math.pi, half_turns) + rounder
    count = rounded - rounder - half_turns
    rest = (angle - count * _PI_HIGH - count * _PI_LOW).convert("fptrunc", FLOAT)
    value = k.max(k.min(rest * _polynomial(rest * rest, _SIN), 1.0), -1.0)
    odd = rounded.convert("bitcast", INT64).convert("trunc", INT32) << 31
    return (value.convert("bitcast", INT32) ^ odd).convert("bitcast", FLOAT)


def across(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """The lanes of a vector, combined in pairs."""
    distance = vector.lanes // 2
    while distance:
        partners = [lane ^ distance for lane in range(vector.lanes)]
        vector = combine(vector, vector.shuffle(vector, partners))
        distance //= 2
    return vector if vector.lanes == 1 else vector.lane(0)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.k.number(coefficients[-1], FLOAT)
    for coefficient in reversed(coefficients[:-1]):
        total = x.k.fma(total, x, coefficient)
    return total


def _split_exp(x: Value) -> tuple[Value, Value]:
    """`exp(x)` as a fraction near 1, and the power of two that scales it plus `_ROUNDER`."""
    k = x.k
    rounded = k.fma(x, 1 / math.log(2), _ROUNDER)
    power = rounded - _ROUNDER
    rest = k.fma(power, -_LN2_LOW, k.fma(power, -_LN2_HIGH, x))
    return _polynomial(rest, _EXP), rounded


def _exp_in_range(x: Value) -> Value:
    """For arguments whose result is a normal float."""
    fraction, rounded = _split_exp(x)
    return fraction * _two_to(rounded)


def _two_to(rounded: Value) -> Value:
    return (rounded.convert("bitcast", INT32) << 23).convert("bitcast", FLOAT)


def _scale(fraction: Value, rounded: Value) -> Value:
    """For a power that may lie outside the range of normal floats."""
    k, power = fraction.k, rounded - _ROUNDER
    if k.target.family == "avx512" and fraction.lanes == k.target.lanes:
        every, as_usual = k.number(-1, np.dtype(np.int16)), k.number(4, INT32)
        name = "llvm.x86.avx512.mask.scalef.ps.512"
        return k.call(name, fraction, fraction, power, fraction, every, as_usual)
    half = k.fma(power, 0.5, _ROUNDER)
    return fraction * _two_to(half) * _two_to(rounded - (half - _ROUNDER))
