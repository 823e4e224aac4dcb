"""The code blocks of the manual."""

import re

import moorage
from moorage.memory import Block, MemorySource
from tests.support import ROOT


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def run_sketch(page, number=0, **stand_ins):
    """Run one of a page's `py` blocks, which need hardware or context, and return its names."""
    names = {"moorage": moorage, "Block": Block, "MemorySource": MemorySource, **stand_ins}
    exec(blocks(ROOT / "docs" / page, "py")[number], names)
    return names
