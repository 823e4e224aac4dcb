import json

import numpy as np
import pytest

from moorage.errors import FallbackWarning, UnsupportedError
from moorage.memory import MemfdAllocator
from tests.support import require
from tests.support.backends import VaultAllocator, device_plugin, host_plugin
from tests.support.models import Builder
from tests.support.networks import Audited, Case, mlp


def routes(network):
    return [(each.source, each.target, each.route) for each in network.report().crossings]


def test_a_node_goes_to_the_first_backend_that_takes_it_and_the_report_says_why(runtime):
    runtime.register(host_plugin(ops={"MatMul"}), "host")
    network = runtime.load(mlp().model, backends=["host", "cpu"])
    mlp().check(network)
    report = network.report()
    assert [placed.backend for placed in report.placement] == ["host", "cpu", "cpu", "host"]
    assert [dict(placed.reasons) for placed in report.fallbacks] == [
        {"host": "it has no Relu"},
        {"host": "it has no Tanh"},
    ]
    assert routes(network) == [("host", "cpu", "direct"), ("cpu", "host", "direct")]
    assert json.loads(json.dumps(report.to_dict()))["copies"] == []
    assert "Tanh 'squash' on cpu (host: it has no Tanh)" in str(report)


def test_without_a_list_priority_decides(runtime):
    runtime.register(host_plugin("eager", priority=1000), "eager")
    assert runtime.load(mlp().model).backends == ("eager",)


def test_independent_branches_are_gathered_into_few_parts(runtime):
    plugin = host_plugin(ops={"Tanh"})
    runtime.register(plugin, "host")
    graph = Builder()
    x = graph.input("x", (8,))
    branches = [graph.Neg(graph.Tanh(graph.Add(x, float(k)))) for k in range(1, 6)]
    case = Case(graph.model(y=graph.Sum(*branches)))
    case.check(runtime.load(case.model, backends=["host", "cpu"]))
    assert plugin.backend.calls["run"] == 1


def test_a_node_rejected_at_prepare_is_placed_again_and_its_copies_are_listed(runtime, backend):
    plugin = device_plugin(rejects=("squash",))
    runtime.register(plugin, "vault")
    network = runtime.load(mlp().model, backends=["vault", backend])
    mlp().check(network)
    mlp().check_binding(network.bind(mlp().feeds))
    report = network.report()
    assert [(p.node, p.backend, p.reasons) for p in report.fallbacks] == [
        ("squash", backend, {"vault": "its compiler gave up"})
    ]
    assert [copy.nbytes for copy in report.copies] == [4 * 48 * 4] * 2
    first = plugin.allocator
    runtime.set_allocator("vault", VaultAllocator(plugin))
    mlp().check(network)
    assert not first.live


def test_a_swap_turns_a_copy_into_an_import_and_back(runtime):
    require("cl" in runtime.backends, "an OpenCL driver")
    runtime.register(host_plugin(ops={"Tanh"}), "host")
    network = runtime.load(mlp().model, backends=["host", "cl"])
    binding = network.bind(mlp().feeds)
    shares = MemfdAllocator.source in runtime.backends["cl"].capabilities.shared_sources
    for allocator in (None, Audited(), MemfdAllocator(), None):
        runtime.set_allocator("cl", allocator)
        runtime.set_allocator("host", own := Audited())
        mlp().check(network)
        mlp().check_binding(binding)
        outward, inward = routes(network)[:2]
        assert (outward[2] != "copy") == bool(allocator and shares)
        assert (inward[2] != "copy") == shares
    network.unload()
    own.assert_empty()


def test_an_output_that_another_backend_reads_too_is_right_when_bound(runtime):
    runtime.register(host_plugin(ops={"Tanh"}), "host")
    graph = Builder()
    x = graph.input("x", (16,))
    early = graph.Relu(x)
    case = Case(graph.model(early, graph.Add(graph.Tanh(early), graph.Tanh(x))))
    network = runtime.load(case.model, backends=["host", "cpu"])
    case.check(network)
    case.check_binding(network.bind(case.feeds, copy=False))


def determinant():
    graph = Builder()
    return Case(graph.model(y=graph.Det(graph.Relu(graph.input("x", (3, 3))))))


def test_a_last_resort_warns_at_the_callers_line(runtime):
    with pytest.warns(FallbackWarning, match="Det") as caught:
        network = runtime.load(determinant().model, backends=["cpu", "reference"])
    assert caught[0].filename == __file__
    determinant().check(network)
    assert "scratch of its own" in str(network.report())


def test_strict_forbids_a_fallback_and_loads_nothing(runtime):
    runtime.set_allocator("cpu", allocator := Audited())
    with pytest.raises(UnsupportedError, match="strict=True forbids a fallback: Det"):
        runtime.load(determinant().model, backends=["cpu", "reference"], strict=True)
    allocator.assert_empty()
    mlp().check(runtime.load(mlp().model, backends=["cpu", "reference"], strict=True))


def test_an_unavailable_first_choice_is_reported_as_a_fallback(runtime, host):
    host.backend.open = lambda options: 1 / 0
    network = runtime.load(mlp().model, backends=["host", "cpu"])
    assert "unavailable" in network.report().fallbacks[0].reasons["host"]
    with pytest.raises(UnsupportedError, match="unavailable"):
        runtime.load(mlp().model, backends=["host", "cpu"], strict=True)


@pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning")
def test_nodes_joined_by_a_sequence_stay_on_one_backend(runtime):
    graph = Builder()
    x = graph.Relu(graph.input("x", (2, 3)))
    sequence = graph.SequenceConstruct(x, x)
    longer = graph.SequenceInsert(sequence, graph.Neg(graph.SequenceAt(sequence, np.int64(0))))
    case = Case(graph.model(y=graph.Abs(graph.ConcatFromSequence(longer, axis=0))))
    network = runtime.load(case.model, backends=["cpu", "reference"])
    case.check(network)
    where = {placed.op: placed.backend for placed in network.report().placement}
    assert (where["Relu"], where["Neg"], where["Abs"]) == ("cpu", "reference", "cpu")


def test_a_name_from_the_file_cannot_steer_the_terminal(runtime):
    runtime.register(host_plugin(ops=()), "host")
    graph = Builder()
    model = graph.model(y=graph.node("Relu", graph.input("x", (1,)), name="\x1b[2J"))
    network = runtime.load(model, backends=["host", "cpu"], name="\x1b]0;x\x07")
    assert "\x1b" not in f"{network.report()}{network.profile({'x': [1.0]})}{network!r}"


def test_strict_forbids_binding_a_tensor_that_another_backend_would_have_to_copy(runtime):
    runtime.register(device_plugin(), "vault")
    network = runtime.load(mlp().model, backends=["cpu"], strict=True)
    x = runtime.import_tensor("vault", mlp().feeds["x"], copy=True)
    with pytest.raises(UnsupportedError, match="strict=True forbids a copy of 'x'"):
        network.bind({"x": x})
    mlp().check_binding(network.bind({"x": x}, copy=True))
