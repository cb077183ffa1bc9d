"""Finds out whether a loopback connection comes from the account that this process runs as.

A server without keys has nothing else to tell its owner from the machine's other accounts.
"""

import asyncio
import contextlib
import functools
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Collection, MutableMapping
from typing import Any, NamedTuple

import psutil
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tinsmith.core.errors import HttpError
from tinsmith.system.addresses import Address

_PEER = "tinsmith.peer"  # The key under which an ASGI scope has its `_Peer`.
_LOOKUP_ATTEMPTS = 3  # A listing of sockets can skip one while others open and close.

# These constants and structures are those of sock_diag(7).
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_ANY = 0xFFFFFFFF  # a wildcard, for the mask of states and for each half of the cookie
# nlmsghdr: length, type, flags.
_HEADER = struct.Struct("=IHH8x")
# inet_diag_req_v2: family, protocol, states, endpoints, cookie.
_QUERY = struct.Struct("=BB2xI36s4xII")
# inet_diag_sockid: the local and the remote port, and then their addresses.
_ENDPOINTS = struct.Struct("!HH16s16s")
# inet_diag_msg: both ports, uid, inode.
_REPLY = struct.Struct("=4x4s56xII")


class Connection(NamedTuple):
    """Both ends of a TCP connection. An IPv4 address is never in its IPv6 form."""

    client: Address
    client_port: int
    server: Address
    server_port: int

    @classmethod
    def between(cls, client: tuple[Any, ...], server: tuple[Any, ...]) -> "Connection":
        """Makes a connection from two addresses as `socket` gives them."""
        return cls(_unmapped(client[0]), client[1], _unmapped(server[0]), server[1])


def uid_from_sock_diag(connection: Connection) -> int | None:
    """Asks Linux for the uid of one connection's client, and returns None if it does not say.

    This takes microseconds, however many sockets there are.
    """
    if sys.platform != "linux":
        return None
    family = socket.AF_INET if connection.client.version == 4 else socket.AF_INET6
    endpoints = _ENDPOINTS.pack(
        connection.client_port,
        connection.server_port,
        connection.client.packed,
        connection.server.packed,
    )
    query = _QUERY.pack(family, socket.IPPROTO_TCP, _ANY, endpoints, _ANY, _ANY)
    header = _HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(header + query)
            reply = kernel.recv(4096, socket.MSG_DONTWAIT)
    except OSError:  # Some sandboxes do not offer netlink.
        return None
    _, reply_type, _ = _HEADER.unpack_from(reply)
    if reply_type != _SOCK_DIAG_BY_FAMILY:
        return None
    ports, uid, inode = _REPLY.unpack_from(reply, _HEADER.size)
    # If the connection is gone, the reply may describe a listener on the client's port, which has
    # another remote port. A closed socket has no inode.
    return int(uid) if endpoints.startswith(ports) and inode else None


def uids_from_proc(wanted: Collection[Connection]) -> dict[Connection, int]:
    """Returns the uid of each wanted connection's client, from Linux's tables of sockets."""
    ports = {f"{connection.client_port:04X}" for connection in wanted}
    uids = {}
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        # There is no tcp6 if IPv6 is off.
        with contextlib.suppress(OSError), open(table) as lines:
            for line in lines:
                _, local, rest = line.split(maxsplit=2)
                if local[-4:] not in ports:
                    continue
                remote, _state, _queues, _timer, _retries, uid, _timeout, inode, *_ = rest.split()
                connection = Connection.between(_parse_endpoint(local), _parse_endpoint(remote))
                # A closed socket has no inode, and can show uid 0 whoever opened it.
                if connection in wanted and inode != "0":
                    uids[connection] = int(uid)
                    if len(uids) == len(wanted):
                        return uids
    return uids


