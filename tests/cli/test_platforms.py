"""Other systems and older libraries, simulated by taking away what they lack."""

import subprocess
import sys

import pytest
from typer.core import TyperArgument

from tests.support import DIGITS

SYSTEMS = {
    "Windows": ("win32", "fcntl grp pwd resource", "fchmod geteuid pread register_at_fork"),
    "macOS": ("darwin", "", ""),
}
POSE = """
import os, sys
import numpy, onnx, rich.console, secrets, typer, zoneinfo  # these would notice the pose
sys.platform = {0!r}
sys.modules.update(dict.fromkeys({1!r}.split()))
for name in ["memfd_create", "sched_getaffinity", *{2!r}.split()]:
    delattr(os, name)
"""
COMMANDS = """
from moorage.cli import main
for line in sys.argv[1:]:
    try:
        main(line.split("|"))
    except SystemExit as ended:
        print("status", ended.code)
"""
PLANNING = """
from moorage.planning import plan, read_csv, write_csv, write_svg
buffers = read_csv("in.csv")
write_csv("out.csv", buffers, plan(buffers))
write_svg("out.svg", buffers, plan(buffers))
"""
IMPORTS = """
from moorage.errors import UnsupportedError
for line in sys.argv[1:]:
    try:
        exec(line)
    except ImportError as error:
        print(isinstance(error, UnsupportedError), error)
"""


def on(system, script, *arguments, folder=None):
    command = [sys.executable, "-c", POSE.format(*SYSTEMS[system]) + script, *arguments]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert ended.returncode == 0, ended.stderr
    return ended


@pytest.mark.parametrize("system", SYSTEMS)
def test_whatever_needs_linux_gives_the_one_message(system):
    packages = ("moorage.memory", "moorage.plugins.compiler", "moorage.testing", "moorage.training")
    lines = ["from moorage import Runtime", "import moorage_cpu", "import moorage_cl"]
    lines += [f"import {name}" for name in packages]
    said = on(system, IMPORTS, *lines).stdout.splitlines()
    assert said == said[:1] * len(lines)
    assert said[0].startswith(f"True Moorage runs models only on Linux, and this is {system}")

    commands = ["demo", "plugins", "backends", "check|cpu"]
    commands += [f"{name}|{DIGITS}" for name in ("run", "bench", "plan")]
    ended = on(system, COMMANDS, *commands)
    assert ended.stdout.splitlines() == ["status 1"] * len(commands)
    assert ended.stderr.splitlines() == [said[0].replace("True", "Error:")] * len(commands)


@pytest.mark.parametrize("system", SYSTEMS)
def test_what_the_message_says_works_does(system, tmp_path):
    (tmp_path / "in.csv").write_text("id,lower,upper,size\na,0,2,8\nb,1,3,4\n")
    (tmp_path / "out.csv").write_text("an earlier plan")
    on(system, PLANNING, folder=tmp_path)
    assert (tmp_path / "out.csv").read_text().splitlines()[1:] == ["a,0,2,8,0", "b,1,3,4,8"]


@pytest.mark.parametrize("old_typer", [False, True])
@pytest.mark.parametrize("command", ["run", "bench", "plan", "check"])
def test_a_missing_argument_is_named(cli, monkeypatch, command, old_typer):
    if old_typer:  # with a new click, typer 0.16 takes None for a value
        monkeypatch.setattr(TyperArgument, "value_is_missing", lambda self, value: False)
    ended = cli(command)
    assert ended.status == 2
    assert "Missing argument" in ended.err
