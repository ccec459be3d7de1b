"""Sphinx's settings. `make docs` builds from the repository's root, so that links work as they do on a forge."""

import dataclasses
import re
from pathlib import Path

import toolkit

project = "toolkit"
release = toolkit.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "docs/*.rst", "docs/reference/*.rst"]
templates_path = [str(Path(__file__).with_name("_templates"))]  # autosummary takes a relative path from the root
myst_heading_anchors = 4

default_role = "code"  # docstrings use single backticks, as Markdown does
napoleon_use_ivar = True  # or a field that "Attributes:" describes would be listed twice
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
maximum_signature_line_length = 88
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_show_copyright = False
html_show_sourcelink = False

HIDDEN_COLON = "\N{FULLWIDTH COLON}"


def add_contents(app, page, text):
    """List the pages in the sidebar, in the README's order. Written in the README, this would show on a forge."""
    if page != root_doc:
        return
    table_rows = [line for line in text[0].splitlines() if line.startswith("|")]
    listed = dict.fromkeys(re.findall(r"\]\((docs/[\w-]+)\.md", "".join(table_rows)))
    text[0] += "\n".join(["", "```{toctree}", ":hidden:", ":glob:", *listed, "docs/*", "CHANGELOG", "```"])


def skip_hooks(app, kind, name, member, skip, options):
    """Leave out the methods of a callback that only its trainer calls. None leaves the choice to autodoc."""
    return True if name.startswith("on_") else None


def hide_constructors_of_results(app, kind, name, member, options, signature, returns):
    """Users read a result's fields, which are listed below it, and do not build one."""
    return ("", None) if kind == "class" and dataclasses.is_dataclass(member) else None


def hide_colons(app, kind, name, member, options, lines):
    """In the first line on a field or a result, napoleon would take whatever stands before a colon for its type."""
    for number, line in enumerate(lines):
        describes_field = number == 0 and kind in ("attribute", "property")
        describes_result = number > 0 and lines[number - 1].strip() in ("Returns:", "Yields:")
        if describes_field or describes_result:
            lines[number] = line.replace(":", HIDDEN_COLON)


def restore_colons(app, kind, name, member, options, lines):
    lines[:] = [line.replace(HIDDEN_COLON, ":") for line in lines]


def setup(app):
    app.connect("autodoc-process-docstring", hide_colons, priority=400)  # napoleon runs between them, at 500
    app.connect("autodoc-process-docstring", restore_colons, priority=600)
    app.connect("autodoc-process-signature", hide_constructors_of_results)
    app.connect("autodoc-skip-member", skip_hooks)
    app.connect("source-read", add_contents)
