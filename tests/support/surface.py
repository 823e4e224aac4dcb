"""The public surface of the installed Moorage: for each public name, the facts that users rely on.

No name or fact says in which private module something lives. At a release,
`python -m tests.support.surface tests/release/vX_Y_Z/api.json` records its baseline.
"""

import ast
import dataclasses
import enum
import importlib
import inspect
import json
import os
import subprocess
import sys
import textwrap
import types
import typing
import warnings
from pathlib import Path

import numpy as np
import onnx.parser
import typer

import moorage
from moorage.cli.app import app
from moorage.errors import FallbackWarning
from tests.support import DIGITS

MODULES = (
    "moorage",
    "moorage.errors",
    "moorage.memory",
    "moorage.onnx_backend",
    "moorage.ort",
    "moorage.planning",
    "moorage.plugins",
    "moorage.plugins.compiler",
    "moorage.testing",
    "moorage.training",
    "moorage_cl",
    "moorage_cpu",
)
MADE_FOR_YOU = ("Binding", "Network", "NetworkInfo", "Report", "TensorHandle")
"""Users neither construct nor implement these."""
SPECIAL_METHODS = (
    *("__array__", "__bool__", "__call__", "__contains__", "__dlpack__", "__dlpack_device__"),
    *("__enter__", "__exit__", "__getitem__", "__iter__", "__len__", "__str__"),
)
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
OPAQUE = ("extras", "reasons", "offsets", "report.unplanned")
"""Users choose the keys of the first three. The last may well be empty."""
DEPENDS_ON_DATA = """
    <ir_version: 8, opset_import: ["" : 17]>
    counting (float[4] x) => (float[n] y) { at = Unique(x)  y = Add(at, at) }
"""


def parameters(function, skip=0):
    """Each as its kind and, if it has one, its default. Only a plain default is spelt out."""
    described = {}
    for each in list(inspect.signature(function).parameters.values())[skip:]:
        if each.name.startswith("_"):
            continue
        described[each.name] = {"kind": each.kind.name.lower()}
        if each.default is not each.empty:
            plain = isinstance(each.default, int | float | str | None)
            described[each.name]["default"] = repr(each.default) if plain else "..."
    return described


def own_classes(cls):
    """A class and its bases, less those of the standard library."""
    return [c for c in cls.__mro__ if c.__module__.split(".")[0] not in sys.stdlib_module_names]


