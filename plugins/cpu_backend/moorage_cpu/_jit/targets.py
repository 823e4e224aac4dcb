"""The instruction sets that code is generated for, and which of them this machine has."""

import platform
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from moorage.errors import BackendError


@dataclass(frozen=True, slots=True)
class Target:
    """An instruction set that kernels can be compiled for."""

    family: str
    """The instruction set for floats: avx512, avx2, sse4 or neon."""
    machine: str
    cpu: str
    """What LLVM calls it."""
    lanes: int
    """How many float32 values a vector register holds."""
    registers: int
    needs: str = ""
    """The flags that /proc/cpuinfo must show."""
    dot: str = ""
    """LLVM's name of the extension that sums four products of bytes, if the target has one."""

    @property
    def name(self) -> str:
        return self.family + {"": "", "dotprod": "-dot"}.get(self.dot, "-vnni")

    @property
    def triple(self) -> str:
        return f"{self.machine}-unknown-linux-gnu"


_V2 = "cx16 popcnt sse4_1 sse4_2 ssse3"
_V3 = f"{_V2} abm avx avx2 bmi1 bmi2 f16c fma movbe"
_V4 = f"{_V3} avx512bw avx512cd avx512dq avx512f avx512vl"

_AVX512 = Target("avx512", "x86_64", "x86-64-v4", lanes=16, registers=32, needs=_V4)
_AVX2 = Target("avx2", "x86_64", "x86-64-v3", lanes=8, registers=16, needs=_V3)
_NEON = Target("neon", "aarch64", "generic", lanes=4, registers=32)

TARGETS = (
    replace(_AVX512, needs=f"{_V4} avx512_vnni", dot="avx512vnni"),
    _AVX512,
    replace(_AVX2, needs=f"{_V3} avx_vnni", dot="avxvnni"),
    _AVX2,
    Target("sse4", "x86_64", "x86-64-v2", lanes=4, registers=16, needs=_V2),
    replace(_NEON, needs="asimddp", dot="dotprod"),
    _NEON,
)
"""The best comes first."""


def supported() -> tuple[Target, ...]:
    if sys.platform != "linux" or sys.maxsize < 2**32:
        return ()
    # NumPy needs the oldest x86 target itself, so that one is safe where /proc is hidden.
    flags = _flags() or set(_V2.split())
    native = (target for target in TARGETS if target.machine == platform.machine())
    return tuple(target for target in native if flags.issuperset(target.needs.split()))


def choose(name: str) -> Target:
    """The target of this name, or the best one for "auto"."""
    choices = supported()
    for target in choices:
        if name in ("auto", target.name):
            return target
    if not choices:
        raise BackendError(
            "Backend 'cpu' needs 64-bit Linux on x86-64 (SSE4.2 or later) or aarch64; this is "
            f"{sys.platform} on {platform.machine()}. Backend 'reference' runs anywhere."
        )
    names = ", ".join(target.name for target in choices)
    raise BackendError(
        f"This processor lacks {name}. Set option cpu.target to one of: {names}. To compile a file "
        "for another processor, give the option to `compile`, not to the runtime."
    )


def named(name: str) -> Target:
    """The target of this name, whether or not this processor has it."""
    return next(target for target in TARGETS if target.name == name)


def _flags() -> set[str]:
    try:
        with Path("/proc/cpuinfo").open() as lines:
            listing = (line for line in lines if line.startswith(("flags", "Features")))
            return set(next(listing, "").split())
    except OSError:
        return set()
