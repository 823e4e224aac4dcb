"""A result that fits its integer type is exact. Python's integers are the oracle."""

from fractions import Fraction

import numpy as np
import pytest

from tests.support.models import single


def test_the_mean_of_int32_values_whose_sum_is_too_large(run):
    assert run(*single("ReduceMean", np.full(5000, 1_000_000, np.int32))).item() == 1_000_000


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_means_are_truncated_towards_zero(run, dtype):
    random, limits = np.random.default_rng(0), np.iinfo(dtype)
    large = random.integers(limits.min, limits.max, (40, 7), dtype)
    small = random.integers(max(limits.min, -20), 20, (40, 7), dtype)
    x = np.concatenate([large, small, np.array([[limits.min] * 7, [limits.max] * 7], dtype)])
    expected = [int(Fraction(sum(row), 7)) for row in x.tolist()]
    assert run(*single("ReduceMean", x, axes=[1], keepdims=0)).tolist() == expected


@pytest.mark.parametrize("exponents", [np.int64, np.int32, np.float32])
def test_whole_powers(run, exponents):
    pairs = [(3, 39), (-3, 39), (7, 22), (2, 62), (-2, 63), (2**62 + 1, 1), (0, 0), (0, 64)]
    pairs += [(-1, 101), (-1, 100), (1, -5), (-1, -3), (-1, -2), (2, -1), (-5, -2)]
    x, y = np.array(pairs).T
    expected = [int(Fraction(base) ** power) for base, power in pairs]
    assert run(*single("Pow", x.copy(), y.astype(exponents))).tolist() == expected


def test_a_constant_exponent(run):
    assert run(*single("Pow", np.array([3]), 39)).tolist() == [4052555153018976267]


def test_a_large_odd_exponent_keeps_the_sign(run):
    x, y = np.float32([-1, -1, -2]), np.array([2**24 + 1, 2**24 + 2, 3])
    assert run(*single("Pow", x, y)).tolist() == [-1, 1, -8]


def test_whole_factors_keep_every_digit(run):
    large, one = np.array([[2**60 + 1]]), np.array([[1]])
    assert run(*single("Gemm", large, one, large, alpha=3.0, beta=-2.0)).item() == 2**60 + 1
    assert run(*single("Shrink", large, bias=2.0)).item() == 2**60 - 1
