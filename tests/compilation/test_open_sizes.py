"""One variant serves many shapes, and ranges leave a run nothing to prepare."""

import dataclasses

import numpy as np
import onnx
import pytest

import moorage
from moorage.errors import InputError, OutOfMemoryError
from moorage.memory import Limit, MemoryManager
from moorage.planning import STRATEGIES
from tests.compilation.networks import decoder, detector, encoder
from tests.support.backends import host_plugin
from tests.support.models import Builder, assert_close, oracle, random_feeds
from tests.support.networks import Audited, Case, mlp

SENTENCES = [{"batch": b, "length": n} for b, n in [(1, 9), (1, 1), (3, 2), (2, 70), (4, 33)]]
PAGES = [{"height": h, "width": w} for h, w in [(32, 48), (4, 4), (96, 8), (12, 100), (100, 100)]]
STEPS = [{"new": new, "old": old} for new, old in [(7, 0), (1, 7), (1, 8), (3, 60)]]
STREAMS = [(encoder, SENTENCES), (detector, PAGES), (decoder, STEPS)]


@pytest.fixture
def cold(backend):
    """A runtime that has no compiled kernel, in memory or on disk."""
    with moorage.Runtime(plugins=["cpu", "cl"], options={backend: {"cache_dir": ""}}) as runtime:
        yield runtime


@pytest.mark.parametrize(("model", "stream"), STREAMS)
def test_only_the_first_run_specialises_compiles_or_searches(
    cold, backend, monkeypatch, model, stream
):
    network = cold.load(model(), backends=[backend])
    Case(model(), **stream[0]).check(network)
    first = network.report()
    assert first.specialised == 1 and first.compiled > 0
    assert "had to specialise" in str(first)
    monkeypatch.setattr(MemoryManager, "plan", None)
    for sizes in stream[1:]:
        Case(model(), **sizes).check(network)
        (arena,) = network.report().arenas
        assert arena.plan.size <= 1.15 * arena.plan.lower_bound
    report = network.report().to_dict()
    assert (report["specialised"], report["compiled"], report["delayed_runs"]) == (0, 0, 1)


@pytest.mark.parametrize(("model", "stream"), STREAMS)
def test_ranges_leave_no_run_anything_to_compile_or_allocate(cold, backend, model, stream):
    allocator = Audited()
    dims = {
        name: (min(s[name] for s in stream), max(s[name] for s in stream)) for name in stream[0]
    }
    network = cold.load(model(), allocators={backend: allocator}, dims=dims, strict=True)
    taken = allocator.allocations
    for sizes in stream:
        Case(model(), **sizes).check(network)
    assert (network.report().delayed_runs, allocator.allocations) == (0, taken)
    Case(model(), **{name: most for name, (_, most) in dims.items()}).check(network)
    report = network.report()
    assert report.memory[backend].working_bytes <= 1.25 * report.arenas[0].plan.size


def test_ranges_cover_empty_tensors_branches_and_equal_names_with_other_sizes(runtime):
    graph = Builder()
    a, b = graph.input("a", ("n",)), graph.input("b", ("n",))
    then, otherwise = graph.branch(), graph.branch()
    chosen = graph.If(
        graph.Greater(graph.Size(a), 6),
        then_branch=then.graph(then.Tanh(a)),
        else_branch=otherwise.graph(otherwise.Neg(a)),
    )
    model, allocator = graph.model(y=graph.Slice(graph.Add(chosen, b), [2], [5])), Audited()
    network = runtime.load(model, allocators={"cpu": allocator}, dims={"n": (0, 9)})
    taken = allocator.allocations
    for first, second in [*((n, n) for n in range(10)), (1, 8), (8, 1), (3, 1), (0, 1)]:
        feeds = {"a": np.ones(first, np.float32), "b": np.arange(second, dtype=np.float32)}
        assert_close(network.run(feeds), oracle(model, feeds))
    assert (network.report().delayed_runs, allocator.allocations) == (0, taken)
    with pytest.raises(InputError, match=r"do not fit the model.*\[3\], \[4\]") as refusal:
        network.run({"a": np.ones(3, np.float32), "b": np.ones(4, np.float32)})
    assert refusal.type is InputError


