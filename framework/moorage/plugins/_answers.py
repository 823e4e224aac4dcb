"""Asking plugins about a backend, and checking what each of them says."""

import mmap
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from moorage.errors import AllocatorError, MoorageError
from moorage.memory import Allocator, MemoryManager, MemorySource
from moorage.memory._ledger import source_of
from moorage.plugins._capabilities import Capabilities
from moorage.plugins._plugin import Plugin


def ask(
    hook: str,
    owner: Plugin,
    plugins: Sequence[Plugin],
    default: Callable[[], Any],
    arguments: Mapping[str, Any],
) -> Any:
    """The owner's answer or else the default, through every wrapper: the owner's is innermost."""

    def answered() -> Any:
        answer = owner.answer(hook, **arguments)
        return default() if answer is None else _checked(owner, hook, answer)

    def wrapped(plugin: Plugin, inner: Callable[[], Any]) -> Any:
        return _checked(plugin, hook, plugin.wrap(hook, inner, **arguments))

    call: Callable[[], Any] = answered
    for plugin in sorted(plugins, key=lambda plugin: plugin is not owner):
        if plugin.wraps(hook):
            call = partial(wrapped, plugin, call)
    return call()


def make_allocator(plugin: Plugin, name: str) -> Allocator:
    with plugin.blamed(f"while making allocator {name!r}", passing=MoorageError):
        made: Allocator = plugin.allocators[name]()
    if not _is_allocator(made):
        raise plugin.wrong_type(f"the call for allocator {name!r}", made, _ALLOCATOR)
    return made


def _checked(plugin: Plugin, hook: str, answer: Any) -> Any:
    fits, wanted = _EXPECTED[hook]
    if not fits(answer):
        raise plugin.wrong_type(hook, answer, wanted)
    return answer


def _is_capabilities(answer: Any) -> bool:
    return (
        isinstance(answer, Capabilities)
        and answer.alignment in [2**power for power in range(mmap.PAGESIZE.bit_length())]
        and all(isinstance(source, MemorySource) for source in answer.sources)
        and all(isinstance(dtype, str) for dtype in answer.dtypes)
        and isinstance(answer.priority, int)
    )


def _is_allocator(answer: Any) -> bool:
    try:
        source_of(answer)
    except AllocatorError:
        return False
    return True


def _are_factories(answer: Any) -> bool:
    return isinstance(answer, list | tuple) and bool(answer) and all(map(_is_factory, answer))


def _is_factory(answer: Any) -> bool:
    has_members = hasattr(answer, "name") and callable(getattr(answer, "open", None))
    return has_members and not isinstance(answer, type)


_ALLOCATOR = "an allocator: an instance with `source`, `allocate` and `free`"
_EXPECTED: Mapping[str, tuple[Callable[[Any], bool], str]] = {
    "moorage_capabilities": (
        _is_capabilities,
        "a Capabilities, with MemorySource members as sources, names as dtypes, an int as priority "
        "and a power of two up to the size of a page as alignment",
    ),
    "moorage_default_allocator": (_is_allocator, _ALLOCATOR),
    "moorage_use_allocator": (_is_allocator, _ALLOCATOR),
    "moorage_memory_manager": (lambda answer: isinstance(answer, MemoryManager), "a MemoryManager"),
    "moorage_tensor_handle_factories": (
        _are_factories,
        "a list of one or more handle factories: instances with `name` and `open`",
    ),
}
