"""The public surface is pinned in a list, which `python -m tests.test_public_api` rewrites."""

import dataclasses
import enum
import importlib
import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import typer

import moorage
from moorage.cli.app import app
from moorage.plugins import _hooks
from tests.support import DIGITS

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = (
    "moorage",
    "moorage.errors",
    "moorage.memory",
    "moorage.planning",
    "moorage.plugins",
    "moorage.plugins.compiler",
    "moorage.testing",
    "moorage.training",
    "moorage_cl",
    "moorage_cpu",
)
MADE_FOR_YOU = ("Binding", "Network", "Report", "TensorHandle")
COMMANDS = (
    ("plugins",),
    ("backends",),
    ("backends", "--model", DIGITS),
    ("run", DIGITS, "-b", "cpu", "--compare", "reference"),
    ("bench", DIGITS, "-b", "cpu", "--seconds", "0"),
    ("plan", DIGITS, "-b", "cpu", "--shape", "input=1x1x8x8"),
    ("check", "cpu", "--only", "handles"),
    ("demo",),
)
KEYED_BY_USERS = ("extras", "reasons", "offsets")


def parameters(function):
    signature = inspect.signature(function)
    plain = []
    for each in signature.parameters.values():
        simple = each.default is each.empty or isinstance(each.default, int | float | str | None)
        plain.append(each.replace(annotation=each.empty, default=each.default if simple else ...))
    return str(inspect.Signature(plain)).replace("Ellipsis", "...")


def members(name, cls):
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        if not field.name.startswith("_"):
            yield f"{name}.{field.name}"
    for base in (each for each in cls.__mro__ if each.__module__.startswith("moorage")):
        for member, value in vars(base).items():
            if not member.startswith("_"):
                function = getattr(value, "__func__", value)
                yield f"{name}.{member}" + (
                    parameters(function) if inspect.isfunction(function) else ""
                )


def describe(name, value):
    if inspect.isfunction(value):
        yield name + parameters(value)
    elif not inspect.isclass(value):
        yield name
    elif issubclass(value, BaseException):
        yield f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"
    else:
        hidden = value.__name__ in MADE_FOR_YOU or issubclass(value, enum.Enum)
        hidden = hidden or getattr(value, "_is_protocol", False)
        yield name if hidden else name + parameters(value)
        yield from members(name, value)


def names():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def results():
    """What methods return, where the class has no public name."""
    with moorage.Runtime(plugins=["cpu", "cl"]) as runtime:
        network = runtime.load(DIGITS, backends=["cpu"])
        profile = network.profile({"input": np.zeros((1, 1, 8, 8), np.float32)})
        returned = {
            "Runtime.plugins[]": runtime.plugins["cpu"],
            "Runtime.backends[]": runtime.backends["cpu"],
            "Runtime.tensor_requirements()": runtime.tensor_requirements("cpu", (1,), "uint8"),
            "Network.profile()": profile,
            "Network.profile().steps[]": profile.steps[0],
            "Report.placement[]": network.report().placement[0],
            "Report.memory[]": network.report().memory["cpu"],
            "Report.arenas[]": network.report().arenas[0],
            "Report.unplanned[]": an_unplanned_tensor(runtime),
            "Report.copies[]": a_copy(network),
        }
        for name, value in returned.items():
            yield from members(name, type(value))
        for info in runtime.describe_backends():
            for name, option in info.backend.options.items():
                yield f"option {info.id}.{name}: {option.type.__name__}, per_load={option.per_load}"


def an_unplanned_tensor(runtime):
    network = runtime.load(DIGITS, backends=["cpu"])
    network.run({"input": np.zeros((1, 1, 8, 8), np.float32)})
    return network.report().unplanned[0]


def a_copy(network):
    binding = network.bind({"input": np.zeros((1, 1, 8, 8), np.float32)}, copy=True)
    binding.run()
    return network.report().copies[0]


def hooks():
    holders = [_hooks, *filter(inspect.isclass, vars(_hooks).values())]
    for name, value in (item for holder in holders for item in vars(holder).items()):
        if name.startswith("moorage_"):
            yield f"hook {name}{parameters(value)}"


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"moorage {name} {flag}" for each in command.params for flag in each.opts)


def paths(prefix, value):
    if isinstance(value, list):
        for item in value:
            yield from paths(f"{prefix}[]", item)
    elif isinstance(value, dict) and not prefix.endswith(KEYED_BY_USERS):
        for key, item in value.items():
            yield f"{prefix}.{key}"
            yield from paths(f"{prefix}.{key}", item)


def json_fields():
    environment = os.environ | {"MOORAGE_PLUGINS": "cpu"}
    for arguments in COMMANDS:
        command = [sys.executable, "-m", "moorage", *arguments, "--json"]
        printed = subprocess.run(command, capture_output=True, check=True, env=environment).stdout
        yield from paths(f"json {arguments[0]} ", json.loads(printed))


def surface():
    return sorted({*names(), *results(), *hooks(), *flags(), *json_fields()})


def test_the_public_surface_is_the_pinned_one():
    pinned, found = set(PINNED.read_text().splitlines()), set(surface())
    assert not pinned - found, "these were released, and must keep working"
    assert not found - pinned, "pin these, or make them private"


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
