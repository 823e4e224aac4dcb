"""Static memory planning: lifetimes in, offsets out. It knows nothing of tensors."""

from moorage.planning._buffers import Buffer, Strategy
from moorage.planning._plan import STRATEGIES, Plan, plan

__all__ = ["STRATEGIES", "Buffer", "Plan", "Strategy", "plan"]
