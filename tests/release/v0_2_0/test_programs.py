"""Programs and plugins that were written against 0.2.0 keep working, and its checkpoint opens."""

import json
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import moorage
from tests.release.v0_1_0.test_stored_files import batch, trainer_of
from tests.release.v0_2_0 import moorage_slab, moorage_snake

HERE = Path(__file__).parent
MEAN = """
    <ir_version: 8, opset_import: ["" : 17]>
    mean (float[1, new, 2] x, float[1, old, 2] past_x)
        => (float[1, 1, 2] y, float[1, total, 2] present_x) {
        present_x = Concat <axis = 1> (past_x, x)
        y = ReduceMean <axes = [1]> (present_x)
    }
"""
SNAKE = """
    <ir_version: 8, opset_import: ["" : 17, "com.example" : 1]>
    snake (float[rows, 3] x) => (float[rows, 3] y) { y = com.example.Snake <alpha = 2.0> (x) }
"""


@pytest.fixture
def runtime():
    with moorage.Runtime(plugins=["cpu"]) as runtime:
        yield runtime


def mean_after(state, number):
    return state.run({"x": np.full((1, 1, 2), number, np.float32)})["y"][0, 0, 0]


def test_a_state_moves_to_the_memory_examples_allocator(runtime):
    runtime.register(moorage_slab, "slab")
    network = runtime.load(onnx.parser.parse_model(MEAN), state={"present_*": "past_*"})
    with network.state(capacity=8) as state:
        assert [mean_after(state, number) for number in (2, 4, 9)] == [2, 3, 5]
        runtime.set_allocator("cpu", runtime.make_allocator("slab"))
        state.truncate(2)
        assert (mean_after(state, 0), state.length) == (2, 3)


def test_the_operator_example_compiles_to_a_file_for_a_range(runtime, tmp_path):
    runtime.register(moorage_snake, "snake")
    model, file = onnx.parser.parse_model(SNAKE), tmp_path / "snake.moorage"
    runtime.compile(model, file, backends=["cpu"], dims={"rows": (1, 9)})
    network = runtime.load_compiled(file, strict=True)
    for rows in (1, 9):
        x = np.linspace(-3, 3, 3 * rows, dtype=np.float32).reshape(rows, 3)
        np.testing.assert_allclose(
            network.run({"x": x})["y"], x + np.sin(2 * x) ** 2 / 2, atol=1e-5
        )


def test_training_goes_on_from_a_checkpoint_as_it_did_then(runtime):
    with trainer_of(runtime, "adam") as trainer:
        trainer.restore(HERE / "adam.safetensors")
        assert trainer.steps == 3
        losses = [trainer.step(*batch(seed)) for seed in range(3, 8)]
    assert losses == pytest.approx(json.loads((HERE / "losses.json").read_text()), rel=1e-4)
