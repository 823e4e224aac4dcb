"""Plugins that come and go while a runtime is in use."""

import gc
import os
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import moorage
from moorage.errors import AllocatorError, BackendError, InputError, PluginError, StateError
from moorage.memory import MemorySource
from tests.support import require
from tests.support.backends import (
    EvaluatingBackend,
    HostPlugin,
    PageAllocator,
    VaultAllocator,
    device_plugin,
    host_plugin,
)
from tests.support.models import Builder, assert_close, oracle, random_feeds
from tests.support.packages import install


@pytest.fixture(scope="module")
def sample():
    graph = Builder()
    hidden = graph.Relu(graph.MatMul(graph.input("x", (2, 8)), graph.weight(8, 8)))
    model = graph.model(y=graph.Add(graph.Tanh(hidden, name="rejected"), hidden))
    feeds = random_feeds(model)
    expected = oracle(model, feeds)
    return SimpleNamespace(model=model, check=lambda net: assert_close(net.run(feeds), expected))


@pytest.fixture
def runtime():
    with moorage.Runtime(plugins=[]) as runtime:
        yield runtime


def test_a_node_rejected_at_prepare_moves_off_a_device_that_the_host_cannot_address(sample):
    vault = device_plugin()
    with moorage.Runtime(plugins=["cpu"]) as runtime:
        runtime.register(vault, "vault")
        network = runtime.load(sample.model, backends=["vault", "cpu"])
        sample.check(network)
        placed = {entry.op: entry for entry in network.report().placement}
        assert {op for op in placed if placed[op].backend == "vault"} == {"MatMul", "Relu", "Add"}
        assert placed["Tanh"].reasons == {"vault": "its compiler gave up"}
        assert {block.source for block in vault.allocator.live} == {MemorySource.DEVICE}
    assert not vault.allocator.live


def test_a_backend_in_use_leaves_only_by_force(runtime, sample):
    plugin = host_plugin()
    runtime.register(plugin, "mine")
    network = runtime.load(sample.model)
    with pytest.raises(StateError, match=network.name):
        runtime.deregister("mine")
    sample.check(network)
    runtime.deregister("mine", force=True)
    assert not runtime.backends
    assert "mine" not in runtime.plugins
    assert (plugin.allocator.live, plugin.backend.calls["close"]) == (set(), 1)
    with pytest.raises(StateError):
        sample.check(network)


def test_a_users_allocator_leaves_with_its_plugin(runtime, sample):
    plugin, mine = host_plugin(), PageAllocator()
    runtime.register(plugin, "mine", allocators={"host": mine})
    sample.check(network := runtime.load(sample.model))
    assert mine.live
    runtime.deregister("mine", force=True)
    runtime.register(plugin, "mine")
    sample.check(network := runtime.load(sample.model))
    assert plugin.allocator.live
    assert not mine.live
    network.unload()


@pytest.mark.parametrize(
    ("allocators", "error"),
    [({"host": VaultAllocator(None)}, AllocatorError), ({"hots": PageAllocator()}, InputError)],
)
def test_a_registration_whose_allocator_is_refused_leaves_nothing(runtime, allocators, error):
    plugin = host_plugin()
    with pytest.raises(error):
        runtime.register(plugin, "mine", allocators=allocators)
    assert "mine" not in runtime.plugins
    assert plugin.backend.calls["open"] == plugin.backend.calls["close"]


def test_discovery_follows_packages_but_keeps_one_that_is_in_use(site):
    graph = Builder()
    model = graph.model(y=graph.Add(graph.input("x", (3,)), graph.weight(3)))
    with moorage.Runtime(plugins=["late"]) as runtime:
        record = install(site, "late")
        assert runtime.discover() == ["late"]
        network = runtime.load(model)
        shutil.rmtree(record)
        runtime.discover()
        assert_close(network.run(random_feeds(model)), oracle(model, random_feeds(model)))
        network.unload()
        runtime.discover()
        assert not runtime.backends


def test_backends_are_found_by_what_they_can_do(runtime):
    runtime.register(host_plugin("plain"), "plain")
    runtime.register(host_plugin("serial", async_execution=False), "serial")
    assert [found.id for found in runtime.find(async_execution=False)] == ["serial"]
    assert not runtime.find(protected_content=True)
    with pytest.raises(InputError, match="Did you mean 'protected_content'"):
        runtime.find(protected=True)


def test_the_lifecycle_hooks_bracket_the_life_of_the_memory(runtime, sample):
    plugin, heard = host_plugin(), []

    def hook(event):
        def listen(network):
            heard.append((event, list(network.backends), bool(plugin.allocator.live)))

        return moorage.hookimpl(listen)

    events = ("before_load", "after_load", "before_unload", "after_unload")
    runtime.register(plugin, "mine")
    runtime.register(SimpleNamespace(**{f"moorage_{e}": hook(e) for e in events}), "listener")
    assert "host" in runtime.backends
    runtime.load(sample.model).unload()
    assert heard == [
        ("before_load", [], False),
        ("after_load", ["host"], True),
        ("before_unload", ["host"], True),
        ("after_unload", ["host"], False),
    ]


