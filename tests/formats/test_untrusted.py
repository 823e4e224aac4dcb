"""A file may hold anything. Each fault gets one clear error."""

import bz2
import gzip
import lzma
import os
import pickle
import shutil
from functools import partial

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from safetensors.numpy import save_file

from moorage.errors import FileError, InputError, ModelError
from moorage.formats.load import load
from tests.support import shared_file
from tests.support.models import Builder, single

X = np.ones((2, 3), np.float32)


def layer():
    graph = Builder()
    x = graph.input("x", (1, 64))
    return graph.model(y=graph.Relu(graph.MatMul(x, graph.weight(64, 32, name="w"))))


def refused(model, message):
    with pytest.raises(ModelError, match=message):
        load(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)


def test_a_missing_file_is_also_the_builtin_error(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.onnx") as caught:
        load(tmp_path / "absent.onnx")
    assert isinstance(caught.value, FileError)


def test_only_regular_files_are_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileError, match="not a regular file"):
        load(tmp_path / "pipe")
    with pytest.raises(FileError, match="a folder"):
        load(tmp_path)
    with pytest.raises(InputError, match="not int"):
        load(3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (b"PK\x03\x04" + bytes(100), "zip archive"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"\x89PNG\r\n\x1a\n" + bytes(100), "an image"),
        (b"GGUF\x03\0\0\0" + bytes(100), "GGUF"),
        (b"\x89HDF\r\n\x1a\n" + bytes(100), "HDF5"),
        (b'<?xml version="1.0"?>\n<net name="m" version="11">', "OpenVINO"),
        (b'\xef\xbb\xbf{\r\n  "architectures": []}', "JSON"),
        (bytes(10_000), "not an ONNX model"),
        (b"\x08\x07", "it has no graph"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named_for_what_they_are(content, message):
    refused(content, message)


def write_ort(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path)
    options.log_severity_level = 4
    options.add_session_config_entry("session.save_model_format", "ORT")
    onnxruntime.InferenceSession(layer().SerializeToString(), options)


def write_with(opener):
    def write(path):
        with opener(path, "wb") as file:
            file.write(layer().SerializeToString())

    return write


def write_archive(kind, path):
    onnx.save(layer(), path.with_name("inner.onnx"))
    shutil.make_archive(path.with_suffix(""), kind, path.parent, "inner.onnx")


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("m.ort", write_ort, r"ONNX Runtime's own format, `\.ort`"),
        ("m.safetensors", lambda path: save_file({"w": X}, path), "safetensors"),
        ("m.pkl", lambda path: path.write_bytes(pickle.dumps(X)), "pickle"),
        ("m.npy", lambda path: np.save(path, X), "NumPy array"),
        ("m.npz", lambda path: np.savez(path, X), "NumPy archive"),
        ("m.gz", write_with(gzip.open), "gzip"),
        ("m.bz2", write_with(bz2.open), "bzip2"),
        ("m.xz", write_with(lzma.open), "xz"),
        ("m.zip", partial(write_archive, "zip"), "a model inside"),
        ("m.tar", partial(write_archive, "tar"), "tar archive"),
        ("m.json", lambda path: onnx.save(layer(), path), "ONNX written as JSON"),
        ("m.textproto", lambda path: onnx.save(layer(), path), "ONNX written as text"),
        ("m.onnxtxt", lambda path: onnx.save(layer(), path), "ONNX written as text"),
    ],
    ids=lambda value: value if str(value).startswith("m.") else "",
)
@pytest.mark.filterwarnings("ignore:The onnxtxt format")
def test_what_other_tools_write_is_known_by_its_content(name, write, message, tmp_path):
    write(tmp_path / name)
    refused((tmp_path / name).read_bytes(), message)


def test_a_tflite_model_is_named():
    refused(shared_file("tflite/kws_int8.tflite"), "TensorFlow Lite")


def test_formats_without_a_signature_are_known_by_name(tmp_path):
    (tmp_path / "model.onnx_data").write_bytes(WEIGHTS)
    refused(tmp_path / "model.onnx_data", "a side file of weights")
    onnx.save_tensor(onnx.numpy_helper.from_array(X), tmp_path / "input_0.pb")
    refused(tmp_path / "input_0.pb", "a single tensor")
    onnx.save(layer(), tmp_path / "model.pb")
    assert load(tmp_path / "model.pb").outputs[0].shape == (1, 32)


def test_a_file_cut_anywhere_is_called_truncated():
    content = layer().SerializeToString()
    for length in [*range(1, 200), *range(len(content) - 100, len(content))]:
        refused(content[:length], "truncated")


