"""Finds what a reply puts between XML-style tags or in Markdown code blocks."""

import re
import textwrap

_CODE_BLOCK = re.compile(r"```([\w+]*)[ \t\r]*\n(.*?)```", re.DOTALL)


def last_tag_content(text: str, tag: str) -> str | None:
    """Returns what the last `<tag>...</tag>` holds. An earlier mention of the tag opens nothing."""
    before_closer = text.rpartition(f"</{tag}>")[0]
    _, opener, content = before_closer.rpartition(f"<{tag}>")
    if not opener:
        return None
    return content.partition(f"</{tag}>")[0].strip()


def code_blocks(text: str, *languages: str) -> list[str]:
    """Returns the code of the blocks in the `languages` or, if there are none, of all blocks."""
    blocks = _CODE_BLOCK.findall(text)
    matching = [(language, code) for language, code in blocks if language.lower() in languages]
    return [textwrap.dedent(code) for _, code in matching or blocks]


def last_code_block(text: str, *languages: str) -> str | None:
    """Returns the last code block in one of the `languages`, or else the last in any."""
    blocks = code_blocks(text, *languages)
    return blocks[-1] if blocks else None
