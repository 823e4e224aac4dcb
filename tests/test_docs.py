"""The manual's examples run, and its links lead somewhere."""

import importlib
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from benchmarks import report
from tests.support import DIGITS, ROOT
from tests.support.docs import blocks
from tests.support.surface import MODULES

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def succeeds(command, folder):
    ended = subprocess.run([sys.executable, *command], cwd=folder, capture_output=True, text=True)
    assert ended.returncode == 0, f"{command}\n{ended.stdout}\n{ended.stderr}"


def commands(page):
    """The `moorage` lines of a page's `sh` blocks."""
    text = "".join(blocks(page, "sh")).replace("\\\n", "")
    lines = [
        shlex.split(line, comments=True)
        for line in text.splitlines()
        if line.startswith("moorage ")
    ]
    return [["-m", *line] for line in lines]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") or commands(p)], ids=lambda page: page.name
)
def test_the_examples_of_a_page_run_in_order(page, tmp_path):
    shutil.copy(DIGITS, tmp_path)
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    for command in (["page.py"], *commands(page)):
        succeeds(command, tmp_path)


@each_page
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"^```.*?^```$|`[^`\n]*`", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", prose)
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w\- ]", "", h).lower().replace(" ", "-") for h in headings
            ]


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in (ROOT / "docs").glob("*.md")}


def test_every_public_name_is_in_the_manual():
    words = set(re.findall(r"\w+", "\n".join(page.read_text() for page in PAGES)))
    assert {name for m in MODULES for name in importlib.import_module(m).__all__} <= words


def test_each_fault_in_the_table_has_its_test():
    named = re.findall(r"`([\w/]+\.py)::(\w+)`", (ROOT / "tests" / "README.md").read_text())
    assert len(named) > 20
    for file, test in named:
        assert re.search(rf"(def|class) {test}\b", (ROOT / "tests" / file).read_text()), test


def test_the_performance_page_shows_the_recorded_figures():
    for name, text in report.render().items():
        assert (ROOT / "docs" / name).read_text() == text


def test_the_readmes_ratios_are_on_the_performance_page():
    quoted = set(re.findall(r"\d\.\d\d×", (ROOT / "README.md").read_text()))
    assert quoted
    assert quoted <= set(re.findall(r"\d\.\d\d×", (ROOT / "docs" / "performance.md").read_text()))