def with_side_file(folder, location, **entries):
    model = layer()
    weight = model.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


WEIGHTS = np.arange(64 * 32, dtype=np.float32).tobytes()


@pytest.mark.parametrize("location", ["../secret", "{}/secret", "link", "up/secret", "a\0b"])
def test_side_files_stay_inside_the_models_folder(location, tmp_path):
    (tmp_path / "secret").write_bytes(WEIGHTS)
    path = with_side_file(tmp_path / "model", location.format(tmp_path))
    (path.parent / "link").symlink_to(tmp_path / "secret")
    (path.parent / "up").symlink_to(tmp_path)
    refused(path, "outside the model's folder")


def test_the_links_of_a_hugging_face_cache_are_followed_but_no_further(tmp_path):
    blob = with_side_file(tmp_path / "blobs", "model.data")
    (tmp_path / "blobs" / "1f2e").write_bytes(WEIGHTS)
    (tmp_path / "token").write_bytes(WEIGHTS)
    snapshot = tmp_path / "snapshots" / "abc" / "onnx"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to(blob)
    (snapshot / "model.data").symlink_to("../../../blobs/1f2e")
    assert load(snapshot / "model.onnx").constants[0].value().tobytes() == WEIGHTS
    (snapshot / "model.data").unlink()
    (snapshot / "model.data").symlink_to("../../../token")
    refused(snapshot / "model.onnx", "outside the model's folder")


def cached(cache, shared):
    """A model in a Hugging Face cache. The files in `shared` lie where repositories share them."""
    repository = cache / "models--some--model"
    snapshot = repository / "snapshots" / "abc" / "onnx"
    model = with_side_file(snapshot, "model.data")
    (snapshot / "model.data").write_bytes(WEIGHTS)
    (repository / "blobs").mkdir()
    for name, digest in {"model.onnx": "1f" * 32, "model.data": "e2" * 32}.items():
        blob = (snapshot / name).rename(repository / "blobs" / digest[:40])
        (snapshot / name).symlink_to(f"../../../blobs/{blob.name}")
        if name in shared:
            (cache / "blobs" / digest[:2]).mkdir(parents=True)
            blob.rename(cache / "blobs" / digest[:2] / digest)
            blob.symlink_to(f"../../blobs/{digest[:2]}/{digest}")
    return model


@pytest.mark.parametrize("shared", [["model.onnx"], ["model.data"], ["model.onnx", "model.data"]])
def test_either_file_may_lie_in_the_store_that_repositories_share(shared, tmp_path):
    model = cached(tmp_path / "hub", shared)
    (tmp_path / "link").symlink_to(model.parent)
    for path in (model, tmp_path / "link" / model.name):
        assert load(path).constants[0].value().tobytes() == WEIGHTS


@pytest.mark.full
def test_the_shared_store_as_huggingface_hub_makes_it(tmp_path):
    from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

    model = cached(tmp_path, [])
    for blob in list(tmp_path.glob("models--*/blobs/*")):
        assert publish_blob_to_shared_store(
            blob_path=str(blob),
            xet_hash=blob.name[:32] * 2,
            cache_dir=tmp_path,
            expected_size=blob.stat().st_size,
        )
    assert load(model).constants[0].value().tobytes() == WEIGHTS


@pytest.mark.parametrize(
    "secret",
    ["token", "hub/blobs/e2/notes", "hub/models--other--model/blobs/1f", f"blobs/e2/{'e2' * 32}"],
)
def test_a_link_in_the_shared_store_leads_no_further(secret, tmp_path):
    model = cached(tmp_path / "hub", ["model.data"])
    (tmp_path / secret).parent.mkdir(parents=True, exist_ok=True)
    blob = model.with_name("model.data").resolve()
    blob.symlink_to(blob.rename(tmp_path / secret))
    refused(model, "outside the model's folder")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"offset": 4}, "truncated"),
        ({"offset": -4}, "truncated"),
        ({"offset": 2**70}, "truncated"),
        ({"offset": "ten"}, "not a number"),
        ({"length": 2**40}, "need 8192"),
    ],
)
def test_a_weight_must_lie_within_its_side_file(entries, message, tmp_path):
    (tmp_path / "w.bin").write_bytes(WEIGHTS)
    refused(with_side_file(tmp_path, "w.bin", **entries), message)


