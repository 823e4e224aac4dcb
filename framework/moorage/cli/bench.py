"""`moorage bench`: latency, throughput and memory."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from moorage.cli import flags
from moorage.cli.console import print_json, say, table
from moorage.cli.sizes import Sizes


def bench(
    model: flags.Model,
    backend: flags.Backends = None,
    inputs: flags.Inputs = None,
    shape: flags.Shapes = None,
    dim: flags.Dims = None,
    allocator: flags.Allocators = None,
    option: flags.Options = None,
    seconds: Annotated[float, typer.Option(min=0, max=86400, help="How long to measure.")] = 2.0,
    concurrency: Annotated[int, typer.Option(min=1, help="Runs in flight at once.")] = 1,
    profile: Annotated[
        Path | None,
        typer.Option(metavar="TRACE.json", help="Time each step, and save a Chrome trace."),
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="onnxruntime", help="Compare with it, on the same inputs."),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Measure a model's latency, throughput and memory. An open batch size counts as 1.

    With ranges, it times a stream of random shapes.
    """
    from moorage.cli import allocators, files, timing
    from moorage.cli.against import Comparison, check_peer
    from moorage.cli.images import Preparation

    sizes = Sizes.parse(shape, dim)
    if against is not None:
        check_peer(against)
    with flags.open_runtime(option) as runtime:
        backends = allocators.choose(runtime, allocator, flags.backend_list(backend))
        start = time.perf_counter()
        network = runtime.load(
            model, backends=backends, shapes=sizes.shapes, dims=sizes.dims, concurrency=concurrency
        )
        loaded = time.perf_counter() - start
        given = files.read_inputs(inputs, network.inputs, Preparation())
        work = (timing.RandomShapes if sizes.vary else timing.SameInputs)(network, sizes, given)
        result = {"load_seconds": loaded} | work.measure(seconds, concurrency)
        result |= {"peak_resident_bytes": _peak_resident(), "report": network.report().to_dict()}
        if against is not None:  # only now, or its memory would count as the network's
            extras = (runtime.backends[name].capabilities.extras for name in network.backends)
            threads = max(each.get("threads", 0) for each in extras)
            comparison = Comparison(model, network, threads)
            result["against"] = comparison.measure(work.feeds, work.draw, seconds)
        steps = None if profile is None else network.profile(work.feeds)
    if steps is not None and profile is not None:
        steps.write_trace(profile)
    if as_json:
        print_json(result | {"profile": steps and steps.to_dict()})
        return
    _show(result)
    if steps is not None:
        say(f"\n{steps}")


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
    if stream := result["stream"]:
        rows.append(("shapes", f"{stream['shapes']} different, {stream['refused']} refused"))
        rows.append(("delayed", f"{stream['delayed_runs']} runs had to specialise or compile"))
    for backend, memory in result["report"]["memory"].items():
        weights, working = (format_size(memory[f"{kind}_bytes"]) for kind in ("weight", "working"))
        rows.append((f"memory on {backend}", f"weights {weights}, working {working}"))
    rows.append(("peak resident", format_size(result["peak_resident_bytes"])))
    if peer := result.get("against"):
        means = f"{peer['own_mean_ms']:.3f} ms against {peer['mean_ms']:.3f} ms"
        rows.append((f"over {peer['name']}", f"{peer['ratio']:.2f}× the time: {means}"))
        rows.append(("outputs differ by", f"{peer['difference']:.1e} of the largest"))
    table((result["report"]["network"], ""), rows)
