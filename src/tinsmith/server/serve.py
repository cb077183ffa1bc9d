"""The socket, and the HTTP server on it."""

import asyncio
import contextlib
import functools
import gc
import logging
import re
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator

import uvicorn

from tinsmith.core.errors import UserError
from tinsmith.engine.sessions import Sessions
from tinsmith.server import commands
from tinsmith.server.app import create_app
from tinsmith.server.auth.access import Access
from tinsmith.server.futures import Futures
from tinsmith.system.addresses import BACKLOG, Address, listen, parse_host
from tinsmith.system.descriptors import raise_descriptor_limit
from tinsmith.system.peer_accounts import identifying_protocol

logger = logging.getLogger(__name__)

_NEEDS_KEYS = (
    "and this server has no keys to keep others out. Make one with `tinsmith keys create USER`"
)
_DRAIN_SECONDS = 20  # supervisors commonly allow 30 before they kill
_YOUNG_OBJECTS = 10_000
_SWITCH_SECONDS = (
    0.0005  # the loop may wait this long for the interpreter after each of its system calls
)


def address_of(host: str, *, keyed: bool) -> Address:
    address = parse_host(host)
    if not (keyed or address.is_loopback):
        raise UserError(
            f"--host {host} is not a loopback address, {_NEEDS_KEYS}, or use an SSH tunnel"
        )
    return address


def public_url(text: str, *, keyed: bool) -> str:
    """It is not quoted in an error, because a wrong one may hold a password."""
    if not re.fullmatch(r"https?://[^\s/?#@]+(/[^\s?#]*)?", text):
        raise UserError(
            "--public-url must be like https://HOST, with a port and a path if it needs them"
        )
    if not keyed:
        raise UserError(f"--public-url is for a server that others can reach, {_NEEDS_KEYS}")
    return text.rstrip("/")


async def serve(
    sessions: Sessions, access: Access, listener: socket.socket, ready: Callable[[str], None]
) -> None:
    """Calls `ready` with the base URL, and returns after SIGINT or SIGTERM."""
    raise_descriptor_limit()  # every future that a client waits for holds a socket
    _shorten_pauses()
    url = listen(listener)
    futures = Futures(scratch=sessions.store.scratch, is_parked=sessions.is_parked)
    futures.take_up(
        await sessions.recover(functools.partial(commands.start, sessions), futures.__contains__)
    )

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            draining = asyncio.create_task(_drain(sessions, futures))
            while not (draining.done() or self.force_exit):
                await asyncio.wait([draining], timeout=0.1)
            draining.cancel()
            futures.end_polls()
            self.force_exit = (
                False  # the open polls now have their answers, and need a moment to send them
            )
            await super().shutdown(sockets)

    config = uvicorn.Config(
        create_app(sessions, futures, access),
        http=identifying_protocol(),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        backlog=BACKLOG,
        timeout_keep_alive=600,  # longer than the SDK keeps a connection, or it would send on one just closed
        timeout_graceful_shutdown=2,
    )
    server = Server(config)
    with _stopping_on_signals(server):
        ready(url)
        await server.serve([listener])
    sessions.suspects.stand_down()


async def _drain(sessions: Sessions, futures: Futures) -> None:
    """Saves always finish. Other work has a while to, and what is left of it runs again after the next start."""
    futures.draining, deadline = True, time.monotonic() + _DRAIN_SECONDS
    if sessions.suspects.busy:
        logger.info(
            "Finishing the work that has been accepted. "
            "Press Ctrl-C again to leave it for the next start."
        )
    while futures.saving or (sessions.suspects.busy and time.monotonic() < deadline):
        await asyncio.sleep(0.05)
    await sessions.journal.snapshot_idle_models()


@contextlib.contextmanager
def _stopping_on_signals(server: uvicorn.Server) -> Iterator[None]:
    """Uvicorn raises its signal again when it has stopped, which would end the process before the store is closed."""
    before = {
        number: signal.signal(number, server.handle_exit)
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _shorten_pauses() -> None:
    """Of the event loop, which the garbage collector and the device's thread can both keep waiting."""
    gc.collect()
    gc.freeze()  # or each full collection would go through the libraries' million objects
    gc.set_threshold(_YOUNG_OBJECTS)
    sys.setswitchinterval(_SWITCH_SECONDS)
