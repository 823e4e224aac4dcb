"""Finding installed plugins, one distribution at a time, so that no broken one hides the rest."""

import importlib
import re
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import importlib_metadata

GROUP = "moorage.backends"

_imported_versions: weakref.WeakKeyDictionary[object, str | None] = weakref.WeakKeyDictionary()
"""By module. Python imports each once, so this is a fact about the process, not one runtime."""


@dataclass(frozen=True)
class Candidate:
    """An entry point, not yet imported; or a distribution whose entry points are unreadable."""

    name: str
    distribution: str
    entry: importlib_metadata.EntryPoint | None = None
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
    for distribution in importlib_metadata.distributions():
        if offered := _offered_by(distribution):
            # Of two copies on the path, `import` finds the first.
            found.setdefault(offered[0].distribution, offered)
    ranked = sorted(found, key=lambda name: (name != "moorage", name))
    return [candidate for name in ranked for candidate in found[name]]


@contextmanager
def imported(entry: importlib_metadata.EntryPoint) -> Iterator[object]:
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


def _offered_by(distribution: Any) -> list[Candidate]:
    try:
        entries = sorted(distribution.entry_points.select(group=GROUP), key=lambda e: e.name)
    except Exception as error:
        name = _name(distribution)
        fault = (
            f"The entry_points.txt of {name} is malformed ({type(error).__name__}: {error}), "
            "so any plugin in it is passed over. Reinstall or remove that package."
        )
        return [Candidate(name, name, fault=fault)]
    return [
        Candidate(entry.name, _name(distribution), entry, version=_field(distribution, "Version"))
        for entry in entries
    ]


def _field(distribution: Any, name: str) -> str | None:
    """From the head of its metadata, which may be broken too. A real parser takes 15 ms to load."""
    with suppress(Exception):
        text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO")
        found = re.search(rf"^{name}:[ \t]*(\S+)", text.partition("\n\n")[0], re.I | re.M)
        return found[1] if found else None
    return None


def _name(distribution: Any) -> str:
    folder = Path(str(getattr(distribution, "_path", "unnamed"))).stem
    return re.sub(r"[-_.]+", "-", _field(distribution, "Name") or folder.partition("-")[0]).lower()
