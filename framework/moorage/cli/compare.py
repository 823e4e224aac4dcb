"""Where two backends part ways."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from moorage import Runtime
from moorage.cli.files import as_arrays
from moorage.compilation.signature import Signature
from moorage.errors import FallbackWarning
from moorage.formats.load import load
from moorage.graph.values import Array
from moorage.runtime.request import LoadRequest

TOLERANCE = 1e-4
"""Of a tensor's largest value, for float32 and wider. Narrower floats get ten of their steps."""


def difference(ours: Array, theirs: Array) -> float:
    """The largest error, as a share of the largest value. NaNs and infinities must match."""
    if ours.shape != theirs.shape:
        return float("inf")
    if theirs.dtype.kind == "U":
        return float(not np.array_equal(ours, theirs))
    first, second = ours.astype(np.float64), theirs.astype(np.float64)
    differing = (first != second) & ~(np.isnan(first) & np.isnan(second))
    if not differing.any():
        return 0.0
    largest = np.abs(second[np.isfinite(second)]).max(initial=0)
    error = np.abs(first[differing] - second[differing]).max()
    return float(error / largest) if largest and np.isfinite(error) else float("inf")


def agree(ours: Array, theirs: Array) -> bool:
    if theirs.dtype.kind in "biuU":
        return np.array_equal(ours, theirs)
    return difference(ours, theirs) < (TOLERANCE if theirs.dtype.itemsize >= 4 else 1e-2)


def compare(
    runtime: Runtime,
    model: Path,
    feeds: Mapping[str, Array],
    outputs: Mapping[str, Array],
    sides: tuple[Sequence[str], Sequence[str]],
) -> dict[str, Any]:
    """Run on the second side's backends. If the outputs differ, find the first node that does."""
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        with runtime.load(model, backends=sides[1]) as network:
            theirs = as_arrays(network.run(feeds))
        same = all(agree(outputs[name], theirs[name]) for name in outputs)
        return {
            "backend": ",".join(sides[1]),
            "agree": same,
            "errors": {name: difference(outputs[name], theirs[name]) for name in outputs},
            "first_difference": None if same else _first_node(runtime, model, feeds, sides),
        }


def _first_node(
    runtime: Runtime, model: Path, feeds: Mapping[str, Array], sides: Sequence[Sequence[str]]
) -> dict[str, Any] | None:
    """Make every tensor an output. That also undoes fusion, so None points to a fused step."""
    results = []
    for backends in sides:
        graph = load(model, extensions=runtime._extensions(None))
        every = tuple(t for node in graph.nodes for t in node.writes if t.dtype is not None)
        opened = replace(graph, outputs=every)
        request = LoadRequest(name=model.name, signature=Signature.of(opened), backends=backends)
        with runtime._networks.load(opened, request) as network:
            results.append(network.run(feeds))
    ours, theirs = results
    for node in graph.nodes:
        for name in (tensor.name for tensor in node.writes if tensor.name in ours):
            if not agree(ours[name], theirs[name]):
                error = difference(ours[name], theirs[name])
                return {"node": node.name, "op": node.op, "tensor": name, "error": error}
    return None
