"""`moorage plugins` and `moorage backends`: what is installed, what works here, and why not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moorage.cli import flags
from moorage.cli.console import print_json, say, table

if TYPE_CHECKING:
    from moorage.compilation.compiled import PlacedNode
    from moorage.runtime.open_backend import BackendInfo


def plugins(as_json: flags.Json = False) -> None:
    """List the installed plugins, and why any of them did not load."""
    with flags.open_runtime(None) as runtime:
        found = list(runtime.plugins.values())
    if as_json:
        print_json([asdict(plugin) for plugin in found])
        return
    rows = (
        (
            p.name,
            p.state,
            p.distribution or "",
            p.version or "",
            ", ".join(p.backends),
            ", ".join(p.formats),
            len(p.operators) or "",
        )
        for p in found
    )
    heads = ("plugin", "state", "package", "version", "backends", "formats", "operators")
    table(heads, rows, right=("operators",))
    for plugin in found:
        if plugin.reason:
            say(f"\n{plugin.name}: {plugin.reason}")


def backends(
    model: Annotated[
        Path | None, typer.Option(help="Say which of its nodes each backend would take.")
    ] = None,
    option: flags.Options = None,
    as_json: flags.Json = False,
) -> None:
    """Show what each backend can do on this machine."""
    with flags.open_runtime(option) as runtime:
        found = runtime.describe_backends()
        nodes = None if model is None else runtime.survey(model)
        absent = [plugin for plugin in runtime.plugins.values() if plugin.state != "loaded"]
    if as_json:
        print_json([info.to_dict() | _share(info, nodes) for info in found])
        return
    available = [info for info in found if info.available]
    if nodes is not None:
        _show_nodes(available, nodes)
    elif available:
        _show_capabilities(available)
    for info in found:
        if not info.available:
            say(f"\n{info.id} is unavailable: {info.reason}")
    for plugin in absent:
        say(f"\nPlugin {plugin.name} is {plugin.state}: {plugin.reason}")
    if not found and not absent:
        say("No plugin offers a backend. Install one, or reinstall Moorage to get its own back.")


def _share(info: BackendInfo, nodes: Sequence[PlacedNode] | None) -> dict[str, Any]:
    if nodes is None or not info.available:
        return {}
    verdicts = (
        {
            "node": n.node,
            "op": n.op,
            "chosen": n.backend == info.id,
            "reason": n.reasons.get(info.id),
        }
        for n in nodes
    )
    return {"nodes": list(verdicts)}


def _show_capabilities(available: Sequence[BackendInfo]) -> None:
    described = [info.capabilities.to_dict() for info in available]
    names = [name for name in described[0] if name != "extras"]
    rows = [[name, *(_cell(each[name]) for each in described)] for name in names]
    table(["", *(info.id for info in available)], rows)
    for info in available:
        extras = info.capabilities.extras
        nested = {name: value for name, value in extras.items() if isinstance(value, Mapping)}
        facts = [(name, _cell(value)) for name, value in extras.items() if name not in nested]
        options = [(f"-O {info.id}.{k}", v.help) for k, v in info.backend.options.items()]
        if facts or options:
            say()
            table((info.id, ""), facts + options)
        for name, entries in nested.items():
            say()
            table((f"{info.id}: {name}", ""), _lines(entries))


def _lines(entries: Mapping[object, object]) -> Iterator[tuple[str, str]]:
    """A row for each entry, or for each item of one that is a list."""
    for name, value in entries.items():
        for row, item in enumerate(value if isinstance(value, list) else [value]):
            yield "" if row else str(name), _cell(item)


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _show_nodes(available: Sequence[BackendInfo], nodes: Sequence[PlacedNode]) -> None:
    rows = (
        (
            info.id,
            f"{sum(info.id not in node.reasons for node in nodes)} of {len(nodes)}",
            sum(node.backend == info.id for node in nodes),
        )
        for info in available
    )
    table(("backend", "can run", "would take"), rows, right=("can run", "would take"))
    refusals = Counter((name, n.op, why) for n in nodes for name, why in n.reasons.items())
    if refusals:
        say()
        reasons = ((name, op, count, why) for (name, op, why), count in sorted(refusals.items()))
        table(("backend", "operator", "nodes", "why not"), reasons, right=("nodes",))
