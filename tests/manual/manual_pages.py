"""The README, the manual's pages and the specifications beside the code, taken apart."""

import functools
import runpy

from markdown_it import MarkdownIt

from support import ROOT

SPECIFICATIONS = [ROOT / name for name in runpy.run_path(ROOT / "docs/hooks.py")["SPECIFICATIONS"]]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, *SPECIFICATIONS]


@functools.cache
def tokens(page):
    outer = MarkdownIt("commonmark").enable("table").parse(page.read_text())
    return [token for parent in outer for token in [parent, *(parent.children or ())]]


def blocks(page, *languages):
    """The fenced blocks in these languages, as (language, text)."""
    fences = [token for token in tokens(page) if token.type == "fence"]
    return [(fence.info, fence.content) for fence in fences if fence.info in languages]


def spans(page):
    """The code in running text."""
    return [token.content for token in tokens(page) if token.type == "code_inline"]
