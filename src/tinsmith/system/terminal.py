"""Prints what a model or a user wrote, without letting it act on a terminal."""

import os
import re
import sys
from collections.abc import Iterable

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spells out each control character but the tab and the line feed."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def print_lines(lines: Iterable[str]) -> None:
    """Escapes what the output's encoding lacks, and ends quietly if the reader has gone, as under `| head`."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        for line in lines:
            print(line.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def shortened(text: str, most: int) -> str:
    """Returns the text, without its middle if it has more than `most` characters."""
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]} [... {len(text) - 2 * half:,} more characters ...] {text[-half:]}"
