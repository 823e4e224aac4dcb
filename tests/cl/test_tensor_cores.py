"""The kernels on tensor cores, where there are any. `test_oclgrind.py` runs them without."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from moorage_cl import _device, _library
from moorage_cl._tiles import usable
from tests.cl import cases, narrow_cases, tensor_cores
from tests.cl.devices import POSES, cl_runtime
from tests.support.models import Builder


@pytest.fixture(scope="module")
def runtime():
    with cl_runtime() as runtime:
        if not runtime.backends["cl"].capabilities.extras["tensor_cores"]:
            pytest.skip("needs an NVIDIA GPU with tensor cores")
        yield runtime


@pytest.mark.full
@pytest.mark.parametrize("name", [*tensor_cores.CASES, *tensor_cores.TILES])
def test_kernel_agrees_with_its_oracle(runtime, name):
    tensor_cores.check(runtime, name)


class Built(BaseException):
    """Ends a load before any driver sees its kernels."""


def uses_cores(model, precision, monkeypatch):
    def build(self, sources):
        raise Built(any("mma.sync" in source for source in sources))

    with cl_runtime("gpu with tensor cores") as runtime:
        monkeypatch.setattr(_library.KernelLibrary, "build", build)
        with pytest.raises(Built) as built:
            runtime.load(model, backends=["cl"], options={"cl": {"precision": precision}})
    return built.value.args[0]


def whole_sums():
    graph = Builder()
    weights = graph.random.integers(-9, 9, (30, 16), np.int8)
    return graph.model(graph.MatMulInteger(graph.input("x", (16, 30), np.uint8), weights))


@pytest.mark.parametrize(
    ("model", "precision", "expected"),
    [
        (lambda: cases.product((16, 32), (32, 16)), "float32", False),
        (lambda: cases.product((16, 32), (32, 16)), "tf32", True),
        (lambda: cases.product((16, 32), (32, 16)), "float16", True),
        (lambda: cases.product((1, 32), (32, 16)), "float16", False),
        (lambda: narrow_cases.CASES["float16 stem"]().model, "float32", True),
        (lambda: narrow_cases.CASES["bfloat16"]().model, "float32", False),
        (lambda: tensor_cores.quantised().model, "float32", False),
        (lambda: cases.attention(19, 21, 16, masked=False), "float32", False),
        (whole_sums, "tf32", False),
    ],
)
def test_they_round_only_what_the_model_or_the_load_allows(model, precision, expected, monkeypatch):
    assert uses_cores(model(), precision, monkeypatch) == expected


@pytest.mark.parametrize("cores", ["float16", "tf32"])
def test_every_tile_shares_its_fetches_evenly_and_fits_an_nvidia_gpu(cores):
    limits = _device.Limits(vector_width=1, doubles=True, **POSES["gpu"])
    tiles = usable(replace(limits, local_bytes=limits.local_bytes - 16), cores)
    assert tiles == [tile for kind, tile in tensor_cores.TILES.values() if kind == cores]
    for tile in tiles:
        chunk = 16 // tile.term_bytes
        assert tile.depth % (2 * chunk * tile.slices) == 0
        band, step = tile.rows // tile.warp_rows * 16, tile.group_size // (tile.columns // 4)
        assert band < step or band % step == 0
        for side in tile.rows, tile.columns:
            assert side * tile.depth // chunk % tile.group_size == 0


@pytest.mark.parametrize(
    ("vendor", "capability", "dot"),
    [
        ("NVIDIA Corporation", (9, 0), "nvidia"),
        ("NVIDIA Corporation", (6, 0), ""),
        ("The pocl project", (0, 0), ""),
    ],
)
def test_only_nvidias_own_driver_is_given_ptx(vendor, capability, dot):
    major, minor = capability if any(capability) else (9, 0)
    device = SimpleNamespace(
        platform=SimpleNamespace(vendor=vendor),
        version="OpenCL 3.0",
        compute_capability_major_nv=major,
        compute_capability_minor_nv=minor,
    )
    extensions = ["cl_nv_device_attribute_query"]
    assert _device._compute_capability(device, extensions) == capability
    assert _device._dot(device, extensions) == dot
