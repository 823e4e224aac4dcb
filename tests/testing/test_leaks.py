"""The kit finds a leak whatever else starts or ends in the process meanwhile."""

import os
import threading

import pytest

from moorage.testing import ConformanceError, check_allocator, check_backend
from tests.testing import faulty


def a_thread():
    done = threading.Event()
    (thread := threading.Thread(target=done.wait, daemon=True)).start()
    return lambda: (done.set(), thread.join())


def a_descriptor():
    fd = os.memfd_create("leak")
    return lambda: os.close(fd)


KINDS = {"threads": a_thread, "file descriptors": a_descriptor}


@pytest.fixture
def held():
    """What ends each thing that the test holds, the oldest first."""
    yield (endings := [])
    for end in endings:
        end()


def leak_check(on_open):
    backend = type("Opens", (faulty.Sound,), {"open": lambda self, options: on_open()})
    (result,) = check_backend("suspect", plugin=faulty.Plugin(backend), only=["leaks"]).results
    return result


@pytest.mark.parametrize("kind", KINDS)
def test_a_leak_is_found_though_as_many_others_end_meanwhile(held, kind):
    held += [KINDS[kind]() for _ in range(20)]

    def leak_one_and_end_another():
        held.pop(0)()
        held.append(KINDS[kind]())

    result = leak_check(leak_one_and_end_another)
    assert result.state == "failed"
    assert f"closing the backend left 6 {kind} behind" in result.detail


@pytest.mark.parametrize("kind", KINDS)
def test_a_pool_that_is_renewed_each_time_is_no_leak(held, kind):
    def renew():
        while held:
            held.pop()()
        held.extend(KINDS[kind]() for _ in range(8))

    result = leak_check(renew)
    assert result.state == "passed", result.detail


def test_an_allocators_leak_is_found_though_other_descriptors_close_meanwhile(held):
    held += [a_descriptor() for _ in range(100)]

    class Hidden(faulty.KeepsItsDescriptors):
        def make(self, size):
            if held:
                held.pop()()
            return super().make(size)

    with pytest.raises(ConformanceError, match="50 file descriptors stayed open"):
        check_allocator(Hidden())
    assert held
