"""A compiled network is plain data, and that alone is enough to run."""

import dataclasses

import pytest

from moorage.compilation.compiler import Compilation
from tests.compilation.networks import detector, encoder
from tests.compilation.plain_data import round_trip
from tests.support.networks import Case


@pytest.mark.parametrize(
    ("model", "dims", "shapes"),
    [
        (encoder, {"batch": 2, "length": 5}, [{"batch": 2, "length": 5}]),
        (encoder, {"batch": 1, "length": (2, 40)}, [{"length": 2}, {"length": 33}]),
        (detector, {"height": (8, 64), "width": (8, 64)}, [{"height": 8, "width": 60}]),
    ],
)
def test_it_survives_a_round_trip_through_json(runtime, backend, monkeypatch, model, dims, shapes):
    reserved = Compilation.reserved

    def stored_and_read(compilation, memory):
        compiled = round_trip(reserved(compilation, memory))
        compilation.specialiser = None  # so that nothing else can run
        return compiled

    monkeypatch.setattr(Compilation, "reserved", stored_and_read)
    network = runtime.load(model(), backends=[backend], dims=dims)
    for sizes in shapes:
        Case(model(), **sizes).check(network)
    with pytest.raises(dataclasses.FrozenInstanceError):
        network._executor.compiled.variants = {}
