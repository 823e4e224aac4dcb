"""Published libraries give onnxruntime's results on Moorage, where the real package is absent."""

import pytest

from benchmarks.libraries import __main__ as benchmark
from benchmarks.libraries.work import LIBRARIES


@pytest.mark.full
@pytest.mark.hub
@pytest.mark.parametrize("name", LIBRARIES)
def test_a_library_gives_the_same_results_with_no_fallback(name, capfd):
    benchmark.prepare()
    found, _ = benchmark.measure(name, count=3)
    assert found["same"], found
    assert "FallbackWarning" not in capfd.readouterr().err
