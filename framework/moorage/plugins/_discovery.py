"""Finding installed plugins, one distribution at a time, so that no broken one hides the rest."""

import importlib
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from moorage.plugins._distributions import Distribution, EntryPoint, distributions

GROUP = "moorage.backends"

_imported_versions: weakref.WeakKeyDictionary[object, str | None] = weakref.WeakKeyDictionary()
"""By module. Python imports each once, so this is a fact about the process, not one runtime."""


class Candidate(NamedTuple):
    """An entry point, not yet imported; or a distribution whose entry points are unreadable."""

    name: str
    distribution: str
    entry: EntryPoint | None = None
    fault: str = ""
    version: str | None = None


def candidates() -> list[Candidate]:
    """What is installed now, in an order that does not depend on the file system.

    A contested name goes to the first, so the distribution that ships the framework leads: no
    other package can displace a backend that a user already relies on by taking its name.
    """
    with suppress(KeyError):  # two threads may drop the same stale finder
        importlib.invalidate_caches()
    found: dict[str, list[Candidate]] = {}
    for distribution in distributions():
        if offered := _offered_by(distribution):
            # Of two copies on the path, `import` finds the first.
            found.setdefault(offered[0].distribution, offered)
    ranked = sorted(found, key=lambda name: (name != "moorage", name))
    return [candidate for name in ranked for candidate in found[name]]


@contextmanager
def imported(entry: EntryPoint) -> Iterator[object]:
    """The plugin. If it proves faulty its module is forgotten, so a retry sees a mended one."""
    fresh = entry.module not in sys.modules
    try:
        yield entry.load()
    except BaseException:
        # A package must stay: its submodules would not attach themselves to a second copy.
        if fresh and not hasattr(sys.modules.get(entry.module), "__path__"):
            sys.modules.pop(entry.module, None)
        raise


def version_in_use(candidate: Candidate) -> str | None:
    """The version that was installed when a runtime first loaded the plugin's module."""
    module = sys.modules.get(candidate.entry.module) if candidate.entry else None
    try:
        return _imported_versions.setdefault(module, candidate.version)
    except TypeError:  # a module may have put any object in its own place
        return candidate.version


def _offered_by(distribution: Distribution) -> list[Candidate]:
    try:
        entries = distribution.entry_points(GROUP)
    except Exception as error:
        name = distribution.name
        fault = (
            f"The entry_points.txt of {name} is malformed ({type(error).__name__}: {error}), "
            "so any plugin in it is passed over. Reinstall or remove that package."
        )
        return [Candidate(name, name, fault=fault)]
    if not entries:
        return []
    name, version = distribution.name, distribution.version
    return [Candidate(entry.name, name, entry, version=version) for entry in entries]
