"""Results whose sizes depend on the data: counted, planned at their bounds, and bound."""

import math

import numpy as np
import pytest

import moorage
from moorage.errors import InputError
from moorage.memory import Limit, Track
from moorage_cpu import HostAllocator
from tests.support.models import Builder, assert_close, oracle, single


@pytest.fixture(scope="module")
def runtime():
    with moorage.Runtime(options={"cpu": {"threads": 2}}) as runtime:
        yield runtime


def boxes_of(random, *shape):
    """On a coarse grid, so that some are equal, flipped or empty."""
    return random.integers(0, 12, (*shape, 4)).astype(np.float32)


@pytest.mark.parametrize(
    ("backend", "centred"),
    [("cpu", 0), ("cpu", 1), ("cl", 1), pytest.param("cl", 0, marks=pytest.mark.full)],
)
def test_suppression_agrees_with_onnxruntime(runtime, backend, centred):
    graph, random = Builder(), np.random.default_rng(centred)
    inputs = [graph.input("boxes", ("b", "n", 4)), graph.input("scores", ("b", "c", "n"))]
    inputs += [graph.input("most", (1,), np.int64), graph.input("overlap", (1,))]
    inputs += [graph.input("least", (1,))] if centred else []
    model = graph.model(graph.NonMaxSuppression(*inputs, center_point_box=centred))
    network = runtime.load(model, backends=[backend], strict=True)
    for _ in range(40):
        images, classes, count = (
            random.integers(1, 4),
            random.integers(1, 9),
            random.integers(0, 400),
        )
        feeds = {
            "boxes": boxes_of(random, images, count),
            "scores": random.integers(-9, 30, (images, classes, count)).astype(np.float32),
            "most": random.choice([0, 1, 7, 40, 2**62], 1),
            "overlap": np.float32([random.choice([0, 0.3, 0.5, 1])]),
        } | ({"least": np.float32([random.choice([-20, 15, 99])])} if centred else {})
        assert_close(network.run(feeds), oracle(model, feeds))


@pytest.mark.parametrize("backend", ["cpu", "cl"])
@pytest.mark.full_on_cl
def test_non_zero_and_compress_agree_with_numpy(runtime, backend):
    graph, random = Builder(), np.random.default_rng(0)
    x, keep = graph.input("x", ("a", "b", "c")), graph.input("keep", ("k",), bool)
    model = graph.model(at=graph.NonZero(x), rows=graph.Compress(x, keep, axis=-2))
    network = runtime.load(model, backends=[backend], strict=True)
    for share in (0.5, 0.05, 1, 0.9, 0) if backend == "cpu" else (0.5, 0.3):
        shape = random.integers(5, 30, 3)
        values = np.where(random.random(shape) < share, random.choice([np.nan, -2.0], shape), -0.0)
        feeds = {"x": values.astype(np.float32), "keep": random.random(shape[1] - 1) < share}
        rows = np.compress(feeds["keep"], feeds["x"], axis=1)
        assert_close(network.run(feeds), {"at": np.array(np.nonzero(values)), "rows": rows})


def detector():
    """From a frame to the kept boxes and their scores. Brighter pixels are better boxes."""
    graph = Builder()
    image = graph.input("image", (1, 3, 16, 16))
    anchors = graph.constant(boxes_of(graph.random, 1, 256) * np.float32([1, 1, 3, 3]))
    scores = graph.Reshape(
        graph.Conv(image, np.abs(graph.random.normal(size=(2, 3, 1, 1))).astype(np.float32)),
        [1, 2, 256],
    )
    kept = graph.NonMaxSuppression(anchors, scores, [10], [0.5], [0.5])
    found = graph.Gather(graph.Squeeze(anchors, [0]), graph.Gather(kept, 2, axis=1))
    return graph.model(boxes=found, scores=graph.GatherND(scores, kept))


def picture(bright):
    image = np.zeros((1, 3, 16, 16), np.float32)
    image.reshape(3, -1)[:, :bright] = 1 + np.random.default_rng(bright).random((3, bright))
    return image


def results(binding):
    return {
        name: np.asarray(binding.outputs[name]).ravel()[: math.prod(shape)].reshape(shape)
        for name, shape in binding.output_shapes.items()
    }


