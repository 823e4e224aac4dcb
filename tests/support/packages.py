"""Installed packages for tests, as the files that pip would leave, and each way to break one."""

import textwrap

HEAD = """\
import numpy as np
import moorage
from moorage.plugins import NumPyBackend

def backend(id):
    return type("Tiny", (NumPyBackend,), {"id": id, "operators": {"Add": np.add}})()
"""


def listing(expression):
    return f"@moorage.hookimpl\ndef moorage_backends():\n    return {expression}\n"


def install(site, name, body=None, *, entry=None, entry_points=None):
    """Package `pkg-NAME`, whose plugin is `entry` (by default `name`), with backend `name`."""
    module = f"plugin_{name}"
    body = listing(f"[backend({name!r})]") if body is None else textwrap.dedent(body)
    record = site / f"pkg_{name}-1.0.dist-info"
    record.mkdir(parents=True, exist_ok=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: pkg-{name}\nVersion: 1.0\n")
    declared = entry_points or f"[moorage.backends]\n{entry or name} = {module}\n"
    (record / "entry_points.txt").write_text(declared)
    (site / f"{module}.py").write_text(f"{HEAD}\n{body}")
    return record


BROKEN = {
    "unimportable": ("import a_driver_that_is_missing", "No module named 'a_driver_that_is"),
    "unparsable": ("def (", "SyntaxError"),
    "exits": ("raise SystemExit(3)", "tried to exit"),
    "exits_late": (listing("__import__('sys').exit('no licence')"), "no licence"),
    "raises": (listing("1 / 0"), "ZeroDivisionError (division by zero) in moorage_backends"),
    "misspelt": (
        listing("[backend('misspelt')]") + "@moorage.hookimpl\ndef moorage_capabilites(): ...",
        "Did you mean 'moorage_capabilities'?",
    ),
    "unmarked": ("def moorage_backends(): return []", "without @moorage.hookimpl"),
    "hookless": ("", "has no hooks"),
    "signature": ("@moorage.hookimpl\ndef moorage_backends(device): ...", "wrong signature"),
    "mistyped": (listing("'mistyped'"), "must be a list of Backend instances"),
    "nameless": (listing("[backend('two words')]"), "whose id is 'two words'"),
    "futuristic": ("MOORAGE_API_VERSION = 99\n" + listing("[]"), "needs plugin API version 99"),
    "squatter": (listing("[backend('spare'), backend('cpu')]"), "backend id 'cpu', which is taken"),
    "twins": (listing("[backend('twin'), backend('twin')]"), "backend id 'twin', which is taken"),
    "planner": (
        "@moorage.hookimpl\ndef moorage_planners(): return {'auto': print}",
        "planner 'auto', which is taken",
    ),
}
"""The source of each, and what its reason must say."""


def install_broken(site):
    """One package for each breakage. Returns (distribution, part of the reason) by plugin name."""
    for name, (body, _) in BROKEN.items():
        install(site, name, body)
    install(site, "impostor", entry="cpu")
    install(site, "unrelated", entry_points="[console_scripts]\nno equals sign here\n")
    return {name: (f"pkg-{name}".replace("_", "-"), why) for name, (_, why) in BROKEN.items()} | {
        "cpu (pkg-impostor)": ("pkg-impostor", "The name 'cpu' is taken by moorage"),
        "pkg-unrelated": ("pkg-unrelated", "entry_points.txt of pkg-unrelated is malformed"),
    }
