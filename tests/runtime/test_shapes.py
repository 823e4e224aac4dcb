"""Symbolic sizes, and shapes or branches that depend on values."""

import numpy as np
import pytest

from moorage.errors import InputError, OutOfMemoryError, UnsupportedError
from moorage.memory import Limit
from moorage.runtime.variants import CACHED_VARIANTS
from tests.support.models import Builder, assert_close, oracle
from tests.support.networks import Audited, Case, mlp

pytestmark = pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning")


def rows(count):
    return Case(mlp("n").model, n=count)


def test_new_shapes_share_one_copy_of_the_weights_and_the_largest_arena(runtime, backend):
    allocator = Audited()
    network = runtime.load(mlp("n").model, allocators={backend: allocator})
    assert network.inputs["x"].shape == ("n", 40)
    rows(64).check(network)
    assert [entry.tensor for entry in network.report().unplanned] == ["(arena)"]
    taken = allocator.allocations
    for count in (1, 0, 7, 64, 33):
        rows(count).check(network)
    assert (allocator.allocations, len(allocator.live)) == (taken, 2)
    assert network.report().unplanned == ()


def test_the_cache_of_shapes_is_bounded_and_a_binding_outlives_it(runtime, host):
    network = runtime.load(mlp("n").model, backends=["host"])
    binding = network.bind(mlp("n").feeds)
    for count in range(1, 3 * CACHED_VARIANTS):
        network.run({"x": np.zeros((count, 40), np.float32)})
    (workspace,) = network._executor.group.workspaces
    assert len(workspace.bound) <= CACHED_VARIANTS + 1
    assert len(network._executor.memory._layouts) <= CACHED_VARIANTS + 1
    specialised = host.backend.calls["specialise"]
    mlp("n").check_binding(binding)
    assert host.backend.calls["specialise"] == specialised


def test_an_arena_that_cannot_grow_leaves_the_network_usable(runtime, backend):
    network = runtime.load(mlp("n").model, allocators={backend: Limit(Audited(), "1MiB")})
    rows(4).check(network)
    with pytest.raises(OutOfMemoryError, match="working memory of 'model'"):
        network.run({"x": np.zeros((50_000, 40), np.float32)})
    rows(4).check(network)


@pytest.mark.parametrize("sizes", [(2, 16), range(2, 17)])
def test_a_range_reserves_its_largest_arena_and_refuses_more(runtime, backend, sizes):
    allocator = Audited()
    network = runtime.load(
        mlp("n").model, allocators={backend: allocator}, shapes={"x": (sizes, 40)}
    )
    taken = allocator.allocations
    for count in (2, 9, 16):
        rows(count).check(network)
    assert allocator.allocations == taken
    for count in (1, 17):
        with pytest.raises(InputError, match=r"takes \[2 to 16, 40\]"):
            rows(count).check(network)


def test_inputs_that_do_not_fit_each_other_name_the_node(runtime):
    graph = Builder()
    model = graph.model(
        y=graph.node("Add", graph.input("a", ("n",)), graph.input("b", ("m",)), name="sum")
    )
    network = runtime.load(model, backends=["cpu"])
    with pytest.raises(InputError, match=r"do not fit the model.*'sum'"):
        network.run({"a": [1.0, 2.0], "b": [1.0, 2.0, 3.0]})


def test_a_small_input_that_decides_a_shape_is_read_in_each_run(runtime, backend):
    graph = Builder()
    shape = graph.Concat(graph.input("lead", (1,), np.int64), [-1], axis=0)
    model = graph.model(y=graph.ReduceMax(graph.Reshape(graph.input("x", (12,)), shape), axes=[1]))
    network = runtime.load(model, backends=[backend], strict=True)
    feeds = {"x": np.arange(12, dtype=np.float32), "lead": np.array([2])}
    binding = network.bind(feeds)
    for lead in (2, 3, 2, 6):
        feeds["lead"][0] = lead
        assert_close(network.run(feeds), oracle(model, feeds))
    with pytest.raises(InputError, match=r"has the shape \[6, 1\], but the tensor bound"):
        binding.run()


def branching():
    """The data picks the branch, and one branch has an `If` of its own."""
    graph = Builder()
    x = graph.input("x", (6,))
    before = graph.Tanh(x)
    then, otherwise = graph.branch(), graph.branch()
    high, low = then.branch(), then.branch()
    inner = then.If(
        then.Greater(then.ReduceMax(x, keepdims=0), 5.0),
        then_branch=high.graph(high.Mul(before, high.weight(6))),
        else_branch=low.graph(low.Identity(x)),
    )
    chosen = graph.If(
        graph.Greater(graph.ReduceSum(x, keepdims=0), 0.0),
        then_branch=then.graph(inner),
        else_branch=otherwise.graph(otherwise.Neg(before)),
    )
    return graph.model(chosen=chosen, after=graph.Add(chosen, before), before=before)


def test_the_runtime_follows_branches_that_the_data_picks(runtime, backend):
    allocator, model = Audited(), branching()
    network = runtime.load(model, allocators={backend: allocator})
    x = np.zeros(6, np.float32)
    made = {name: np.empty(6, np.float32) for name in network.outputs}
    binding = network.bind({"x": x}, made)
    for value in (-1, 1, 9, -2, 8):
        x[:] = value + np.arange(6) / 10
        assert_close(network.run({"x": x}), oracle(model, {"x": x}))
        binding.run()
        assert_close(made, oracle(model, {"x": x}))
    network.unload()
    allocator.assert_empty()
    with pytest.raises(UnsupportedError, match=r"strict=True.*depends on the data"):
        runtime.load(model, backends=[backend], strict=True)


def test_a_size_that_is_no_count_comes_from_the_allocator_as_unplanned(runtime, backend):
    graph = Builder()
    found = graph.Cast(graph.Unique(graph.Relu(graph.input("x", (8,)))), to=1)
    model = graph.model(y=graph.Mul(found, graph.Cast(graph.Size(found), to=1)))
    allocator = Audited()
    network = runtime.load(model, allocators={backend: allocator, "reference": allocator})
    for positive in (3, 0, 8, 3):
        feeds = {"x": np.arange(8, dtype=np.float32) - 7 + positive}
        assert_close(network.run(feeds), oracle(model, feeds))
    assert network.report().unplanned
    assert allocator.held == sum(
        m.weight_bytes + m.working_bytes for m in network.report().memory.values()
    )
    with pytest.raises(UnsupportedError, match="depends on the data"):
        network.bind(feeds)
    network.unload()
    allocator.assert_empty()
