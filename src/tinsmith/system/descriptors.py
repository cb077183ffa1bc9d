"""Makes room for many open files and sockets, which macOS limits to 256 by default."""

import contextlib
import resource

_MAX_DESCRIPTORS = (65536, 10240)  # the second is the most that macOS allows


def raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _MAX_DESCRIPTORS:
        with contextlib.suppress(ValueError, OSError):
            allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))
            return
