"""x"""

import re
import textwrap


def last_tag_content(text: str, tag: str) -> str | None:
    """What the last `<tag>...</tag>` holds. A mention of the tag that comes before it opens nothing."""
    _, opened, inside = text.rpartition(f"</{tag}>")[0].rpartition(f"<{tag}>")
    return inside.partition(f"</{tag}>")[0].strip() if opened else None


def last_code_block(text: str, *languages: str) -> str | None:
    """The last code block in one of the `languages`, or else the last of any."""
    blocks = code_blocks(text, *languages)
    return blocks[-1] if blocks else None


def code_blocks(text: str, *languages: str) -> list[str]:
    """Returns the code blocks in the `languages`, or else all of them."""
    blocks = re.findall(r"```([\w+]*)[ \t\r]*\n(.*?)```", text, re.DOTALL)
    blocks = [block for block in blocks if block[0].lower() in languages] or blocks
    return [textwrap.dedent(code) for _, code in blocks]
