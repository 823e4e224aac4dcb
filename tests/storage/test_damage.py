"""A file that is cut short or damaged is refused, and one that is whole follows the manual."""

import os
import random

import numpy as np
import pytest

from moorage.errors import FileError, ModelError
from moorage.storage import archive
from tests.storage.files import ONE_BUILD, checksum, compiled, index_of, rewrite, taken_apart
from tests.support.models import Builder
from tests.support.networks import Audited, Case, mlp


def damaged(content, sections, dice):
    """Cut, or with a few bytes changed in the header, in one section, or in the index."""
    if dice.random() < 0.2:
        return content[: dice.choice([dice.randrange(len(content)), dice.randrange(64), -1])]
    last = max(start + size for start, size, _ in sections)
    start, size, _ = dice.choice([(0, 16, 0), *sections, (last, len(content) - last, 0)])
    changed = bytearray(content)
    for at in dice.sample(range(start, start + size), dice.choice([1, 1, 2, 4])):
        changed[at] ^= dice.choice([1 << dice.randrange(8), dice.randrange(1, 256)])
    return changed


def test_a_thousand_damaged_files_are_refused_or_right(runtime, file, monkeypatch):
    """As for a large file, only what a load reads is checked."""
    monkeypatch.setattr(archive, "_CHECKED_WHOLE", 0)
    monkeypatch.setattr("moorage.formats.sources._wait_for_clock_tick", lambda _: None)
    runtime.compile(mlp().model, file, backends=["cpu"], options=ONE_BUILD)
    content, index, dice = file.read_bytes(), index_of(file), random.Random(0)
    start, size, _ = index["sections"][index["model"]["."]]
    runtime.set_allocator("cpu", audited := Audited())
    for _ in range(1000):
        file.write_bytes(changed := damaged(content, index["sections"], dice))
        if changed[:start] + changed[start + size :] == content[:start] + content[start + size :]:
            with runtime.load_compiled(file, strict=True) as network:
                mlp().check(network)
        else:
            with pytest.raises(ModelError, match=r"cut short|damaged"):
                runtime.load_compiled(file)
        audited.assert_empty()


def test_a_small_file_is_checked_whole(runtime, file):
    compiled(runtime, mlp().model, file)
    content, index = bytearray(file.read_bytes()), index_of(file)
    content[index["sections"][index["model"]["."]][0]] ^= 1
    file.write_bytes(content)
    with pytest.raises(ModelError, match="damaged between bytes"):
        runtime.load_compiled(file)


def test_large_weights_are_checked_by_the_threads_that_read_them(runtime, file):
    graph = Builder()
    case = Case(graph.model(y=graph.MatMul(graph.input("x", (1, 1500)), graph.weight(1500, 1500))))
    case.check(compiled(runtime, case.model, file))
    index = index_of(file)
    start, size, _ = index["sections"][index["builds"][0]["weights"]["cpu"][0]]
    with file.open("r+b") as opened:
        first, second = (os.pread(opened.fileno(), 4096, start + size - n) for n in (8192, 4096))
        os.pwrite(opened.fileno(), second + first, start + size - 8192)
    with pytest.raises(ModelError, match="damaged between bytes"):
        runtime.load_compiled(file)


def test_sections_fill_the_file_and_have_the_documented_checksums(runtime, file):
    graph = Builder()
    x = graph.input("x", (1, 600))
    compiled(runtime, graph.model(y=graph.MatMul(x, graph.weight(600, 500))), file)
    (head, index), end = taken_apart(file.read_bytes()), 16
    assert head[:16] == b"\x89MOORAGE\r\n\x1a\n\1\0\0\0"
    for start, size, stated in index["sections"]:
        assert (start, checksum(head[start : start + size])) == (end, stated)
        end += size
    assert end == len(head)


def test_a_later_format_asks_for_a_later_release(runtime, file):
    compiled(runtime, mlp().model, file)
    rewrite(file, version=2)
    with pytest.raises(ModelError, match=r"format 2.*Upgrade Moorage"):
        runtime.load_compiled(file)


def test_what_is_no_file_is_named(runtime, tmp_path):
    for path, message in ((tmp_path / "none", "no such file"), (tmp_path, "a folder")):
        with pytest.raises(FileError, match=message):
            runtime.load_compiled(path)
    with pytest.raises(FileError, match="Cannot write"):
        runtime.compile(mlp().model, tmp_path / "none" / "model.moorage")


def test_an_interrupted_compile_leaves_the_old_file(runtime, file, monkeypatch):
    compiled(runtime, mlp().model, file)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(archive.Writer, "finish", interrupt)
    with pytest.raises(KeyboardInterrupt):
        compiled(runtime, mlp(seed=1).model, file)
    assert list(file.parent.iterdir()) == [file]
    assert np.allclose(
        runtime.load_compiled(file).run(mlp().feeds)["y"], mlp().expected["y"], 0, 1e-4
    )
