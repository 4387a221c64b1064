"""Reading the examples and the links out of the Markdown files.

Every `sh`, `console` and `python` block is run, unless a comment stands right above it:

    <!-- not run: needs a GPU -->   with any reason; its syntax and flags are still checked
    <!-- continues -->              a Python block that builds on the one before it
"""

import re
import shlex
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

from tests.servers import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
_SHELLS = ("sh", "bash", "shell", "console")
# These set a machine up or check the checkout, which CI does for itself.
_SET_UP = re.compile(
    r"(\S*/)?(pip3?|uv|git|cd|make|source|\.|sudo|apt|apt-get|pytest|ruff|mypy|lint-imports"
    r"|python3? -m (pip|venv|pytest|tests\.\w+))( |$)|\.ci/"
)


@dataclass(frozen=True)
class Example:
    """One Python block, or one shell command."""

    page: Path
    line: int
    code: str
    is_python: bool
    is_run: bool
    data: str  # the page's first JSON block, for commands that read prompts from a file

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def examples_of(page):
    tokens, script = tokens_of(page), ""
    data = next((token.content for token in tokens if token.info == "json"), "")
    for before, token in pairwise([None, *tokens]):
        if token.type != "fence":
            continue
        mark = before.content if before and before.type == "html_block" else ""
        is_run, line = not re.match(r"<!-- not run: \w", mark), token.map[0] + 1
        if token.info in ("python", "py"):
            script = (script if mark.startswith("<!-- continues") else "") + token.content
            yield Example(page, line, script, True, is_run, data)
        elif token.info in _SHELLS:
            for offset, command in _commands(token.content, has_prompts=token.info == "console"):
                yield Example(page, line + offset, command, False, is_run, data)


def _commands(block, has_prompts):
    command, start = "", 0
    for number, line in enumerate(block.splitlines(), 1):
        if not command:
            if has_prompts and not line.startswith("$ "):
                continue
            start, line = number, line.removeprefix("$ ")
        command += line + "\n"
        if _is_whole(command):
            text, command = _without_comment(command.strip()), ""
            if text and not _SET_UP.match(text):
                yield start, text.replace("\\\n", " ")
    assert not command, f"this command has no end: {command}"


def _without_comment(command):
    before = (command[: mark.start()] for mark in re.finditer(r"(^|\s+)#", command))
    return next(filter(_is_whole, before), command)


def _is_whole(command):
    try:
        shlex.split(command, comments=True)
    except ValueError:  # an open quote
        return False
    return not command.endswith(("\\\n", "|\n"))


def links_of(page):
    for token in tokens_of(page):
        for child in token.children or ():
            if child.type in ("link_open", "image"):
                yield child.attrs.get("href", child.attrs.get("src"))


def anchors_of(page):
    """The headings' ids, as GitHub makes them."""
    tokens = tokens_of(page)
    for before, token in pairwise(tokens):
        if before.type == "heading_open":
            text = "".join(child.content for child in token.children)
            yield re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