def test_a_range_may_end_on_a_size_that_the_model_refuses(runtime):
    network = runtime.load(detector(), backends=["cpu"], dims={"height": (5, 50), "width": (5, 50)})
    Case(detector(), height=48, width=47).check(network)
    assert network.report().delayed_runs == 0 and not network.report().unplanned
    with pytest.raises(InputError, match="do not fit the model") as refusal:
        runtime.load(detector(), backends=["cpu"], dims={"height": (49, 50), "width": 8})
    assert refusal.type is InputError


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ({"lenght": 3}, "Unknown open size 'lenght'. Did you mean 'length'"),
        ({"length": (4, 2)}, "'length' is a size, a pair"),
        ({"length": -1}, "'length' is a size, a pair"),
        ({"length": "8"}, "'length' is a size, a pair"),
        (["length"], "`dims` is a dict"),
    ],
)
def test_bad_dims_are_named(runtime, dims, message):
    with pytest.raises(InputError, match=message):
        runtime.load(encoder(), dims=dims)


def test_dims_fix_and_bound_every_input_and_shapes_come_first(runtime):
    shapes = {"mask": (None, (1, 6))}
    network = runtime.load(
        encoder(), backends=["cpu"], dims={"batch": 2, "length": (1, 4)}, shapes=shapes
    )
    assert [tensor.shape for tensor in network.inputs.values()] == [(2, "length")] * 2
    with pytest.raises(InputError, match=r"'ids' has the shape \[2, 5\].*\[2, 1 to 4\]"):
        network.run(random_feeds(encoder(), batch=2, length=5))
    with pytest.raises(InputError, match=r"'mask'.*\[2, 1 to 6\]"):
        network.run({"ids": np.zeros((2, 4), np.int64), "mask": np.zeros((2, 7), np.float32)})


def test_outputs_keep_the_files_names_for_their_open_sizes(runtime):
    model = decoder()
    model.graph.output[1].CopyFrom(
        onnx.helper.make_tensor_value_info(
            "present", onnx.TensorProto.FLOAT, ["batch", "old + new", 16]
        )
    )
    network = runtime.load(model, backends=["cpu"])
    assert network.outputs["present"].shape == (1, "old + new", 16)
    assert network.outputs["y"].shape == (1, "new", 16)


@pytest.mark.parametrize(("model", "stream"), STREAMS)
def test_a_shape_gives_the_same_bits_whatever_ran_before(runtime, backend, model, stream):
    feeds = [random_feeds(model(), **sizes) for sizes in stream]
    forwards, backwards = (runtime.load(model(), backends=[backend]) for _ in range(2))
    later = [backwards.run(each)["y"] for each in reversed(feeds)]
    for each, expected in zip(feeds, reversed(later), strict=True):
        assert forwards.run(each)["y"].tobytes() == expected.tobytes()


def test_values_that_decide_shapes_need_no_new_variant(runtime, backend):
    graph = Builder()
    x, count = graph.input("x", (1, 1, "n", 12)), graph.input("count", (1,), np.int64)
    sides = graph.Cast(graph.Slice(graph.Shape(x), [2], [4]), to=onnx.TensorProto.FLOAT)
    halved = graph.Cast(graph.Floor(graph.Mul(sides, 0.6)), to=onnx.TensorProto.INT64)
    small = graph.Resize(x, None, None, graph.Concat([1, 1], halved, axis=0), mode="linear")
    model = graph.model(y=graph.Slice(small, [0], count, [3]))
    network = runtime.load(model, backends=[backend], strict=True)
    for rows, columns in [(10, 3), (5, 7), (31, 1), (4, 2)]:
        feeds = random_feeds(model, n=rows) | {"count": np.array([columns])}
        assert_close(network.run(feeds), oracle(model, feeds))
    assert network.report().delayed_runs == 1


@pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning")
@pytest.mark.full_on_cl
def test_a_size_from_the_data_is_one_more_symbol(runtime, backend):
    graph = Builder()
    found = graph.Cast(graph.NonZero(graph.Relu(graph.input("x", (8,)))), to=1)
    model = graph.model(y=graph.Mul(found, graph.Cast(graph.Size(found), to=1)))
    network = runtime.load(model, backends=[backend, "reference"])
    for positive in (3, 8, 1, 5):
        feeds = {"x": np.arange(8, dtype=np.float32) - 7 + positive}
        assert_close(network.run(feeds), oracle(model, feeds))
    assert network.report().delayed_runs <= 1


def test_a_backend_that_has_not_opted_in_gets_plain_integers(runtime, host):
    specialise, seen = host.backend.specialise, []

    def watched(prepared, tensors):
        seen.extend(type(size) for tensor in tensors.values() for size in tensor.shape)
        return specialise(prepared, tensors)

    host.backend.specialise = watched
    network = runtime.load(mlp("n").model, backends=["host", "cpu"])
    for count in (2, 5):
        Case(mlp("n").model, n=count).check(network)
    assert set(seen) == {int} and network.report().delayed_runs == 2


