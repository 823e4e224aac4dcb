import ctypes
import gc
import os
import time

import pytest

from tests.cl.memory.rig import Rig

TRAITS = ("arm", "old", "protected", "khronos", "shadow", "integrated", "discrete")


class Layer:
    """The controls of layer.c."""

    def __init__(self):
        self._library = ctypes.CDLL(os.environ["MOORAGE_TEST_LAYER"])

    def imitate(self, traits):
        """Devices that are opened from now on have these traits, such as "arm old"."""
        self._library.imitate(sum(1 << TRAITS.index(trait) for trait in traits.split()))

    def take_violation(self):
        violation = ctypes.c_char_p.in_dll(self._library, "violation")
        rule, violation.value = violation.value, None
        return rule and rule.decode()

    @property
    def acquires(self):
        return ctypes.c_int.in_dll(self._library, "acquires").value

    @property
    def live_imports(self):
        return ctypes.c_int.in_dll(self._library, "live_imports").value

    def settle(self):
        """The driver's own threads may let go of a buffer a moment after its last command."""
        deadline = time.monotonic() + 5
        while self.live_imports and time.monotonic() < deadline:
            gc.collect()
            time.sleep(0.001)


@pytest.fixture
def layer():
    layer = Layer()
    yield layer
    layer.settle()
    assert layer.take_violation() is None
    assert layer.live_imports == 0


@pytest.fixture
def rig_like(layer):
    rigs = []

    def make(traits):
        layer.imitate(traits)
        rigs.append(Rig())
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.close()