@pytest.mark.parametrize("stored", [False, True])
def test_a_strict_detector_runs_bound_and_takes_no_memory(runtime, stored, tmp_path):
    tracked, model = Track(HostAllocator()), detector()
    if stored:
        runtime.compile(model, path := tmp_path / "detector.moorage", backends=["cpu"])
        network = runtime.load_compiled(path, allocators={"cpu": tracked}, strict=True)
    else:
        network = runtime.load(model, backends=["cpu"], allocators={"cpu": tracked}, strict=True)
    frame = picture(0)
    binding = network.bind({"image": frame}, copy=False)
    assert binding.outputs["boxes"].shape == (20, 4)
    before, counts = tracked.stats.allocations, set()
    for bright in (3, 0, 1, 200, 3):
        frame[...] = picture(bright)
        binding.run()
        assert_close(results(binding), oracle(model, {"image": frame}))
        assert_close(network.run({"image": frame}), results(binding))
        counts.add(binding.output_shapes["scores"][0])
    assert {0, 20} < counts
    assert (tracked.stats.allocations, network.report().unplanned) == (before, ())
    assert network.report().delayed_runs == 0


def test_a_strict_detector_reads_a_cameras_bytes_in_place(runtime):
    model, frames = detector(), {"image": moorage.Frame("rgb24", 16, 16)}
    network = runtime.load(model, backends=["cpu"], frames=frames, strict=True)
    pixels, counts = np.zeros((16, 16, 3), np.uint8), set()
    binding = network.bind({"image": pixels.reshape(-1)}, copy=False)
    for bright in (3, 0, 200):
        pixels[...] = (120 * picture(bright)[0]).transpose(1, 2, 0)
        binding.run()
        image = pixels.transpose(2, 0, 1)[np.newaxis].astype(np.float32)
        assert_close(results(binding), oracle(model, {"image": image}))
        counts.add(binding.output_shapes["scores"][0])
    assert {0, 20} < counts


def test_under_strict_a_new_shape_gets_room_for_any_data(runtime):
    graph, tracked = Builder(), Track(HostAllocator())
    model = graph.model(y=graph.NonZero(graph.input("x", ("n",), bool)))
    network = runtime.load(model, backends=["cpu"], allocators={"cpu": tracked}, strict=True)
    network.run({"x": np.arange(50_000) == 7})
    before = tracked.stats.allocations
    assert network.run({"x": np.ones(50_000, bool)})["y"].shape == (1, 50_000)
    assert tracked.stats.allocations == before


def test_too_little_room_is_an_error_that_overruns_nothing(runtime):
    memory, frame = np.full((9, 4), -1, np.float32), picture(200)
    network = runtime.load(detector(), backends=["cpu"])
    binding = network.bind({"image": frame}, {"boxes": memory[:8]}, copy=False)
    with pytest.raises(
        InputError, match=r"'boxes' has the shape \[20, 4\].*room for only \[8, 4\]"
    ):
        binding.run()
    assert (memory == -1).all()
    frame[...] = picture(1)
    binding.run()
    assert binding.output_shapes["boxes"] == (2, 4)


def test_a_large_bound_takes_no_memory_unless_it_is_asked_for(runtime):
    x = np.zeros((64, 64, 64), bool)
    x[3, 4, 5] = True
    model, feeds = single("NonZero", x)
    allocators = {"cpu": Limit(HostAllocator(), 4 * x.nbytes)}
    network = runtime.load(model, backends=["cpu"], allocators=allocators)
    (name,) = network.outputs
    assert network.run(feeds)[name].tolist() == [[3], [4], [5]]
    binding = network.bind(feeds, {name: np.zeros((3, 10), np.int64)})
    binding.run()
    assert results(binding)[name].tolist() == [[3], [4], [5]]
    with pytest.raises(moorage.errors.OutOfMemoryError):
        runtime.load(model, backends=["cpu"], allocators=allocators, strict=True)


def test_a_bound_detector_survives_a_swap_and_runs_beside_others():
    model, frames = detector(), [picture(bright) for bright in (0, 2, 9, 200)]
    with moorage.Runtime(plugins=["cpu"]) as runtime:
        network = runtime.load(model, backends=["cpu"], strict=True, concurrency=2)
        bindings = [network.bind({"image": frame}) for frame in frames]
        for _ in range(3):
            futures = [binding.submit() for binding in bindings]
            runtime.set_allocator("cpu", HostAllocator())
            for future, binding, frame in zip(futures, bindings, frames, strict=True):
                future.result()
                assert_close(results(binding), oracle(model, {"image": frame}))