@pytest.mark.parametrize("hook", ["moorage_before_load", "moorage_after_load"])
def test_a_load_that_a_hook_fails_leaves_no_memory_and_no_user(runtime, sample, hook):
    plugin = host_plugin()
    runtime.register(plugin, "mine")
    runtime.register(SimpleNamespace(**{hook: moorage.hookimpl(lambda: 1 / 0)}), "veto")
    assert "host" in runtime.backends
    with pytest.raises(PluginError, match=f"'veto' .* {hook}"):
        runtime.load(sample.model)
    assert not plugin.allocator.live
    runtime.deregister("mine")


def test_an_unload_is_refused_while_the_device_cannot_be_synchronised(runtime, sample):
    class Stuck(EvaluatingBackend):
        stuck = True

        def synchronise(self):
            if self.stuck:
                raise TimeoutError("the queue is stuck")

    plugin = HostPlugin(lambda: Stuck("stuck"))
    runtime.register(plugin, "stuck")
    network = runtime.load(sample.model)
    held = set(plugin.allocator.live)
    for leave in (network.unload, lambda: runtime.deregister("stuck", force=True)):
        with pytest.raises(BackendError, match="the queue is stuck"):
            leave()
        assert plugin.allocator.live == held
        sample.check(network)
    plugin.backend.stuck = False
    network.unload()
    assert not plugin.allocator.live


def resources():
    gc.collect()
    return {kind: len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")}  # noqa: PTH208


@pytest.mark.skipif(sys.platform != "linux", reason="counts through /proc")
@pytest.mark.full
def test_a_thousand_registrations_leave_nothing_behind(runtime, sample):
    backends = weakref.WeakSet()

    def cycle():
        plugin = device_plugin(rejects=())
        runtime.register(plugin, "vault")
        backends.add(plugin.backend)
        sample.check(runtime.load(sample.model))
        runtime.deregister("vault", force=True)
        assert (plugin.allocator.live, plugin.backend.calls["close"]) == (set(), 1)

    cycle()
    before = resources()
    for _ in range(1000):
        cycle()
    assert all(count <= before[kind] for kind, count in resources().items())
    assert not backends


@pytest.mark.skipif(sys.platform != "linux", reason="counts through /proc")
@pytest.mark.parametrize("backend", ["cpu", "cl"])
@pytest.mark.parametrize("cycles", [10, pytest.param(1000, marks=pytest.mark.full)])
def test_a_built_in_plugin_comes_and_goes_and_leaves_nothing_behind(sample, backend, cycles):
    with moorage.Runtime(plugins=[backend]) as runtime:
        require(backend in runtime.backends, f"a device for {backend}")

        def cycle():
            mine = PageAllocator()
            runtime.set_allocator(backend, mine)
            sample.check(runtime.load(sample.model, backends=[backend]))
            runtime.deregister(backend, force=True)
            assert not mine.live
            assert runtime.discover() == [backend]

        cycle()
        before = resources()
        for _ in range(cycles):
            cycle()
        assert all(count <= before[kind] for kind, count in resources().items())


def test_two_runtimes_do_not_disturb_each_other(sample):
    mine = PageAllocator()
    with moorage.Runtime(plugins=["cpu"]) as first:
        network = first.load(sample.model)
        with moorage.Runtime(plugins=["cpu"], allocators={"cpu": mine}) as second:
            second.register(host_plugin(), "extra")
            sample.check(second.load(sample.model, backends=["cpu"]))
            second.deregister("cpu", force=True)
            assert list(second.backends) == ["host"]
            assert set(first.backends) == {"cpu", "reference"}
        sample.check(network)
        assert not mine.live


def test_each_thread_may_have_a_runtime_of_its_own(sample):
    start = threading.Barrier(4)

    def work(number):
        start.wait()
        with moorage.Runtime(plugins=["cpu"]) as runtime:
            for _ in range(5):
                runtime.register(device_plugin(f"vault{number}"), "vault")
                sample.check(runtime.load(sample.model, backends=[f"vault{number}", "cpu"]))
                seen = set(runtime.backends)
                runtime.deregister("vault", force=True)
            return seen - {"cpu", "reference"}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [{f"vault{number}"} for number in range(4)]


def imported_by(code):
    report = "import atexit, sys; atexit.register(lambda: print('\\n', *sys.modules))\n"
    done = subprocess.run([sys.executable, "-c", report + code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


def test_a_run_on_the_cpu_never_imports_opencl(sample, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(sample.model.SerializeToString())
    modules = imported_by(
        "import moorage, numpy\n"
        "with moorage.Runtime() as runtime:\n"
        "    assert runtime.plugins['cl'].state == 'loaded'\n"
        f"    network = runtime.load({str(path)!r}, backends=['cpu'])\n"
        "    network.run({'x': numpy.ones((2, 8), 'float32')})\n"
    )
    assert "llvmlite" in modules
    assert "pyopencl" not in modules


@pytest.mark.parametrize(
    ("code", "compiler"),
    [
        ("import moorage; moorage.Runtime().close()", "llvmlite.binding"),
        ("from moorage.cli import main; sys.argv = ['moorage', '--help']; main()", "llvmlite"),
    ],
)
def test_starting_up_imports_nothing_heavy(code, compiler):
    modules = imported_by(code)
    assert "moorage" in modules
    assert not modules & {"onnx", compiler, "pyopencl"}
