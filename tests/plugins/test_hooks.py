from dataclasses import replace
from types import SimpleNamespace

import pytest

import moorage
from moorage.errors import AllocatorError, BackendError, InputError, PluginError
from moorage.memory import HostFactory, MemoryManager, MemorySource
from moorage.planning import STRATEGIES
from moorage.plugins import Capabilities
from moorage.plugins._registry import Registry
from tests.support.backends import EvaluatingBackend, PageAllocator, VaultAllocator, host_plugin

QUESTIONS = {
    "capabilities": lambda registry, backend: registry.capabilities(backend),
    "default_allocator": lambda registry, backend: registry.default_allocator(backend),
    "use_allocator": lambda registry, b: registry.use_allocator(b, PageAllocator(), Capabilities()),
    "memory_manager": lambda registry, backend: registry.memory_manager(backend, PageAllocator()),
    "tensor_handle_factories": lambda registry, backend: registry.factories(backend),
}


def plugin(**hooks):
    return SimpleNamespace(**{f"moorage_{k}": moorage.hookimpl(f) for k, f in hooks.items()})


def wrapper(hook, function):
    return SimpleNamespace(**{f"moorage_{hook}": moorage.hookimpl(wrapper=True)(function)})


def owning(**hooks):
    registry = Registry([])
    registry.register(plugin(backends=lambda: [EvaluatingBackend("bare")], **hooks), "owner")
    return registry, registry.backends["bare"]


def test_a_plugin_that_only_lists_a_backend_gets_the_defaults():
    registry, backend = owning()
    allocator = registry.default_allocator(backend)
    assert registry.capabilities(backend) == Capabilities()
    assert allocator.source is MemorySource.HOST
    assert registry.use_allocator(backend, allocator, Capabilities()) is allocator
    assert type(registry.memory_manager(backend, allocator)) is MemoryManager
    assert [type(factory) for factory in registry.factories(backend)] == [HostFactory]


def test_a_plugin_is_not_asked_about_the_backend_of_another():
    registry, backend = owning()
    registry.register(host_plugin("other", priority=9), "other")
    assert registry.capabilities(backend).priority == 0
    assert registry.capabilities(registry.backends["other"]).priority == 9


@pytest.mark.parametrize("hooks", [{}, {"capabilities": lambda: Capabilities()}])
def test_any_plugin_may_wrap_an_answer_until_it_leaves(hooks):
    def promote(backend):
        answer = yield
        return replace(answer, priority=answer.priority + len(backend.id))

    registry, backend = owning(**hooks)
    registry.register(wrapper("capabilities", promote), "first")
    registry.register(wrapper("capabilities", promote), "second")
    assert registry.capabilities(backend).priority == 8
    registry.deregister("first")
    assert registry.capabilities(backend).priority == 4


@pytest.mark.parametrize("hook", QUESTIONS)
@pytest.mark.parametrize("fault", [lambda: False, lambda: [1], lambda: {}["key"], lambda: exit(1)])
def test_a_wrong_answer_or_an_exception_names_the_plugin_and_the_hook(hook, fault):
    def innocent():
        return (yield)

    registry, backend = owning(**{hook: fault})
    registry.register(wrapper(hook, innocent), "bystander")
    with pytest.raises(PluginError, match=f"^Plugin 'owner' .* moorage_{hook}"):
        QUESTIONS[hook](registry, backend)


@pytest.mark.parametrize("hook", QUESTIONS)
def test_a_wrapper_that_loses_the_answer_is_the_one_to_blame(hook):
    def forgetful():
        yield

    registry, backend = owning()
    registry.register(wrapper(hook, forgetful), "meddler")
    with pytest.raises(PluginError, match=f"'meddler' answered moorage_{hook} with None"):
        QUESTIONS[hook](registry, backend)


@pytest.mark.parametrize("field", [{"alignment": 48}, {"sources": {"host"}}, {"priority": "high"}])
def test_capabilities_that_make_no_sense_are_refused(field):
    registry, backend = owning(capabilities=lambda: Capabilities(**field))
    with pytest.raises(PluginError, match="must be a Capabilities"):
        registry.capabilities(backend)


