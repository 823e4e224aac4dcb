"""The hook `moorage_model_formats`, with a format that holds one vector to add."""

import numpy as np
import onnx.parser
import pytest

import moorage
from moorage.errors import FileError, ModelError, PluginError, UnsupportedError
from moorage.plugins import ModelFormat

CONTENT = b"....VECT" + np.arange(3, dtype="<f4").tobytes()
ONES = {"x": np.ones(3, np.float32)}


def read_vector(file):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        vector (float[3] x) => (float[3] y) { y = Add(x, w) }
    """)
    model.graph.initializer.append(file.weight("w", np.float32, (3,), offset=8))
    return model


class Plugin:
    def __init__(self, name="Vector", read=read_vector):
        self.name, self.read = name, read

    @moorage.hookimpl
    def moorage_model_formats(self):
        return [ModelFormat(self.name, recognises=lambda h: h[4:8] == b"VECT", read=self.read)]


@pytest.fixture
def runtime():
    with moorage.Runtime(plugins=["cpu"]) as runtime:
        yield runtime


def test_a_file_is_known_by_its_content_and_not_its_name(runtime, tmp_path):
    runtime.register(Plugin(), "vector")
    (path := tmp_path / "model.onnx").write_bytes(CONTENT)
    for model in (path, CONTENT):
        assert runtime.load(model).run(ONES)["y"].tolist() == [1, 2, 3]
        assert [node.op for node in runtime.survey(model)] == ["Add"]


def test_a_format_leaves_with_its_plugin_and_its_networks_stay(runtime):
    runtime.register(Plugin(), "vector")
    network = runtime.load(CONTENT)
    with pytest.raises(ModelError, match=r"reads: ONNX, Vector\."):
        runtime.load(b"something else")
    runtime.deregister("vector")
    with pytest.raises(ModelError, match=r"reads: ONNX\."):
        runtime.load(CONTENT)
    assert network.run(ONES)["y"].tolist() == [1, 2, 3]


def test_an_onnx_file_that_has_the_signature_stays_onnx(runtime):
    runtime.register(Plugin(), "vector")
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21], producer_name: "VECT">
        negate (float[3] x) => (float[3] y) { y = Neg(x) }
    """).SerializeToString()
    assert model[4:8] == b"VECT"
    assert runtime.load(model).run(ONES)["y"].tolist() == [-1, -1, -1]


def test_a_weight_past_the_end_is_refused(runtime):
    runtime.register(Plugin(), "vector")
    with pytest.raises(ModelError, match="truncated"):
        runtime.load(CONTENT[:-1])


def test_a_file_that_changes_while_it_is_read_is_refused(runtime, tmp_path):
    (path := tmp_path / "model").write_bytes(CONTENT)

    def read(file):
        path.write_bytes(CONTENT + b"more")
        return read_vector(file)

    runtime.register(Plugin(read=read), "vector")
    with pytest.raises(FileError, match="changed"):
        runtime.load(path)


def refuse(file):
    raise UnsupportedError("no vectors today")


@pytest.mark.parametrize(
    ("read", "error", "words"),
    [
        (lambda file: 1 / 0, PluginError, "'vector' raised ZeroDivisionError"),
        (lambda file: None, PluginError, "must be a ModelProto"),
        (lambda file: onnx.ModelProto(), ModelError, "no graph"),
        (refuse, UnsupportedError, "no vectors today"),
    ],
)
def test_a_reader_that_fails_gets_a_clear_error(runtime, read, error, words):
    runtime.register(Plugin(read=read), "vector")
    with pytest.raises(error, match=words):
        runtime.load(CONTENT)


def test_formats_may_share_neither_a_name_nor_a_file(runtime):
    runtime.register(Plugin(), "vector")
    for name in ("Vector", "ONNX"):
        with pytest.raises(PluginError, match=f"model format '{name}', which is taken"):
            runtime.register(Plugin(name), "second")
    runtime.register(Plugin("Rival"), "rival")
    with pytest.raises(PluginError, match=r"Rival \(plugin 'rival'\) and Vector"):
        runtime.load(CONTENT)


def test_a_faulty_format_fails_its_plugin(runtime):
    with pytest.raises(PluginError, match="'vector' has a faulty model format"):
        runtime.register(Plugin(read=None), "vector")
    assert "vector" not in runtime.plugins
