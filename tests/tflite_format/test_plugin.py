"""What a user sees of a TensorFlow Lite file: its ends, its sizes, its errors and the commands."""

import json
import subprocess
import sys

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from typer.testing import CliRunner

import moorage
from moorage.cli.app import app
from moorage.errors import ModelError, UnsupportedError
from tests.tflite_format.cases import Draw
from tests.tflite_format.files import File, assert_agree, litert

WINDOW = {"kind": "Conv2D", "stride_h": 2, "stride_w": 2}


def classifier(dtype="float32", stated=(1, 8, 8, 3), actual=(1, 8, 8, 3)):
    f = Draw(0, dtype, "")
    half = (stated[0], *(size and size // 2 for size in stated[1:3]), 4)
    x = f.input(*actual, dtype=f.dtype, stated=stated, **f.scaled())
    x = f.op("CONV_2D", x, *f.filters(4, 3, 3, 3), out=f.result(shape=half), **WINDOW)
    x = f.op("MEAN", x, [1, 2], out=f.result(shape=(stated[0], 4)), kind="Reducer")
    out = f.result(shape=(stated[0], 5))
    return f.give(f.op("FULLY_CONNECTED", x, *f.filters(5, 4), out=out, kind="FullyConnected"))


def test_the_reader_is_imported_only_when_such_a_file_comes(tmp_path):
    (path := tmp_path / "model").write_bytes(classifier().content())
    script = """
import sys, moorage
def loaded():
    return {"flatbuffers", "tflite", "ai_edge_litert", "tensorflow"} & set(sys.modules)
runtime = moorage.Runtime(plugins=["cpu", "tflite_format"])
assert not loaded() and "moorage_tflite_format._file" not in sys.modules
runtime.survey(sys.argv[1])
assert loaded() == {"flatbuffers", "tflite"}
"""
    subprocess.run([sys.executable, "-c", script, path], check=True)


def test_without_the_plugin_the_error_says_what_is_missing():
    refusal = pytest.raises(ModelError, match=r"TensorFlow Lite.*'tflite_format' is blocked")
    with moorage.Runtime(plugins=["cpu"]) as runtime, refusal:
        runtime.load(classifier().content())


def test_a_file_of_no_format_gets_an_error_that_names_them(runtime):
    with pytest.raises(ModelError, match="reads: ONNX, TensorFlow Lite"):
        runtime.load(b"neither of them")


def test_all_missing_operators_are_named_at_once(runtime):
    f = File()
    f.give(f.op("FlexErf", f.op("SVDF", f.input(2), out=f.tensor())))
    with pytest.raises(UnsupportedError, match="'SVDF', 'FlexErf'"):
        runtime.load(f.content())


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_open_sizes_stay_open(runtime, dtype):
    content = classifier(dtype, (None, None, None, 3)).content()
    with runtime.load(content, backends=["cpu"]) as network:
        assert network.inputs["t0"].shape == (None, None, None, 3)
        for shape in ((1, 8, 8, 3), (3, 5, 12, 3)):
            feeds = classifier(dtype, actual=shape).feeds
            assert_agree(network.run(feeds), litert(content, feeds), steps=1)


def test_a_result_may_be_larger_than_the_file_states(runtime):
    f = Draw(0, "float32", "")
    x = f.input(1, 6, 4, 3, stated=(1, None, None, 3))
    x = f.op("CONV_2D", x, *f.filters(4, 1, 1, 3), out=f.tensor((1, 1, 1, 4)), **WINDOW)
    content = f.give(f.pool("MAX_POOL_2D", x, (1, 1), (1, 1), out=f.tensor((1, 1, 1, 4)))).content()
    assert_agree(runtime.load(content, backends=["cpu"]).run(f.feeds), litert(content, f.feeds))


def test_sizes_may_be_computed_from_open_ones(runtime):
    f = File()
    x = f.input(2, 4, 6, 3, stated=(None, None, None, 3))
    shape = f.op("SHAPE", x, out=f.tensor((4,), np.int32), kind="Shape", out_type=2)
    size = f.op("STRIDED_SLICE", shape, [1], [3], [1], out=f.tensor((2,), np.int32))
    x = f.op("RESIZE_BILINEAR", x, f.op("MUL", size, 2, out=f.tensor((2,), np.int32)))
    batch = f.op("STRIDED_SLICE", shape, [0], [1], [1], kind="StridedSlice", shrink_axis_mask=1)
    flat = f.op("PACK", batch, -1, out=f.tensor((2,), np.int32), kind="Pack", values_count=2)
    content = f.give(f.op("RESHAPE", x, flat)).content()
    with runtime.load(content, backends=["cpu"], strict=True) as network:
        assert_agree(network.run(f.feeds), litert(content, f.feeds))


def test_a_chain_of_convolutions_in_one_dimension_has_no_transposes_between_them(runtime):
    f = Draw(0, "float32", "")
    x = f.data(1, 9, 4)
    for _ in range(3):
        x = f.op("EXPAND_DIMS", x, 1)
        x = f.op("CONV_2D", x, *f.filters(4, 1, 3, 4), kind="Conv2D", stride_h=1, stride_w=1)
        x = f.op("TANH", f.op("RESHAPE", x, [1, 9, 4]))
    content = f.give(x).stating_shapes()
    assert [node.op for node in runtime.survey(content)].count("Transpose") == 2
    assert_agree(runtime.load(content, backends=["cpu"]).run(f.feeds), litert(content, f.feeds))


@pytest.mark.parametrize(("dtype", "mean"), [("float32", 0), ("uint8", 0), ("int8", 128)])
def test_a_frame_feeds_a_model(runtime, dtype, mean):
    content = classifier(dtype).content()
    pixels = np.random.default_rng(0).integers(0, 256, (1, 8, 8, 3), np.uint8)
    frames = {"t0": moorage.Frame("rgb24", 8, 8, mean=mean)}
    with runtime.load(content, backends=["cpu"], frames=frames) as network:
        wanted = litert(content, {"t0": (pixels.astype(int) - mean).astype(dtype)})
        assert_agree(network.run({"t0": pixels}), wanted, steps=1)


def test_a_compiled_file_needs_no_reader_and_keeps_its_scales(runtime, tmp_path):
    file = classifier("int8", (None, None, None, 3))
    (path := tmp_path / "model.tflite").write_bytes(file.content())
    runtime.compile(path, tmp_path / "model.moorage", backends=["cpu"], shapes={"t0": (1, 8, 8, 3)})
    with moorage.Runtime(plugins=["cpu"]) as bare:
        network = bare.load_compiled(tmp_path / "model.moorage")
        assert (network.inputs["t0"].scale, network.inputs["t0"].zero_point) == (
            np.float32(0.03),
            -7,
        )
        assert_agree(network.run(file.feeds), litert(file.content(), file.feeds), steps=1)


def test_a_compiled_file_specialises_for_a_new_shape(runtime, tmp_path):
    content = classifier("float32", (None, None, None, 3)).content()
    runtime.compile(content, tmp_path / "model.moorage", backends=["cpu"])
    with runtime.load_compiled(tmp_path / "model.moorage") as network:
        for shape in ((1, 1, 1, 3), (3, 5, 12, 3)):
            feeds = classifier(actual=shape).feeds
            assert_agree(network.run(feeds), litert(content, feeds))


def test_quantised_layers_reach_the_integer_kernels(runtime):
    for dtype in ("int8", "uint8"):
        file = classifier(dtype)
        steps = runtime.load(file.content(), backends=["cpu"]).profile(file.feeds).steps
        assert sum(step.label.endswith("IntegerProduct") for step in steps) == 2


def test_weights_may_follow_the_flatbuffer(runtime):
    f = File()
    f.give(f.op("ADD", f.input(3), f.weight(3)))
    wanted, buffer = litert(f.content(), f.feeds), f.model.buffers[1]
    raw, buffer.data, buffer.offset, buffer.size = buffer.data.tobytes(), None, 1024, 12
    assert_agree(runtime.load(f.content().ljust(1024, b"\0") + raw).run(f.feeds), wanted)


def test_ends_keep_their_names_even_if_they_are_odd(runtime):
    f = File()
    x, constant = f.input(2), f.weight(2)
    inner = f.op("NEG", x)
    y = f.op("ADD", inner, constant)
    f.entry(inner).name = f.entry(y).name = "größe;a/b:0"
    content = f.give(y, x, constant).content()
    assert_agree(runtime.load(content).run(f.feeds), litert(content, f.feeds))


def test_weights_of_the_first_dynamic_range_files_are_signed(runtime):
    f = File()
    weights = f.constant(np.uint8([[255, 2]]), scale=0.5)
    f.give(f.op("FULLY_CONNECTED", f.feed(np.float32([[127, 3]])), weights, kind="FullyConnected"))
    assert_agree(runtime.load(f.content()).run(f.feeds), litert(f.content(), f.feeds))


def test_a_type_that_is_no_array_of_numbers_is_refused(runtime):
    f = File()
    f.give(x := f.input(1))
    f.entry(x).type = schema.TensorType.STRING
    with pytest.raises(UnsupportedError, match="'t0' has the type STRING"):
        runtime.load(f.content())


@pytest.mark.parametrize(
    "command",
    [
        "plugins",
        "backends --model MODEL",
        "run MODEL --backend cpu --compare reference",
        "bench MODEL --backend cpu --seconds 0.05",
        "compile MODEL --backend cpu --output MODEL.moorage",
        "plan MODEL --backend cpu",
        "plan MODEL --backend cpu --train sgd",
    ],
)
def test_every_command_takes_the_file(tmp_path, command):
    (path := tmp_path / "model.bin").write_bytes(classifier().content())
    words = [word.replace("MODEL", str(path)) for word in command.split()]
    result = CliRunner().invoke(app, [*words, "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)
    assert command != "plugins" or "TensorFlow Lite" in result.stdout
