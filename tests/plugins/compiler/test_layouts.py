"""Where tensors are made, and which steps that saves."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.plugins.compiler._strides import StridedView
from tests.support.generator import nests, tasks
from tests.support.models import Builder


def labels(program):
    return [step.label for step in nests(program)]


def test_channels_last_flows_through_nodes_without_tuned_kernels(trial):
    g = Builder()
    y = g.Conv(g.input("x", (1, 3, 6, 6)), g.weight(4, 3, 1, 1))
    y = g.Pad(g.Resize(y, None, [1.0, 1.0, 2.0, 2.0]), [0, 0, 1, 1, 0, 0, 1, 1], mode="edge")
    y = g.Transpose(g.Conv(y, g.weight(2, 4, 3, 3)), perm=[0, 2, 3, 1])
    found = labels(trial(g.model(y=y)).run())
    assert found[0] == "Conv reorder"
    assert set(found[1:]) == {"Resize", "Pad"}


def test_a_nest_writes_the_layout_that_a_convolution_wants(trial):
    g = Builder()
    y = g.Conv(g.Abs(g.input("x", (1, 3, 6, 6))), g.weight(1, 3, 3, 3))
    assert labels(trial(g.model(y=y)).run()) == ["Abs"]


def test_transposed_factors_are_read_where_they_are(trial):
    g = Builder()
    left, right = g.input("a", (2, 4, 3)), g.input("b", (2, 5, 4))
    y = g.MatMul(g.Transpose(left, perm=[0, 2, 1]), g.Transpose(right, perm=[0, 2, 1]))
    program = trial(g.model(y=y)).run()
    (task,) = tasks(program)
    assert (task.input.strides, task.weights.strides) == ((12, 1, 3), (20, 1, 4))
    assert not nests(program)


def test_slices_and_constant_picks_are_views(trial):
    g = Builder()
    x = g.input("x", (4, 6, 3))
    first, second = g.Split(g.Slice(x, [5], [-7], [1], [-1]), axis=1, outputs=2)
    program = trial(g.model(y=g.Add(g.Gather(first, -1, axis=0), second))).run()
    assert labels(program) == ["Add"]
    assert not program.reads_back


@pytest.mark.parametrize("wide", [False, True])
def test_a_dense_block_grows_in_one_buffer(trial, wide):
    g = Builder()
    parts = [g.Conv(g.input("x", (2, 3, 5, 5)), g.weight(2, 3, 1, 1))]
    parts.append(g.Conv(g.Relu(parts[0]), g.weight(2, 2, 1, 1)))
    for _ in range(3):
        joined = g.Relu(g.Concat(*parts, axis=1))
        parts.append(g.Conv(joined, g.weight(2, 2 * len(parts), 1, 1)))
    model = g.model(y=g.GlobalAveragePool(g.Concat(*parts, axis=1)))
    assert labels(trial(model, wide_output=wide).run()).count("Concat") == (0 if wide else 5)


def test_a_tensor_is_not_overwritten_while_it_is_read_in_another_order(trial):
    g = Builder()
    y = g.MatMul(g.input("x", (4, 4)), g.weight(4, 4))
    program = trial(g.model(y=g.ReduceSum(g.Add(y, g.Transpose(y)), [0]))).run()
    assert not any(step.in_place for step in program.steps)


def test_empty_work_has_no_steps(trial):
    g = Builder()
    y = g.Relu(g.Conv(g.input("x", ("n", 3, 6, 6)), g.weight(4, 3, 3, 3)))
    assert not trial(g.model(y=y)).run(n=0).steps


@st.composite
def strided_arrays(draw):
    shape = draw(st.lists(st.integers(1, 4), max_size=4))
    array = np.arange(np.prod(shape, dtype=int), dtype=np.int32).reshape(shape)
    cuts = [slice(None, None, draw(st.sampled_from([1, 1, -1, 2]))) for _ in shape]
    return array[(*cuts, ...)].transpose(draw(st.permutations(range(len(shape)))))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(strided_arrays(), st.data())
def test_a_place_is_reshaped_exactly_when_numpy_needs_no_copy(array, data):
    shape, left = [], array.size
    while left > 1:
        shape.append(data.draw(st.sampled_from([n for n in range(1, left + 1) if left % n == 0])))
        left //= shape[-1]
    strides = tuple(step // 4 for step in array.strides)
    place = StridedView("x", array.dtype, array.shape, strides, int(array.flat[0])).reshaped(
        tuple(shape)
    )
    expected = array.reshape(shape)
    assert (place is not None) == np.shares_memory(array, expected)
    if place:
        offsets = np.tensordot(np.array(place.strides, int), np.indices(shape), 1)
        np.testing.assert_array_equal(place.offset + offsets, expected)
