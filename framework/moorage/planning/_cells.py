"""Text and whole numbers as spreadsheets write them in a CSV cell."""

import re
from decimal import Decimal

from moorage.errors import InputError

FORMULA = re.compile(r"'*[=+\-@\t\r\n]")
INTEGER = re.compile(r"[+-]?\d+")
DECIMAL = re.compile(r"[+-]?[0-9]+(?P<fraction>[.,][0-9]*)?(?P<exponent>[eE][+-]?[0-9]{1,2})?")
GROUPED = re.compile(
    r"(?P<digits>[+-]?[1-9][0-9]{0,2}(?P<mark>[,.'_\s\u2019])([0-9]{2,3}(?P=mark))*[0-9]{3})"
    r"(?P<fraction>(?!(?P=mark))[.,]0+)?"
)
LONGEST_NUMBER = 60
# Controls but for tab and line feed, what reorders or breaks a line, and what UTF-8 cannot hold.
CONTROL = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|\\)")


def guard(text: str) -> str:
    """Lead with an apostrophe what a spreadsheet would run as a formula."""
    return f"'{text}" if FORMULA.match(text) and not INTEGER.fullmatch(text) else text


def unguard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell


def escape(text: str) -> str:
    """Spell out what could steer a terminal, as `\\x1b`. A backslash is doubled."""

    def spelt(match: re.Match[str]) -> str:
        code = ord(match[0])
        return f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}"

    return CONTROL.sub(spelt, text.replace("\\", "\\\\"))


def unescape(text: str) -> str:
    return ESCAPE.sub(lambda match: chr(int(match[1] or match[2] or "5c", 16)), text)


def parse_integer(cell: str, column: str, delimiter: str) -> int:
    """The cell's value, or an error wherever it could be read in two ways."""
    text = cell.replace("\N{MINUS SIGN}", "-").removeprefix("'")
    if not text:
        raise InputError(f"{column} is empty.")
    if len(text) > LONGEST_NUMBER:
        raise InputError(f"{column} is too long for a number: {cell[:20]!r}...")
    if INTEGER.fullmatch(text):
        return int(text)
    if grouped := GROUPED.fullmatch(text):
        mark = grouped["mark"]
        # Where commas part the cells, a comma is never the decimal mark.
        may_be_decimal = mark == "." or (mark == "," and delimiter != ",")
        if may_be_decimal and text.count(mark) == 1 and not grouped["fraction"]:
            raise InputError(
                f"{column} is {cell!r}, where {mark!r} may mark thousands or decimals. "
                "Write it in digits alone."
            )
        return int(grouped["digits"].replace(mark, ""))
    if decimal := DECIMAL.fullmatch(text):
        value = Decimal(text.replace(",", "."))
        if decimal["exponent"] and int(value.as_tuple().exponent) > 0:
            raise InputError(f"{column} is {cell!r}, which may be rounded. Write all its digits.")
        if value == int(value):
            return int(value)
    raise InputError(f"{column} must be a whole number, not {cell!r}.")
