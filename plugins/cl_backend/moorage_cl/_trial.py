"""Finding out, when a device opens, whether it can build our kernels."""

import shutil
from collections.abc import Collection
from dataclasses import asdict

from moorage.errors import BackendError
from moorage.plugins import Machine
from moorage_cl._device import Device
from moorage_cl._dispatch import kernel_file
from moorage_cl._driver import Executable


def machine_of(device: Device) -> Machine:
    """All that a device's stored programs depend on."""
    limits = {**asdict(device.limits), "build_options": device.build_options}
    return {"device": device.name, "driver": device.driver, "limits": limits}


def check_compiler(device: Device, proven: Collection[Machine] = ()) -> None:
    """Raise `BackendError` with the reason, if a trial kernel does not build.

    The device is spared that if it is one of those for which a compiled file has been made.
    """
    # The PoCL on PyPI opens anywhere, and then aborts the process or compiles nothing.
    from_pypi = "PoCL 3.0" in device.driver
    if from_pypi and shutil.which("ld") is None:
        raise BackendError("PoCL needs the linker `ld`. Install it: `apt install binutils`.")
    if machine_of(device) in proven:
        return
    try:
        Executable(device, kernel_file("trial"), device.build_options)
    except BackendError as error:
        advice = (
            "PoCL 3.0 cannot compile for this CPU. Install a newer one: "
            "`apt install pocl-opencl-icd`, or conda-forge's `pocl`."
            if from_pypi
            else f"{device.name} cannot build a trial kernel. Look for a newer driver."
        )
        raise BackendError(f"{advice} {error}") from error
