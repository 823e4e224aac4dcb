import gc
import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import moorage
from moorage.errors import InputError, StateError, UnsupportedError
from tests.support.backends import host_plugin
from tests.support.models import Builder, assert_close
from tests.support.networks import Audited, Case, mlp


def test_every_byte_comes_from_the_allocator_at_load_and_returns_at_unload(runtime, backend):
    allocator, case = Audited(), mlp()
    network = runtime.load(case.model, allocators={backend: allocator})
    memory, taken = network.report().memory[backend], allocator.allocations
    assert network.backends == (backend,)
    assert allocator.held == memory.weight_bytes + memory.working_bytes
    assert memory.weight_bytes >= 4 * (40 * 48 + 48 * 8)
    for _ in range(100):
        case.check(network)
    assert allocator.allocations == taken
    network.unload()
    allocator.assert_empty()


def test_outputs_are_the_callers_to_keep(runtime, backend):
    case = mlp()
    network = runtime.load(case.model, backends=[backend])
    first = network.run(case.feeds)
    network.run({"x": np.zeros_like(case.feeds["x"])})
    network.unload()
    assert_close(first, case.expected)
    assert first["y"].flags.owndata


def test_networks_on_one_device_do_not_disturb_each_other_across_threads(runtime, backend):
    cases = [mlp(seed=seed) for seed in range(3)]
    networks = [runtime.load(case.model, backends=[backend], concurrency=2) for case in cases]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda turn: cases[turn % 3].check(networks[turn % 3]), range(300)))


X = np.ones((4, 40), np.float32)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"xx": X}, "Unknown input 'xx'. Did you mean 'x'"),
        ({}, "No value was given for input 'x'"),
        (X, "in a dict by name"),
        ({"x": X[:2]}, r"shape \[2, 40\], but the network takes \[4, 40\]"),
        ({"x": X[0]}, r"shape \[40\]"),
        ({"x": X.astype(float)}, "is float64, but the model has float32"),
        ({"x": "text"}, "a str that cannot be read as an array"),
        ({"x": None}, "NoneType"),
        ({"x": [[1.0], [1.0, 2.0]]}, "cannot be read as an array"),
    ],
)
def test_a_wrong_input_gets_one_clear_error(runtime, feeds, message):
    network = runtime.load(mlp().model, backends=["cpu"])
    for call in (network.run, network.bind, lambda given: network.submit(given).result()):
        with pytest.raises(InputError, match=message):
            call(feeds)
    mlp().check(network)


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: x.astype(">f4"),
        lambda x: x.tolist(),
        memoryview,
    ],
)
def test_an_input_may_come_in_any_layout(runtime, backend, disguise):
    case = mlp()
    network = runtime.load(case.model, backends=[backend])
    feeds = {"x": disguise(case.feeds["x"])}
    assert_close(network.run(feeds), case.expected)
    case.check_binding(network.bind(feeds))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backends": ["cpuu"]}, "Did you mean 'cpu'"),
        ({"backends": "cpu"}, "a list of ids"),
        ({"backends": []}, "a list of ids"),
        ({"allocators": {"gpu": Audited()}}, "Unknown backend 'gpu'"),
        ({"backends": ["reference"], "allocators": {"cpu": Audited()}}, "covers"),
        ({"options": {"cpu": {"winogrd": False}}}, "Did you mean 'winograd'"),
        ({"options": {"cpu": {"threads": 1}}}, "holds for a whole runtime"),
        ({"options": {"cpu": {"winograd": "no"}}}, "takes a bool"),
        ({"options": {"gpu": {}}}, "Unknown backend"),
        ({"concurrency": 0}, "`concurrency` is from 1"),
        ({"planner": "gredy"}, "Did you mean 'greedy'"),
        ({"shapes": {"x": (-1, 40)}}, "A dimension of 'x'"),
        ({"shapes": {"x": 4}}, "must be a tuple"),
        ({"shapes": {"z": (4, 40)}}, "Unknown input"),
        ({"share_memory_with": "other"}, "takes a network"),
    ],
)
def test_a_wrong_argument_of_load_is_named(runtime, arguments, message):
    with pytest.raises(InputError, match=message):
        runtime.load(mlp().model, **arguments)


def test_an_allocator_for_an_unknown_backend_is_not_ignored():
    with pytest.raises(InputError, match="Unknown backend 'cpuu'"):
        moorage.Runtime(allocators={"cpuu": Audited()})


