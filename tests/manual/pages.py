"""The fenced blocks of the README and of docs/. docs/contributing.md explains their markers."""

import re
import shlex
from typing import NamedTuple

from markdown_it import MarkdownIt

from tests.paths import ROOT

PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}

RUNNABLE = ("sh", "console", "python", "toml")
_SHOWN = ("", "text", "csv", "json", "jsonl", "jinja", "sql", "yaml")
_MARKER = re.compile(r"<!-- (file|not run|not ours): (\S.*) -->")


class Block(NamedTuple):
    where: str
    language: str
    text: str
    marker: str | None = None
    note: str | None = None  # the file's name, or the reason


def blocks(path):
    found = []
    tokens = MarkdownIt().parse(path.read_text(encoding="utf-8"))
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type != "fence":
            continue
        block = Block(f"{path.name}, line {token.map[0] + 1}", token.info.strip(), token.content)
        if before and before.type == "html_block":
            marker = _MARKER.fullmatch(before.content.strip())
            assert marker, f"{block.where}: {before.content.strip()} is no marker"
            block = block._replace(marker=marker[1], note=marker[2])
        assert block.marker == "file" or block.language in RUNNABLE + _SHOWN, (
            f"{block.where}: unknown language"
        )
        found.append(block)
    return found


def script(page):
    """All of a page's Python, for a test that holds it to what the page says of it."""
    return "\n".join(block.text for block in blocks(PAGES[page]) if block.language == "python")


def commands(block):
    """Each command of a shell's block, with the output that is shown for it, or None if it is no
    transcript.
    """
    if block.language == "console":
        entries = re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", block.text, re.MULTILINE)
        assert entries, f"{block.where} has no line that starts with $"
        return [(command.replace("\\\n", ""), output) for command, output in entries]
    found = []
    pending = ""
    for line in block.text.replace("\\\n", "").splitlines(keepends=True):
        pending += line
        try:
            if words(pending):
                found.append((pending.strip(), None))
            pending = ""
        except ValueError:  # a quotation goes on in the next line
            pass
    assert not pending, f"{block.where} leaves a quotation open"
    return found


def words(command):
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    return list(lexer)
