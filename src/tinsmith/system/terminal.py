"""Prints what a model or a user wrote, without letting it act on a terminal."""

import os
import re
import sys
from collections.abc import Iterable

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Returns the text with each control character escaped, except for tabs and line feeds."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def print_lines(lines: Iterable[str]) -> None:
    """Prints the lines, and escapes any characters that the output's encoding lacks.

    It stops quietly if the reader has gone, as happens under `| head`.
    """
    encoding = sys.stdout.encoding or "utf-8"
    try:
        for line in lines:
            print(line.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes stdout again at exit, which would print a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def shortened(text: str, max_length: int) -> str:
    """Returns the text, without its middle if it has more than `max_length` characters."""
    if len(text) <= max_length:
        return text
    half = max_length // 2
    return f"{text[:half]} [... {len(text) - 2 * half:,} more characters ...] {text[-half:]}"
