"""A model that is updated while it loads gives the old answer, the new one or an error."""

import os
import resource
import shutil
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import onnx
import pytest

import moorage
from moorage.errors import FileError
from moorage.formats.load import load
from tests.support.models import Builder

ZEROS = {"x": np.zeros(2048, np.float32)}
LAYOUTS = {
    "one file": {},
    "a side file": {"save_as_external_data": True, "location": "w.bin", "size_threshold": 10_000},
    "a file each": {"save_as_external_data": True, "all_tensors_to_one_file": False},
}


@pytest.fixture(scope="module")
def runtime():
    with moorage.Runtime(plugins=["cpu", "cl"]) as shared:
        yield shared


def save(folder, digit, layout):
    """A model that adds its digit twice, as ones and as tens. All have one time of writing."""
    graph = Builder()
    ones = graph.constant(np.full(2048, digit, np.float32), "ones")
    tens = graph.constant(np.full((2, 2048), 10 * digit, np.float32), "tens")
    model = graph.model(y=graph.Add(graph.Add(graph.input("x", (2048,)), ones), tens))
    folder.mkdir()
    onnx.save(model, folder / "m.onnx", **LAYOUTS[layout])
    for file in folder.iterdir():
        os.utime(file, (1e9, 1e9))
    return folder / "m.onnx"


def overwrite(new, old):
    with old.open("r+b") as file:
        file.write(new.read_bytes())


def replace(new, old):
    Path(shutil.copy2(new, old.with_name("partial"))).replace(old)


def update(write, new, old):
    for file in new.parent.iterdir():
        write(file, old.with_name(file.name))


def before_call(patch, number, action):
    """Run `action` before the numbered call that opens or reads a file. The list notes it."""
    calls, done = count(), []

    def counted(function, *arguments, **options):
        if next(calls) == number:
            done.append(action())
        return function(*arguments, **options)

    for name in ("open", "pread", "preadv"):
        patch.setattr(os, name, partial(counted, getattr(os, name)))
    return done


def answer(runtime, path, backend):
    try:
        with runtime.load(path, backends=[backend]) as network:
            return np.unique(network.run(ZEROS)["y"]).item()
    except FileError as error:
        assert "while it was being loaded" in str(error)
        return "an error"


@pytest.mark.parametrize("write", [overwrite, shutil.copy2, replace])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_update_at_any_moment_never_gives_a_mix(runtime, backend, layout, write, tmp_path):
    new, answers = save(tmp_path / "new", 2, layout), set()
    for moment in count():
        old = save(tmp_path / str(moment), 1, layout)
        with pytest.MonkeyPatch.context() as patch:
            done = before_call(patch, moment, partial(update, write, new, old))
            answers.add(answer(runtime, old, backend))
        if not done:
            break
    assert {11, 22} <= answers <= {11, 22, "an error"}


@pytest.mark.parametrize(
    "change",
    [
        Path.unlink,
        lambda path: path.rename(path.with_name("other")),
        lambda path: path.chmod(0o400),
        lambda path: path.with_name("other").hardlink_to(path),
        lambda path: replace(path, path),
    ],
    ids=["deleted", "renamed", "protected", "linked", "replaced"],
)
def test_what_leaves_the_bytes_alone_is_no_error(change, tmp_path):
    path = save(tmp_path / "model", 1, "one file")
    constants = load(path).constants
    change(path)
    assert [np.unique(tensor.value()).item() for tensor in constants] == [1, 10]


def test_a_model_may_have_more_side_files_than_a_process_may_open(tmp_path):
    graph = Builder()
    weights = [graph.constant(np.full(1024, i, np.float32), f"w{i}") for i in range(400)]
    model = graph.model(y=graph.Sum(graph.input("x", (1024,)), *weights))
    onnx.save(model, tmp_path / "m.onnx", **LAYOUTS["a file each"])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    in_use = len(list(Path("/proc/self/fd").iterdir()))
    resource.setrlimit(resource.RLIMIT_NOFILE, (in_use + 200, limits[1]))
    try:
        constants = load(tmp_path / "m.onnx").constants
        assert [tensor.value()[0] for tensor in constants] == list(range(400))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    replace(tmp_path / "w0", tmp_path / "w399")
    with pytest.raises(FileError, match="w399' changed"):
        constants[-1].value()
