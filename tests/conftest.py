"""Settings for the whole suite."""

import os

from hypothesis import HealthCheck, settings

from tests.support import ROOT
from tests.support.fds import dma_bufs  # noqa: F401

# Compiled kernels stay in the checkout, out of the user's own cache.
os.environ.setdefault("MOORAGE_CACHE_DIR", str(ROOT / ".cache" / "kernels"))

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
