"""Keeps what a model or a user wrote from acting on a terminal."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spells out each control character but the tab and the line feed."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
