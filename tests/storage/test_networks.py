"""What `load_compiled` gives is the network that `load` would have given."""

import inspect
import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import moorage
from moorage import Runtime
from moorage.errors import InputError, ModelError, PluginError, RecompileWarning, UnsupportedError
from moorage.memory import MemfdAllocator, Track
from moorage_cpu import HostAllocator
from tests.compilation.networks import decoder, detector, encoder
from tests.storage import kinds
from tests.storage.files import ONE_BUILD, compiled, index_of, of_another_release, rewrite
from tests.support import require
from tests.support.backends import host_plugin
from tests.support.models import Builder, assert_close, oracle, single
from tests.support.networks import Audited, Case, mlp
from tests.tflite_format.files import assert_agree, litert
from tests.tflite_format.test_plugin import classifier


@pytest.fixture(params=["as built", "compiled again"])
def reopen(request, runtime, file):
    """Compiles and loads, in this release or as a later one would."""

    def reopen(model, **arguments):
        network = compiled(runtime, model, file, **arguments)
        if request.param == "as built":
            return network
        rewrite(file, of_another_release)
        with pytest.warns(RecompileWarning, match="another version of Moorage"):
            return runtime.load_compiled(file)

    return reopen


@pytest.mark.parametrize(
    ("model", "dims", "shapes"),
    [
        (encoder, {"batch": 2, "length": 5}, [{"batch": 2, "length": 5}]),
        (encoder, {"batch": 1, "length": (2, 40)}, [{"length": 2}, {"length": 33}]),
        (detector, {"height": (8, 64), "width": (8, 64)}, [{"height": 8, "width": 60}]),
        (decoder, {}, [{"new": 3, "old": 0}, {"new": 1, "old": 3000}]),
    ],
    ids=["fixed", "range", "two ranges", "no bounds"],
)
def test_it_gives_the_bits_of_an_ordinary_load(runtime, backend, file, model, dims, shapes):
    ordinary = runtime.load(model(), backends=[backend], dims=dims)
    network = compiled(runtime, model(), file, backend, dims=dims, options=None)
    assert (network.inputs, network.outputs) == (ordinary.inputs, ordinary.outputs)
    assert network.report().memory == ordinary.report().memory
    for case in (Case(model(), **sizes) for sizes in shapes):
        case.check(network)
        assert_close(network.run(case.feeds), ordinary.run(case.feeds), tolerance=0)
    assert network.report().placement == ordinary.report().placement
    assert network.report().delayed_runs == 0


def test_it_binds_swaps_shares_and_gives_every_byte_back(runtime, file):
    case, first, second = mlp(), Audited(), Audited()
    runtime.set_allocator("cpu", first)
    network = compiled(runtime, case.model, file, concurrency=2, name="dense")
    guest = runtime.load_compiled(file, share_memory_with=network, name="guest")
    memory = network.report().memory["cpu"]
    assert first.held == 2 * memory.weight_bytes + memory.working_bytes
    binding = network.bind(case.feeds, {"y": np.empty((4, 8), np.float32)})
    runtime.set_allocator("cpu", second)
    first.assert_empty()
    case.check_binding(binding)
    assert_close(guest.submit(case.feeds).result(), case.expected)
    assert network.profile(case.feeds).steps
    assert (network.name, guest.name) == ("dense", "guest")
    del binding
    runtime.close()
    second.assert_empty()


def test_its_weights_go_into_any_allocator(runtime, file):
    compiled(runtime, mlp().model, file)
    tracked = Track(MemfdAllocator())
    with runtime.load_compiled(file, allocators={"cpu": tracked}) as network:
        mlp().check(network)
        assert tracked.stats.live_bytes > network.report().memory["cpu"].weight_bytes > 0
    assert network.name == "model.moorage"


def test_its_file_stays_open_only_while_a_run_could_need_the_model(runtime, file):
    def is_open():
        return file in {link.resolve() for link in Path("/proc/self/fd").iterdir()}

    with compiled(runtime, mlp("n").model, file) as network:
        assert is_open()
    assert not is_open()
    network = compiled(runtime, mlp().model, file)
    assert not is_open()
    file.write_bytes(b"")
    mlp().check(network)


