"""The conformance kit: does a backend, or an allocator, keep its contract?"""

from moorage.testing._allocator import check_allocator
from moorage.testing._suite import CHECKS, BackendSuite, check_backend
from moorage.testing._verdict import ConformanceError, Result, Verdict

__all__ = [
    "CHECKS",
    "BackendSuite",
    "ConformanceError",
    "Result",
    "Verdict",
    "check_allocator",
    "check_backend",
]
