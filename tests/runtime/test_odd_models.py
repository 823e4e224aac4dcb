"""Models at the edges: with nothing in them, with nothing in their tensors, or very large."""

import cProfile
import pstats

import numpy as np
import pytest

from moorage.errors import InputError
from tests.support.backends import host_plugin
from tests.support.models import Builder, assert_close, oracle, random_feeds


def no_nodes(graph):
    return graph.model(graph.input("x", (3,)))


def no_inputs(graph):
    return graph.model(y=graph.Neg(graph.weight(3)))


def only_a_weight(graph):
    return graph.model(graph.weight(2000))


def an_unused_input(graph):
    graph.input("unused", (2,))
    return graph.model(y=graph.Neg(graph.input("x", ())))


def empty_tensors(graph):
    empty, full = graph.input("empty", (0, 3)), graph.input("full", (2, 3))
    return graph.model(graph.Neg(empty), graph.Concat(empty, full, axis=0), graph.Shape(empty))


def a_shape_that_is_an_output_and_an_operand(graph):
    x = graph.input("x", ("n",))
    shape = graph.Shape(x)
    return graph.model(shape, graph.Mul(x, graph.Cast(shape, to=1)))


def branches_that_only_name_things(graph):
    x = graph.input("x", (2000,))
    then, otherwise = graph.branch(), graph.branch()
    twice = then.Neg(x)
    results = graph.If(
        graph.Greater(graph.ReduceSum(x, keepdims=0), graph.input("least", ())),
        then_branch=then.graph(twice, then.Identity(twice)),
        else_branch=otherwise.graph(otherwise.weight(2000), otherwise.Identity(x)),
        outputs=2,
    )
    return graph.model(*results, graph.Add(*results))


@pytest.mark.parametrize("copy", [None, True])
@pytest.mark.parametrize(
    "build",
    [
        no_nodes,
        no_inputs,
        only_a_weight,
        an_unused_input,
        empty_tensors,
        a_shape_that_is_an_output_and_an_operand,
        branches_that_only_name_things,
    ],
)
def test_it_runs_binds_and_moves(runtime, backend, build, copy):
    model = build(Builder())
    network = runtime.load(model, backends=[backend])
    for seed in range(4):
        feeds = random_feeds(model, seed, n=5)
        expected = oracle(model, feeds)
        binding = network.bind(feeds, copy=copy)
        runtime.set_allocator(backend, None)
        binding.run()
        assert_close({k: np.asarray(v) for k, v in binding.outputs.items()}, expected)
        assert_close(network.run(feeds), expected)
    assert backend in str(network.report()) + str(network.profile(feeds))


def test_inputs_that_share_a_symbol_may_differ_where_onnx_lets_them(runtime):
    graph = Builder()
    a, b = graph.input("a", ("n", 2)), graph.input("b", ("n", 2))
    total = graph.Add(a, b)
    model = graph.model(graph.Expand(b, graph.Shape(a)), graph.Reshape(total, graph.Shape(a)))
    feeds = {"a": np.ones((3, 2), np.float32), "b": np.ones((1, 2), np.float32)}
    assert_close(runtime.load(model, backends=["cpu"]).run(feeds), oracle(model, feeds))


def test_a_run_through_many_branches_is_specialised_once(runtime, host):
    graph = Builder()
    x = graph.input("x", (4,))
    for _ in range(40):
        then, otherwise = graph.branch(), graph.branch()
        sides = then.graph(then.Neg(x)), otherwise.graph(otherwise.Abs(x))
        positive = graph.Greater(graph.ReduceSum(x, keepdims=0), 0.0)
        x = graph.If(positive, then_branch=sides[0], else_branch=sides[1])
    network, feeds = runtime.load(graph.model(y=x), backends=["host"]), {"x": [1, 2, 3, 4]}
    network.run(feeds)
    before = host.backend.calls["specialise"]
    assert network.run(feeds)["y"].tolist() == [1, 2, 3, 4]
    assert host.backend.calls["specialise"] == before


def alternating(graph, x, size):
    for _ in range(size):
        x = graph.Neg(graph.Add(x, graph.weight(16)))
    return [x]


def many_outputs(graph, x, size):
    return [x := graph.Neg(x) for _ in range(size)]


def wide_concat(graph, x, size):
    return [graph.Concat(*many_outputs(graph, x, size), axis=0)]


@pytest.mark.parametrize("build", [alternating, many_outputs, wide_concat])
def test_work_grows_in_step_with_the_graph(runtime, build):
    runtime.register(host_plugin("adder", ops={"Add"}), "adder")

    def calls(size):
        graph = Builder()
        model = graph.model(*build(graph, graph.input("x", (16,)), size))
        with cProfile.Profile() as profile:
            runtime.load(model, backends=["adder", "cpu"]).bind(random_feeds(model)).run()
        counts = pstats.Stats(profile).stats.items()
        return sum(count[0] for (file, *_), count in counts if "framework/moorage" in file)

    assert calls(200) < 4.4 * calls(50)


def test_outputs_that_overlap_are_found_among_many(runtime):
    graph = Builder()
    model = graph.model(*many_outputs(graph, graph.input("x", (4,)), 5))
    network, memory = runtime.load(model, backends=["cpu"]), np.zeros(40, np.float32)
    for starts in np.random.default_rng(0).integers(0, 36, (100, 6)):
        x, *outputs = (memory[start : start + 4] for start in starts)
        ends = {"x": x}, dict(zip(network.outputs, outputs, strict=True))
        if np.diff(np.sort(starts)).min() >= 4:
            network.bind(*ends)
        else:
            with pytest.raises(InputError, match="overlaps"):
                network.bind(*ends)
