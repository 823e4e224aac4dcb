import importlib.metadata
import re
import shutil
import sys

import pytest

from moorage.errors import InputError
from moorage.plugins._distributions import EntryPoint, distributions
from moorage.plugins._registry import Registry
from tests.support.backends import host_plugin
from tests.support.packages import install, install_broken, listing


def discovered(allowed=None):
    registry = Registry(allowed)
    registry.discover()
    return registry


def test_each_broken_package_fails_alone_with_its_reason_and_its_distribution(site):
    expected = install_broken(site)
    install(site, "sound")
    registry = discovered()
    for name, (distribution, reason) in expected.items():
        info = registry.plugins[name]
        assert (info.state, info.distribution, info.backends) == ("failed", distribution, ())
        assert reason in info.reason
    assert {"cpu", "reference", "sound"} <= set(registry.backends)
    assert not {"spare", "twin", "misspelt", "impostor"} & set(registry.backends)
    assert registry.plugins[registry.owner("cpu")].distribution == "moorage"


@pytest.mark.parametrize(
    "text", ["[moorage.backends]\nlonely\n", "[moorage.backends]\nodd = not a module!\n"]
)
def test_a_malformed_entry_point_of_a_plugin_is_explained(site, text):
    install(site, "odd", entry_points=text)
    (info,) = [info for info in discovered().plugins.values() if info.distribution == "pkg-odd"]
    assert info.state == "failed"


def test_a_package_with_unreadable_files_hides_no_other(site):
    record = install(site, "garbled")
    (record / "entry_points.txt").write_bytes(b"\xff\xfe[\x00")
    (record / "METADATA").unlink()
    install(site, "sound")
    plugins = discovered().plugins
    assert (plugins["pkg-garbled"].state, plugins["sound"].state) == ("failed", "loaded")


def test_an_interrupt_during_an_import_is_not_swallowed(site):
    install(site, "slow", "raise KeyboardInterrupt")
    with pytest.raises(KeyboardInterrupt):
        discovered()


def test_a_contested_id_goes_to_the_same_package_whatever_the_order_of_the_path(site, monkeypatch):
    for name in "ab":
        install(site / name, name, listing("[backend('contested')]"))
    for order in ("ab", "ba"):
        for name in order:
            monkeypatch.syspath_prepend(site / name)
        assert discovered(["a", "b"]).owner("contested") == "a"


def test_a_distribution_that_is_on_the_path_twice_counts_once(site, monkeypatch):
    install(site, "double")
    install(site / "again", "double")
    monkeypatch.syspath_prepend(site / "again")
    states = [i.state for i in discovered().plugins.values() if i.distribution == "pkg-double"]
    assert states == ["loaded"]


@pytest.mark.parametrize("by", ["argument", "environment"])
def test_a_blocked_plugin_is_never_imported(site, monkeypatch, by):
    install(site, "wanted")
    install(site, "unwanted")
    monkeypatch.setenv("MOORAGE_PLUGINS", " wanted, " if by == "environment" else "unwanted")
    registry = discovered(["wanted"] if by == "argument" else None)
    assert list(registry.backends) == ["wanted"]
    assert registry.plugins["unwanted"].state == "blocked"
    assert "plugin_unwanted" not in sys.modules


def test_an_empty_list_allows_nothing(site, monkeypatch):
    monkeypatch.setenv("MOORAGE_PLUGINS", "")
    assert not discovered().backends


def test_a_misspelt_name_on_the_list_gets_a_suggestion(site):
    info = discovered(["cpuu"]).plugins["cpuu"]
    assert info.state == "failed"
    assert "Did you mean 'cpu'?" in info.reason


@pytest.mark.parametrize("allowed", ["cpu", 3, [object()]])
def test_the_list_holds_names(allowed):
    with pytest.raises(InputError, match="list of names"):
        Registry(allowed)


def test_discovery_sees_what_was_installed_mended_and_removed_meanwhile(site):
    install(site, "mended", "def moorage_backends(): ...")
    broken = install(site, "broken", "1 / 0")
    registry = discovered()
    late = install(site, "late")
    install(site, "mended")
    shutil.rmtree(broken)
    assert registry.discover() == ["late", "mended"]
    assert "broken" not in registry.plugins
    assert registry.discover() == registry.uninstalled() == []
    shutil.rmtree(late)
    assert registry.uninstalled() == ["late"]


def test_a_deregistered_plugin_returns_with_new_backends_in_its_old_place(site):
    for name in "abc":
        install(site, name)
    registry = discovered(["a", "b", "c"])
    before = registry.backends
    registry.deregister("b")
    assert list(registry.backends) == ["a", "c"]
    assert registry.discover() == ["b"]
    assert list(registry.backends) == list(before) == ["a", "b", "c"]
    assert registry.backends["b"] is not before["b"]
    assert registry.backends["a"] is before["a"]


def test_a_plugin_registered_by_hand_keeps_its_name(site):
    install(site, "mine")
    registry = Registry(["mine"])
    registry.register(host_plugin("other"), "mine")
    assert registry.discover() == registry.uninstalled() == []
    assert list(registry.backends) == ["other"]


def test_packages_are_found_as_the_standard_library_finds_them(tmp_path, monkeypatch):
    """In folders and in a zip archive, as wheels and as eggs."""
    text = "# a note\n[g]\n b = m.n : o.p [extra]\na=m\n\n[other]\nc = d\n"
    for folder, metadata in (("One_a-1.0.dist-info", "METADATA"), ("two.egg-info", "PKG-INFO")):
        (record := tmp_path / "site" / folder).mkdir(parents=True)
        (record / metadata).write_text(f"Name: {folder[:3]}.X\nVersion: 2\n\nName: no\n")
        (record / "entry_points.txt").write_text(text)
    zipped = shutil.make_archive(tmp_path / "packed", "zip", tmp_path / "site")
    monkeypatch.setattr(sys, "path", [zipped, str(tmp_path / "site"), "none", *sys.path])

    def listed(found, entry_points):
        return sorted(
            (re.sub(r"[-_.]+", "-", each.name).lower(), each.version, entry.name, entry.module)
            for each in found
            for group in ("g", "console_scripts")
            for entry in entry_points(each, group)
        )

    ours = listed(distributions(), lambda each, group: each.entry_points(group))
    theirs = importlib.metadata.distributions()
    assert ours == listed(theirs, lambda each, group: each.entry_points.select(group=group))
    assert ours.count(("one-x", "2", "b", "m.n")) == 2
    assert EntryPoint("a", "os.path : join.__name__ [x]").load() == "join"
