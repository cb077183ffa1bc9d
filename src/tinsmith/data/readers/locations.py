"""Tells a file's name from a Hub data set's, so that a mistyped file is never looked for on the Hub."""

import difflib
import os
import re
from pathlib import Path

from tinsmith.core.errors import UserError

REASONING_GYM = "reasoning-gym:"

_HUB_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*")
_EXTENSION = re.compile(r"\.[A-Za-z]+$")


def parse_name_and_split(source: str) -> tuple[str, str | None]:
    """The name and the split of `name[:split]`, where the split may be a slice such as `train[:100]`."""
    match = re.fullmatch(r"(.+?):(\w[^/]*)", source)
    return (
        (match[1], match[2])
        if match and not os.path.exists(os.path.expanduser(source))
        else (source, None)
    )


def on_hub(source: str) -> bool:
    """True for `owner/name[:split]`, unless it ends like a file's name or `owner` is a folder here."""
    name, _ = parse_name_and_split(source)
    match = _HUB_NAME.fullmatch(name)
    return match is not None and not _EXTENSION.search(name) and not os.path.isdir(match["owner"])


def existing_path(name: str) -> Path:
    path = Path(os.path.expanduser(name))
    if os.path.exists(path):
        return path
    if "://" in name:
        raise UserError(f"{name}: a URL cannot be read. Download the file, and give its path")
    siblings = [each.name for each in path.parent.glob("*")] if os.path.isdir(path.parent) else []
    nearest = difflib.get_close_matches(path.name, siblings, n=1)
    if nearest:
        raise UserError(f"{name}: no such file. Did you mean {nearest[0]!r}?")
    raise UserError(
        f"{name}: no such file"
        + ("" if path.suffix else ". A data set on the Hub is named owner/name")
    )
