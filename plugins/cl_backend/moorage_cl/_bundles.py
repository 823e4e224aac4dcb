"""Several kernels as one program, since a driver's compiler is slow to start."""

import re
from collections.abc import Sequence

from moorage_cl._dispatch import ceil_div

_MAX_KERNELS = 3
"""NVIDIA's compiler has two stages, and each takes one program at a time: small ones overlap."""
_DECLARED = re.compile(r"^(?:INLINE [\w *]*?(\w+)\(|typedef .*\b(\w+);)", re.MULTILINE)
_DEFINED = re.compile(r"^#define (\w+)", re.MULTILINE)


def bundles(sources: Sequence[str]) -> list[Sequence[str]]:
    """A pragma may reach a whole program, so only sources that agree on contraction share one."""
    found: list[Sequence[str]] = []
    for exact in (False, True):
        alike = [source for source in sources if ("FP_CONTRACT OFF" in source) == exact]
        count = ceil_div(len(alike), _MAX_KERNELS)
        found += (alike[first::count] for first in range(count))
    return found


def entry_name(position: int) -> str:
    return f"run_{position}"


def joined(sources: Sequence[str]) -> str:
    """Macros give each source's functions and types names of their own, and end with it."""
    lines = []
    for position, source in enumerate(sources):
        declared = dict.fromkeys(function or kind for function, kind in _DECLARED.findall(source))
        lines.append(f"#define ENTRY {entry_name(position)}")
        lines += (f"#define {name} {name}_of_{position}" for name in declared)
        lines.append(source)
        lines += (f"#undef {name}" for name in ("ENTRY", *declared, *_DEFINED.findall(source)))
    return "\n".join([*lines, ""])
