"""DLPack in both directions, with producers and consumers of every age."""

import ctypes
import gc
import weakref

import numpy as np
import pytest

import moorage
from moorage.errors import InputError
from tests.support import DIGITS

READ_ONLY, IS_COPIED = 1, 2
IMAGE = np.linspace(0, 1, 64, dtype=np.float32).reshape(1, 1, 8, 8)


class Versioned:
    def __init__(self, array, **forced):
        self.array, self.forced = array, forced

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options | self.forced)

    def __dlpack_device__(self):
        return (1, 0)


class Unversioned(Versioned):
    """From before DLPack 1.0: it knows no `max_version`."""

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class IgnoresTheVersion(Versioned):
    def __dlpack__(self, **options):
        return self.array.__dlpack__()


@pytest.fixture(params=["installed NumPy", "NumPy before 2.2.5"])
def any_numpy(request, monkeypatch):
    def always_read_only(producer, real=np.from_dlpack):
        array = real(producer)
        array.flags.writeable = False
        return array

    if request.param != "installed NumPy":
        monkeypatch.setattr(np, "from_dlpack", always_read_only)


@pytest.fixture(scope="module")
def runtime():
    with moorage.Runtime(plugins=["cpu", "cl"]) as runtime:
        yield runtime


@pytest.fixture
def network(runtime, backend):
    return runtime.load(DIGITS, backends=[backend])


@pytest.mark.parametrize("step", [1, 2, -1])
@pytest.mark.parametrize("producer", [Versioned, Unversioned, IgnoresTheVersion])
def test_any_producer_can_be_an_output(network, any_numpy, producer, step):
    logits = np.zeros((1, 10 * abs(step)), np.float32)[:, ::step]
    network.bind({"input": producer(IMAGE.copy())}, {"logits": producer(logits)}).run()
    assert logits.any()
    np.testing.assert_allclose(logits, network.run({"input": IMAGE})["logits"], atol=1e-5)


@pytest.mark.full
def test_a_torch_tensor_can_be_an_output(network, any_numpy):
    logits = pytest.importorskip("torch").zeros(1, 10)
    network.bind({"input": IMAGE}, {"logits": logits}).run()
    np.testing.assert_allclose(logits.numpy(), network.run({"input": IMAGE})["logits"], atol=1e-5)


@pytest.mark.parametrize("flag", ["read-only", "copied"])
def test_flagged_memory_is_an_input_but_no_output(network, any_numpy, flag):
    def flagged(array):
        array.flags.writeable = flag != "read-only"
        return Versioned(array, copy=flag == "copied")

    expected = network.run({"input": IMAGE})["logits"]
    assert np.array_equal(network.run({"input": flagged(IMAGE.copy())})["logits"], expected)
    with pytest.raises(InputError, match="read-only"):
        network.bind({"input": IMAGE}, {"logits": flagged(np.zeros((1, 10), np.float32))})


def test_a_handle_keeps_its_producer_alive_and_no_longer(runtime, any_numpy):
    array = np.arange(4, dtype=np.float32)
    alive = weakref.ref(array)
    handle = runtime.import_tensor("cpu", Unversioned(array))
    del array
    gc.collect()
    assert alive() is not None
    assert np.asarray(handle).tolist() == [0, 1, 2, 3]
    handle.release()
    del handle
    gc.collect()
    assert alive() is None


def exported_flags(handle, **options):
    """Read at the offset that dlpack.h gives: a version and two pointers come first."""
    capsule = handle.__dlpack__(max_version=(1, 0), **options)
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    return ctypes.c_uint64.from_address(address + 24).value


def test_an_export_says_whether_it_is_a_copy(runtime):
    memory = np.arange(8, dtype=np.float32)
    dense = runtime.import_tensor("cpu", memory)
    strided = runtime.import_tensor("cpu", memory[::2], copy=None)
    frozen = runtime.import_tensor("cpu", np.frombuffer(memory.tobytes(), np.float32))
    assert exported_flags(dense) == exported_flags(dense, copy=False) == 0
    assert exported_flags(frozen) == READ_ONLY
    assert exported_flags(dense, copy=True) == exported_flags(frozen, copy=True) == IS_COPIED
    assert exported_flags(strided) == exported_flags(strided, copy=True) == IS_COPIED
    assert np.from_dlpack(strided).tolist() == [0, 2, 4, 6]


def test_a_forbidden_copy_is_a_buffer_error(runtime):
    strided = runtime.import_tensor("cpu", np.zeros(8, np.float32)[::2], copy=None)
    with pytest.raises(BufferError, match="by a copy") as caught:
        strided.__dlpack__(copy=False)
    assert isinstance(caught.value, InputError)
