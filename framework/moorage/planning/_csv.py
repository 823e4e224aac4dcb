"""Buffers and plans in the CSV format of MiniMalloc."""

import codecs
import csv
import io
import os
import re
import warnings
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from moorage._files import atomic_write
from moorage.errors import FileError, InputError
from moorage.planning._buffers import Buffer
from moorage.planning._cells import CONTROL, escape, guard, parse_integer, unescape, unguard
from moorage.planning._check import checked_buffers
from moorage.planning._plan import Plan, offsets_in

REQUIRED = ("id", "lower", "upper", "size")
# MiniMalloc's older names. Unlike `upper`, `end` is the last step in use.
SYNONYMS = {"buffer": "id", "buffer_id": "id", "start": "lower", "begin": "lower", "end": "upper"}
UNSUPPORTED = {"offset": "every buffer is placed anew", "gaps": "a buffer stays in use throughout"}
ESCAPED = "id_is_escaped"
"""A column with 1 where the id is spelt with escapes. Elsewhere a backslash is only a backslash."""
DELIMITERS = ",;\t|"
TOTALS = ("total", "totals", "grand total", "sum")
HEADER_LINES = 100
MAX_BYTES = 256 << 20


def read_csv(path: str | os.PathLike[str]) -> list[Buffer]:
    """The buffers in a file with the columns id, lower, upper, size and, if wanted, alignment."""
    try:
        lines = io.StringIO(_read_text(path), newline="").readlines()
        header = _find_header(lines)
        buffers = _buffers(lines, header)
    except InputError as error:
        raise InputError(f"{os.fspath(path)!r}: {error}") from None
    for column, effect in UNSUPPORTED.items():
        if column in header.names:
            warnings.warn(f"The column {column} is ignored: {effect}.", stacklevel=2)
    return buffers


def write_csv(path: str | os.PathLike[str], buffers: Iterable[Buffer], plan: Plan) -> None:
    """Write the buffers with their offsets.

    `alignment` appears only if some buffer has one, and `id_is_escaped` only if some id has a
    control character.
    """
    listed = checked_buffers(buffers)
    offsets = offsets_in(plan, listed)
    numbers = ["lower", "upper", "size"]
    if any(buffer.alignment != 1 for buffer in listed):
        numbers.append("alignment")
    escaped = [int(bool(CONTROL.search(str(buffer.id)))) for buffer in listed]
    marked = any(escaped)
    lines = [",".join(["id", *numbers, "offset", *[ESCAPED] * marked])]
    for buffer, mark in zip(listed, escaped, strict=True):
        text = escape(str(buffer.id)) if mark else str(buffer.id)
        values = [*(getattr(buffer, n) for n in numbers), offsets[buffer.id], *[mark] * marked]
        lines.append(",".join([_quoted(guard(text)), *map(str, values)]))
    with atomic_write(path) as file:
        file.write(("\n".join(lines) + "\n").encode())


def _quoted(cell: str) -> str:
    """Unlike `csv.writer`, also quote the delimiters of other locales, to keep the cell whole."""
    return '"' + cell.replace('"', '""') + '"' if re.search(r'[,;\t"\r\n]', cell) else cell


@dataclass(frozen=True)
class _Header:
    """A file's line of column titles, and the delimiter that it shows."""

    line: int
    delimiter: str
    titles: list[str]

    @cached_property
    def names(self) -> list[str]:
        return [SYNONYMS.get(title, title) for title in self.titles]

    @property
    def missing(self) -> list[str]:
        return [name for name in REQUIRED if name not in self.names]


def _read_text(path: str | os.PathLike[str]) -> str:
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise FileError(f"Cannot read {os.fspath(path)!r}: {error.strerror or error}.") from error
    if len(data) > MAX_BYTES:
        raise InputError(f"The file is past the limit of {MAX_BYTES >> 20} MiB.")
    text = _decode(data)
    if "\0" in text:
        raise InputError("This is not a text file. Save it as CSV, in UTF-8.")
    return text.rstrip("\x1a")  # DOS's mark for the end of a file


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:  # what Excel saves on Windows
        return data.decode("cp1252", errors="backslashreplace")


