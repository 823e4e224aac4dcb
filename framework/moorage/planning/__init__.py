"""Static memory planning: lifetimes in, offsets out. It knows nothing of tensors."""

from moorage.planning._buffers import Buffer, Strategy
from moorage.planning._csv import read_csv, write_csv
from moorage.planning._errors import InfeasibleError, TimeLimitError
from moorage.planning._plan import STRATEGIES, Peak, Plan, peak, plan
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
