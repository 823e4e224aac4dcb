"""Checkpoints and export."""

import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
import safetensors
import safetensors.numpy

from moorage.errors import FileError, InputError, StateError
from moorage.training import SGD, Adam
from tests.support import ROOT
from tests.support.models import oracle
from tests.training.small import assert_same, batch, classifier, trainer_of


@pytest.fixture
def checkpoint(runtime, tmp_path):
    with trainer_of(runtime) as trainer:
        trainer.step(*batch())
        trainer.save(path := tmp_path / "run.safetensors")
    return path


@pytest.mark.parametrize("optimizer", [SGD(0.05, 0.9), Adam(0.01)])
@pytest.mark.full_on_cl
def test_resuming_continues_exactly(shared_runtime, backend, optimizer, tmp_path):
    settings, path = {"optimizer": optimizer, "backends": [backend]}, tmp_path / "run.safetensors"
    with trainer_of(shared_runtime, **settings) as unbroken:
        for seed in range(3):
            unbroken.step(*batch(seed))
        unbroken.save(path)
        losses = [unbroken.step(*batch(seed)) for seed in range(3, 6)]
        with trainer_of(shared_runtime, classifier(seed=1), **settings) as resumed:
            resumed.restore(path)
            assert resumed.steps == 3
            assert [resumed.step(*batch(seed)) for seed in range(3, 6)] == losses
            assert_same(resumed.weights(), unbroken.weights())


def test_a_checkpoint_has_weights_in_the_models_layout(runtime, checkpoint):
    with trainer_of(runtime) as trainer:
        trainer.restore(checkpoint)
        stored = safetensors.numpy.load_file(checkpoint)
        assert stored["mean/conv.weight"].shape == (4, 2, 3, 3)
        assert_same(
            {name: stored[f"weights/{name}"] for name in trainer.weights()}, trainer.weights()
        )


def test_a_kill_during_a_save_leaves_the_earlier_checkpoint(runtime, checkpoint):
    script = (
        "import os, signal, sys, moorage\n"
        "from tests.training.small import trainer_of\n"
        "trainer = trainer_of(moorage.Runtime(plugins=['cpu']))\n"
        "os.fsync = lambda fd: os.kill(os.getpid(), signal.SIGKILL)\n"
        "trainer.save(sys.argv[1])"
    )
    earlier = checkpoint.read_bytes()
    child = subprocess.run([sys.executable, "-c", script, checkpoint], cwd=ROOT, check=False)
    assert child.returncode == -signal.SIGKILL
    assert checkpoint.read_bytes() == earlier


def rewritten(path, **changes):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata() | changes
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path, metadata)


def flipped(path):
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)


def refused(trainer, path, error, message):
    before = trainer.weights()
    with pytest.raises(error, match=message):
        trainer.restore(path)
    assert_same(trainer.weights(), before)
    assert trainer.steps == 0


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda path: path.unlink(), FileError, "no checkpoint file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), InputError, "damaged"),
        (lambda path: path.write_bytes(b""), InputError, "not a checkpoint"),
        (flipped, InputError, "checksum"),
        (lambda path: rewritten(path, steps="7"), InputError, "checksum"),
        (lambda path: rewritten(path, version="3"), InputError, "version '3'"),
        (lambda path: rewritten(path, format="pt"), InputError, "not a checkpoint of a Trainer"),
    ],
)
def test_a_spoilt_checkpoint_changes_nothing(runtime, checkpoint, spoil, error, message):
    spoil(checkpoint)
    with trainer_of(runtime) as trainer:
        refused(trainer, checkpoint, error, message)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": classifier(activation="Tanh")}, "another model"),
        ({"trainable": ["head.*"]}, "another choice of trainable weights"),
        ({"optimizer": SGD(0.1)}, "another optimizer"),
    ],
)
def test_a_foreign_checkpoint_changes_nothing(runtime, checkpoint, settings, message):
    with trainer_of(runtime, **settings) as trainer:
        refused(trainer, checkpoint, InputError, message)


def test_a_checkpoint_belongs_to_its_frozen_weights(runtime, tmp_path):
    with trainer_of(runtime, trainable=["head.*"]) as trainer:
        trainer.save(tmp_path / "run")
    with trainer_of(runtime, classifier(seed=1), trainable=["head.*"]) as trainer:
        refused(trainer, tmp_path / "run", InputError, "another model")


def cross_entropy(logits, labels):
    return np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(labels)), labels])


@pytest.mark.parametrize("side_file", [False, True])
def test_the_export_gives_onnxruntime_the_trainers_loss(runtime, tmp_path, side_file):
    source, (inputs, labels) = tmp_path / "model.onnx", batch()
    onnx.save(classifier(), source, save_as_external_data=side_file, size_threshold=0)
    (tmp_path / "elsewhere").mkdir()
    with trainer_of(runtime, source, trainable=["conv.*", "head.*"]) as trainer:
        first = trainer.step(inputs, labels)
        trainer.export(target := tmp_path / "elsewhere" / "trained.onnx")
        expected = cross_entropy(oracle(target, inputs)["logits"], labels)
        assert trainer.step(inputs, labels) == pytest.approx(expected, 1e-5)
        assert expected < first


def test_the_export_may_replace_the_source_but_another_model_may_not(runtime, tmp_path):
    onnx.save(classifier(), path := tmp_path / "model.onnx")
    with trainer_of(runtime, path) as trainer:
        trainer.step(*batch())
        trainer.export(path)
        trainer.step(*batch(size=3))
        onnx.save(classifier(activation="Tanh"), path)
        with pytest.raises(StateError, match="another model"):
            trainer.export(tmp_path / "other.onnx")


@pytest.mark.parametrize("side_file", [False, True])
def test_only_the_export_needs_the_file(runtime, tmp_path, side_file):
    (folder := tmp_path / "model").mkdir()
    onnx.save(classifier(), folder / "m.onnx", save_as_external_data=side_file, size_threshold=0)
    settings = {"trainable": ["block.*", "head.*"]}
    with (
        trainer_of(runtime, folder / "m.onnx", **settings) as trainer,
        trainer_of(runtime, **settings) as other,
    ):
        for file in folder.iterdir():
            file.write_bytes(b"")
        for size in (4, 3):
            assert trainer.step(*batch(size=size)) == other.step(*batch(size=size))
        trainer.save(tmp_path / "run")
        trainer.restore(tmp_path / "run")
