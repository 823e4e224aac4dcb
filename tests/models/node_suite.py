"""ONNX's own node tests, through an `onnx.backend` adaptor.

`python -m tests.models.node_suite cpu cl cpu,reference` prints the counts for each list of
backends, and every case that is neither right nor refused.
"""

import sys
import warnings
from collections import Counter
from functools import cache

import numpy as np
import onnx
from onnx.backend import base

import moorage
from moorage.errors import FallbackWarning, UnsupportedError


class Backend(base.Backend):
    """Takes `runtime=` and `backends=` besides the model."""

    @classmethod
    def supports_device(cls, device):
        return device == "CPU"

    @classmethod
    def prepare(cls, model, device="CPU", *, runtime, backends):
        with warnings.catch_warnings(action="ignore", category=FallbackWarning):
            return Loaded(model, runtime.load(model, backends=backends))


class Loaded(base.BackendRep):
    def __init__(self, model, network):
        self.graph, self.network = model.graph, network

    def run(self, inputs):
        names = (value.name for value in self.graph.input)
        results = self.network.run(dict(zip(names, inputs, strict=True)))
        return [results[value.name] for value in self.graph.output]


@cache
def cases():
    """The cases on plain tensors: no sequences, optionals or strings, in or out."""
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        return tuple(case for case in load_model_tests(kind="node") if _is_plain(case.model.graph))


def _is_plain(graph):
    kinds = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    return kinds.isdisjoint({onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING})


def outcome(case, runtime, backends):
    """ "passed", "refused", or what went wrong."""
    try:
        loaded = Backend.prepare(case.model, runtime=runtime, backends=backends)
        try:
            for inputs, expected in case.data_sets:
                _compare(loaded.run(map(_array, inputs)), map(_array, expected), case)
        finally:
            loaded.network.unload()
    except UnsupportedError:
        return "refused"
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
    return "passed"


def _array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def _compare(results, expected, case):
    for actual, wanted in zip(results, expected, strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape), "dtype or shape"
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, wanted)
            continue
        # onnx's own runner allows bfloat16 two units in the last place.
        rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
        wide = np.complex128 if wanted.dtype.kind == "c" else np.float64
        np.testing.assert_allclose(actual.astype(wide), wanted.astype(wide), rtol, case.atol)


def tally(chosen, runtime, backends):
    """How many cases passed and were refused, and what went wrong with each of the rest."""
    outcomes = {case.name: outcome(case, runtime, backends) for case in chosen}
    faults = {name: text for name, text in outcomes.items() if text not in ("passed", "refused")}
    return Counter(outcomes.values()), faults


if __name__ == "__main__":
    for listed in sys.argv[1:]:
        with moorage.Runtime() as runtime:
            counts, faults = tally(cases(), runtime, listed.split(","))
        print(
            f"{listed}: of {len(cases())}, {counts['passed']} passed, "
            f"{counts['refused']} refused, {len(faults)} wrong or failed"
        )
        for name, text in faults.items():
            print(f"  {name}: {text}")
