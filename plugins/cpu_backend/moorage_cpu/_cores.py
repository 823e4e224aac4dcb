"""How many cores this process can really keep busy."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """The cores of its affinity, a core's hardware threads counting once, within any quota."""
    quotas = (math.ceil(quota) for quota in _quotas(root))
    return max(1, min([_physical(root, os.sched_getaffinity(0)), *quotas]))


def _physical(root: Path, processors: set[int]) -> int:
    def siblings(number: int) -> str:
        path = root / f"sys/devices/system/cpu/cpu{number}/topology/thread_siblings_list"
        return _text(path) or str(number)

    return len({siblings(number) for number in processors})


def _quotas(root: Path) -> Iterator[float]:
    """The quota of the process's control group and of each above it, in cores."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            if quota := _quota(root / "sys/fs/cgroup" / controllers / level):
                yield quota


def _quota(folder: Path) -> float | None:
    second_version = _text(folder / "cpu.max").split()
    first_version = [_text(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
    try:
        quota, period = map(int, second_version or first_version)
    except ValueError:  # "max", or no such files
        return None
    return quota / period if quota > 0 and period > 0 else None


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
