"""The vector functions, against the C library in double precision."""

import math

import numpy as np
import pytest

from tests.support.models import single

FUNCTIONS = {"Exp": np.exp, "Log": np.log, "Tanh": np.tanh, "Erf": np.vectorize(math.erf)}
FUNCTIONS |= {"Sin": np.sin, "Cos": np.cos}
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 1e-45, 1e-38, 3e38, -3e38, 88.7, 88.8, -103.9]


def arguments():
    random = np.random.default_rng(0)
    any_float = random.integers(0, 2**32, 20_000, np.uint32).view(np.float32)
    usual = [random.uniform(-scale, scale, 20_000) for scale in (1, 5, 110)]
    usual.append(random.integers(-600_000, 600_000, 20_000) * (np.pi / 2))  # next to zeros
    return np.concatenate([SPECIAL, any_float[~np.isnan(any_float)], *usual], dtype=np.float32)


@pytest.mark.parametrize("op", FUNCTIONS)
def test_a_function_is_within_four_units_in_the_last_place(run, op):
    x = arguments()
    (actual,) = run(*single(op, x)).values()
    with np.errstate(all="ignore"):
        exact = FUNCTIONS[op](x.astype(np.float64))
        rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    units = np.abs(actual[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))
    assert units.max() <= 4, f"at {x[finite][units.argmax()]}"


@pytest.mark.parametrize("op", ["Tanh", "Erf"])
def test_an_odd_function_keeps_the_sign_of_zero_and_reaches_one(run, op):
    (actual,) = run(*single(op, np.float32([0.0, -0.0, 20, -np.inf]))).values()
    assert actual.tobytes() == np.float32([0.0, -0.0, 1, -1]).tobytes()


def test_a_sine_keeps_the_sign_of_zero_and_stays_within_one(run):
    peak = np.pi / 2 + np.linspace(-1e-3, 1e-3, 4000)
    (actual,) = run(*single("Sin", np.float32([-0.0, *peak]))).values()
    assert (np.signbit(actual[0]), actual.max()) == (True, 1)


@pytest.mark.parametrize("op", ["Min", "Max"])
def test_a_nan_on_either_side_of_an_extreme_is_passed_on(run, op):
    a, b = np.float32([np.nan, 1, np.nan] * 7), np.float32([1, np.nan, np.nan] * 7)
    (actual,) = run(*single(op, a, b)).values()
    assert np.isnan(actual).all()


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_integer_division_never_traps(run, dtype):
    least = np.iinfo(dtype).min
    a, b = np.array([least, 7, -7, 7], dtype), np.array([-1, 0, 2, -2], dtype)
    (actual,) = run(*single("Div", a, b)).values()
    assert actual.tolist() == [least, 0, -3, -3]
