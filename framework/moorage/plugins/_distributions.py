"""Installed distributions and their entry points, as the packaging specifications have them.

`importlib.metadata` takes 30 ms to import and to walk the path, a tenth of the time in which a
compiled network starts. So it is asked only about what does not lie in a plain folder.
"""

import importlib
import importlib.machinery
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, reduce
from typing import Any, NamedTuple


class EntryPoint(NamedTuple):
    """An object that an installed package advertises under a name."""

    name: str
    value: str
    """`module`, or `module:object`. Extras in brackets may follow."""

    @property
    def module(self) -> str:
        return re.split(r"[\s:\[]", self.value, maxsplit=1)[0]

    def load(self) -> object:
        path = self.value.partition("[")[0].partition(":")[2].strip()
        return reduce(getattr, filter(None, path.split(".")), importlib.import_module(self.module))


class Distribution(NamedTuple):
    """One installed package, as far as its metadata goes. That may be broken."""

    folder: str
    read_text: Callable[[str], str | None]

    @property
    def name(self) -> str:
        name = self._field("Name") or self.folder.rpartition(".")[0].partition("-")[0] or "unnamed"
        return re.sub(r"[-_.]+", "-", name).lower()

    @property
    def version(self) -> str | None:
        return self._field("Version")

    def entry_points(self, group: str) -> list[EntryPoint]:
        """In the order of their names. A malformed line, in any group, is a `ValueError`."""
        found, section = [], None
        for line in map(str.strip, (self.read_text("entry_points.txt") or "").splitlines()):
            if line.startswith("[") and line.endswith("]"):
                section = line.strip("[]")
            elif section is not None and line and not line.startswith("#"):
                name, equals, value = line.partition("=")
                if not equals:
                    raise ValueError(f"{line!r:.60} has no '='")
                if section == group:
                    found.append(EntryPoint(name.strip(), value.strip()))
        return sorted(found, key=lambda entry: entry.name)

    def _field(self, name: str) -> str | None:
        with suppress(Exception):
            text = self.read_text("METADATA") or self.read_text("PKG-INFO") or ""
            found = re.search(rf"^{name}:[ \t]*(\S+)", text.partition("\n\n")[0], re.I | re.M)
            return found[1] if found else None
        return None


def distributions() -> Iterator[Distribution]:
    """In the order of the path, and then those of any other finder."""
    for place in sys.path:
        try:
            names = sorted(os.listdir(place or "."))  # noqa: PTH208
        except NotADirectoryError:  # a zip archive
            yield from _found_by(lambda library: library.distributions(path=[place]))  # noqa: B023
        except (OSError, TypeError, ValueError):
            continue
        else:
            for name in names:
                if name.lower().endswith((".dist-info", ".egg-info")) or name == "EGG-INFO":
                    yield Distribution(name, partial(_read, os.path.join(place, name)))  # noqa: PTH118
    for finder in sys.meta_path:
        if (find := getattr(finder, "find_distributions", None)) and not _walks_the_path(finder):
            yield from _found_by(lambda library: find(library.DistributionFinder.Context()))


def _walks_the_path(finder: object) -> bool:
    return finder is importlib.machinery.PathFinder or type(finder).__name__ == "MetadataPathFinder"


def _found_by(search: Callable[[Any], Any]) -> list[Distribution]:
    with suppress(Exception):
        found = search(importlib.import_module("importlib.metadata"))
        return [Distribution("", each.read_text) for each in found]
    return []


def _read(folder: str, name: str) -> str | None:
    try:
        with open(f"{folder}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
            return file.read().decode()
    except OSError:
        return None
