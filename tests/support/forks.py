"""Running part of a test in a forked child."""

import multiprocessing
import warnings


def in_child(function, timeout=60):
    """Call `function` after a fork. The test fails if it raises, crashes or hangs there."""
    child = multiprocessing.get_context("fork").Process(target=function)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # a fork with threads is the point
        child.start()
    child.join(timeout)
    status = child.exitcode
    child.kill()
    assert status == 0, "the child hung" if status is None else f"the child exited with {status}"
