"""Describes an exception from a user's code in one line, with its location in that code."""

import enum
import sysconfig
import traceback
from pathlib import Path

from tinsmith.core.errors import UserError

_PACKAGE = Path(__file__).parent.parent
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_MAX_MESSAGE_LENGTH = 500


class _Origin(enum.IntEnum):
    """Whose code a file holds. A higher value is more useful to show to the user."""

    PYTHON_OR_TINSMITH = 0
    INSTALLED_PACKAGE = 1
    USER = 2


def cause_of(error: BaseException) -> str:
    """Returns the error's message, with the innermost line of the user's code that led to it.

    If no line is the user's, it names a line of an installed package, or else none.
    """
    message = str(error)[:_MAX_MESSAGE_LENGTH]
    if not isinstance(error, UserError):
        message = f"{type(error).__name__}: {message}".removesuffix(": ")
    frames = traceback.extract_tb(error.__traceback__)
    frame = max(reversed(frames), key=_origin_of_frame)
    if _origin_of_frame(frame) is _Origin.PYTHON_OR_TINSMITH:
        return message
    return f"{message} ({frame.filename}, line {frame.lineno})"


def is_users_file(filename: str) -> bool:
    """Returns whether a source file is neither Python's, Tinsmith's nor an installed package's."""
    return _origin_of_file(filename) is _Origin.USER


def _origin_of_frame(frame: traceback.FrameSummary) -> _Origin:
    if frame.filename == "<string>" and frame.name == "__init__":  # A dataclass generated it.
        return _Origin.PYTHON_OR_TINSMITH
    return _origin_of_file(frame.filename)


def _origin_of_file(filename: str) -> _Origin:
    path = Path(filename)
    if path.is_relative_to(_PACKAGE) or filename.startswith("<frozen"):
        return _Origin.PYTHON_OR_TINSMITH
    if {"site-packages", "dist-packages"} & set(path.parts):
        return _Origin.INSTALLED_PACKAGE
    return _Origin.PYTHON_OR_TINSMITH if path.is_relative_to(_STANDARD_LIBRARY) else _Origin.USER
