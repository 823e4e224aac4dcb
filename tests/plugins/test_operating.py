"""Choosing plugins, being told what is amiss with them, and being rid of them."""

import gc
import warnings
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import moorage
from moorage.errors import AllocatorError, InputError, PluginWarning, StateError
from moorage.memory import HostFactory, Limit, MemoryManager, Pool, Track
from moorage.planning import STRATEGIES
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
    model = graph.model(y=graph.Tanh(hidden))
    feeds = random_feeds(model)
    expected = oracle(model, feeds)
    return SimpleNamespace(
        model=model, feeds=feeds, check=lambda net: assert_close(net.run(feeds), expected)
    )


@pytest.fixture
def runtime():
    with moorage.Runtime(plugins=[]) as runtime:
        yield runtime


class Counting(MemoryManager):
    def __init__(self, allocator, live):
        super().__init__(allocator)
        self.live = live

    def allocate(self, size, alignment):
        self.live.add(block := super().allocate(size, alignment))
        return block

    def free(self, block):
        self.live.remove(block)
        super().free(block)


class Meddler:
    """Has a hand in all that a wrapper can reach."""

    def __init__(self):
        self.arenas, self.blocks, self.default = set(), set(), PageAllocator()
        self.factory = type("Own", (HostFactory,), {})()

    @moorage.hookimpl(wrapper=True)
    def moorage_capabilities(self):
        return replace((yield), priority=77, async_execution=False)

    @moorage.hookimpl(wrapper=True)
    def moorage_default_allocator(self):
        yield
        return self.default

    @moorage.hookimpl(wrapper=True)
    def moorage_use_allocator(self):
        allocator = yield
        wrapper = Counting(allocator, self.blocks)
        wrapper.source = allocator.source
        return wrapper

    @moorage.hookimpl(wrapper=True)
    def moorage_memory_manager(self, allocator):
        yield
        return Counting(allocator, self.arenas)

    @moorage.hookimpl(wrapper=True)
    def moorage_tensor_handle_factories(self):
        return [self.factory, *(yield)]


class Manages:
    def __init__(self):
        self.arenas = set()

    moorage_memory_manager = Meddler.moorage_memory_manager


class Unmovable(EvaluatingBackend):
    def prepare(self, subgraph, options):
        return replace(super().prepare(subgraph, options), movable=False)


@pytest.mark.parametrize("own", [False, True], ids=["the backend's allocator", "its own"])
def test_all_that_wrappers_brought_leaves_while_networks_stay_loaded(runtime, sample, own):
    runtime.register(meddler := Meddler(), "meddler")
    runtime.register(host_plugin(), "host")
    mine = PageAllocator()
    network = runtime.load(sample.model, allocators={"host": mine} if own else None)
    binding = network.bind(sample.feeds, {"y": np.zeros((2, 8), np.float32)})
    assert network.report().memory["host"].manager == "Counting"
    assert "through Counting" in str(network.report())
    assert meddler.arenas

    runtime.deregister("meddler")

    binding.run()
    for each in (network, later := runtime.load(sample.model)):
        sample.check(each)
        assert each.report().to_dict()["memory"]["host"]["manager"] == "MemoryManager"
    assert runtime.backends["host"].capabilities.priority == 0
    assert (meddler.arenas, meddler.default.live, bool(mine.live)) == (set(), set(), own)
    assert not meddler.blocks
    brought = [weakref.ref(each) for each in (meddler, meddler.factory, meddler.default)]
    del meddler
    gc.collect()
    assert [each() for each in brought] == [None] * 3
    later.unload()


@pytest.mark.parametrize("obstacle", ["no room", "unmovable"])
def test_a_manager_leaves_a_network_that_cannot_be_swapped(runtime, sample, obstacle):
    runtime.register(manages := Manages(), "manages")
    kind = Unmovable if obstacle == "unmovable" else EvaluatingBackend
    runtime.register(HostPlugin(lambda: kind("host")), "host", allocators={"host": tight()})
    network = runtime.load(sample.model)
    with warnings.catch_warnings(action="error"):
        runtime.deregister("manages")
    sample.check(network)
    assert not manages.arenas
    assert network.report().memory["host"].manager == "MemoryManager"


def tight():
    return Limit(PageAllocator(), 600)


def test_weights_that_must_stay_in_a_removed_plugins_blocks_are_warned_of(runtime, sample):
    runtime.register(meddler := Meddler(), "meddler")
    runtime.register(HostPlugin(lambda: Unmovable("host")), "host")
    network = runtime.load(sample.model)
    with pytest.warns(PluginWarning, match="Weights on 'host' stay .* cannot move network"):
        runtime.deregister("meddler")
    assert "meddler" not in runtime.plugins
    sample.check(network)
    network.unload()
    sample.check(runtime.load(sample.model))
    assert not meddler.default.live


