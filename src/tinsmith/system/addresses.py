"""Listens on a network address, and keeps loopback traffic away from web pages and proxies."""

import contextlib
import ipaddress
import os
import re
import socket
from collections.abc import Mapping
from typing import TypeAlias

from tinsmith.core.errors import HttpError, UserError, translate_os_errors

Address: TypeAlias = ipaddress.IPv4Address | ipaddress.IPv6Address

BACKLOG = 4096  # connections that may wait to be accepted
# A Host header is an IPv6 address in brackets or any other host, and then perhaps a port.
_HOST_HEADER = re.compile(r"(?:\[(.*)\]|([^:]*))(?::\d*)?")


def is_loopback(host: str) -> bool:
    """Returns whether the host is `localhost` or a loopback address. It looks up no name."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def parse_host(host: str) -> Address:
    """Parses the value of `--host`, or raises `UserError`."""
    try:
        return ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        raise UserError(
            f"--host must be localhost or an IP address, such as 0.0.0.0, not {host!r}"
        ) from None


def bind(address: Address, port: int) -> socket.socket:
    """Binds a socket, so that a port in use is reported before a model loads.

    Connections are refused until `listen`.
    """
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    # asyncio turns Nagle's delay off only for a socket that names TCP as its protocol.
    listener = socket.socket(family, proto=socket.IPPROTO_TCP)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(listener.close)
        with translate_os_errors(f"cannot listen on {address} port {port}"):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((str(address), port))
        on_failure.pop_all()
    return listener


def listen(listener: socket.socket) -> str:
    """Starts to accept connections on a bound socket, and returns its base URL."""
    host, port = listener.getsockname()[:2]
    # Two servers that start together can both bind the port, and then one fails here.
    with translate_os_errors(f"cannot listen on {host} port {port}"):
        listener.listen(BACKLOG)
    if ipaddress.ip_address(host).is_unspecified:
        host = socket.gethostname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def reject_web_pages(headers: Mapping[str, str]) -> None:
    """Raises `HttpError` for a request that a foreign web page made a browser send to loopback.

    Such a request has the page's Origin or, after DNS rebinding, the page's domain as its Host.
    """
    host = headers.get("host", "").lower()
    match = _HOST_HEADER.fullmatch(host)
    if not (match and is_loopback(match[1] or match[2] or "")):
        raise HttpError(
            "this server has no keys, so Host must be localhost or a loopback address",
            403,
            "foreign_host",
        )
    own_origin = f"http://{host}"
    if headers.get("origin", own_origin).lower() != own_origin:
        raise HttpError(
            "this server has no keys, so it refuses requests from another Origin",
            403,
            "foreign_origin",
        )


def no_proxy_for_loopback() -> dict[str, str]:
    """Returns the environment variables with which a child reaches 127.0.0.1 without a proxy."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "127.0.0.1"
    # A `*` means every host only when it stands alone, so nothing may be added to it.
    if hosts != "*" and "127.0.0.1" not in hosts.split(","):
        hosts += ",127.0.0.1"
    return {"no_proxy": hosts, "NO_PROXY": hosts}