def test_a_backend_may_say_in_a_hook_that_it_is_unavailable():
    def unplugged():
        raise BackendError("The device is unplugged.")

    registry, backend = owning(capabilities=unplugged)
    with pytest.raises(BackendError, match=r"^The device is unplugged"):
        registry.capabilities(backend)


def test_an_allocator_is_refused_with_the_reason():
    def fussy(allocator):
        if allocator.source is MemorySource.HOST:
            raise AllocatorError("it is not pinned.")

    registry, backend = owning(use_allocator=fussy)
    with pytest.raises(
        AllocatorError, match="'bare' refuses allocator PageAllocator: it is not pi"
    ):
        registry.use_allocator(backend, PageAllocator(), Capabilities())
    with pytest.raises(AllocatorError, match="gives DEVICE memory, and the backend accepts HOST"):
        registry.use_allocator(backend, VaultAllocator(None), Capabilities())
    with pytest.raises(AllocatorError, match="is no allocator"):
        registry.use_allocator(backend, object(), Capabilities())


def test_protected_memory_needs_the_capability_as_well_as_the_source():
    registry, backend = owning()
    allocator = PageAllocator()
    allocator.source = MemorySource.DMA_BUF_PROTECTED
    with pytest.raises(AllocatorError, match="protected_content"):
        registry.use_allocator(backend, allocator, Capabilities(sources={allocator.source}))


def test_named_planners_and_allocators_come_and_go_with_their_plugin():
    registry, backend = owning(
        planners=lambda: {"mine": print},
        allocators=lambda backends: {"vault": lambda: VaultAllocator(backends[0]), "bad": list},
    )
    assert registry.planners() == {**STRATEGIES, "mine": print}
    assert registry.allocators()["vault"]().device is backend
    with pytest.raises(PluginError, match=r"'owner' .* allocator 'bad'"):
        registry.allocators()["bad"]()
    registry.deregister("owner")
    assert (registry.planners(), registry.allocators()) == (STRATEGIES, {})


def test_a_registration_that_fails_late_leaves_nothing():
    heard = []
    registry, _ = owning(allocators=lambda: {"pages": PageAllocator})
    late = plugin(
        backends=lambda: [EvaluatingBackend("late")],
        allocators=lambda: {"pages": PageAllocator},
        after_load=lambda network: heard.append(network),
    )
    with pytest.raises(PluginError, match="allocator 'pages', which is taken by plugin 'owner'"):
        registry.register(late, "late")
    registry.notify("after_load", "network")
    assert (list(registry.plugins), list(registry.backends), heard) == (["owner"], ["bare"], [])


@pytest.mark.parametrize("thing", [None, 3, "cpu", EvaluatingBackend, EvaluatingBackend("x")])
def test_what_is_no_plugin_is_refused(thing):
    with pytest.raises(PluginError, match=r"has no hooks|is a class"):
        Registry([]).register(thing, "thing")


def test_a_name_is_registered_once_and_an_unknown_one_gets_a_suggestion():
    registry, _ = owning()
    with pytest.raises(PluginError, match="'owner' is registered"):
        registry.register(host_plugin(), "owner")
    with pytest.raises(InputError, match="Did you mean 'owner'"):
        registry.deregister("ownr")


def test_an_optional_hook_of_a_later_version_is_let_through():
    later = SimpleNamespace(moorage_teleport=moorage.hookimpl(optionalhook=True)(lambda: None))
    assert Registry([]).register(later, "later") == "later"


def test_every_plugin_hears_of_an_event_even_if_one_fails():
    heard = []
    registry = Registry([])
    registry.register(plugin(after_unload=lambda: 1 / 0), "a")
    registry.register(plugin(after_unload=lambda network: heard.append(network)), "b")
    with pytest.raises(PluginError, match=r"'a' raised ZeroDivisionError .* moorage_after_unload"):
        registry.notify("after_unload", "network")
    assert heard == ["network"]
