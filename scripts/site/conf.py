"""Sphinx's settings."""

import re

project = html_title = "Moorage"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 4
default_role = "code"
add_module_names = False
toc_object_entries_show_parents = "hide"
autodoc_member_order = "bysource"
autodoc_default_options = {"members": True, "undoc-members": True}
suppress_warnings = ["ref.python"]  # The built-in `type` is also the name of two fields.


def allow_plurals(app, what, name, thing, options, lines):
    """reStructuredText ends a code span only at a word's end, and docstrings say "`Name`s"."""
    lines[:] = (re.sub(r"(`\w+`)s\b", r"\1\\ s", line) for line in lines)


def setup(app):
    app.connect("autodoc-process-docstring", allow_plurals)
