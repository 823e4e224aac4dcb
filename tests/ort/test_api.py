"""onnxruntime's API. Each test runs on `moorage.ort` and on the real package, the oracle."""

import gc
import importlib
import pickle
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tests.support import DIGITS

CPU = "CPUExecutionProvider"


def serialised(text, version=8):
    head = f"""<ir_version: {version}, opset_import: ["" : 17], producer_name: "tests",
        domain: "org.example", doc_string: "Affine.", model_version: 3,
        metadata_props: ["alphabet": "a\nb"]>"""
    return onnx.parser.parse_model(head + text).SerializeToString()


AFFINE = serialised("""
    affine (float[rows, 2] x, float gain, float[2] bias)
    => (float[rows, 2] y, float[count, ?] negated)
    <float[2] bias = {1, 2}> { scaled = Mul(x, gain) y = Add(scaled, bias) negated = Neg(y) }
""")
LOOKUP = serialised("""
    lookup (int64[?] at) => (float[?] found) <float[3] table = {5, 6, 7}>
    { found = Gather(table, at) }
""")
CACHE = serialised("""
    cache (float[1, past, 2] old, float[1, 1, 2] token) => (float[1, total, 2] new)
    { new = Concat<axis=1>(old, token) }
""")


def feed(rows=1):
    return {"x": np.full((rows, 2), 3, np.float32), "gain": np.array(2, np.float32)}


@pytest.fixture(scope="module", params=["moorage.ort", "onnxruntime"])
def ort(request):
    return importlib.import_module(request.param)


@pytest.fixture(scope="module")
def errors(ort):
    return importlib.import_module(f"{ort.__name__}.capi.onnxruntime_pybind11_state")


@pytest.fixture(scope="module")
def session(ort):
    return ort.InferenceSession(AFFINE, providers=[CPU])


def described(arguments):
    return [(each.name, each.type, each.shape) for each in arguments]


def test_the_module_describes_itself(ort):
    assert CPU in set(ort.get_available_providers()) & set(ort.get_all_providers())
    assert ort.get_device() == "CPU"
    assert tuple(map(int, ort.__version__.split(".")[:2])) >= (1, 20)
    assert int(ort.GraphOptimizationLevel.ORT_ENABLE_ALL) == 99
    assert ort.ExecutionMode.ORT_PARALLEL.value == 1


def test_the_switches_of_the_process_can_be_called(ort):
    assert ort.set_default_logger_severity(3) is None
    assert ort.set_default_logger_verbosity(0) is None
    assert ort.disable_telemetry_events() is None
    assert ort.preload_dlls(cuda=False, cudnn=False) is None


@pytest.mark.parametrize("module", ["onnxruntime_pybind11_state", "_pybind_state"])
def test_the_exceptions_are_where_libraries_look(ort, errors, module):
    state = importlib.import_module(f"{ort.__name__}.capi.{module}")
    names = "Fail InvalidArgument NoSuchFile NoModel EngineError RuntimeException InvalidProtobuf"
    for name in [*names.split(), "ModelLoaded", "NotImplemented", "InvalidGraph", "EPFail"]:
        assert issubclass(getattr(state, name), Exception)
        assert getattr(state, name) is getattr(errors, name)
    assert state.get_available_providers() == ort.get_available_providers()
    assert state.SessionOptions is ort.SessionOptions


@pytest.mark.parametrize("form", [str, lambda path: path, lambda path: path.read_bytes()])
def test_a_model_is_a_path_or_bytes(ort, form):
    digits = ort.InferenceSession(form(DIGITS))
    assert digits.run(None, {"input": np.zeros((2, 1, 8, 8), np.float32)})[0].shape == (2, 10)


def test_a_model_that_cannot_load_has_its_exception(ort, errors, tmp_path):
    with pytest.raises(errors.NoSuchFile, match="absent"):
        ort.InferenceSession(str(tmp_path / "absent.onnx"))
    with pytest.raises(errors.InvalidProtobuf):
        ort.InferenceSession(b"junk")
    with pytest.raises(errors.InvalidGraph):
        ort.InferenceSession(serialised("g (float x) => (float y) { y = Add(x) }"))
    with pytest.raises(TypeError):
        ort.InferenceSession(3)


