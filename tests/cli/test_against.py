"""`moorage bench --against`."""

import sys

import pytest

from moorage import ort
from tests.support import DIGITS

BENCH = "bench", DIGITS, "-b", "cpu", "--seconds", "0.01", "--against"


@pytest.mark.parametrize("flags", [(), ("--dim", "batch=1:4")])
def test_both_sides_run_the_same_inputs(cli, flags):
    peer = cli(*BENCH, "onnxruntime", *flags, "--json").json["against"]
    assert peer["name"].startswith("onnxruntime 1.")
    assert peer["ratio"] == pytest.approx(peer["own_mean_ms"] / peer["mean_ms"])
    assert peer["difference"] < 1e-5


def test_the_table_has_the_ratio(cli):
    assert "× the time" in cli(*BENCH, "onnxruntime").out


@pytest.mark.filterwarnings("ignore:onnxruntime was imported before")
def test_a_peer_that_is_not_there_is_named(cli, monkeypatch):
    assert "Did you mean 'onnxruntime'" in cli(*BENCH, "onnxruntim").err
    ort.install()
    try:
        assert "stands in" in cli(*BENCH, "onnxruntime").err
    finally:
        ort.uninstall()
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "not installed" in cli(*BENCH, "onnxruntime").err
