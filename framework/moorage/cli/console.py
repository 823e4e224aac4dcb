"""Results go to standard output; progress and errors to standard error. Text stays text."""

import json
import logging
import math
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO, cast

from rich.console import Console
from rich.table import Table
from rich.text import Text

from moorage._progress import logger
from moorage._text import printable

_PATIENCE_SECONDS = 1.0
"""Seconds of work before a bar appears."""


class _StderrProxy:
    """Stands in for standard output, and passes what it is given to standard error."""

    def __init__(self, results: TextIO) -> None:
        self.results = results

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


@contextmanager
def stdout_for_results() -> Iterator[None]:
    """Keep what a plugin or an allocator prints out of the results, which may be JSON."""
    with redirect_stdout(cast("TextIO", _StderrProxy(_results()))):
        yield


def _results() -> TextIO:
    return sys.stdout.results if isinstance(sys.stdout, _StderrProxy) else sys.stdout


def _console(*, stderr: bool = False) -> Console:
    file = sys.stderr if stderr else _results()
    return Console(file=file, highlight=False, markup=False, emoji=False)


def _text(value: object, style: str = "") -> Text:
    return Text("\n".join(map(printable, str(value).split("\n"))), style)


def say(line: object = "", style: str = "") -> None:
    _clear_bars()
    _console().print(_text(line, style), soft_wrap=True)


def print_notice(kind: str, message: object) -> None:
    _clear_bars()
    label = Text(f"{kind}: ", "bold red" if kind == "Error" else "bold yellow")
    _console(stderr=True).print(label + _text(message), soft_wrap=True)


def table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[str] = ()
) -> None:
    """Print a table that fits the terminal. Columns named in `right` hold numbers."""
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        numeric = heading in right
        justify: Any = "right" if numeric else "left"
        grid.add_column(_text(heading), justify=justify, overflow="fold", no_wrap=numeric)
    for row in rows:
        grid.add_row(*map(_text, row))
    _clear_bars()
    _console().print(grid)


def print_json(value: object) -> None:
    _clear_bars()
    print(json.dumps(_finite(value), indent=2, default=str), file=_results(), flush=True)


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class _Bar(logging.Handler):
    """Draws progress records on one line of a terminal, and as an occasional line elsewhere."""

    def __init__(self) -> None:
        super().__init__()
        self._task: str | None = None
        self._due = 0.0
        self._drawn = False

    def emit(self, record: logging.LogRecord) -> None:
        task, done, total = record.args or ()
        now = time.monotonic()
        if self._task is None:
            self._due = now + _PATIENCE_SECONDS
        self._task = str(task)
        if now >= self._due:
            self._draw(self._task, min(done / total, 1) if total else 1)  # type: ignore[operator]
            self._due = now + (0.1 if sys.stderr.isatty() else 5)

    def clear(self) -> None:
        if self._drawn:
            sys.stderr.write("\r\x1b[K")
            sys.stderr.flush()
        self._task, self._drawn = None, False

    def _draw(self, task: str, share: float) -> None:
        line = f"{printable(task)[:48]} [{'#' * round(20 * share):-<20}] {share:4.0%}"
        self._drawn = sys.stderr.isatty()
        sys.stderr.write(f"\r\x1b[K{line}" if self._drawn else f"{line}\n")
        sys.stderr.flush()


def _clear_bars() -> None:
    for handler in logger.handlers:
        if isinstance(handler, _Bar):
            handler.clear()


@contextmanager
def progress_bars() -> Iterator[None]:
    bar, before = _Bar(), (logger.level, logger.propagate)
    logger.addHandler(bar)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        bar.clear()
        logger.removeHandler(bar)
        logger.setLevel(before[0])
        logger.propagate = before[1]
