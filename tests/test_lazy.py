"""Importing on first use leaves the collector as it found it."""

import gc

import pytest

from moorage._lazy import import_on_use


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_as_it_was_even_by_a_failure(enabled):
    package = {"__name__": "package"}
    import_on_use(package, {"pi": "math", "lost": "no_such_module"})
    try:
        (gc.enable if enabled else gc.disable)()
        assert package["__getattr__"]("pi") == package["pi"] == pytest.approx(3.14159)
        with pytest.raises(ImportError):
            package["__getattr__"]("lost")
        assert gc.isenabled() is enabled
    finally:
        gc.enable()
    assert "lost" in package["__dir__"]()
