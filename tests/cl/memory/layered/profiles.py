"""The devices that the layer imitates: real ones, and bare sets of habits.

Strings and limits are from owners' `clinfo` listings, and habits from drivers' source. Where those
are silent, a number is a modest guess.
"""

import struct
from dataclasses import dataclass, replace

import pyopencl as cl

TRAITS = (
    *("arm", "old", "protected", "khronos", "shadow", "integrated", "discrete", "lines"),
    *("closes-at-once", "never-closes", "qualcomm", "copies-dma-bufs", "no-acquire", "no-compiler"),
)
"""`enum Trait` of layer.c."""
DMA_BUF_HANDLE, OPAQUE_FD_HANDLE = 0x2067, 0x2060
ARM = "cl_arm_import_memory cl_arm_import_memory_host cl_arm_import_memory_dma_buf"
_EXTENSIONS = {
    "arm": ARM,
    "protected": "cl_arm_import_memory_protected",
    "khronos": "cl_khr_external_memory cl_khr_external_memory_dma_buf "
    "cl_khr_external_memory_opaque_fd",
}


@dataclass(frozen=True)
class Hardware:
    name: str
    version: str
    compute_units: int
    group_size: int
    largest_buffer: int
    local_bytes: int = 32 << 10
    argument_bytes: int = 1024
    language: str = "OpenCL C 1.2"


@dataclass(frozen=True)
class Profile:
    traits: str
    extensions: str
    handle_types: tuple[int, ...] = ()
    hardware: Hardware | None = None
    """None leaves the driver's own. No imitated hardware has exact division."""
    padding: int = 0
    """Qualcomm's, behind an import."""

    def plus(self, traits):
        return replace(self, traits=f"{self.traits} {traits}")

    def facts(self):
        """The answers of clGetDeviceInfo."""
        info, traits, hardware = cl.device_info, set(self.traits.split()), self.hardware
        facts = {
            info.EXTENSIONS: _text(self.extensions),
            info.HOST_UNIFIED_MEMORY: struct.pack("I", "discrete" not in traits),
            0x40A0: struct.pack("Q", self.padding),
        }
        if self.handle_types:
            facts[0x204F] = struct.pack(f"{len(self.handle_types)}I", *self.handle_types)
        if hardware or traits & {"integrated", "discrete"}:
            facts[info.TYPE] = struct.pack("Q", cl.device_type.GPU)
        if hardware is None:
            return facts
        if "cl_khr_fp64" not in self.extensions:
            facts[info.DOUBLE_FP_CONFIG] = struct.pack("Q", 0)
        floats = cl.device_fp_config.INF_NAN | cl.device_fp_config.ROUND_TO_NEAREST
        return facts | {
            info.NAME: _text(hardware.name),
            info.VERSION: _text(hardware.version),
            info.OPENCL_C_VERSION: _text(hardware.language),
            info.MAX_COMPUTE_UNITS: struct.pack("I", hardware.compute_units),
            info.MAX_WORK_GROUP_SIZE: struct.pack("Q", hardware.group_size),
            info.MAX_MEM_ALLOC_SIZE: struct.pack("Q", hardware.largest_buffer),
            info.LOCAL_MEM_SIZE: struct.pack("Q", hardware.local_bytes),
            info.MAX_PARAMETER_SIZE: struct.pack("Q", hardware.argument_bytes),
            info.GLOBAL_MEM_CACHELINE_SIZE: struct.pack("I", 64),
            info.MEM_BASE_ADDR_ALIGN: struct.pack("I", 1024),
            info.SINGLE_FP_CONFIG: struct.pack("Q", floats),
        }


def _text(value):
    return value.encode() + b"\0"


PROFILES = {
    "mali-t860": Profile(
        "arm old shadow",
        "cl_khr_fp16 cl_khr_fp64 cl_arm_printf cl_arm_import_memory",
        hardware=Hardware("Mali-T860", "OpenCL 1.2 v1.r14p0-01rel0", 4, 256, 512 << 20),
    ),
    "mali-g52": Profile(
        "arm old shadow",
        "cl_khr_fp16 cl_arm_printf cl_arm_import_memory",
        hardware=Hardware("Mali-G52", "OpenCL 2.0", 2, 384, 512 << 20, language="OpenCL C 2.0"),
    ),
    "mali-g610": Profile(
        "arm protected shadow",
        f"cl_khr_fp16 {ARM} cl_arm_import_memory_protected",
        hardware=Hardware(
            "Mali-G610 r0p0",
            "OpenCL 3.0 v1.r32p1-01eac0",
            4,
            1024,
            2 << 30,
            language="OpenCL C 3.0",
        ),
    ),
    "intel": Profile(
        "khronos lines never-closes",
        "cl_khr_fp16 cl_khr_external_memory",
        handle_types=(DMA_BUF_HANDLE,),
        hardware=Hardware("Intel(R) UHD Graphics", "OpenCL 3.0 NEO", 24, 256, 2 << 30, 65536, 2048),
    ),
    "adreno": Profile(
        "qualcomm shadow",
        "cl_khr_fp16 cl_qcom_dmabuf_host_ptr cl_qcom_ext_host_ptr cl_qcom_ext_host_ptr_iocoherent",
        hardware=Hardware(
            "QUALCOMM Adreno(TM) 740", "OpenCL 3.0", 6, 1024, 1 << 30, language="OpenCL C 3.0"
        ),
    ),
}
CLOVER = Profile(
    "discrete",
    "cl_khr_fp64",
    hardware=Hardware(
        "Radeon RX 580", "OpenCL 1.1 Mesa", 36, 256, 1 << 30, language="OpenCL C 1.1"
    ),
)


def profile_of(device):
    """Of a profile itself, its name, or traits such as "arm old"."""
    if isinstance(device, Profile):
        return device
    if device in PROFILES:
        return PROFILES[device]
    extensions = ["cl_khr_fp64", *(_EXTENSIONS.get(trait, "") for trait in device.split())]
    handle_types = (DMA_BUF_HANDLE, OPAQUE_FD_HANDLE) if "khronos" in device else ()
    return Profile(device, " ".join(extensions), handle_types)