def test_an_arena_grows_in_few_steps_and_stays_near_its_plan(runtime):
    allocator = Audited()
    network = runtime.load(mlp("n").model, allocators={"cpu": allocator})
    for count in range(100, 1000, 3):
        network.run({"x": np.zeros((count, 40), np.float32)})
        report = network.report()
        assert report.memory["cpu"].working_bytes <= 1.5 * report.arenas[0].plan.size
    assert allocator.allocations <= 10


def test_an_arena_grows_exactly_where_the_allocator_has_no_more(runtime):
    def needs(count):
        with runtime.load(mlp("n").model, backends=["cpu"], dims={"n": count}) as fixed:
            memory = fixed.report().memory["cpu"]
            return memory.weight_bytes + memory.working_bytes

    network = runtime.load(mlp("n").model, allocators={"cpu": Limit(Audited(), needs(1000))})
    for count in (*range(100, 1000, 50), 1000):
        Case(mlp("n").model, n=count).check(network)
    with pytest.raises(OutOfMemoryError):
        Case(mlp("n").model, n=1010).check(network)
    Case(mlp("n").model, n=1000).check(network)


def test_another_planner_keeps_its_order_for_every_shape(runtime):
    calls = []

    def bump(buffers):
        calls.append(buffers)
        return STRATEGIES["bump"](buffers)

    network = runtime.load(encoder(), backends=["cpu"], planner=bump)
    for sizes in SENTENCES:
        Case(encoder(), **sizes).check(network)
        (arena,) = network.report().arenas
        assert arena.plan.size == sum(buffer.size for buffer in arena.buffers)
    assert len(calls) == 1


class SmallBuffers:
    """Makes `cpu` a device that cannot open a buffer of over 64 KiB."""

    @moorage.hookimpl(wrapper=True)
    def moorage_capabilities(self):
        return dataclasses.replace((yield), max_buffer_bytes=1 << 16)


@pytest.mark.parametrize("dims", [{"n": 250}, {"n": (1, 250)}, {}])
def test_an_arena_that_is_more_than_one_buffer_is_split(dims):
    graph = Builder()
    x = graph.input("x", ("n", 64))
    branches = [graph.MatMul(x, graph.weight(64, 64)) for _ in range(3)]
    model = graph.model(*branches)
    with moorage.Runtime(plugins=["cpu"]) as runtime:
        runtime.register(SmallBuffers(), "small")
        allocator = Audited()
        network = runtime.load(model, allocators={"cpu": allocator}, dims=dims)
        for count in (250,) if dims == {"n": 250} else (3, 100, 250, 7):
            Case(model, n=count).check(network)
            assert max(block.size for block in allocator.live.values()) <= 1 << 16
        assert len(network.report().arenas) == 4


def test_ranges_cover_both_sides_of_a_switch(runtime):
    graph = Builder()
    x, then, otherwise = graph.input("x", ("n",)), graph.branch(), graph.branch()
    sides = {
        "then_branch": then.graph(then.Tanh(x)),
        "else_branch": otherwise.graph(otherwise.Neg(x)),
    }
    model = graph.model(y=graph.If(graph.input("flag", (1,), bool), **sides))
    network = runtime.load(model, backends=["cpu"], dims={"n": (1, 9)})
    for flag in (True, False):
        Case(model, random_feeds(model, n=4) | {"flag": np.array([flag])}).check(network)
    assert network.report().delayed_runs == 0


def test_a_large_input_is_read_where_it_lies_and_any_other_is_copied(runtime):
    network = runtime.load(decoder(), backends=["cpu"])
    first, second = (random_feeds(decoder(), seed, old=20_000) for seed in range(2))
    frozen = second["past"].copy()
    frozen.flags.writeable = False
    shifted = np.ndarray(frozen.shape, np.float32, bytearray(frozen.nbytes + 1), 1)
    shifted[...] = frozen
    handle = runtime.import_tensor("cpu", first["past"])
    for past in (first["past"], frozen, first["past"][:, ::-1], shifted, handle, frozen[:, :9]):
        expected = oracle(decoder(), first | {"past": np.ascontiguousarray(past).copy()})
        assert_close(network.run(first | {"past": past}), expected)
    network.release_memory()
    assert_close(network.run(first), oracle(decoder(), first))
    assert np.array_equal(frozen, second["past"])


