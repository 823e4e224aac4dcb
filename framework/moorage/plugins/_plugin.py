"""One plugin: checked as a whole before any of it is used, and named in whatever it does wrong."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, TypeVar

import pluggy

from moorage.errors import MoorageError, PluginError, unknown
from moorage.formats.foreign import ModelFormat
from moorage.graph.definitions import Operator
from moorage.plugins import _hooks
from moorage.plugins._backend import Backend
from moorage.plugins._options import Option

HOOKS = tuple(name for name in vars(_hooks) if name.startswith("moorage_"))
_Value = TypeVar("_Value")
_ABOUT_A_BACKEND = [h for h in HOOKS if "backend" in inspect.signature(vars(_hooks)[h]).parameters]
_BACKEND_ID = re.compile(r"\w[\w.:-]*")


class Plugin:
    """One registered plugin.

    Each has a hook manager of its own, so that dropping it leaves nothing of it behind.
    """

    def __init__(
        self, module: object, name: str, distribution: str | None, version: str | None = None
    ) -> None:
        self.name, self.distribution = name, distribution
        self.version = self.installed_version = version
        with self.blamed("while its hooks were read"):
            self._check_version(getattr(module, "MOORAGE_API_VERSION", 1))
            self._hooks = self._validated(module)
            if distribution is None and isinstance(own := getattr(module, "__version__", 0), str):
                self.version = self.installed_version = own
        self._wrapped = {hook for hook in HOOKS if any(map(_wraps, _impls(self._hooks, hook)))}
        self._answers = self._wrappers = self._hooks
        if self._wrapped:
            self._answers = _filtered_hooks(self._hooks, wrappers=False)
            self._wrappers = _filtered_hooks(self._hooks, wrappers=True)
        self.backends = self._list_backends()
        self.operators = self._list_values("moorage_operators", Operator, "operator")
        self.formats = self._list_values("moorage_model_formats", ModelFormat, "model format")
        self.planners = self._list_callables("moorage_planners")
        self.allocators = self._list_callables("moorage_allocators", backends=self.backends)

    def __str__(self) -> str:
        return title(self.name, self.distribution)

    @property
    def warnings(self) -> tuple[str, ...]:
        """What is amiss, though the plugin works. Each ends with the remedy."""
        unasked = () if self.backends else _ABOUT_A_BACKEND
        found = [
            f"{self} has no backend, so its {hook} is never called: only a backend's own plugin "
            "is asked. To answer for the backends of others, mark it "
            "@moorage.hookimpl(wrapper=True), take their answer with `yield`, and return yours."
            for hook in unasked
            if getattr(self._answers, hook).get_hookimpls()
        ]
        if self.installed_version != self.version:
            found.append(
                f"{self} was imported as version {self.version}, but {self.installed_version} is "
                "installed now. Python imports a module once: start a new process to use that."
            )
        return tuple(found)

    def answer(self, hook: str, **arguments: Any) -> Any:
        """The plugin's own answer, or None. An error of Moorage's kinds passes as it is."""
        with self.blamed(f"in {hook}", passing=MoorageError):
            return getattr(self._answers, hook)(**arguments)

    def wraps(self, hook: str) -> bool:
        return hook in self._wrapped

    def wrap(self, hook: str, inner: Callable[[], Any], **arguments: Any) -> Any:
        """What the plugin's wrappers make of the answer of `inner`."""
        with self.blamed(f"in its wrapper of {hook}", passing=MoorageError):
            return getattr(self._wrappers, hook).call_extra([lambda: inner()], arguments)

    def call_hook(self, hook: str, **arguments: Any) -> Any:
        with self.blamed(f"in {hook}"):
            return getattr(self._hooks, hook)(**arguments)

    def wrong_type(self, hook: str, answer: object, wanted: str) -> PluginError:
        return PluginError(f"{self} answered {hook} with {answer!r:.80}; it must be {wanted}.")

    @contextmanager
    def blamed(self, when: str, passing: type[Exception] = PluginError) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, passing):
            raise
        except BaseException as error:
            raise PluginError(f"{self} {describe_failure(error)} {when}.") from error

    def _check_version(self, needed: object) -> None:
        if type(needed) is not int:
            raise PluginError(f"{self} has MOORAGE_API_VERSION = {needed!r}; it must be an int.")
        if needed > _hooks.API_VERSION:
            raise PluginError(
                f"{self} needs plugin API version {needed}, and this Moorage offers "
                f"{_hooks.API_VERSION}. Upgrade Moorage, or install an older release of the plugin."
            )

    def _validated(self, module: object) -> pluggy.HookRelay:
        if inspect.isclass(module):
            raise PluginError(f"{self} is a class. A plugin is a module or an instance.")
        manager = _manager()
        try:
            manager.register(module, self.name)
        except pluggy.PluginValidationError as error:
            detail = "; ".join(str(error).splitlines())
            raise PluginError(f"{self} has a hook with a wrong signature: {detail}.") from None
        marked = {caller.name: caller for caller in manager.get_hookcallers(module) or ()}
        for hook, caller in marked.items():
            if hook not in HOOKS and not all(one.optionalhook for one in caller.get_hookimpls()):
                raise PluginError(f"{self} misspells a hook. {unknown('hook', hook, HOOKS)}")
        for hook in HOOKS:
            if hook not in marked and inspect.isroutine(inspect.getattr_static(module, hook, None)):
                raise PluginError(f"{self} defines {hook} without @moorage.hookimpl above it.")
        if not marked:
            raise PluginError(f"{self} has no hooks. Mark its functions with @moorage.hookimpl.")
        return manager.hook

    def _list_backends(self) -> tuple[Backend, ...]:
        listed = self.call_hook("moorage_backends")
        if listed is None:
            return ()
        if not isinstance(listed, Sequence) or not all(isinstance(b, Backend) for b in listed):
            raise self.wrong_type("moorage_backends", listed, "a list of Backend instances")
        with self.blamed("while its backends were read"):
            for backend in listed:
                self._check_backend(backend)
        return tuple(listed)

    def _list_values(self, hook: str, kind: type[_Value], noun: str) -> tuple[_Value, ...]:
        try:
            listed = self.call_hook(hook)
        except PluginError as error:
            if str(self) in str(error):
                raise
            raise PluginError(f"{self} has a faulty {noun}. {error}") from None
        if listed is None:
            return ()
        if not isinstance(listed, Sequence) or not all(isinstance(o, kind) for o in listed):
            raise self.wrong_type(hook, listed, f"a list of {kind.__name__} values")
        return tuple(listed)

    def _check_backend(self, backend: Backend) -> None:
        id, options = getattr(backend, "id", None), backend.options
        if not isinstance(id, str) or not _BACKEND_ID.fullmatch(id):
            raise PluginError(
                f"{self} has a {type(backend).__name__} whose id is {id!r}. "
                "Give it one of letters, digits and '_.:-'."
            )
        if not isinstance(options, Mapping) or not all(
            isinstance(option, Option) for option in options.values()
        ):
            raise PluginError(f"{self}: the options of {id!r} must be a dict of Option values.")

    def _list_callables(self, hook: str, **arguments: Any) -> dict[str, Any]:
        listed = self.call_hook(hook, **arguments)
        if listed is None:
            return {}
        if not isinstance(listed, Mapping) or not all(
            isinstance(name, str) and callable(value) for name, value in listed.items()
        ):
            raise self.wrong_type(hook, listed, "a dict of names and callables")
        return dict(listed)


def title(name: str, distribution: str | None) -> str:
    return f"Plugin {name!r}" + (f" of {distribution}" if distribution else "")


def describe_failure(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"tried to exit the process (SystemExit: {error.code})"
    return f"raised {type(error).__name__} ({error})"


def _manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager("moorage")
    manager.add_hookspecs(_hooks)
    return manager


def _filtered_hooks(hooks: pluggy.HookRelay, *, wrappers: bool) -> pluggy.HookRelay:
    """Half of a plugin: answers hold for its own backends, but wrappers for everyone's."""
    manager = _manager()
    for hook in HOOKS:
        for one in _impls(hooks, hook):
            if _wraps(one) is wrappers:
                manager.register(SimpleNamespace(**{hook: one.function}))
    return manager.hook


def _impls(hooks: pluggy.HookRelay, hook: str) -> list[pluggy.HookImpl]:
    return list(getattr(hooks, hook).get_hookimpls())


def _wraps(one: pluggy.HookImpl) -> bool:
    return bool(one.wrapper or one.hookwrapper)
