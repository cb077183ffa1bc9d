"""Keeps a server's files from the machine's other accounts, whoever created their folder."""

import logging
import stat
from collections.abc import Iterable
from pathlib import Path

logger = logging.getLogger(__name__)

PRIVATE_FOLDER = 0o700
PRIVATE_FILE = 0o600

_GROUP_AND_OTHERS = 0o077


def make_private(path: Path) -> None:
    """Removes all permissions of the group and of others from the path, if it exists."""
    try:
        mode = stat.S_IMODE(path.stat().st_mode)
        if mode & _GROUP_AND_OTHERS:
            path.chmod(mode & ~_GROUP_AND_OTHERS)
    except FileNotFoundError:
        pass
    except OSError as error:  # Another account owns the path, or its file system has no modes.
        logger.warning(
            "The mode of %s cannot be changed to keep other accounts out: %s", path, error.strerror
        )


def make_own_entries_private(folder: Path, patterns: Iterable[str]) -> None:
    """Makes the folder's entries that match the glob patterns private.

    The folder itself is made private only if it has no other entries, since it may be shared, or
    be a home folder.
    """
    own_entries = {entry for pattern in patterns for entry in folder.glob(pattern)}
    for entry in own_entries:
        make_private(entry)
    if own_entries.issuperset(folder.iterdir()):
        make_private(folder)