def test_a_range_of_floats_up_to_a_size_needs_no_new_variant(runtime, backend):
    graph = Builder()
    x = graph.input("x", ("n",))
    limit = graph.Cast(graph.Size(x), to=onnx.TensorProto.FLOAT)
    model = graph.model(graph.Add(x, graph.Range(0.0, limit, 1.0)), graph.Range(2.5, limit, 0.7))
    network = runtime.load(model, backends=[backend])
    for count in (9, 3, 40, 6, 2, 1):
        Case(model, n=count).check(network)
    assert network.report().delayed_runs == 2  # the second range is empty for the last two


def test_a_load_tries_only_the_ends_of_a_range_whose_sizes_each_need_a_variant(runtime):
    graph = Builder()
    x = graph.input("x", ("n",))
    start = graph.Cast(graph.Size(x), to=onnx.TensorProto.FLOAT)
    model = graph.model(y=graph.Add(x, graph.Range(start, 0.0, -1.0)))
    network = runtime.load(model, backends=["cpu"], dims={"n": (2, 500)})
    for count in (500, 2, 499):
        Case(model, n=count).check(network)
    assert network.report().delayed_runs == 1


def test_a_backend_that_only_declares_symbolic_sizes_finds_large_inputs_in_its_regions(runtime):
    runtime.register(host_plugin("open", symbolic_sizes=True), "open")
    network = runtime.load(decoder(), backends=["open"])
    for old in (20_000, 3, 20_001):
        Case(decoder(), new=1, old=old).check(network)
    assert network.report().delayed_runs == 1


def test_bind_gets_plain_numbers_in_the_values_that_decide_shapes(runtime):
    plugin, seen = host_plugin("open", symbolic_sizes=True), []
    runtime.register(plugin, "open")
    graph = Builder()
    model = graph.model(
        y=graph.Expand(graph.input("a", (1,)), graph.Shape(graph.input("b", ("n",))))
    )
    network, bind = runtime.load(model, backends=["open"]), plugin.backend.bind

    def watched(program, memory):
        seen.extend(step.data.input(1).value() for step in program.steps)
        return bind(program, memory)

    plugin.backend.bind = watched
    for count in (3, 5):
        Case(model, n=count).check(network)
    assert [(value.dtype, value.tolist()) for value in seen] == [(np.int64, [3]), (np.int64, [5])]


@pytest.mark.parametrize("most", [2**63 - 1, 10**30])
def test_a_range_that_ends_past_any_size_has_no_upper_bound(runtime, most):
    network = runtime.load(encoder(), backends=["cpu"], dims={"batch": 1, "length": (2, most)})
    Case(encoder(), batch=1, length=5).check(network)
    with pytest.raises(InputError, match="the network takes"):
        network.run(random_feeds(encoder(), batch=1, length=1))


def test_a_reshape_that_joins_neighbours_reserves_only_what_its_largest_shape_needs(runtime):
    graph = Builder()
    x = graph.input("x", ("batch", "length", 64))
    pairs = graph.Concat(graph.Slice(graph.Shape(x), [0], [1]), [-1, 128], axis=0)
    model = graph.model(y=graph.Softmax(graph.Reshape(graph.Relu(x), pairs)))
    network = runtime.load(model, backends=["cpu"], dims={"batch": (1, 8), "length": (2, 300)})
    for batch, length in [(3, 10), (1, 2), (8, 300)]:
        Case(model, batch=batch, length=length).check(network)
    report = network.report()
    assert report.memory["cpu"].working_bytes == report.arenas[0].plan.size


def test_a_backend_that_has_not_opted_in_is_bound_once_for_each_place_of_its_tensors(runtime):
    plugin = host_plugin("head", ops={"Tanh"})
    runtime.register(plugin, "head")
    graph = Builder()
    x = graph.input("x", ("n", 16))
    model = graph.model(y=graph.Add(x, graph.Tanh(graph.ReduceMax(x, axes=[0]))))
    network = runtime.load(model, backends=["head", "cpu"])
    for count in (90, 5) * 4:
        Case(model, n=count).check(network)
    assert network.report().delayed_runs == 1 and plugin.backend.calls["bind"] <= 2


def test_ranges_are_refused_only_if_no_shape_in_them_fits(runtime):
    """Only 7 × 5 and 5 × 7 fit, and no walk along one axis from a corner meets either."""
    b = Builder()
    flat = b.Reshape(b.input("x", ["rows", "columns"]), np.array([35]))
    model = b.model(b.Relu(flat))
    network = runtime.load(model, backends=["cpu"], dims={"rows": (2, 9), "columns": (2, 9)})
    (result,) = network.run({"x": np.ones((7, 5), np.float32)}).values()
    assert result.tolist() == [1] * 35
    with pytest.raises(InputError, match="do not fit the model"):
        runtime.load(model, backends=["cpu"], dims={"rows": (2, 4), "columns": (2, 4)})
