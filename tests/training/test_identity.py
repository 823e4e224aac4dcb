"""Which models a checkpoint belongs to, in each format."""

import shutil
import warnings
import zlib

import numpy as np
import onnx
import onnx.parser
import pytest
import safetensors.numpy

from moorage.errors import InputError
from moorage.training import _model
from tests.support import ROOT
from tests.training.small import assert_same, classifier, trainer_of
from tests.training.test_files import flipped, refused, rewritten

RELEASE = ROOT / "tests" / "release" / "v0_1_0"
TEXT = """
    <ir_version: 8, opset_import: ["" : 17, "own" : 1]>
    g (float[n, 2] x, bool c) => (float[n, 2] y)
    <float[2, 2] w = {1, 2, 3, 4}, float[2] bias = {5, 6}, float[2] frozen = {7, 8}> {
        one = Constant <value = float[1] {1.5}> ()
        chosen = If (c) <
            then_branch = yes () => (float[n, 2] a) { a = Mul(x, one) },
            else_branch = no () => (float[n, 2] b) { b = Sub(x, frozen) }
        >
        bent = own.Bend(chosen)
        padded = Einsum <equation = "ij->ij"> (bent)
        y = Gemm <alpha = 0.5> (padded, w, bias)
    }
    <domain: "own", opset_import: ["" : 17]>
    Bend (p) => (q) { q = Tanh(p) }
"""


def trainer_for(runtime, model):
    return trainer_of(runtime, model, trainable=["w", "bias"], backends=None)


@pytest.fixture
def checkpoint(runtime, tmp_path):
    with trainer_for(runtime, onnx.parser.parse_model(TEXT)) as trainer:
        trainer.save(path := tmp_path / "run.safetensors")
    return path


def test_the_digest_of_format_2_never_changes(checkpoint):
    with safetensors.safe_open(checkpoint, "numpy") as file:
        metadata = file.metadata()
    assert (metadata["version"], metadata["model"]) == ("2", "c4d86cbfee33ff71c56d39d49bc11ea5")
    mean, square, weights = (
        np.zeros(6, "<f4"),
        np.zeros(6, "<f4"),
        np.array([5, 6, 1, 2, 3, 4], "<f4"),
    )
    content = b"0" + mean.tobytes() + square.tobytes() + weights.tobytes()
    assert metadata["checksum"] == f"{zlib.crc32(content):08x}"


def test_another_way_to_write_the_model_keeps_its_checkpoints(runtime, checkpoint, tmp_path):
    text = TEXT.replace("{1, 2, 3, 4}", "{0, 0, 0, 0}").replace("[n, 2]", "[3, 2]")
    model = onnx.parser.parse_model(text.replace("bent =", "unused = Neg(x) bent ="))
    model.producer_name = model.graph.node[0].name = model.graph.node[1].doc_string = "other"
    stored = [
        onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(t), t.name)
        for t in model.graph.initializer
    ]
    del model.graph.initializer[:]
    model.graph.initializer.extend(stored[::-1])
    model.graph.node.reverse()
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    with trainer_for(runtime, path) as trainer:
        trainer.restore(checkpoint)
        assert trainer.weights()["w"].tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("{7, 8}", "{7, 9}"),
        ("1.5", "2.5"),
        ("Sub", "Add"),
        ("Tanh", "Relu"),
        ("0.5", "0.25"),
        ("ij->ij", "ab->ab"),
    ],
)
def test_any_change_to_what_is_computed_makes_another_model(runtime, checkpoint, old, new):
    with trainer_for(runtime, onnx.parser.parse_model(TEXT.replace(old, new))) as trainer:
        refused(trainer, checkpoint, InputError, "another model")


def test_format_2_outlives_a_change_to_the_loader(runtime, checkpoint, monkeypatch):
    load = _model.loader.load

    def always_simplifies(*given, simplify=True, **more):
        return load(*given, **more)

    monkeypatch.setattr(_model.loader, "load", always_simplifies)
    model = onnx.parser.parse_model(TEXT.replace("{5, 6}", "{0, 0}"))
    with trainer_for(runtime, model) as trainer, warnings.catch_warnings(action="error"):
        trainer.restore(checkpoint)
        assert trainer.weights()["bias"].tolist() == [5, 6]


@pytest.fixture
def orphan(tmp_path):
    """A checkpoint of format 1 whose digest cannot be reproduced."""
    rewritten(shutil.copy(RELEASE / "adam.safetensors", tmp_path), model="0" * 32)
    return tmp_path / "adam.safetensors"


def test_format_1_is_checked_by_names_and_shapes_and_saved_as_format_2(runtime, orphan):
    stored = safetensors.numpy.load_file(orphan)
    with trainer_of(runtime) as trainer, trainer_of(runtime) as second:
        with pytest.warns(UserWarning, match="names and shapes"):
            trainer.restore(orphan)
        assert trainer.steps == 3
        assert np.array_equal(trainer.weights()["conv.weight"], stored["weights/conv.weight"])
        trainer.save(orphan)
        with warnings.catch_warnings(action="error"):
            second.restore(orphan)
        assert_same(second.weights(), trainer.weights())


def test_format_1_is_refused_for_other_names_or_shapes_and_when_damaged(runtime, orphan):
    with trainer_of(runtime, trainable=["head.*"]) as trainer:
        refused(trainer, orphan, InputError, "another choice of trainable weights")
    model = classifier()
    bias = next(tensor for tensor in model.graph.initializer if tensor.name == "head.bias")
    bias.dims.insert(0, 1)
    with trainer_of(runtime, model) as trainer:
        refused(trainer, orphan, InputError, "another model")
    flipped(orphan)
    with trainer_of(runtime) as trainer:
        refused(trainer, orphan, InputError, "checksum")
