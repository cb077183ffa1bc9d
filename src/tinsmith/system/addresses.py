"""Tells this machine's addresses from others, listens on one, and keeps requests to them on it."""

import ipaddress
import os
import re
import socket
from collections.abc import Mapping
from typing import TypeAlias

from tinsmith.core.errors import HttpError, UserError

Address: TypeAlias = ipaddress.IPv4Address | ipaddress.IPv6Address

BACKLOG = 4096
_HOST = re.compile(r"(?:\[(.*)\]|([^:]*))(?::\d*)?")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def parse_host(host: str) -> Address:
    try:
        return ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        raise UserError(
            f"--host must be localhost or an IP address, such as 0.0.0.0, not {host!r}"
        ) from None


def bind(address: Address, port: int) -> socket.socket:
    """Claims the port, so that a clash shows before a model loads. Connections are refused until `listen`."""
    # Naming TCP makes asyncio turn Nagle's delay off.
    listener = socket.socket(
        socket.AF_INET6 if address.version == 6 else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((str(address), port))
    except OSError as error:
        listener.close()
        raise UserError(f"cannot listen on {address} port {port}: {error.strerror}") from error
    return listener


def listen(listener: socket.socket) -> str:
    """Returns the base URL."""
    host, port = listener.getsockname()[:2]
    try:
        listener.listen(BACKLOG)
    except OSError as error:  # two servers that start together can both bind
        raise UserError(f"cannot listen on {host} port {port}: {error.strerror}") from error
    if ipaddress.ip_address(host).is_unspecified:
        host = socket.gethostname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def refuse_web_pages(headers: Mapping[str, str]) -> None:
    """A page can make a browser call loopback, but then Origin names the page, or Host a name of the page's own."""
    host = headers.get("host", "").lower()
    if not ((match := _HOST.fullmatch(host)) and is_loopback(match[1] or match[2] or "")):
        raise HttpError(
            "this server has no keys, so Host must be localhost or a loopback address",
            403,
            "foreign_host",
        )
    if headers.get("origin", f"http://{host}").lower() != f"http://{host}":
        raise HttpError(
            "this server has no keys, so it refuses requests from another Origin",
            403,
            "foreign_origin",
        )


def direct_to_loopback() -> dict[str, str]:
    """Returns the variables that keep a process's requests to us away from any HTTP proxy."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "127.0.0.1"
    if hosts != "*" and "127.0.0.1" not in hosts.split(
        ","
    ):  # `*` means every host only when it stands alone
        hosts += ",127.0.0.1"
    return {"no_proxy": hosts, "NO_PROXY": hosts}