def assigned(cls):
    """The attributes that a class's methods set on `self`."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(cls)))
    except (OSError, TypeError):
        return []
    stores = (n for n in ast.walk(tree) if isinstance(n, ast.Attribute))
    return [n.attr for n in stores if isinstance(n.ctx, ast.Store) and _is_self(n.value)]


def _is_self(node):
    return isinstance(node, ast.Name) and node.id == "self"


def members(name, cls, instance=None):
    found = {*getattr(instance, "__dict__", ())}
    for base in own_classes(cls):
        found |= {*vars(base), *inspect.get_annotations(base), *assigned(base)}
    for member in found:
        if not member.startswith("_") or member in SPECIAL_METHODS:
            yield f"{name}.{member}", member_facts(cls, member)


def member_facts(cls, member):
    value = inspect.getattr_static(cls, member, None)
    if isinstance(value, enum.Enum):
        return {"value": repr(value.value)}
    if isinstance(value, property):
        return {"settable": True} if value.fset else {}
    if isinstance(value, classmethod | staticmethod):
        return {"parameters": parameters(getattr(cls, member))}
    return {"parameters": parameters(value, skip=1)} if inspect.isfunction(value) else {}


def class_facts(cls, public):
    """`public` has the names of the classes that users can name."""
    bases = [public.get(c) or c.__name__ for c in cls.__mro__[1:-1] if c in public or _built_in(c)]
    facts = {"bases": sorted(bases)} if bases else {}
    if issubclass(cls, tuple):
        facts["unpacks"] = list(cls._fields)
    if cls.__name__ in MADE_FOR_YOU or issubclass(cls, enum.Enum):
        return facts
    if getattr(cls, "_is_protocol", False):
        wanted = (key.removeprefix(".") for key, _ in members("", cls))
        return facts | {"must_implement": sorted(wanted)}
    if not issubclass(cls, BaseException) or inspect.isfunction(cls.__init__):
        facts["parameters"] = parameters(cls)
    if dataclasses.is_dataclass(cls) and cls.__hash__:
        facts["hashable"] = True
    return facts | {"must_implement": sorted(getattr(cls, "__abstractmethods__", ()))}


def _built_in(cls):
    return cls.__module__ == "builtins"


def describe(name, value, public=types.MappingProxyType({})):
    origin = typing.get_origin(value)
    if origin is typing.Literal:
        yield name, {"choices": sorted(typing.get_args(value))}
    elif origin in (types.UnionType, typing.Union):
        yield name, {"choices": sorted(public.get(c) or str(c) for c in typing.get_args(value))}
    elif inspect.isfunction(value):
        yield name, {"parameters": parameters(value)}
    elif inspect.isclass(value):
        yield name, class_facts(value, public)
        yield from members(name, value)
    else:
        yield name, {"choices": sorted(value)} if isinstance(value, tuple) else {}


def names():
    modules = map(importlib.import_module, MODULES)
    exported = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    public = {
        value: key.split(".")[-1] for key, value in exported.items() if inspect.isclass(value)
    }
    for name, value in exported.items():
        yield from describe(name, value, public)


def results():
    """What methods return, where the class has no public name, and the backends' options."""
    image = {"input": np.zeros((1, 1, 8, 8), np.float32)}
    with moorage.Runtime(plugins=["cpu", "cl"]) as runtime:
        network = runtime.load(DIGITS, backends=["cpu"])
        profile = network.profile(image)
        binding = network.bind(image, copy=True)
        binding.run()
        with warnings.catch_warnings(action="ignore", category=FallbackWarning):
            counting = runtime.load(
                onnx.parser.parse_model(DEPENDS_ON_DATA), backends=["reference"]
            )
        counting.run({"x": np.ones(4, np.float32)})
        report, with_unplanned = network.report(), counting.report()
        returned = {
            "Runtime.plugins[]": runtime.plugins["cpu"],
            "Runtime.backends[]": runtime.backends["cpu"],
            "Runtime.survey()[]": runtime.survey(DIGITS, backends=["cpu"])[0],
            "Runtime.tensor_requirements()": runtime.tensor_requirements("cpu", (1,), "uint8"),
            "Network.inputs[]": network.inputs["input"],
            "Network.profile()": profile,
            "Network.profile().steps[]": profile.steps[0],
            "Report.placement[]": report.placement[0],
            "Report.memory[]": report.memory["cpu"],
            "Report.arenas[]": report.arenas[0],
            "Report.unplanned[]": with_unplanned.unplanned[0],
            "Report.copies[]": report.copies[0],
        }
        for name, value in returned.items():
            yield name, {"unpacks": list(value._fields)} if isinstance(value, tuple) else {}
            yield from members(name, type(value), value)
        yield from paths("Network.profile().to_dict()", profile.to_dict())
        yield from paths("Report.to_dict()", report.to_dict())
        yield from paths("Report.to_dict()", with_unplanned.to_dict())
        for info in runtime.describe_backends():
            for name, option in info.backend.options.items():
                yield f"option {info.id}.{name}", option_facts(option)


def option_facts(option):
    facts = {"type": option.type.__name__, "per_load": option.per_load, "choices": option.choices}
    return {key: fact for key, fact in facts.items() if fact}


def hooks():
    """An implementation takes any of its hook's arguments by name, so only their names count."""
    for module in [m for name, m in sys.modules.items() if name.startswith("moorage.")]:
        for name, value in vars(module).items():
            if inspect.isfunction(value) and hasattr(value, "moorage_spec"):
                yield f"hook {name}", {"choices": sorted(parameters(value))}


def flags():
    root = typer.main.get_command(app)
    commands = {"moorage": root} | {f"moorage {name}": c for name, c in root.commands.items()}
    for name, command in commands.items():
        yield name, {"must_give": sorted(each.opts[0] for each in command.params if each.required)}
        options = [each for each in command.params if each.param_type_name == "option"]
        for position in range(len(command.params) - len(options)):
            yield f"{name} argument {position + 1}", {}
        for each in options:
            facts = {"type": "switch" if each.is_flag else "value"}
            for flag in (*each.opts, *each.secondary_opts):
                yield f"{name} {flag}", facts | ({"repeats": True} if each.multiple else {})


def paths(prefix, value):
    if isinstance(value, list | tuple):
        for item in value:
            yield from paths(f"{prefix}[]", item)
    elif isinstance(value, dict) and not prefix.endswith(OPAQUE):
        for key, item in value.items():
            yield f"{prefix}.{key}", {}
            yield from paths(f"{prefix}.{key}", item)


def json_fields():
    environment = os.environ | {"MOORAGE_PLUGINS": "cpu"}
    for arguments in COMMANDS:
        command = [sys.executable, "-m", "moorage", *arguments, "--json"]
        printed = subprocess.run(command, capture_output=True, check=True, env=environment).stdout
        yield from paths(f"json {arguments[0]} ", json.loads(printed))


def surface():
    return dict([*names(), *results(), *hooks(), *flags(), *json_fields()])


def record(path):
    """A baseline is written once, one name to a line. An existing file is an error."""
    lines = [f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in surface().items()]
    with Path(path).open("x") as file:
        file.write("{\n" + ",\n".join(sorted(lines)) + "\n}\n")


if __name__ == "__main__":
    record(sys.argv[1])
