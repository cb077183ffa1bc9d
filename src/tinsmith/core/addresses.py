"""Tells this machine's addresses from others, and keeps requests to them on it."""

import ipaddress
import os


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def direct_to_loopback() -> dict[str, str]:
    """Variables for a child process, which keep its requests to us away from any HTTP proxy."""
    hosts = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"]))
    return {"no_proxy": hosts, "NO_PROXY": hosts}
