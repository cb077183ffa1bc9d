"""Tells a file's path from a Hub data set's name, so a mistyped path is never sent to the Hub."""

import os
import re
from pathlib import Path

from tinsmith.core.errors import UserError, nearest_name

REASONING_GYM = "reasoning-gym:"

_HUB_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*")
_FILE_EXTENSION = re.compile(r"\.[A-Za-z]+$")
_NAME_AND_SPLIT = re.compile(r"(.+?):(\w[^/]*)")


def parse_name_and_split(source: str) -> tuple[str, str | None]:
    """Parses `name[:split]`, where the split may be a slice such as `train[:100]`.

    The path of a file that exists is never split, even if it has a colon.
    """
    match = _NAME_AND_SPLIT.fullmatch(source)
    if match and not os.path.exists(os.path.expanduser(source)):
        return match[1], match[2]
    return source, None


def is_on_hub(source: str) -> bool:
    """Returns True for `owner/name[:split]`, unless it has an extension or `owner` is a folder."""
    name, _ = parse_name_and_split(source)
    match = _HUB_NAME.fullmatch(name)
    if match is None or _FILE_EXTENSION.search(name):
        return False
    return not os.path.isdir(match["owner"])


def existing_path(name: str) -> Path:
    """Returns the path with `~` expanded, or raises a `UserError` that guesses what was meant."""
    path = Path(os.path.expanduser(name))
    if os.path.exists(path):
        return path
    if "://" in name:
        raise UserError(f"{name}: a URL cannot be read. Download the file, and give its path")
    siblings = [each.name for each in path.parent.glob("*")] if os.path.isdir(path.parent) else []
    nearest = nearest_name(path.name, siblings)
    if nearest:
        raise UserError(f"{name}: no such file. Did you mean {nearest!r}?")
    hint = "" if path.suffix else ". A data set on the Hub is named owner/name"
    raise UserError(f"{name}: no such file{hint}")
