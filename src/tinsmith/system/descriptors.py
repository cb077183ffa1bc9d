"""Raises the limit on open files and sockets, which is only 256 by default on macOS."""

import contextlib
import resource

_WANTED_LIMITS = (65536, 10240)  # The second is the most that macOS allows.


def raise_descriptor_limit() -> None:
    """Raises the soft limit to the first of `_WANTED_LIMITS` that the system accepts."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _WANTED_LIMITS:
        with contextlib.suppress(ValueError, OSError):
            allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))
            return
