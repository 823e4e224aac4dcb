"""Whatever a release offered is still there, name by name and parameter by parameter.

Each release has a baseline of its own in `tests/release`, which is never written again.
"""

import abc
import enum
import hashlib
import json
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import pytest

from tests.support import ROOT
from tests.support.surface import describe, surface

RELEASES = sorted((ROOT / "tests" / "release").glob("v*"))
POSITIONAL = ("positional_only", "positional_or_keyword")
MAY_GROW = ("bases", "choices")
MAY_SHRINK = ("must_give", "must_implement")
CHANGED_ON_PURPOSE = {
    # The limit let a faulty backend pass. A program that gives none now only takes longer.
    "moorage.testing.check_backend: the default of time_limit was 15.0",
}


def breaks(released, now):
    """Each way in which a program written against `released` could fail `now`."""
    found = []
    for name, facts in released.items():
        faults = changed_facts(facts, now[name]) if name in now else ["it is gone"]
        found += [f"{name}: {fault}" for fault in faults]
    return found


def changed_facts(old, new):
    if "parameters" in new and not old:
        yield "it was an attribute, and is now a method"
    for fact, was in old.items():
        if fact not in new:
            yield f"it has lost {fact!r}"
        elif fact == "parameters":
            yield from changed_parameters(was, new[fact])
        elif fact in MAY_GROW:
            yield from (f"{each} is gone from {fact}" for each in was if each not in new[fact])
        elif fact in MAY_SHRINK:
            yield from (f"{each} is new in {fact}" for each in new[fact] if each not in was)
        elif new[fact] != was:
            yield f"{fact} was {was}, and is {new[fact]}"


def changed_parameters(old, new):
    positions = [name for name, each in new.items() if each["kind"] in POSITIONAL]
    for position, (name, was) in enumerate(old.items()):
        now = new.get(name)
        if now is None:
            yield f"parameter {name} is gone"
        elif now["kind"] not in (was["kind"], "positional_or_keyword"):
            yield f"parameter {name} is now {now['kind']}"
        elif was["kind"] in POSITIONAL and positions.index(name) != position:
            yield f"parameter {name} has moved"
        elif "default" in was and now.get("default") != was["default"]:
            yield f"the default of {name} was {was['default']}"
    for name, now in new.items():
        if name not in old and "default" not in now and not now["kind"].startswith("var_"):
            yield f"the new parameter {name} has no default"


def test_every_release_keeps_its_whole_surface():
    now = surface()
    assert RELEASES
    for release in RELEASES:
        found = breaks(json.loads((release / "api.json").read_text()), now)
        found = [each for each in found if each not in CHANGED_ON_PURPOSE]
        assert not found, f"Programs written against {release.name} break:\n" + "\n".join(found)


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_the_files_of_a_release_are_as_it_left_them(release):
    files = (path for path in release.iterdir() if path.is_file() and path.name != "SHA256SUMS")
    found = {f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}" for path in files}
    sealed = set((release / "SHA256SUMS").read_text().splitlines())
    assert found == sealed, "Change the product until these tests pass, never the tests."


def breaks_between(old, new):
    return breaks(dict(describe("x", old)), dict(describe("x", new)))


def released(model, shapes=None, *, strict=False, name=None): ...


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda model, shapes=None, *, strict=False: 0, "parameter name is gone"),
        (lambda model, shapes=None, *, strict=False, label=None: 0, "parameter name is gone"),
        (lambda model, *, shapes=None, strict=False, name=None: 0, "shapes is now keyword_only"),
        (lambda model, /, shapes=None, *, strict=False, name=None: 0, "is now positional_only"),
        (lambda model, new=0, shapes=None, *, strict=False, name=None: 0, "shapes has moved"),
        (lambda model, shapes=None, *, strict=True, name=None: 0, "default of strict was False"),
        (lambda model, shapes=None, *, strict, name=None: 0, "default of strict was False"),
        (lambda model, shapes=None, *, strict=False, name=None, new: 0, "new has no default"),
    ],
)
def test_a_change_of_a_parameter_is_a_break(function, fault):
    (found,) = breaks_between(released, function)
    assert fault in found


@pytest.mark.parametrize(
    "function",
    [
        lambda model, shapes=None, *, new=0, name=None, strict=False: 0,
        lambda model, shapes=None, new=0, *, strict=False, name=None, **more: 0,
        lambda model=None, shapes=None, strict=False, name=None: 0,
    ],
)
def test_a_new_keyword_or_default_is_no_break(function):
    assert breaks_between(released, function) == []


class Bare:
    def __init__(self):
        self._size = 0


class SetInInit(Bare):
    def __init__(self):
        self.size, self._other = 0, 0


class Annotated(Bare):
    size: int


class Computed(Bare):
    size = property(lambda self: 0)


class Settable(Bare):
    size = property(lambda self: 0, lambda self, value: None)


class Called(Bare):
    def size(self): ...


class Abstract(Bare, abc.ABC):
    @abc.abstractmethod
    def size(self): ...


@dataclass
class Field:
    size: int = 0


class Pair(NamedTuple):
    size: int


class Triple(NamedTuple):
    size: int
    more: int = 0


class Seam(Protocol):
    size: int


class WiderSeam(Seam, Protocol):
    def more(self): ...


@pytest.mark.parametrize("cls", [SetInInit, Annotated, Computed, Called, Field])
def test_an_attribute_may_be_added_but_not_removed(cls):
    assert "x.size: it is gone" in breaks_between(cls, Bare)
    assert breaks_between(Bare, cls) == []


def test_an_attribute_may_become_a_property():
    assert breaks_between(SetInInit, Computed) == []


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        (Computed, Called, "is now a method"),
        (Settable, Computed, "lost 'settable'"),
        (Bare, Abstract, "size is new in must_implement"),
        (Seam, WiderSeam, "more is new in must_implement"),
        (Pair, Triple, "unpacks was ['size']"),
        (Literal["add", "mul"], Literal["add", "max"], "mul is gone"),
        (enum.Enum("E", "A B"), enum.Enum("E", "A C"), "x.B: it is gone"),
        (type("E", (ValueError,), {}), type("E", (OSError,), {}), "ValueError is gone from bases"),
    ],
)
def test_other_breaks_are_seen(old, new, fault):
    (found,) = breaks_between(old, new)
    assert fault in found