def test_a_named_allocator_and_a_planner_leave_with_their_plugin(runtime, sample):
    slab, plans = PageAllocator(), []

    def planner(buffers):
        plans.append(buffers)
        return STRATEGIES["greedy"](buffers)

    lender = SimpleNamespace(
        moorage_allocators=moorage.hookimpl(lambda: {"slab": lambda: slab}),
        moorage_planners=moorage.hookimpl(lambda: {"mine": planner}),
    )
    runtime.register(lender, "lender")
    runtime.register(host_plugin(), "host", allocators={"host": "slab+track"})
    network = runtime.load(sample.model, planner="mine")
    assert slab.live and plans
    plans.clear()
    runtime.deregister("lender")
    sample.check(network)
    assert not slab.live and not plans


def test_a_plain_hook_that_nobody_would_call_gets_a_warning_with_the_remedy(runtime):
    hook = moorage.hookimpl(lambda allocator: MemoryManager(allocator))
    plugin = SimpleNamespace(moorage_memory_manager=hook)
    with warnings.catch_warnings(action="error"), pytest.raises(PluginWarning):
        runtime.register(plugin, "idle")
    assert "idle" not in runtime.plugins
    with pytest.warns(PluginWarning, match="moorage_memory_manager is never called.*wrapper=True"):
        runtime.register(plugin, "idle")
    assert (runtime.plugins["idle"].state, len(runtime.plugins["idle"].warnings)) == ("loaded", 1)


def test_allocators_go_by_name(sample):
    with moorage.Runtime(plugins=["cpu"], allocators={"cpu": "host+pool"}) as runtime:
        network = runtime.load(sample.model, backends=["cpu"])
        assert network.report().memory["cpu"].allocator.startswith("Pool(HostAllocator")
        runtime.set_allocator("cpu", "memfd + limit:1MiB")
        assert network.report().memory["cpu"].allocator.startswith("Limit(MemfdAllocator")
        own = runtime.load(sample.model, allocators={"cpu": "host+guard"})
        assert own.report().memory["cpu"].allocator.startswith("Guard(")
        assert isinstance(runtime.make_allocator("host+track"), Track)
        for name, hint in (("hots", "Did you mean 'host'"), ("host+poll", "'pool'"), (3, "text")):
            with pytest.raises(InputError, match=hint):
                runtime.make_allocator(name)


def test_a_blocked_plugin_is_never_imported(site, monkeypatch):
    install(site, "noisy", "raise SystemExit")
    monkeypatch.setenv("MOORAGE_BLOCKED_PLUGINS", "noisy,cl")
    with moorage.Runtime() as runtime:
        states = [runtime.plugins[name].state for name in ("noisy", "cl", "cpu")]
        assert states == ["blocked", "blocked", "loaded"]
    with moorage.Runtime(plugins=["cpu", "noisy"], blocked_plugins=["noisy"]) as runtime:
        assert "blocked_plugins" in runtime.plugins["noisy"].reason
    with pytest.raises(InputError, match="`blocked_plugins` is a list of names"):
        moorage.Runtime(blocked_plugins="cl")


def test_an_upgrade_that_this_process_cannot_use_is_warned_of(site):
    metadata = install(site, "old") / "METADATA"
    with moorage.Runtime(plugins=["old"]) as runtime:
        assert runtime.plugins["old"].version == "1.0"
        metadata.write_text(metadata.read_text().replace("1.0", "2.0"))
        stale = "imported as version 1.0, but 2.0 is installed"
        with pytest.warns(PluginWarning, match=stale):
            runtime.discover()
    with pytest.warns(PluginWarning, match=stale), moorage.Runtime(plugins=["old"]) as runtime:
        assert runtime.plugins["old"].version == "1.0"


def test_discovery_can_be_limited_to_some_names(site):
    install(site, "broken", "1 / 0")
    with moorage.Runtime() as runtime:
        runtime.deregister("cl")
        install(site, "late")
        assert runtime.discover(["late"]) == ["late"]
        assert "cl" not in runtime.plugins
        assert runtime.plugins["broken"].state == "failed"
        with pytest.raises(InputError, match="Did you mean 'late'"):
            runtime.discover(["latte"])
        assert runtime.discover() == ["cl"]


def test_an_idle_backend_refuses_another_devices_allocator_at_once(runtime, sample):
    runtime.register(plugin := device_plugin(), "vault")
    foreign = VaultAllocator("another device")
    with pytest.raises(AllocatorError, match="only the memory of its own device"):
        runtime.set_allocator("vault", Pool(foreign))
    assert not foreign.live
    runtime.set_allocator("vault", tracked := Track(VaultAllocator(plugin)))
    assert tracked.stats.allocations == 0
    sample.check(runtime.load(sample.model))


def test_a_network_that_a_forced_removal_unloaded_says_so(runtime, sample):
    runtime.register(host_plugin(), "mine")
    network = runtime.load(sample.model)
    binding = network.bind(sample.feeds)
    runtime.deregister("mine", force=True)
    for use in (network.report, binding.run, lambda: network.submit(sample.feeds)):
        with pytest.raises(StateError, match="unloaded when plugin 'mine' was deregistered"):
            use()