def test_a_side_file_that_cannot_be_found_is_named(tmp_path):
    path = with_side_file(tmp_path, "w.bin")
    with pytest.raises(FileNotFoundError, match=r"w\.bin"):
        load(path)
    refused(path.read_bytes(), "Load it by its path")


def test_cycles_dangling_names_and_second_definitions_are_refused():
    model = layer()
    model.graph.node[0].input[0] = "y"
    refused(model, "cycle")
    model.graph.node[0].input[0] = "nowhere"
    refused(model, "not defined anywhere: 'nowhere'")
    model = layer()
    model.graph.node.append(helper.make_node("Neg", ["x"], ["y"]))
    refused(model, "'y' is defined twice")


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ((2**62, 4), "limit"),
        ((0, 2**62, 4), "limit"),
        ((-64, -32), "negative"),
        ((1,) * 33, "33 dimensions"),
        ((64, 33), "need 8448"),
    ],
)
def test_a_weights_shape_is_checked_before_it_is_believed(dims, message):
    model = layer()
    model.graph.initializer[0].dims[:] = dims
    refused(model, message)


def test_computed_sizes_are_limited_too():
    refused(single("Expand", X, [2**40, 2**40, 1, 1])[0], "limit|large|elements")
    graph = Builder()
    refused(graph.model(y=graph.Neg(graph.input("x", (2**31, 2**31)))), "limit")


def nested_ifs(depth):
    """Built in place, since protobuf refuses to copy a message this deep."""
    model = Builder().model("y")
    model.graph.input.append(helper.make_tensor_value_info("flag", TensorProto.BOOL, ()))
    graph = model.graph
    leaf = helper.make_graph([helper.make_node("Not", ["flag"], ["y"])], "leaf", [], graph.output)
    for _ in range(depth):
        graph.node.append(helper.make_node("If", ["flag"], ["y"], else_branch=leaf))
        graph = graph.node[0].attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.add(name="y")
    graph.node.extend(leaf.node)
    return model


def test_nesting_is_limited():
    assert load(nested_ifs(24)).outputs[0].shape == ()
    for depth in (25, 40):
        refused(nested_ifs(depth), "nested more than 24")
    with pytest.raises(ModelError, match="nested more than 24"):
        load(nested_ifs(2000))


def calling(bodies):
    """A model that calls function 0, where function `i` calls each of `bodies[i]` in turn."""
    graph = Builder()
    model = graph.model(y=graph.F0(graph.input("x", (2,)), domain="own"))
    for index, callees in enumerate(bodies):
        steps = [(f"F{callee}", "own") for callee in callees] or [("Neg", "")]
        nodes = [
            helper.make_node(op, [f"t{i}"], [f"t{i + 1}"], domain=domain)
            for i, (op, domain) in enumerate(steps)
        ]
        ends = ["t0"], [f"t{len(nodes)}"]
        model.functions.append(
            helper.make_function("own", f"F{index}", *ends, nodes, model.opset_import)
        )
    return model


def test_functions_that_recurse_or_explode_are_refused_before_they_expand():
    assert len(load(calling([[1, 1], [2, 2], []])).nodes) == 4
    refused(calling([[1], [0]]), "calls itself")
    refused(calling([*([i + 1] * 10 for i in range(20)), []]), "expand past the limit")


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("Add", [X], {}, "has 1 inputs"),
        ("Relu", [X], {"outputs": 2}, "has 2 outputs"),
        ("Gemm", [X, None, X], {}, "lacks its input 'B'"),
        ("Cast", [X], {}, "lacks its attribute 'to'"),
        ("Cast", [X], {"to": 999}, "Cast node"),
        ("Relu", [X], {"alpha": 1.0}, "does not take"),
        ("Softmax", [X], {"axis": "last"}, "STRING, not INT"),
        ("Sqrt", [X.astype(np.int32)], {}, "cannot take int32"),
        ("Add", [X, X.astype(np.float64)], {}, "mixes float32 and float64"),
        ("Add", [X, X.T], {}, "Add node"),
        ("Softmax", [X], {"axis": 5}, "Softmax node"),
        ("MaxPool", [X[None]], {"kernel_shape": [1], "strides": [0]}, "MaxPool node"),
    ],
)
def test_a_node_is_held_to_its_schema(op, inputs, attributes, message):
    refused(single(op, *inputs, **attributes)[0], message)


def test_a_file_may_not_use_the_private_domain():
    refused(single("Frame", X, domain="moorage")[0], "reserved")


def test_text_must_be_utf8():
    refused(layer().SerializeToString().replace(b"Relu", b"R\xff\xfeu"), "UTF-8")
