"""Static memory planning: lifetimes in, offsets out. It knows nothing of tensors."""

import importlib
from typing import TYPE_CHECKING

from moorage.planning._buffers import Buffer, Strategy
from moorage.planning._errors import InfeasibleError, TimeLimitError
from moorage.planning._plan import STRATEGIES, Peak, Plan, peak, plan

if TYPE_CHECKING:
    from moorage.planning._csv import read_csv, write_csv
    from moorage.planning._svg import write_svg

__all__ = [
    "STRATEGIES",
    "Buffer",
    "InfeasibleError",
    "Peak",
    "Plan",
    "Strategy",
    "TimeLimitError",
    "peak",
    "plan",
    "read_csv",
    "write_csv",
    "write_svg",
]

_LAZY = {"read_csv": "_csv", "write_csv": "_csv", "write_svg": "_svg"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Every runtime imports this package, and few need its files."""
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})
