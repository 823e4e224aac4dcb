"""How long work tells the user that it is moving, and what a run was kept waiting for."""

import logging
import sys
import threading
import warnings

from moorage._interrupts import allow_interrupt

logger = logging.getLogger("moorage.progress")


class _Thread(threading.local):
    """How many kernels the present thread has compiled."""

    compiled = 0


_thread = _Thread()


def progress(task: str, done: float, total: float) -> None:
    """Log how far `task` has come. The command line draws these records as bars.

    A Ctrl-C that was held back is raised here.
    """
    logger.info("%s: %g of %g", task, done, total)
    allow_interrupt()


def warn(message: str, category: type[Warning]) -> None:
    """A warning that blames the first frame outside the framework."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("moorage."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def count_compiled(kernels: int) -> None:
    """Tell the report of the run on this thread that so many kernels had to be compiled."""
    _thread.compiled += kernels


def kernels_compiled() -> int:
    """How many this thread has been told of."""
    return _thread.compiled
