"""Elementary functions on vectors of float32, within 3 units in the last place.

The polynomials are least-squares fits at Chebyshev points, lowest power first.
"""

import math
from collections.abc import Callable, Sequence

from moorage_cpu._jit.values import FLOAT, INT32, Value

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds a small float to an integer, which is then found in the sum's low bits.
_ROUNDER = 1.5 * 2**23

_EXP = (1.0, 1.0, 0.5, 0.16666517, 0.04166627, 0.008369144, 0.0013946195)
_TANH = (-0.33333296, 0.13331749, -0.053761173, 0.020700052, -0.0057657924)
_ERF = (1.1283791, -0.37612626, 0.11283597, -0.026854329, 0.005189312, -8.018855e-4, 7.8824974e-5)
_LOG_ERFC = (
    -8.683326e-4, -1.1249281, -0.6417638, -0.099944204, 0.020319186, -0.002568082, 1.4787259e-4,
)  # fmt: skip
_ATANH = (2 / 3, 2 / 5, 2 / 7, 2 / 9)


def exp(x: Value) -> Value:
    k = x.k
    # Arithmetic that underflows is slow, so what must give 0 is kept out of it.
    vanishes = x < -104.0
    fraction, power = _split_exp(k.select(vanishes, 0.0, k.min(x, 89.0)))
    # Two factors, since the power alone may lie outside the range of normal floats.
    half = power >> 1
    return k.select(vanishes, 0.0, fraction * _two_to(half) * _two_to(power - half))


def decay(x: Value) -> Value:
    """`exp` for what is not positive, and quicker. It gives 0 in place of a result below 1e-30."""
    return x.k.select(x < -69.0, 0.0, _tame_exp(x.k.max(x, -69.0)))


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
    far = 1.0 - 2.0 / (_tame_exp(k.min(size, 10.0) * 2.0) + 1.0)
    return k.intrinsic("copysign", k.select(size < 0.625, near, far), x)


def erf(x: Value) -> Value:
    k, size = x.k, x.k.intrinsic("fabs", x)
    near = size * _polynomial(x * x, _ERF)
    far = 1.0 - _tame_exp(_polynomial(k.min(size, 4.0), _LOG_ERFC))
    return k.intrinsic("copysign", k.select(size < 1.0, near, far), x)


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
    """`exp(x)` as a fraction near 1, and the power of two that scales it."""
    k = x.k
    shifted = k.fma(x, 1 / math.log(2), _ROUNDER)
    power = shifted - _ROUNDER
    rest = k.fma(power, -_LN2_LOW, k.fma(power, -_LN2_HIGH, x))
    return _polynomial(rest, _EXP), shifted.convert("bitcast", INT32) - 0x4B400000


def _tame_exp(x: Value) -> Value:
    """For arguments whose result is a normal float."""
    fraction, power = _split_exp(x)
    return fraction * _two_to(power)


def _two_to(power: Value) -> Value:
    return ((power + 127) << 23).convert("bitcast", FLOAT)