def _find_header(lines: list[str]) -> _Header:
    """The first line that names the columns. Titles and notes may come before it."""
    candidates = [
        _Header(number, delimiter, _titles(next(_rows([line[:10_000]], delimiter))[1]))
        for number, line in enumerate(lines[:HEADER_LINES], 1)
        for delimiter in DELIMITERS
    ]
    header = min(candidates, key=lambda candidate: len(candidate.missing), default=None)
    if header is None or len(header.missing) == len(REQUIRED):
        raise InputError(f"There is no header. The first line should be {','.join(REQUIRED)}.")
    if header.missing:
        raise InputError(
            f"Line {header.line}: the header lacks {', '.join(header.missing)}. "
            f"It needs {','.join(REQUIRED)}, in any order."
        )
    for name in (*REQUIRED, "alignment"):
        if header.names.count(name) > 1:
            raise InputError(f"Line {header.line}: two columns give {name}. Remove one.")
    return header


def _titles(cells: list[str]) -> list[str]:
    """Lower case, less a comment mark and a unit that changes nothing."""
    plain = (re.sub(r"^#|[(\[]\s*(bytes?|b)\s*[)\]]$", "", cell.lower()) for cell in cells)
    return ["_".join(title.split()) for title in plain]


def _rows(lines: list[str], delimiter: str, skipped: int = 0) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line number and its cells."""
    # The added blank line is a row of its own unless an open quotation swallows it.
    reader = csv.reader([*lines[skipped:], "\n"], delimiter=delimiter, skipinitialspace=True)
    number = following = skipped + 1
    cells: list[str] = []
    try:
        for cells in reader:
            number, following = following, skipped + reader.line_num + 1
            yield number, [cell.strip().strip("\ufeff\u200b") for cell in cells]
    except csv.Error as error:
        raise InputError(f"Line {following}: {error}. Check the quotation marks.") from None
    if cells:
        raise InputError(f"Line {number}: a quotation mark is never closed.")


def _buffers(lines: list[str], header: _Header) -> list[Buffer]:
    buffers: list[Buffer] = []
    seen: dict[Hashable, int] = {}
    for number, cells in _rows(lines, header.delimiter, header.line):
        if _is_filler(cells, header):
            continue
        try:
            row = _row(cells, header)
            if _is_total(row, header, buffers):
                continue
            buffers.append(buffer := _buffer(row, header))
            if seen.setdefault(buffer.id, number) != number:
                raise InputError(f"duplicate id {buffer.id!r}, first on line {seen[buffer.id]}.")
        except InputError as error:
            raise InputError(f"Line {number}: {error}") from None
    return buffers


def _is_filler(cells: list[str], header: _Header) -> bool:
    """A blank row, a comment, a Markdown fence, or the header again."""
    if not any(cells[1:]):
        return not any(cells) or cells[0].startswith(("#", "```"))
    return [cell.lower() for cell in cells] == header.titles


def _row(cells: list[str], header: _Header) -> dict[str, str]:
    if any(cells[len(header.titles) :]):
        raise InputError(
            f"it has {len(cells)} cells, and the header {len(header.titles)}. "
            f"Quote any cell that holds {header.delimiter!r}."
        )
    return dict(zip(header.names, cells, strict=False))


def _is_total(row: dict[str, str], header: _Header, above: list[Buffer]) -> bool:
    """A spreadsheet's row of sums. A buffer that is merely named "total" is kept."""
    if row.get("id", "").lower().rstrip(":") not in TOTALS or len(above) < 2:
        return False
    return all(
        parse_integer(row[column], column, header.delimiter)
        == sum(getattr(buffer, column) for buffer in above)
        for column in ("lower", "upper", "size")
        if row.get(column) and column in header.titles
    )


def _buffer(row: dict[str, str], header: _Header) -> Buffer:
    def number(column: str) -> int:
        return parse_integer(row.get(column, ""), column, header.delimiter)

    if not row.get("id"):
        raise InputError("id is empty.")
    text = unguard(row["id"])
    return Buffer(
        unescape(text) if row.get(ESCAPED) and number(ESCAPED) else text,
        number("lower"),
        number("upper") + ("end" in header.titles),
        number("size"),
        number("alignment") if row.get("alignment") else 1,
    )
