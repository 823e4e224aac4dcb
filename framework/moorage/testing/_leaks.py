"""The descriptors and threads that a process holds, each by its identity.

Counts would not do: what other code gives back meanwhile would hide a leak.
"""

import os
import threading
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path


def open_descriptors() -> set[Hashable]:
    """A number is soon reused, so each comes with the file that it stands for."""
    found: set[Hashable] = set()
    for entry in list(Path("/dev/fd").iterdir()):
        with suppress(OSError):  # it was closed meanwhile, as the listing's own always is
            facts = os.fstat(int(entry.name))
            found.add((entry.name, facts.st_dev, facts.st_ino))
    return found


def live_threads() -> set[Hashable]:
    tasks = Path("/proc/self/task")  # has the threads of native code too
    if tasks.is_dir():
        return {task.name for task in tasks.iterdir()}
    return set(threading.enumerate())
