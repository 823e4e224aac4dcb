"""Plain data comes back as it was, and anything else is refused."""

import dataclasses
import json
import threading
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.compilation.compiled import ArenaKey
from moorage.memory import MemorySource
from moorage.plugins import Copy
from moorage.storage.encoding import NotPlainError, decode, encode
from moorage.symbolic import Evaluator, maximum, symbol


def round_trip(value):
    kept = []
    table = encode(value, lambda content: kept.append(content) or len(kept) - 1)
    return decode(json.loads(json.dumps(table, allow_nan=False)), kept.__getitem__)


atoms = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.sampled_from(["", "a", "é\ud800\0"]),
    st.binary(),
    st.builds(range, st.integers(), st.integers()),
    st.sampled_from([*MemorySource, np.dtype(">i2"), np.float32(0.1), np.int64(3), Copy, float]),
)
values = st.recursive(
    atoms,
    lambda parts: st.one_of(
        st.lists(parts),
        st.lists(parts).map(tuple),
        st.dictionaries(st.one_of(st.sampled_from("abc"), st.integers(), st.booleans()), parts),
        st.builds(ArenaKey, parts, parts),
        st.builds(Copy, source=parts, target=parts, size=parts),
    ),
    max_leaves=20,
)


@settings(max_examples=60)
@given(values)
def test_a_value_keeps_its_types_and_its_bits(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6, dtype=np.int16).reshape(2, 3).T,
        np.zeros((0, 3)),
        np.array(True),
        np.array([1.5, -2], ml_dtypes.bfloat16),
        np.array([["a", (1, 2)]], object),
    ],
    ids=lambda array: str(array.dtype),
)
def test_an_array_keeps_its_shape_and_type(array):
    back = round_trip(array)
    assert (back.dtype, back.shape, back.tolist()) == (array.dtype, array.shape, array.tolist())


def test_what_was_one_object_is_one_again():
    first, second = round_trip([shared := {"sizes": frozenset({1, 2})}, shared])
    assert first is second
    assert first == shared


def test_an_expression_may_be_deeper_than_the_stack():
    size = symbol(0)
    for step in range(1500):
        size = maximum(size, symbol(1)) // 1 + symbol(2) * (step % 2)
    assert Evaluator([round_trip(size)])((1, 5, 2)) == [5 + 2 * 750]


@dataclasses.dataclass
class Mutable:
    count: int = 0


def test_what_is_not_data_is_refused():
    class Local(NamedTuple):
        count: int

    loop = []
    loop.append(loop)
    for value in (lambda: 0, threading.Lock(), Mutable(), Local(1), loop):
        with pytest.raises(NotPlainError):
            round_trip({"deep": [value]})
