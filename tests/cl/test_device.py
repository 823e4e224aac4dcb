"""Choosing a device, and what happens where there is none, or none that works."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest

import moorage
from moorage.errors import BackendError
from moorage_cl import _device, _gpu_probe
from moorage_cl._driver import Executable
from moorage_cl._trial import check_compiler
from tests.cl.cases import product
from tests.cl.devices import agree, backend_of, cl_runtime
from tests.support import ROOT
from tests.support.models import single


def fake(name, kind, platform):
    return SimpleNamespace(name=name, type=kind, platform=SimpleNamespace(name=platform))


DEVICES = [
    fake("pthread-skylake", cl.device_type.CPU, "Portable Computing Language"),
    fake("Mali-G610", cl.device_type.GPU, "ARM Platform"),
    fake("GeForce RTX 4090", cl.device_type.GPU, "NVIDIA CUDA"),
]
FORKING = """
import os, signal, numpy as np, moorage
from tests.support.models import single

model, feeds = single("Neg", np.ones(3, np.float32))
load = lambda: moorage.Runtime().load(model, backends=["cl"])
network = load()
network.run(feeds)
if os.fork() == 0:
    signal.alarm(60)
    for attempt in (lambda: network.run(feeds), load):
        try:
            attempt()
        except moorage.MoorageError as error:
            print(error)
else:
    assert (status := os.wait()[1]) == 0, status
    print(*network.run(feeds).values())
"""


def output_of(script, **environment):
    command = [sys.executable, "-c", script]
    options = {"cwd": ROOT, "env": os.environ | environment, "timeout": 200}
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options).stdout


@pytest.mark.parametrize(
    ("wanted", "number"),
    [(None, 1), ("cpu", 0), ("GPU", 1), ("2", 2), ("4090", 2), ("nvidia", 2), ("portable", 0)],
)
def test_a_gpu_is_chosen_unless_another_device_is_named(wanted, number):
    assert _device._candidates(DEVICES, wanted)[0] is DEVICES[number]


def test_a_name_that_matches_nothing_gets_the_list():
    with pytest.raises(BackendError, match=r"'radeon'.*1: Mali-G610 \(gpu\)"):
        _device._candidates(DEVICES, "radeon")


@pytest.mark.parametrize(
    ("name", "version", "language", "reason"),
    [
        ("llvmpipe (LLVM 15.0.6, 256 bits)", "OpenCL 3.0", "OpenCL C 1.2", "install PoCL"),
        ("Radeon RX 580", "OpenCL 1.1 Mesa 18.0.5", "OpenCL C 1.1 ", "has OpenCL 1.1, and"),
        ("Vivante", "OpenCL 1.2", "OpenCL C 1.1", "has OpenCL C 1.1, and"),
    ],
)
def test_an_unsound_device_gives_way_to_the_next(monkeypatch, name, version, language, reason):
    with cl_runtime() as runtime:
        sound = backend_of(runtime).device.handle
    unsound = fake(name, cl.device_type.GPU, "Mesa")
    unsound.version, unsound.opencl_c_version = version, language
    monkeypatch.setattr(_device, "_devices", lambda: [unsound, sound])
    assert _device.open_device().handle == sound
    with pytest.raises(BackendError, match=reason):
        _device.open_device("mesa")


def test_the_option_overrides_the_environment(monkeypatch):
    monkeypatch.setenv("MOORAGE_CL_DEVICE", "no such device")
    with cl_runtime(device="0") as runtime:
        assert runtime.backends["cl"].capabilities.extras["device"]
    with moorage.Runtime() as runtime, pytest.raises(BackendError, match="no such device"):
        runtime.load(product((2, 4), (4, 4)), backends=["cl"])


def test_with_no_driver_the_reason_says_what_to_install(monkeypatch):
    monkeypatch.setattr(cl, "get_platforms", list)
    with moorage.Runtime() as runtime:
        assert "cl" not in runtime.backends
        with pytest.raises(BackendError, match="apt install pocl-opencl-icd"):
            runtime.load(product((2, 4), (4, 4)), backends=["cl"])


@pytest.mark.parametrize(("pose", "ahead"), [("gpu", True), ("avx2", False)])
def test_only_a_gpu_goes_before_the_cpu_backend(pose, ahead):
    with cl_runtime(pose) as runtime, moorage.Runtime(plugins=["cpu"]) as others:
        priority = runtime.backends["cl"].capabilities.priority
        assert (priority > others.backends["cpu"].capabilities.priority) == ahead
        assert priority > others.backends["reference"].capabilities.priority


def test_listing_the_backend_loads_no_opencl():
    script = "import sys, moorage; print(moorage.Runtime().plugins['cl'].state, *sys.modules)"
    state, *modules = output_of(script).split()
    assert state == "loaded"
    assert "pyopencl" not in modules


def test_a_failed_build_shows_the_drivers_log():
    with cl_runtime() as runtime, pytest.raises(BackendError, match=r"(?s)BUILD_PROG.*nonsense"):
        Executable(backend_of(runtime).device, "kernel void run() { nonsense; }", "")


def test_the_pocl_wheel_without_a_linker_is_unavailable(monkeypatch):
    with cl_runtime() as runtime:
        wheel = replace(backend_of(runtime).device, driver="OpenCL 3.0 PoCL 3.0 Linux")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(BackendError, match="binutils"):
        check_compiler(wheel)


def test_a_forked_child_gets_errors_and_its_parent_goes_on():
    with cl_runtime():
        inherited, opened, parents = output_of(FORKING).splitlines()
    assert "does not survive a fork" in inherited
    assert "does not survive a fork" in opened
    assert parents == "[-1. -1. -1.]"


def test_runtimes_share_a_context_but_not_a_queue_and_outlive_each_other():
    with cl_runtime() as first:
        ours = first.backends["cl"].backend.device
        with cl_runtime() as second:
            theirs = second.backends["cl"].backend.device
            assert ours.context is theirs.context
            assert ours.queue != theirs.queue
        agree(first, product((2, 4), (4, 4)))


@pytest.mark.parametrize(
    ("files", "seen"),
    [
        (["dev/null", "dev/dri/card0", "etc/OpenCL/vendors/pocl.icd"], False),
        (["etc/OpenCL/vendors/nvidia.icd"], False),
        (["dev/dri/renderD128"], True),
        (["dev/nvidiactl"], True),
        (["dev/mali0"], True),
        (["etc/OpenCL/vendors/xilinx.icd"], True),
    ],
)
def test_a_gpu_is_seen_without_opencl(tmp_path, monkeypatch, files, seen):
    monkeypatch.setattr(_gpu_probe.os, "environ", {})
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    assert _gpu_probe.may_have_gpu(tmp_path) is seen


def test_with_no_gpu_a_default_load_leaves_opencl_closed(monkeypatch):
    with cl_runtime():  # or else it is skipped
        monkeypatch.setattr(_gpu_probe, "may_have_gpu", lambda: False)
    monkeypatch.delenv("MOORAGE_CL_DEVICE", raising=False)
    model, _ = single("Gelu", np.ones(3, np.float32), domain="com.microsoft")
    with moorage.Runtime() as runtime:
        assert runtime.load(model).backends == ("cpu",)
        assert not hasattr(backend_of(runtime), "device")
        monkeypatch.setattr(runtime.backends["cpu"].backend, "why_not", lambda node: "it is busy")
        assert runtime.load(model).backends == ("cl",)
