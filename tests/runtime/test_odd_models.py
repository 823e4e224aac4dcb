"""Models at the edges: with nothing in them, with nothing in their tensors, or very large."""

import cProfile
import pstats
import subprocess
import sys

import numpy as np
import pytest

from moorage.errors import InputError, UnsupportedError
from tests.support import ROOT
from tests.support.backends import host_plugin
from tests.support.models import Builder, assert_close, oracle, random_feeds
from tests.support.networks import Case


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


def test_no_room_for_a_fresh_output_is_an_out_of_memory_error():
    script = """if True:
        import resource, numpy as np, moorage
        from tests.support.models import Builder
        graph = Builder()
        model = graph.model(y=graph.Expand(graph.input("x", (1,)), [1 << 26]))
        network = moorage.Runtime(plugins=["cpu"]).load(model)
        feeds = {"x": np.ones(1, np.float32)}
        network.run(feeds)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 27), -1))
        try:
            network.run(feeds)
        except moorage.errors.OutOfMemoryError as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        print(network.run(feeds)["y"][-1])
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.startswith("The host has no room for the arrays of a run"), done.stderr
    assert done.stdout.endswith("1.0\n")


def test_each_missing_operator_is_named_once(runtime):
    graph = Builder()
    x = graph.input("x", (4,))
    for op in ("Frobnicate", "Relu", "Twiddle", "Frobnicate"):
        x = graph.node(op, x, domain="" if op == "Relu" else "acme")
    model = graph.model(y=x)
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    with pytest.raises(UnsupportedError) as caught:
        runtime.load(model)
    message = str(caught.value)
    assert [message.count(word) for word in ("Frobnicate", "Twiddle", "Relu", "stay")] == [
        1,
        1,
        0,
        0,
    ]


@pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning")
def test_two_parts_on_one_backend_share_a_weight(runtime, backend):
    graph = Builder()
    weight = graph.weight(8, 8)
    first = graph.MatMul(graph.input("x", (8, 8)), weight)
    between = graph.Mul(first, graph.Det(graph.Slice(first, [0, 0], [2, 2])))
    case = Case(graph.model(y=graph.MatMul(between, weight)))
    case.check(runtime.load(case.model, backends=[backend, "reference"]))
