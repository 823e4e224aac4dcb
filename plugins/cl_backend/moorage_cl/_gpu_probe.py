"""Telling that a machine has no GPU without loading OpenCL, which takes 44 MiB with PoCL."""

import os
from contextlib import suppress
from pathlib import Path

_DEVICE_FILES = (
    *("accel", "dri/render", "dxg", "galcore", "kfd", "kgsl", "mali"),
    *("nvgpu", "nvhost", "nvidia", "pvr"),
)
"""How the names under /dev start, through which the drivers below reach a GPU."""
_KNOWN_DRIVERS = ("amd", "intel", "mali", "mesa", "nvidia", "oclgrind", "pocl", "rusticl")
_SETTINGS = ("OCL_ICD_FILENAMES", "OPENCL_LAYERS", "POCL_DEVICES")
"""Each can bring a device that leaves no other trace."""


def may_have_gpu(root: Path = Path("/")) -> bool:
    """Or any other accelerator. Where it cannot tell, it may."""
    if any(map(os.environ.get, _SETTINGS)):
        return True
    files = [*_listed(root / "dev"), *(f"dri/{name}" for name in _listed(root / "dev/dri"))]
    if any(name.startswith(_DEVICE_FILES) for name in files):
        return True
    chosen = os.environ.get("OCL_ICD_VENDORS") or os.environ.get("OPENCL_VENDOR_PATH")
    vendors = Path(chosen) if chosen else root / "etc/OpenCL/vendors"
    drivers = _listed(vendors) if vendors.is_dir() or not chosen else [vendors.name]
    return not all(any(known in name.lower() for known in _KNOWN_DRIVERS) for name in drivers)


def _listed(folder: Path) -> list[str]:
    with suppress(OSError):
        return [path.name for path in folder.iterdir()]
    return []
