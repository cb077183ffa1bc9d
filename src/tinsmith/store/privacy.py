"""Keeps a server's files from the machine's other accounts, whoever made the folder that they are in."""

import logging
import stat
from collections.abc import Iterable
from pathlib import Path

logger = logging.getLogger(__name__)

PRIVATE_FOLDER = 0o700
PRIVATE_FILE = 0o600


def make_private(path: Path) -> None:
    """Takes away all that the group and others may do with `path`, if it exists."""
    try:
        mode = stat.S_IMODE(path.stat().st_mode)
        if mode & 0o077:
            path.chmod(mode & ~0o077)
    except FileNotFoundError:
        pass
    except OSError as error:  # another account owns it, or its file system has no modes
        logger.warning(
            "The mode of %s cannot be changed to keep other accounts out: %s", path, error.strerror
        )


def make_own_entries_private(folder: Path, patterns: Iterable[str]) -> None:
    """Makes the entries that match private, and `folder` too unless it holds others, as a home folder does."""
    own = {entry for pattern in patterns for entry in folder.glob(pattern)}
    for entry in own:
        make_private(entry)
    if own.issuperset(folder.iterdir()):
        make_private(folder)
