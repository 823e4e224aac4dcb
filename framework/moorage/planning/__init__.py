"""Static memory planning: lifetimes in, offsets out. It knows nothing of tensors."""

from moorage.planning._buffers import Buffer, Strategy
from moorage.planning._errors import InfeasibleError, TimeLimitError
from moorage.planning._plan import STRATEGIES, Peak, Plan, peak, plan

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
]
