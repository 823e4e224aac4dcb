"""The command line of a benchmark that is a list of named cases, each of which gives a dict."""

import argparse
import json
import sys

import moorage
from benchmarks.streams import THREADS


def parser(description, cases):
    flags = argparse.ArgumentParser(description=description.splitlines()[0])
    flags.add_argument("cases", nargs="*", help=f"all or the start of: {' '.join(cases)}")
    flags.add_argument("--count", type=int, help="the shapes in each case, 2 or more")
    flags.add_argument("--backend", default="cpu")
    flags.add_argument("--json", action="store_true")
    return flags


def run(flags, cases):
    """Call each chosen case with a runtime and the arguments. The status is 1 if one missed."""
    given = flags.parse_args()
    for start in given.cases:
        if not any(name.startswith(start) for name in cases):
            flags.error(f"no case starts with {start!r}; there are {', '.join(cases)}")
    if given.count is not None and given.count < 2:
        flags.error("--count is 2 or more")
    results = []
    with moorage.Runtime(options={"cpu": {"threads": THREADS}}) as runtime:
        for name, case in cases.items():
            if name.startswith(tuple(given.cases) or ""):
                results.append(case(runtime, given))
                print(text(name, results[-1]), file=sys.stderr if given.json else None, flush=True)
    if given.json:
        print(json.dumps(results, indent=2))
    return int(any(result["missed"] for result in results))


def text(name, result):
    def listed(figures):
        return ", ".join(
            f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}"
            for key, value in figures.items()
            if key not in ("kind", "model", "missed") and not isinstance(value, dict | None)
        )

    lines = [f"{name}: {listed(result)}" + "  MISSED" * result["missed"]]
    lines += (f"  {key:<13}{listed(part)}" for key, part in result.items() if type(part) is dict)
    return "\n".join(lines)