def test_providers_are_names_or_pairs(ort):
    session = ort.InferenceSession(LOOKUP, None, [(CPU, {"arena_extend_strategy": "any"})])
    session.set_providers([CPU], [{}])
    session.disable_fallback()
    assert session.get_providers() == [CPU]
    assert session.get_provider_options() == {CPU: {}}
    assert session.run(None, {"at": [2]})[0].tolist() == [7]


def test_a_provider_that_is_absent_is_left_out_with_a_warning(ort):
    with pytest.warns(UserWarning, match="'CUDAExecutionProvider' is not in available"):
        session = ort.InferenceSession(LOOKUP, providers=["CUDAExecutionProvider", CPU])
    assert session.get_providers() == [CPU]


def test_inputs_and_outputs_are_described_as_in_the_file(ort, session):
    floats = "tensor(float)"
    assert described(session.get_inputs()) == [("x", floats, ["rows", 2]), ("gain", floats, [])]
    outputs = [("y", floats, ["rows", 2]), ("negated", floats, ["count", 2])]
    assert described(session.get_outputs()) == outputs
    assert described(session.get_overridable_initializers()) == [("bias", floats, [2])]
    assert described(ort.InferenceSession(LOOKUP).get_inputs()) == [("at", "tensor(int64)", [None])]


@pytest.mark.parametrize("kind", ["double", "float16", "bool", "uint8", "int32"])
def test_types_have_the_names_of_onnx(ort, kind):
    model = serialised(f"g ({kind}[1] x) => ({kind}[1] y) {{ y = Identity(x) }}")
    assert ort.InferenceSession(model).get_outputs()[0].type == f"tensor({kind})"


@pytest.mark.full
@pytest.mark.parametrize("kind", ["float", "float16", "bool", "uint8", "int32", "int64"])
def test_a_type_has_its_counterparts_in_numpy_and_pytorch(ort, kind):
    helper = importlib.import_module(f"{ort.__name__}.transformers.io_binding_helper").TypeHelper
    name = {"float": "float32"}.get(kind, kind)
    assert np.dtype(helper.ort_type_to_numpy_type(f"tensor({kind})")) == name
    assert str(helper.ort_type_to_torch_type(f"tensor({kind})")) == f"torch.{name}"
    with pytest.raises(ValueError, match="tensor"):
        helper.ort_type_to_numpy_type("tensor(none)")


@pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning")
def test_a_classifier_gives_strings_and_dicts(ort):
    from skl2onnx import to_onnx
    from sklearn.linear_model import LogisticRegression

    x = np.array([[0], [1]], np.float32)
    model = to_onnx(LogisticRegression().fit(x, ["no", "yes"]), x, target_opset=17)
    session = ort.InferenceSession(model.SerializeToString())
    types = [(each.type, each.shape) for each in session.get_outputs()]
    assert types == [("tensor(string)", [None]), ("seq(map(string,tensor(float)))", [])]
    labels, scores = session.run(None, {"X": x})
    assert labels.tolist() == ["no", "yes"]
    assert scores[1]["yes"] > scores[1]["no"]


def test_the_metadata_is_the_files(session):
    meta = session.get_modelmeta()
    assert meta.custom_metadata_map == {"alphabet": "a\nb"}
    assert (meta.producer_name, meta.graph_name, meta.domain) == ("tests", "affine", "org.example")
    assert (meta.description, meta.graph_description, meta.version) == ("Affine.", "", 3)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.none() | st.lists(st.sampled_from(["y", "negated"]), max_size=3), st.integers(0, 5))
def test_a_run_gives_the_outputs_that_it_names_in_their_order(session, names, rows):
    expected = {"y": np.tile([7, 8], (rows, 1)), "negated": np.tile([-7, -8], (rows, 1))}
    for name, result in zip(names or expected, session.run(names, feed(rows)), strict=True):
        assert_array_equal(result, expected[name].astype(np.float32), strict=True)


def test_an_overridable_initializer_may_be_fed_or_left_out(ort):
    session = ort.InferenceSession(AFFINE)
    for more, expected in [({}, [7, 8]), ({"bias": np.float32([10, 20])}, [16, 26]), ({}, [7, 8])]:
        assert session.run(["y"], feed() | more)[0].tolist() == [expected]
    assert [each.name for each in session.get_inputs()] == ["x", "gain"]


