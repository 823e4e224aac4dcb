import ctypes
import gc
import os
import time

import pytest

import moorage
from moorage_cl._memory import trials
from tests.cl.memory.layered.profiles import TRAITS, profile_of
from tests.cl.memory.rig import Rig
from tests.support.fds import REAL


class Layer:
    """The controls of the layer."""

    def __init__(self):
        self._library = ctypes.CDLL(os.environ["MOORAGE_TEST_LAYER"])

    def imitate(self, device):
        """Devices that are opened from now on are like this one. See `profile_of`."""
        profile = profile_of(device)
        self._library.imitate(sum({1 << TRAITS.index(trait) for trait in profile.traits.split()}))
        for what, value in profile.facts().items():
            self._library.report(what, value, ctypes.c_size_t(len(value)))

    def take_violation(self):
        violation = ctypes.c_char_p.in_dll(self._library, "violation")
        rule, violation.value = violation.value, None
        return rule and rule.decode()

    def host_access(self, fd, mode, end):
        self._library.host_access(fd, mode != "r", end)

    def after_next_launch(self, call):
        """The device counts as busy while `call` runs. None calls nothing."""
        slot = ctypes.c_void_p.in_dll(self._library, "after_launch")

        def once():
            slot.value = None
            call()

        self._callback = ctypes.CFUNCTYPE(None)(once)
        slot.value = ctypes.cast(self._callback, ctypes.c_void_p).value if call else None

    def number(self, name):
        return ctypes.c_int.in_dll(self._library, name)

    @property
    def acquires(self):
        return self.number("acquires").value

    @property
    def live_imports(self):
        return self.number("live_imports").value

    def settle(self):
        """The driver's own threads may let go of a buffer a moment after its last command."""
        deadline = time.monotonic() + 5
        while self.live_imports and time.monotonic() < deadline:
            gc.collect()
            time.sleep(0.001)


@pytest.fixture
def layer(dma_bufs, monkeypatch):
    layer = Layer()
    dma_bufs.watcher = layer.host_access
    if not REAL:
        monkeypatch.setattr(trials, "dma_buf_block", lambda: dma_bufs.block(1024))
    yield layer
    layer.after_next_launch(None)
    layer.settle()
    assert layer.take_violation() is None
    assert layer.live_imports == 0


@pytest.fixture
def rig_like(layer, dma_bufs):
    rigs = []

    def make(device):
        layer.imitate(device)
        rigs.append(Rig())
        dma_bufs.syncs.clear()  # of trial imports
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.close()


@pytest.fixture
def runtime_like(layer, dma_bufs):
    runtimes = []

    def make(device):
        layer.imitate(device)
        runtimes.append(moorage.Runtime(plugins=["cl", "cpu"]))
        runtimes[-1].backends.get("cl")
        dma_bufs.syncs.clear()
        return runtimes[-1]

    yield make
    for runtime in runtimes:
        runtime.close()
