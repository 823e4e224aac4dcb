"""One cache of compiled code and several users: who may read it, and whom it trusts."""

import errno
import grp
import os
import pwd
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

import moorage
from moorage.plugins.compiler import CodeCache
from tests.support import DIGITS

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
pytestmark = pytest.mark.filterwarnings("error:Compiled kernels")


@pytest.fixture
def home(monkeypatch):
    """`MOORAGE_CACHE_DIR`, not yet made, where any user can get to it."""
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        monkeypatch.setenv("MOORAGE_CACHE_DIR", f"{folder}/cache")
        yield Path(folder, "cache")
    os.umask(umask)


@contextmanager
def another_user():
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


def filled():
    CodeCache("backend", "edition").write("source", b"code")
    return CodeCache("backend", "edition")


def test_all_that_a_runtime_keeps_is_readable_for_all_and_writable_for_one(home):
    with moorage.Runtime(plugins=["cpu"]) as runtime:
        runtime.load(DIGITS, backends=["cpu"], shapes={"input": (1, 1, 8, 8)})
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in home.rglob("*")}
    assert modes == {(True, 0o755), (False, 0o644)}


@as_root
def test_another_user_hits_what_root_kept_and_hears_once_that_more_is_not_kept(home):
    cache = filled()
    with another_user():
        assert cache.read("source") == b"code"
        with pytest.warns(UserWarning, match="may not write the folder") as warned:
            cache.write("second", b"code")
            cache.write("third", b"code")
    assert len(warned) == 1
    assert str(home / "backend") in str(warned[0].message)


@as_root
def test_a_folder_that_is_closed_to_this_user_is_named(home):
    cache = filled()
    (home / "backend").chmod(0o700)
    with another_user(), pytest.warns(UserWarning, match="may not read the folder"):
        assert cache.read("source") is None
        assert not cache.writable()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda folder: folder.chmod(0o777),
        lambda folder: folder.chmod(0o1777),
        pytest.param(lambda folder: os.chown(folder, NOBODY, -1), marks=as_root),
        pytest.param(
            lambda folder: (os.chown(folder, 0, NOBODY), folder.chmod(0o775)), marks=as_root
        ),
    ],
    ids=["open to all", "sticky", "another's", "open to a group"],
)
def test_a_folder_that_others_can_write_is_neither_read_nor_written(home, spoil):
    cache = filled()
    spoil(home / "backend")
    assert cache.read("source") is None
    with pytest.warns(UserWarning, match="another user could put code"):
        cache.write("second", b"code")
    assert len(list((home / "backend").iterdir())) == 1


@pytest.mark.parametrize(("members", "found"), [([], b"code"), (["guest"], None)])
def test_a_group_may_write_only_if_the_user_is_alone_in_it(home, monkeypatch, members, found):
    cache, gid = filled(), os.getegid() or NOBODY
    os.chown(home / "backend", -1, gid)
    (home / "backend").chmod(0o775)
    user = pwd.struct_passwd(("user", "x", os.geteuid(), gid, "", "/", "/bin/sh"))
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: user)
    monkeypatch.setattr(grp, "getgrgid", lambda gid: grp.struct_group(("user", "x", gid, members)))
    assert cache.read("source") == found


def test_a_full_disk_is_named(home, monkeypatch):
    def full(fd):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.warns(UserWarning, match="No space left"):
        assert filled().read("source") is None


def test_a_cache_that_was_turned_off_says_nothing():
    cache = CodeCache("backend", "edition", "")
    cache.write("source", b"code")
    assert (cache.writable(), cache.read("source")) == (False, None)