@pytest.mark.parametrize(
    "inputs",
    [
        {"x": [[3, 3]]},
        {"x": [np.full(2, 3, np.float32)]},
        {"x": np.full((2, 2), 3, np.float32)[:, :1].T},
        {"gain": np.array([2], np.float32)},
        {"gain": [2.0]},
    ],
    ids=["lists", "list of arrays", "strided", "one element for a scalar", "list for a scalar"],
)
def test_inputs_come_in_many_forms(session, inputs):
    assert session.run(["y"], feed() | inputs)[0].tolist() == [[7, 8]]


def test_a_cache_starts_empty_and_is_fed_back(ort):
    session, cache = ort.InferenceSession(CACHE), np.zeros((1, 0, 2), np.float32)
    for step in range(3):
        (cache,) = session.run(None, {"old": cache, "token": [[[step, step]]]})
    assert cache.tolist() == [[[0, 0], [1, 1], [2, 2]]]


@pytest.mark.parametrize(
    "inputs",
    [
        {"x": np.ones((1, 2))},
        {"x": np.ones(2, np.float32)},
        {"x": np.ones((1, 3), np.float32)},
        {"other": np.ones(1, np.float32)},
    ],
    ids=["dtype", "rank", "size", "name"],
)
def test_a_wrong_input_is_an_invalid_argument(session, errors, inputs):
    with pytest.raises(errors.InvalidArgument):
        session.run(None, feed() | inputs)


def test_other_mistakes_in_a_run(ort, session, errors):
    with pytest.raises(ValueError, match="gain"):
        session.run(None, {"x": feed()["x"]})
    with pytest.raises(errors.InvalidArgument, match="absent"):
        session.run(["absent"], feed())
    with pytest.raises(TypeError):
        session.run("y", feed())
    with pytest.raises(errors.InvalidArgument, match="Gather"):
        ort.InferenceSession(LOOKUP).run(None, {"at": [3]})


def test_threads_share_a_session(session):
    with ThreadPoolExecutor(4) as pool:
        shapes = pool.map(lambda rows: session.run(None, feed(rows))[0].shape, range(40))
    assert list(shapes) == [(rows, 2) for rows in range(40)]


def test_an_asynchronous_run_calls_back_with_its_outputs_or_its_error(ort):
    options, calls = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(LOOKUP, options)
    good, bad = {"at": np.array([1])}, {"at": np.array([9])}
    session.run_async(None, good, lambda *given: calls.put(given), "mine")
    (found,), mine, error = calls.get(timeout=60)
    assert (found.tolist(), mine, error) == ([6], "mine", "")
    session.run_async(["found"], bad, lambda *given: calls.put(given), None)
    outputs, _, error = calls.get(timeout=60)
    assert outputs == []
    assert "Gather" in error


def test_a_subclass_can_pickle_itself_by_its_model(ort):
    class Picklable(ort.InferenceSession):
        def __init__(self, model):
            super().__init__(model, providers=[CPU])
            self.model = model

        def __getstate__(self):
            return {"model": self.model}

        def __setstate__(self, state):
            self.__init__(state["model"])

    Picklable.__qualname__ = "Picklable"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "Picklable", Picklable)
        again = pickle.loads(pickle.dumps(Picklable(LOOKUP)))
    assert again.run(None, {"at": [0]})[0].tolist() == [5]


def test_options_are_read_back(ort):
    options = ort.SessionOptions()
    assert (options.intra_op_num_threads, options.enable_mem_pattern) == (0, True)
    settings = {
        "intra_op_num_threads": 1,
        "inter_op_num_threads": 2,
        "graph_optimization_level": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
        "execution_mode": ort.ExecutionMode.ORT_PARALLEL,
        "enable_cpu_mem_arena": False,
        "log_severity_level": 4,
    }
    for name, value in settings.items():
        setattr(options, name, value)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    kept = ort.InferenceSession(LOOKUP, sess_options=options).get_session_options()
    assert {name: getattr(kept, name) for name in settings} == settings
    assert kept.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pytest.raises(RuntimeError, match="absent"):
        kept.get_session_config_entry("absent")
    with pytest.raises(AttributeError):
        options.threads = 1


@pytest.mark.parametrize("way", ["name", "denotation"])
def test_a_free_dimension_is_overridden(ort, errors, way):
    model, options = onnx.load_from_string(AFFINE), ort.SessionOptions()
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    override = getattr(options, f"add_free_dimension_override_by_{way}")
    override({"name": "rows", "denotation": "data_batch"}[way], 3)
    override("not_in_the_model", 1)
    session = ort.InferenceSession(model.SerializeToString(), options)
    assert session.get_inputs()[0].shape == session.get_outputs()[1].shape == [3, 2]
    assert len(session.run(None, feed(3))[0]) == 3
    with pytest.raises(errors.InvalidArgument):
        session.run(None, feed(2))


