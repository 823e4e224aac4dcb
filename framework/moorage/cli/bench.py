"""`moorage bench`: latency, throughput and memory."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moorage._progress import progress
from moorage.cli import flags
from moorage.cli.console import print_json, say, table

if TYPE_CHECKING:
    from moorage import Network
    from moorage.graph.values import Array

_WARM_RUNS = 3


def bench(
    model: flags.Model,
    backend: flags.Backends = None,
    inputs: flags.Inputs = None,
    shape: flags.Shapes = None,
    allocator: flags.Allocators = None,
    option: flags.Options = None,
    seconds: Annotated[float, typer.Option(min=0, max=86400, help="How long to measure.")] = 2.0,
    concurrency: Annotated[int, typer.Option(min=1, help="Runs in flight at once.")] = 1,
    profile: Annotated[
        Path | None,
        typer.Option(metavar="TRACE.json", help="Time each step, and save a Chrome trace."),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Measure a model's latency, throughput and memory. An open batch size counts as 1."""
    from moorage.cli import allocators, files
    from moorage.cli.images import Preparation

    with flags.open_runtime(option) as runtime:
        backends = allocators.choose(runtime, allocator, flags.backend_list(backend))
        start = time.perf_counter()
        network = runtime.load(
            model, backends=backends, shapes=flags.shapes(shape), concurrency=concurrency
        )
        loaded = time.perf_counter() - start
        feeds = files.read_inputs(inputs, network.inputs, Preparation())
        feeds |= files.random_inputs({k: v for k, v in network.inputs.items() if k not in feeds})
        result = {"load_seconds": loaded} | _measure(network, feeds, seconds, concurrency)
        result |= {"peak_resident_bytes": _peak_resident(), "report": network.report().to_dict()}
        steps = None if profile is None else network.profile(feeds)
    if steps is not None and profile is not None:
        steps.write_trace(profile)
    if as_json:
        print_json(result | {"profile": steps and steps.to_dict()})
        return
    _show(result)
    if steps is not None:
        say(f"\n{steps}")


def _measure(
    network: Network, feeds: Mapping[str, Array], seconds: float, concurrency: int
) -> dict[str, Any]:
    def once(_: object = None) -> float:
        start = time.perf_counter()
        network.run(feeds)
        return time.perf_counter() - start

    def until(deadline: float) -> list[float]:
        times = [once()]
        while (left := deadline - time.perf_counter()) > 0 and not stopped:
            progress("Measuring", seconds - left, seconds)
            times.append(once())
        return times

    first, stopped = once(), False
    with ThreadPoolExecutor(concurrency) as pool:
        try:
            list(pool.map(once, range(_WARM_RUNS * concurrency)))
            start = time.perf_counter()
            shares = pool.map(until, [start + seconds] * concurrency)
            times = sorted(each for share in shares for each in share)
            elapsed = time.perf_counter() - start
        finally:
            stopped = True
    latency = {
        "min": times[0],
        "median": statistics.median(times),
        "p99": times[len(times) * 99 // 100],
    }
    return {
        "first_run_seconds": first,
        "runs": len(times),
        "latency_ms": {name: value * 1e3 for name, value in latency.items()},
        "runs_per_second": len(times) / elapsed,
    }


def _peak_resident() -> int:
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _show(result: Mapping[str, Any]) -> None:
    from moorage.memory._sizes import format_size

    latency = ", ".join(f"{name} {value:.3f} ms" for name, value in result["latency_ms"].items())
    rows = [
        ("latency", latency),
        ("throughput", f"{result['runs_per_second']:.1f} runs a second, over {result['runs']}"),
        ("load", f"{result['load_seconds']:.3f} s, first run {result['first_run_seconds']:.3f} s"),
    ]
    for backend, memory in result["report"]["memory"].items():
        weights, working = (format_size(memory[f"{kind}_bytes"]) for kind in ("weight", "working"))
        rows.append((f"memory on {backend}", f"weights {weights}, working {working}"))
    rows.append(("peak resident", format_size(result["peak_resident_bytes"])))
    table((result["report"]["network"], ""), rows)