def uids_from_own_processes(wanted: Collection[Connection]) -> dict[Connection, int]:
    """Returns this account's uid for each wanted connection that one of its processes holds.

    This is for macOS, which does not show the sockets of other accounts.
    """
    uids = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.uids().effective != os.geteuid():
                continue
            for tcp_socket in process.net_connections("tcp"):
                if not tcp_socket.raddr:  # A listener has no remote end.
                    continue
                connection = Connection.between(tcp_socket.laddr, tcp_socket.raddr)
                if connection in wanted:
                    uids[connection] = os.geteuid()
        if len(uids) == len(wanted):
            break
    return uids


_find_uids = uids_from_proc if sys.platform == "linux" else uids_from_own_processes


class _BatchedLookup:
    """Looks up uids in batches, because each lookup has to list all of the machine's sockets.

    The connections that arrive during one lookup share the next.
    """

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._wanted: set[Connection] = set()
        self._next_lookup: asyncio.Task[dict[Connection, int]] | None = None

    async def uid_of(self, connection: Connection) -> int | None:
        self._wanted.add(connection)
        if self._next_lookup is None:
            self._next_lookup = asyncio.create_task(self._look_up())
        uids = await asyncio.shield(self._next_lookup)
        return uids.get(connection)

    async def _look_up(self) -> dict[Connection, int]:
        async with self._lock:
            wanted = self._wanted
            self._wanted = set()
            self._next_lookup = None
            return await asyncio.to_thread(_find_uids, wanted)


class _Peer:
    """One connection's client. Its uid is looked up lazily, so never on a server with keys."""

    def __init__(self, transport: asyncio.Transport, lookup: _BatchedLookup) -> None:
        self._transport = transport
        self._lookup = lookup
        self._uid: int | None = None

    async def uid(self) -> int | None:
        for _ in range(_LOOKUP_ATTEMPTS):
            if self._uid is None:
                self._uid = await self._look_up()
        return self._uid

    async def _look_up(self) -> int | None:
        # The scope's `client` is not used, because a request can set it with X-Forwarded-For.
        client = self._transport.get_extra_info("peername")
        if client is None:
            return None
        connection = Connection.between(client, self._transport.get_extra_info("sockname"))
        uid = uid_from_sock_diag(connection)
        if uid is None:
            uid = await self._lookup.uid_of(connection)
        # The port of a closed connection may belong to another process by now.
        return None if self._transport.is_closing() else uid


def identifying_protocol() -> type[asyncio.Protocol]:
    """Returns an HTTP protocol for one uvicorn server, which `reject_other_accounts` relies on."""
    lookup = _BatchedLookup()

    class Protocol(HttpToolsProtocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self.app = functools.partial(_call_with_peer, self.app, _Peer(transport, lookup))

    return Protocol


async def reject_other_accounts(scope: MutableMapping[str, Any], remedy: str) -> None:
    """Raises `HttpError` unless the request comes from the account that this process runs as.

    `remedy` tells the client how to get a key.
    """
    if _PEER not in scope:  # The application was called from within this process.
        return
    uid = await scope[_PEER].uid()
    if uid == os.geteuid():
        return
    if uid is None:
        finding = "this connection could not be traced to it"
    else:
        finding = "this connection is from another"
    message = (
        f"this server has no keys, so it serves only the account that runs it, and {finding}. "
        f"{remedy}"
    )
    raise HttpError(message, 403, "foreign_account")


async def _call_with_peer(
    app: Any, peer: _Peer, scope: MutableMapping[str, Any], receive: Any, send: Any
) -> None:
    scope[_PEER] = peer
    await app(scope, receive, send)


def _parse_endpoint(text: str) -> tuple[bytes, int]:
    """Parses /proc's hex ADDRESS:PORT, whose address is 32-bit words in native byte order."""
    address, port = text.split(":")
    words = [int(address[start : start + 8], 16) for start in range(0, len(address), 8)]
    return struct.pack(f"={len(words)}I", *words), int(port, 16)


def _unmapped(host: str | bytes) -> Address:
    """Parses an address, and converts an IPv4-mapped IPv6 address to IPv4."""
    address = ipaddress.ip_address(host)
    if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped
    return address
