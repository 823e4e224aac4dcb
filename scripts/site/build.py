"""Build the manual as a site in `build/site`, with Sphinx. A broken link is a failure.

The pages are written to be read in the repository. So this copies them with their links adjusted,
and adds a page for each public module, and for each file outside `docs/` that a link leads to.
"""

import posixpath
import re
import shutil
import sys
from pathlib import Path

from sphinx.cmd.build import build_main

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
STAGE, SITE = ROOT / "build" / "pages", ROOT / "build" / "site"
MOVED = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}
LINK = re.compile(r"(?<=\]\()(?!https?:|#)([^)#\s]+)(?=[)#])")
CODE = re.compile(r"(^```.*?^```$)", re.MULTILINE | re.DOTALL)
LANGUAGES = {".py": "python", ".toml": "toml", ".c": "c", ".h": "c", ".md": "text", "": "text"}


def place(target):
    """Where a file of the repository is on the site."""
    if target.startswith("docs/"):
        return target.removeprefix("docs/")
    return MOVED.get(target, f"source/{target}.md")


def copy_page(source):
    def adjusted(link):
        target = posixpath.normpath(posixpath.join(posixpath.dirname(source), link[0]))
        if place(target).startswith("source/") and (ROOT / target).exists():
            write(place(target), listing(target))
        return place(target)

    parts = CODE.split((ROOT / source).read_text())
    parts[::2] = (LINK.sub(adjusted, prose) for prose in parts[::2])
    write(place(source), "".join(parts))


def listing(target):
    path = ROOT / target
    found = [path] if path.is_file() else sorted(path.rglob("*"))
    sections = (
        f"## `{file.name}`\n\n````{LANGUAGES[file.suffix]}\n{file.read_text()}````"
        for file in found
        if file.is_file() and file.suffix in LANGUAGES
    )
    return "\n\n".join(["---\norphan: true\n---", f"# `{target}`", *sections])


def public_modules():
    """Those in the first table of the API's page."""
    table = re.search(r"^\|.*?\n\n", (STAGE / "api.md").read_text(), re.MULTILINE | re.DOTALL)[0]
    return re.findall(r"`([\w.]+)`", " ".join(re.findall(r"^\|([^|]*)", table, re.MULTILINE)))


def contents():
    """The README's groups of pages are those of the site."""
    manual = (STAGE / "index.md").read_text().partition("## The manual")[2]
    for group, links in re.findall(r"^\| ([^|]+) \| (\[.*) \|$", manual, re.MULTILINE):
        pages = [link.removesuffix(".md") for link in LINK.findall(links)]
        pages += ["names"] * (group == "Reference")
        yield "\n".join(["```{toctree}", ":hidden:", f":caption: {group}", *pages, "```"])


def write(name, text):
    (STAGE / name).parent.mkdir(parents=True, exist_ok=True)
    (STAGE / name).write_text(text)


def main():
    for folder in (STAGE, SITE):
        shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(ROOT / "docs", STAGE)
    for source in (*MOVED, *(f"docs/{page.name}" for page in STAGE.glob("*.md"))):
        copy_page(source)
    modules = public_modules()
    for name in modules:
        write(f"names/{name}.rst", f"{name}\n{'=' * len(name)}\n\n.. automodule:: {name}\n")
    listed = (f"names/{name}" for name in modules)
    write(
        "names.md",
        "\n".join(["# Every public name", "```{toctree}", ":maxdepth: 1", *listed, "```"]),
    )
    write("index.md", "\n\n".join([(STAGE / "index.md").read_text(), *contents()]))
    return build_main(
        ["--quiet", "--fail-on-warning", "--conf-dir", str(HERE), str(STAGE), str(SITE)]
    )


if __name__ == "__main__":
    sys.exit(main())