def test_an_unsupported_operator_is_named_with_each_backends_reason(runtime):
    graph = Builder()
    model = graph.model(y=graph.node("Det", graph.input("x", (3, 3)), name="culprit"))
    with pytest.raises(UnsupportedError, match=r"Det node 'culprit' \(cpu: .*Det"):
        runtime.load(model, backends=["cpu"])


def test_outputs_may_be_inputs_constants_shapes_or_one_tensor_twice(runtime, backend):
    graph = Builder()
    x = graph.input("x", ("n", 3))
    twice = graph.Relu(x)
    ends = x, graph.Shape(x), graph.Identity([1.0, 2.0]), twice, graph.Identity(twice)
    case = Case(graph.model(*ends, graph.Flatten(x, axis=0)), n=2)
    network = runtime.load(case.model, backends=[backend])
    case.check(network)
    case.check_binding(network.bind(case.feeds))
    assert not np.shares_memory(network.run(case.feeds)["x"], case.feeds["x"])


def test_an_unloaded_network_and_a_closed_runtime_say_so(runtime, backend):
    case = mlp()
    network = runtime.load(case.model, backends=[backend])
    binding = network.bind(case.feeds)
    binding.run()
    runtime.close()
    runtime.close()
    network.unload()
    for call in (network.run, network.submit, network.bind, network.profile):
        with pytest.raises(StateError, match="unloaded"):
            call(case.feeds)
    for call in (binding.run, binding.submit, network.report, network.release_memory):
        with pytest.raises(StateError, match="unloaded"):
            call()
    for call in (
        lambda: runtime.load(case.model),
        lambda: runtime.set_allocator(backend, None),
        lambda: runtime.allocate_tensor(backend, (1,), "float32"),
        runtime.discover,
    ):
        with pytest.raises(StateError, match="closed"):
            call()
    assert_close(np.asarray(binding.outputs["y"]), case.expected["y"])


def test_a_dropped_network_gives_its_memory_back_without_the_collector(runtime, backend):
    allocator, case = Audited(), mlp()
    runtime.set_allocator(backend, allocator)
    gc.disable()
    try:
        network = runtime.load(case.model, backends=[backend])
        binding = network.bind(case.feeds)
        watcher = weakref.ref(network)
        del network
        runtime.set_allocator(backend, later := Audited())
        case.check_binding(binding)
        assert later.held
        del binding
        assert watcher() is None
    finally:
        gc.enable()
    allocator.assert_empty()
    later.assert_empty()


def test_a_failed_synchronise_refuses_the_unload_and_frees_nothing(runtime, host):
    network = runtime.load(mlp().model, backends=["host"])
    held = set(host.allocator.live)
    host.backend.synchronise = lambda: 1 / 0
    for refused in (network.unload, lambda: runtime.deregister("host", force=True)):
        with pytest.raises(moorage.errors.BackendError, match="stays loaded"):
            refused()
    assert host.allocator.live == held
    assert_close(network.submit(mlp().feeds).result(), mlp().expected)
    del host.backend.synchronise
    network.unload()
    assert not host.allocator.live


def test_a_backend_that_cannot_overlap_runs_gets_them_one_at_a_time(runtime):
    plugin, busy = host_plugin(async_execution=False), threading.Lock()
    runtime.register(plugin, "host")
    execute = plugin.backend.execute

    def alone(*arguments):
        assert busy.acquire(blocking=False)
        threading.Event().wait(0.001)
        execute(*arguments)
        busy.release()

    plugin.backend.execute = alone
    network = runtime.load(mlp().model, backends=["host"], concurrency=4)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: mlp().check(network), range(20)))


@pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning")
@pytest.mark.parametrize("fallback", [False, True])
def test_a_profile_covers_every_node_and_saves_as_a_trace(runtime, backend, fallback, tmp_path):
    network = runtime.load(mlp().model, backends=["reference" if fallback else backend])
    profile = network.profile(mlp().feeds)
    timed = {node for step in profile.steps for node in step.nodes}
    assert timed == {placed.node for placed in network.report().placement}
    profile.write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["dur"] for event in events) == pytest.approx(profile.seconds * 1e6)
    assert profile.seconds > 0
    mlp().check(network)


def test_an_unknown_operator_is_named_even_if_its_output_has_no_type(runtime):
    graph = Builder()
    model = graph.model(y=graph.node("Frobnicate", graph.input("x", (3,)), domain="acme"))
    with pytest.raises(UnsupportedError, match="Frobnicate"):
        runtime.load(model)
