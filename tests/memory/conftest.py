import numpy as np
import pytest

from moorage.memory import HostFactory, TensorHandle
from moorage.memory._supply import Opener


@pytest.fixture
def handle_on():
    """Makes a handle of bytes on a block, as an import into a host backend does."""
    opener = Opener("host", [HostFactory()])

    def make(block):
        lease = opener.adopt(block, shadow=False)
        return TensorHandle("host", lease, (block.size,), np.dtype(np.uint8), opener)

    return make