def test_frames_are_kept(reopen, runtime):
    model, _ = single("Neg", np.zeros((1, 3, 4, 4), np.float32))
    frames = {"x0": moorage.Frame("nv12", 8, 6, stride=16, mean=np.float32([1, 2, 3]), scale=0.5)}
    feeds = {"x0": np.random.default_rng(0).integers(0, 256, frames["x0"].nbytes, np.uint8)}
    expected = runtime.load(model, backends=["cpu"], frames=frames).run(feeds)
    assert_close(reopen(model, frames=frames).run(feeds), expected)


def test_defaults_and_labels_are_kept(reopen):
    graph = Builder()
    graph.opsets["ai.onnx.ml"] = 1
    x, bias = graph.input("x", (2, 2)), graph.input("bias", (2,))
    graph.initializers.append(onnx.numpy_helper.from_array(np.float32([1, 2]), bias))
    scores = graph.ZipMap(graph.Add(x, bias), domain="ai.onnx.ml", classlabels_strings=["a", "é"])
    network = reopen(graph.model(y=scores), overridable=("bias",))
    feeds = {"x": np.float32([[0, 0], [1, 1]])}
    assert network.run(feeds)["y"] == [{"a": 1, "é": 2}, {"a": 2, "é": 3}]
    assert network.run(feeds | {"bias": np.zeros(2, np.float32)})["y"][1] == {"a": 1, "é": 1}


def test_side_files_are_kept(reopen, tmp_path):
    model = onnx.ModelProto.FromString(mlp().model.SerializeToString())
    (folder := tmp_path / "model").mkdir()
    settings = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, **settings)
    mlp().check(reopen(folder / "model.onnx"))
    assert len(index_of(tmp_path / "model.moorage")["model"]) == 3


def test_ranges_and_options_are_kept(reopen):
    options = {"cpu": {"winograd": False, "threads": 1}}
    network = reopen(encoder(), shapes={"ids": (1, range(2, 9, 2))}, options=options)
    Case(encoder(), length=4).check(network)
    with pytest.raises(InputError, match="2 to 8 by 2"):
        network.run(Case(encoder(), length=5).feeds)


def test_an_index_out_of_range_is_still_an_error(runtime, backend, file):
    model, feeds = single("Gather", np.ones((3, 2), np.float32), np.int64([5]))
    with pytest.raises(InputError, match="Gather"):
        compiled(runtime, model, file, backend).run(feeds)


def test_a_shape_that_it_could_not_foresee_is_compiled_with_a_warning(runtime, file):
    graph = Builder()
    x, scales = graph.input("x", (1, 1, 2, 3)), graph.input("scales", (4,))
    model = graph.model(y=graph.Resize(graph.Mul(x, graph.weight(2, 3)), None, scales))
    feeds = {"x": np.ones((1, 1, 2, 3), np.float32), "scales": np.float32([1, 1, 2, 2])}
    with pytest.raises(UnsupportedError, match=r"value of 'scales'.*strict=True"):
        compiled(runtime, model, file, strict=True)
    with pytest.warns(RecompileWarning, match="will need the compilers"):
        network = compiled(runtime, model, file)
    with pytest.raises(UnsupportedError, match=r"x \[1, 1, 2, 3\].*strict=True"):
        network.run(feeds)
    network = runtime.load_compiled(file)
    file.unlink()
    with pytest.warns(RecompileWarning, match="compiled further"):
        assert_close(network.run(feeds), oracle(model, feeds))
    assert network.report().specialised == 1


def test_nodes_on_a_backend_that_cannot_store_are_named(runtime, file):
    runtime.register(host_plugin("tanh", ops={"Tanh"}), "tanh")
    file.write_bytes(b"old")
    with pytest.raises(UnsupportedError, match=r"'tanh' cannot store.*Tanh 'squash'"):
        runtime.compile(mlp().model, file, backends=["tanh", "cpu"])
    assert [(path.name, path.read_bytes()) for path in file.parent.iterdir()] == [
        (file.name, b"old")
    ]


def test_a_backend_whose_programs_are_not_data_is_blamed(runtime, file):
    runtime.register(host_plugin("liar", storable=True), "liar")
    with pytest.raises(PluginError, match="'liar' cannot be stored"):
        runtime.compile(mlp().model, file, backends=["liar"])