def test_run_options_can_refuse_a_run(ort, session, errors):
    options = ort.RunOptions()
    options.add_run_config_entry("mine", "1")
    assert options.get_run_config_entry("mine") == "1"
    assert session.run(["y"], feed(), options)[0].tolist() == [[7, 8]]
    options.terminate = True
    with pytest.raises(errors.Fail, match="terminate"):
        session.run(None, feed(), run_options=options)


def test_a_value_shares_its_arrays_memory(ort):
    array = np.ones((1, 2), np.float32)
    value = ort.OrtValue.ortvalue_from_numpy(array, "cpu", 0)
    assert (value.shape(), value.data_type(), value.element_type()) == ([1, 2], "tensor(float)", 1)
    assert (value.device_name(), value.is_tensor(), value.has_value()) == ("cpu", True, True)
    assert (value.data_ptr(), value.tensor_size_in_bytes()) == (array.ctypes.data, 8)
    value.update_inplace(array * 3)
    assert array.tolist() == value.numpy().tolist() == [[3, 3]]
    with pytest.raises(RuntimeError):
        value.update_inplace(np.ones(3, np.float32))
    with pytest.raises(RuntimeError):
        ort.OrtValue.ortvalue_from_numpy(array, "cuda", 0)


def test_values_are_inputs_and_outputs(ort, session):
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in feed().items()}
    assert session.run(["y"], values)[0].tolist() == [[7, 8]]
    assert session.run_with_ort_values(["y"], values)[0].numpy().tolist() == [[7, 8]]


def bound(session, inputs):
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    return binding


def test_an_output_that_is_bound_without_a_shape_takes_the_runs(session):
    for rows in (1, 3):
        binding = bound(session, inputs := feed(rows))
        binding.bind_output("negated")
        binding.bind_output("y", "cpu")
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        negated, y = binding.get_outputs()
        del binding, inputs
        gc.collect()
        assert (negated.shape(), y.numpy().tolist()) == ([rows, 2], [[7, 8]] * rows)


@pytest.mark.parametrize("element", [np.float32, onnx.TensorProto.FLOAT])
def test_bound_memory_is_read_and_written_in_each_run(ort, session, element):
    inputs, y = feed(2), np.zeros((2, 2), np.float32)
    binding, x = bound(session, inputs), inputs["x"]
    binding.bind_input("x", "cpu", 0, element, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, element, y.shape, y.ctypes.data)
    negated = ort.OrtValue.ortvalue_from_shape_and_type([2, 2], element)
    binding.bind_ortvalue_output("negated", negated)
    for step in range(4):
        x[...] = step
        session.run_with_iobinding(binding)
        assert y.tolist() == (-negated.numpy()).tolist() == [[2 * step + 1, 2 * step + 2]] * 2
    assert_array_equal(binding.copy_outputs_to_cpu()[0], y)


def test_an_output_may_be_bound_over_an_input(ort):
    session = ort.InferenceSession(serialised("g (float[2] x) => (float[2] y) { y = Add(x, x) }"))
    value = ort.OrtValue.ortvalue_from_numpy(np.ones(2, np.float32))
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    for _ in range(3):
        session.run_with_iobinding(binding)
    assert value.numpy().tolist() == [8, 8]


def test_a_bound_output_is_the_next_runs_input(ort):
    session, token = ort.InferenceSession(CACHE), np.ones((1, 1, 2), np.float32)
    binding = bound(session, {"old": np.zeros((1, 0, 2), np.float32), "token": token})
    for _ in range(3):
        binding.clear_binding_outputs()
        binding.bind_output("new")
        session.run_with_iobinding(binding)
        binding.bind_ortvalue_input("old", binding.get_outputs()[0])
    assert binding.copy_outputs_to_cpu()[0].tolist() == [[[1, 1]] * 3]


def test_mistakes_in_a_binding_are_runtime_errors(ort, session):
    binding = bound(session, inputs := feed())
    with pytest.raises(RuntimeError, match="absent"):
        binding.bind_cpu_input("absent", inputs["x"])
    with pytest.raises(RuntimeError, match="output"):
        session.run_with_iobinding(binding)
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_shape_and_type([5, 2], np.float32))
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
