"""Finds ports for the servers that must be told theirs before they start."""

import contextlib
import random
import socket

# Below the range that the system gives out by itself, so that no other process is handed one of
# these between the check and the server's start, and above the range of Ray's workers.
_PORTS = range(20_000, 32_000)


def free_port():
    """Returns a loopback port on which nothing listens."""
    while True:
        port = random.SystemRandom().choice(_PORTS)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
