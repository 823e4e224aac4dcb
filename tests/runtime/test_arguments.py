"""Whatever a public call is given, it works or raises one of Moorage's errors."""

import contextlib
import copy
import pickle

import numpy as np
import pytest
from PIL import Image

import moorage
from moorage.errors import InputError, UnsupportedError
from moorage.memory import TensorHandle
from tests.support.models import Builder
from tests.support.networks import mlp

JUNK = [
    *(None, 5, -1, 2**70, 1.5, "text", b"x", "V0", "(2,)f4", object(), object),
    *([], [["cpu"]], (0, 2**70), {}, {5: 5}, {"cpu": 5}, {"x": np.array(3)}, {"y": "text"}),
    *(np.array(5), np.array(["cpu", "cpu"]), np.zeros(3), np.zeros(3, "V4")),
]


def calls(runtime, network):
    """Each with arguments that are right, and the names of those to spoil."""
    tensor = {"backend": "cpu", "shape": (2,), "dtype": "float32"}
    loading = "model backends shapes frames allocators options concurrency planner strict name"
    return [
        (runtime.load, {"model": mlp().model, "backends": ["cpu"]}, loading),
        (runtime.survey, {"model": mlp().model, "backends": ["cpu"]}, "backends"),
        (runtime.find, {}, "dtypes sources priority extras"),
        (runtime.set_allocator, {"backend": "cpu", "allocator": None}, "backend allocator"),
        (runtime.allocate_tensor, tensor, "backend shape dtype"),
        (runtime.import_tensor, tensor | {"source": np.zeros(8, "u1")}, "source shape dtype copy"),
        (runtime.deregister, {"name": "absent"}, "name force"),
        (network.run, {}, "inputs"),
        (network.bind, {"inputs": mlp().feeds}, "inputs outputs copy"),
        (network.profile(mlp().feeds).write_trace, {}, "path"),
    ]


def test_no_stray_exception_comes_out(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with moorage.Runtime(plugins=["cpu"]) as runtime:
        for call, right, names in calls(runtime, runtime.load(mlp().model)):
            for wrong in ({name: junk} for name in names.split() for junk in JUNK):
                with contextlib.suppress(moorage.MoorageError):
                    if isinstance(result := call(**right | wrong), TensorHandle):
                        assert np.asarray(result).shape == result.shape


def test_what_holds_memory_cannot_be_pickled_or_copied(runtime):
    network = runtime.load(mlp().model, backends=["cpu"])
    for subject in (runtime, network, network.bind(mlp().feeds)):
        for duplicate in (pickle.dumps, copy.copy, copy.deepcopy):
            with pytest.raises(UnsupportedError, match="cannot be pickled or copied"):
                duplicate(subject)


class Convertible:
    def __init__(self, convert):
        self.convert = convert

    def __array__(self, dtype=None, copy=None):
        return self.convert()


def test_an_object_that_only_gives_copies_is_never_taken_for_memory(runtime):
    network, y = runtime.load(mlp().model, backends=["cpu"]), np.zeros((4, 8), np.float32)
    with pytest.raises(InputError, match="needs memory to write to"):
        network.bind(mlp().feeds, {"y": Convertible(y.copy)})
    for source in (Convertible(y.copy), np.float32(1), Image.new("L", (4, 4))):
        with pytest.raises(InputError, match="without a copy"):
            runtime.import_tensor("cpu", source)
    network.bind(mlp().feeds, {"y": Convertible(y.view)}, copy=False).run()
    assert y.any()


def test_a_range_may_be_of_numpy_integers(runtime):
    network = runtime.load(mlp("n").model, backends=["cpu"], shapes={"x": (tuple(np.r_[1, 3]), 40)})
    mlp("n").check(network)


def test_a_strided_frame_may_be_longer_than_its_layout(runtime):
    graph = Builder()
    model = graph.model(y=graph.Neg(graph.input("x", (1, 1, 2, 2))))
    frames = {"x": moorage.Frame("gray", width=2, height=2)}
    network = runtime.load(model, backends=["cpu"], frames=frames)
    frame = runtime.import_tensor("cpu", np.arange(20, dtype=np.uint8)[::2], copy=None)
    assert network.run({"x": frame})["y"].ravel().tolist() == [0, -2, -4, -6]
