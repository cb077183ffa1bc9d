"""Puts an exception from a user's code in one line, with the place in that code."""

import sysconfig
import traceback
from pathlib import Path

from tinsmith.core.errors import UserError

_PACKAGE = Path(__file__).parent.parent
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_LONGEST_MESSAGE = 500


def cause_of(error: BaseException) -> str:
    message = str(error)[:_LONGEST_MESSAGE]
    if not isinstance(error, UserError):
        message = f"{type(error).__name__}: {message}".removesuffix(": ")
    frames = traceback.extract_tb(error.__traceback__)
    frame = max(reversed(frames), key=_nearness_to_the_user)
    return (
        f"{message} ({frame.filename}, line {frame.lineno})"
        if _nearness_to_the_user(frame)
        else message
    )


def is_users_file(filename: str) -> bool:
    return _nearness_of_file(filename) == 2


def _nearness_to_the_user(frame: traceback.FrameSummary) -> int:
    generated = (frame.filename, frame.name) == ("<string>", "__init__")  # by a dataclass
    return 0 if generated else _nearness_of_file(frame.filename)


def _nearness_of_file(filename: str) -> int:
    """2 for the user's own files, 1 in an installed package, and 0 in Python or here."""
    path = Path(filename)
    if path.is_relative_to(_PACKAGE) or filename.startswith("<frozen"):
        return 0
    if {"site-packages", "dist-packages"} & set(path.parts):
        return 1
    return 0 if path.is_relative_to(_STANDARD_LIBRARY) else 2
