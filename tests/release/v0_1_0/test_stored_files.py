"""Files that 0.1.0 wrote open whole: two checkpoints, a tuning file and a plan."""

import json
import logging
import os
from pathlib import Path

import numpy as np
import pyopencl
import pytest
import safetensors.numpy

import moorage
from moorage.errors import InputError
from moorage.planning import Buffer, read_csv
from moorage.plugins.compiler import CodeCache
from moorage.training import SGD, Adam, Trainer
from tests.release.v0_1_0 import models

HERE = Path(__file__).parent
TRAININGS = {
    "adam": {"optimizer": Adam(0.01)},
    "sgd-head": {"optimizer": SGD(0.05, 0.9), "trainable": ["head.*"]},
}
PRODUCTS = {
    "fixed": (
        "(float[24, 32] x, float[32, 48] w) => (float[24, 48] y) { y = MatMul(x, w) }",
        (24, 32),
    ),
    "open": (
        "(float[n, 40] x, float[40, 32] w) => (float[n, 32] y) { y = MatMul(x, w) }",
        (36, 40),
    ),
    "convolution": (
        "(float[1, 8, 13, 13] x, float[16, 8, 3, 3] w) => (float[1, 16, 6, 6] y)"
        "{ y = Conv <strides = [2, 2]> (x, w) }",
        (1, 8, 13, 13),
    ),
}
TILES = {
    "cpu": ([4], [12]),
    "other": ([4, 4, 4, 4, 4, 1, 1, False], [16, 16, 4, 4, 4, 1, 1, False]),
}
IDS = ["plain", "a,b", 'say "x"', "=1+1", "'quoted", "-3", "größe", "two\nlines", "\x1b[31mred"]
IDS += ["back\\slash", "spelt \\x1b out", "C:\\new\\table"]
BUFFERS = [Buffer(name, k, k + 3, 100 * (k + 1), 1 << k % 4) for k, name in enumerate(IDS)]


def batch(seed):
    random = np.random.default_rng(seed)
    return {"x": random.standard_normal((4, 2, 6, 6), np.float32)}, random.integers(0, 3, 4)


def trainer_of(runtime, training):
    settings = {"loss": "cross_entropy", "backends": ["cpu"]} | TRAININGS[training]
    return Trainer(runtime, HERE / "classifier.onnx", **settings)


@pytest.mark.parametrize("training", TRAININGS)
def test_training_goes_on_from_a_checkpoint_as_it_did_then(training):
    checkpoint = HERE / f"{training}.safetensors"
    expected = json.loads((HERE / "losses.json").read_text())[training]
    with moorage.Runtime(plugins=["cpu"]) as runtime, trainer_of(runtime, training) as trainer:
        trainer.restore(checkpoint)
        assert trainer.steps == 3
        stored = safetensors.numpy.load_file(checkpoint)
        weights = {f"weights/{name}": value for name, value in trainer.weights().items()}
        assert weights.keys() == {key for key in stored if key.startswith("weights/")}
        assert all(np.array_equal(value, stored[key]) for key, value in weights.items())
        losses = [trainer.step(*batch(seed)) for seed in range(3, 8)]
    assert losses == pytest.approx(expected, rel=1e-4)


def test_a_checkpoint_of_other_weights_is_still_refused():
    with moorage.Runtime(plugins=["cpu"]) as runtime, trainer_of(runtime, "adam") as trainer:
        with pytest.raises(InputError):
            trainer.restore(HERE / "sgd-head.safetensors")
        assert trainer.steps == 0


@pytest.fixture
def device():
    """The kind of the OpenCL device in use, and the name that 0.1.0 gave it in a tuning file."""
    with moorage.Runtime(plugins=["cl"]) as runtime:
        if "cl" not in runtime.backends:
            (pytest.fail if os.environ.get("CI") else pytest.skip)("needs an OpenCL driver")
        extras = runtime.backends["cl"].capabilities.extras
    devices = (each for platform in pyopencl.get_platforms() for each in devices_of(platform))
    found = next(each for each in devices if each.name.strip() == extras["device"])
    driver = f"{found.platform.name} {found.platform.version} {found.driver_version}"
    return extras["device_kind"], f"{found.name.strip()} | {driver}"


def devices_of(platform):
    try:
        return platform.get_devices()
    except pyopencl.Error:
        return []


def tuning_file(path, name, tile):
    """The stored file, as if it had been made on this device and `tile` had always won."""
    document = json.loads((HERE / "tuning.json").read_text())
    (choices,) = document["devices"].values()
    document["devices"][name] = {key: entry | {"tile": tile} for key, entry in choices.items()}
    path.write_text(json.dumps(document))
    return path


def code_in_use(product, monkeypatch, **options):
    """The sources that a new runtime looks up in its cache, to run the product."""
    sources, read = set(), CodeCache.read
    text, shape = PRODUCTS[product]
    model = models.model_of("product " + text)
    with monkeypatch.context() as patch, moorage.Runtime(plugins=["cl"]) as runtime:
        patch.setattr(CodeCache, "read", lambda self, code: sources.add(code) or read(self, code))
        models.check(runtime.load(model, backends=["cl"], options={"cl": options}), model, shape)
    return sources


@pytest.mark.filterwarnings("error:.*tuning")
@pytest.mark.parametrize("product", PRODUCTS)
def test_the_tuning_file_decides_the_code_and_nothing_is_timed_again(
    product, device, tmp_path, monkeypatch, caplog
):
    kind, name = device
    one, other = (
        tuning_file(tmp_path / f"{number}.json", name, tile)
        for number, tile in enumerate(TILES["cpu" if kind == "cpu" else "other"])
    )
    code = code_in_use(product, monkeypatch, tuning_file=one)
    assert code != code_in_use(product, monkeypatch, tuning_file=other)
    with caplog.at_level(logging.INFO, "moorage.progress"):
        assert code == code_in_use(product, monkeypatch, tuning_file=one, tuning="rapid")
    assert not [message for message in caplog.messages if "Tuning" in message]


@pytest.mark.filterwarnings("ignore:The column offset")
def test_a_plan_opens_with_every_id_as_it_was():
    assert read_csv(HERE / "plan.csv") == BUFFERS
