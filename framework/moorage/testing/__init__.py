"""The conformance kit: does a backend, an allocator or an operator keep its contract?"""

from moorage.testing._allocator import check_allocator
from moorage.testing._interpreter import run_epilogue, run_nest
from moorage.testing._plugin_operators import check_operators
from moorage.testing._suite import CHECKS, BackendSuite, check_backend
from moorage.testing._verdict import ConformanceError, Failure, Result, Verdict

__all__ = [
    "CHECKS",
    "BackendSuite",
    "ConformanceError",
    "Failure",
    "Result",
    "Verdict",
    "check_allocator",
    "check_backend",
    "check_operators",
    "run_epilogue",
    "run_nest",
]