def test_only_load_compiled_takes_the_file_and_it_takes_no_model(runtime, file, tmp_path):
    compiled(runtime, mlp().model, file)
    with pytest.raises(ModelError, match="load_compiled"):
        runtime.load(file)
    onnx.save(mlp().model, model := tmp_path / "model.onnx")
    with pytest.raises(ModelError, match="not a compiled network"):
        runtime.load_compiled(model)
    with pytest.raises(InputError, match="the model itself"):
        runtime.compile(model, model)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"cpu": {"target": "neom"}}}, "Did you mean 'neon'"),
        ({"options": {"cpu": {"target": []}}}, "is empty"),
        ({"options": {"cpu": {"threads": range(1, 99)}}}, "64 is the most"),
        ({"options": {"cpu": {"cache_dir": ""}}}, "holds for a whole runtime"),
        ({"options": {"gpu": {}}}, "Unknown backend"),
        ({"options": {"cpu": 3}}, "is a dict"),
        ({"concurrency": 0}, "from 1 to"),
        ({"path": None}, "by its path"),
    ],
)
def test_a_wrong_argument_is_named(runtime, file, arguments, message):
    with pytest.raises(InputError, match=message):
        runtime.compile(mlp().model, **{"path": file, "backends": ["cpu"], **arguments})


def test_allocators_must_cover_its_backends(runtime, host, file):
    runtime.compile(mlp().model, file, backends=["cpu"], options=ONE_BUILD)
    with pytest.raises(InputError, match="must cover"):
        runtime.load_compiled(file, allocators={"host": HostAllocator()})


BRANCHING = """
<ir_version: 8, opset_import: ["" : 17]>
main (float[n] x, int64 rate) => (float[m] y, float[k] z) <int64 high = {16000}, float zero = {0}> {
    quick = Equal(rate, high)
    y = If(quick) <
        then_branch = a () => (float[n] p) { p = Neg(x) },
        else_branch = b () => (float[m] q) { q = Concat <axis = 0> (x, x) }
    >
    sum = ReduceSum <keepdims = 0> (y)
    positive = Greater(sum, zero)
    z = If(positive) <
        then_branch = c () => (float[k] r) { r = Concat <axis = 0> (y, x) },
        else_branch = d () => (float[m] s) { s = Abs(y) }
    >
}
"""


@pytest.mark.filterwarnings("error")
def test_branches_on_inputs_and_on_data_are_foreseen(runtime, file):
    model = onnx.parser.parse_model(BRANCHING)
    runtime.compile(model, file, backends=["cpu"], options=ONE_BUILD)
    network = runtime.load_compiled(file)
    for rate, sign, size in itertools.product((8000, 16000), (1, -1), (1, 7, 5000)):
        Case(model, {"x": np.full(size, sign, np.float32), "rate": np.array(rate)}).check(network)
    assert network.report().delayed_runs == 0


def test_a_file_of_another_format_is_kept_with_its_scales(reopen):
    lite = classifier("int8")
    network = reopen(lite.content())
    assert_agree(network.run(lite.feeds), litert(lite.content(), lite.feeds), steps=1)
    assert [(t.scale, t.zero_point) for t in network.inputs.values()] == [(np.float32(0.03), -7)]


def test_compile_takes_every_argument_of_load():
    load, compile = (inspect.signature(f).parameters for f in (Runtime.load, Runtime.compile))
    assert load.keys() ^ compile.keys() == {"share_memory_with", "path"}


@pytest.mark.parametrize("allocators", [{}, {"cpu": "host", "cl": "host"}], ids=["same", "other"])
def test_two_backends_cross_as_their_memory_allows(runtime, file, monkeypatch, allocators):
    require("cl" in runtime.backends, "an OpenCL driver")
    refusal = {"Tanh": "it is too hot"}
    monkeypatch.setattr(runtime.backends["cl"].backend, "why_not", lambda n: refusal.get(n.op))
    runtime.compile(mlp().model, file, backends=["cl", "cpu"], options=ONE_BUILD)
    ordinary = runtime.load(mlp().model, backends=["cl", "cpu"], allocators=allocators)
    network = runtime.load_compiled(file, allocators=allocators)
    mlp().check(network)
    assert network.report().crossings == ordinary.report().crossings != ()


@pytest.mark.full
def test_every_kind_of_model_runs_on_cl(runtime, tmp_path):
    require("cl" in runtime.backends, "an OpenCL driver")
    expected = kinds.write_all(runtime, tmp_path, ["cl", "cpu"], ONE_BUILD)
    script = kinds.RUN_ALL.replace("strict=True", "strict=path.stem != 'counts'")  # it falls back
    command = [sys.executable, "-W", "error::UserWarning", "-c", script, tmp_path]
    subprocess.run(command, check=True, env=os.environ | {"MOORAGE_CACHE_DIR": "/proc/none"})
    kinds.check_all(expected)
