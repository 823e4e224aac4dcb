"""The two ways in which buffers can fail to fit a capacity."""

from moorage.errors import PlanError


class InfeasibleError(PlanError):
    """It is proven that no plan fits the capacity."""


class TimeLimitError(PlanError, TimeoutError):
    """No plan that fits was found in the time limit. One may still exist."""
