"""How long work tells the user that it is moving."""

import logging

logger = logging.getLogger("moorage.progress")


def progress(task: str, done: float, total: float) -> None:
    """Log how far `task` has come. The command line draws these records as bars."""
    logger.info("%s: %g of %g", task, done, total)
