"""The arguments that several commands share, and what their text means."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moorage.errors import InputError

if TYPE_CHECKING:
    from moorage import Runtime

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="A model file.", show_default=False)]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Backends = Annotated[
    str | None,
    typer.Option("--backend", "-b", metavar="ID,...", help="Backends, the preferred first."),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape", metavar="NAME=1x3x8x8", help="An input's shape; a size may be a range."
    ),
]
Dims = Annotated[
    list[str] | None,
    typer.Option(
        "--dim",
        metavar="NAME=SIZE",
        help="An open size, by the model's name for it; or a range, LEAST:MOST[:STEP].",
    ),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", metavar="NAME=FILE", help="An .npy, .npz, .pb or image file."),
]
Allocators = Annotated[
    list[str] | None,
    typer.Option(
        "--allocator",
        metavar="[ID=]SPEC",
        help="Such as host+pool+limit:256MiB+track, or module:factory.",
    ),
]
Options = Annotated[
    list[str] | None,
    typer.Option("--option", "-O", metavar="ID.NAME=VALUE", help="Such as cpu.threads=2."),
]


def backend_list(text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",") if name.strip()]


def open_runtime(options: Sequence[str] | None) -> Runtime:
    from moorage import Runtime

    if not options:
        return Runtime()
    with Runtime() as probe:
        settings: dict[str, dict[str, Any]] = {}
        for backend, name, text in assignments(options):
            declared = probe._backends[backend].backend.options.get(name)
            value = typed(text, declared.type) if declared else text
            settings.setdefault(backend, {})[name] = value
    return Runtime(options=settings)


def assignments(options: Sequence[str]) -> Iterator[tuple[str, ...]]:
    for item in options:
        if (match := re.fullmatch(r"([^=]+)\.([^.=]+)=(.*)", item, re.DOTALL)) is None:
            raise InputError(f"--option takes ID.NAME=VALUE, such as cpu.threads=2, not {item!r}.")
        yield match.groups()


def typed(text: str, kind: type) -> object:
    """The value; or the text, if it is no such value, for the option's own check to refuse."""
    if kind is bool:
        truths = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}
        return truths.get(text.lower(), text)
    try:
        return kind(text)
    except ValueError:
        return text
