"""Runtimes on the machine's OpenCL device, which may pose as another kind.

Kernels are chosen by a device's limits alone. So with a GPU's limits, a CPU driver runs the very
kernels that a GPU would.
"""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import moorage
from moorage_cl import _device
from tests.support import require
from tests.support.models import assert_close, oracle, random_feeds

POSES = {
    "itself": {},
    "gpu": {"kind": "gpu", "compute_units": 132, "group_size": 256, "local_bytes": 49152},
    "small gpu": {
        "kind": "gpu",
        "compute_units": 2,
        "group_size": 24,
        "local_bytes": 4096,
        "doubles": False,
    },
    "avx2": {"kind": "cpu", "vector_width": 8},
    "neon": {"kind": "cpu", "vector_width": 4},
}
WITH_DOT = {
    "cpu with dot": {"kind": "cpu", "dot": "spelt out"},
    "gpu with dot": POSES["gpu"] | {"dot": "spelt out"},
}
"""With no extension that they know, the kernels spell the dot product out."""
WITH_CORES = {"gpu with tensor cores": POSES["gpu"] | {"tensor_cores": True}}
"""On any device but NVIDIA's, this needs `tests.cl.tensor_cores.emulated`."""


def posing(pose):
    """A device that is opened meanwhile has this pose's limits."""
    real, limits = _device._limits, (POSES | WITH_DOT | WITH_CORES)[pose]
    if limits:
        limits = {"tensor_cores": False} | limits
    return mock.patch.object(_device, "_limits", lambda d: replace(real(d), **limits))


@contextmanager
def cl_runtime(pose="itself", **options):
    with moorage.Runtime(plugins=["cl", "ort_operators"], options={"cl": options}) as runtime:
        with posing(pose):
            require("cl" in runtime.backends, "an OpenCL driver")
        yield runtime


def backend_of(runtime):
    return runtime._backends["cl"].backend


def agree(runtime, model, feeds=None, tolerance=1e-5, **options):
    """Run the model on `cl` alone, and compare it with onnxruntime."""
    feeds = random_feeds(model) if feeds is None else feeds
    network = runtime.load(model, backends=["cl"], options={"cl": options})
    try:
        assert_close(network.run(feeds), oracle(model, feeds), tolerance)
    finally:
        network.unload()
