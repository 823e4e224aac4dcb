"""The table in docs/operators.md comes from the code. Run this file to write it afresh."""

import re
from pathlib import Path

from moorage.graph.operators import FAMILIES, members

PAGE = Path(__file__).resolve().parents[3] / "docs" / "operators.md"
TABLE = re.compile(r"^\| Family \| Operators \|\n(\|.*\n)*", re.MULTILINE)


def table():
    rows = ["| Family | Operators |", "|---|---|"]
    for family in FAMILIES:
        if names := sorted(member.name for member in members(family) if not member.domain):
            title = family.__name__.rpartition(".")[2].capitalize()
            rows.append(f"| {title} | {', '.join(names)} |")
    return "".join(f"{row}\n" for row in rows)


def test_the_table_is_current():
    assert TABLE.search(PAGE.read_text())[0] == table(), f"run: python {__file__}"


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(table(), PAGE.read_text()))
