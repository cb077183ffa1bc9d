"""Runs the app on a socket with uvicorn, from restoring the sessions to a graceful shutdown."""

import asyncio
import contextlib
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
from tinsmith.server.app import create_app
from tinsmith.server.state import ServerState
from tinsmith.system.addresses import Address, listen, parse_host
from tinsmith.system.descriptors import raise_descriptor_limit
from tinsmith.system.http_server import uvicorn_config
from tinsmith.system.peer_accounts import identifying_protocol

logger = logging.getLogger(__name__)

_NEEDS_KEYS = (
    "and this server has no keys to keep others out. Make one with `tinsmith keys create USER`"
)
_DRAIN_SECONDS = 20  # Supervisors commonly allow 30 before they kill.
_GC_THRESHOLD = 10_000  # The net number of new objects that starts a collection.
# After each of its system calls, the event loop may wait this long for the GIL.
_GIL_SWITCH_SECONDS = 0.0005


def address_of(host: str, *, keyed: bool) -> Address:
    """Parses `--host`. Only a server with API keys (`keyed`) may listen beyond loopback."""
    address = parse_host(host)
    if not (keyed or address.is_loopback):
        raise UserError(
            f"--host {host} is not a loopback address, {_NEEDS_KEYS}, or use an SSH tunnel"
        )
    return address


def public_url(text: str, *, keyed: bool) -> str:
    """Checks `--public-url`. No error quotes it, because a wrong one may hold a password."""
    if not re.fullmatch(r"https?://[^\s/?#@]+(/[^\s?#]*)?", text):
        raise UserError(
            "--public-url must be like https://HOST, with a port and a path if it needs them"
        )
    if not keyed:
        raise UserError(f"--public-url is for a server that others can reach, {_NEEDS_KEYS}")
    return text.rstrip("/")


async def serve(
    state: ServerState, bound_socket: socket.socket, on_ready: Callable[[str], None]
) -> None:
    """Restores the sessions, calls `on_ready` with the base URL, and serves until a signal."""
    raise_descriptor_limit()  # Every future that a client waits for holds a socket.
    _reduce_event_loop_stalls()
    url = listen(bound_socket)
    state.futures.add_recovered(await state.session_manager.recover())
    server = _DrainingServer(state)
    with _exit_on_signals(server):
        on_ready(url)
        await server.serve([bound_socket])
    state.poison_guard.record_clean_shutdown()


class _DrainingServer(uvicorn.Server):
    """A uvicorn server that finishes its accepted work before it closes its connections.

    It relies on uvicorn's `shutdown`, `force_exit` and `handle_exit`, which are not documented. The
    tests that send SIGTERM and SIGINT fail if those change.
    """

    def __init__(self, state: ServerState) -> None:
        super().__init__(uvicorn_config(create_app(state), identifying_protocol()))
        self._tinsmith_state = state

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.create_task(_drain(self._tinsmith_state))
        while not (draining.done() or self.force_exit):  # A second Ctrl-C sets `force_exit`.
            await asyncio.wait([draining], timeout=0.1)
        draining.cancel()
        self._tinsmith_state.futures.end_polls()
        self.force_exit = False  # The open polls now have answers, and need a moment to send them.
        await super().shutdown(sockets)


async def _drain(state: ServerState) -> None:
    """Finishes every save, and gives other work a while. The rest runs after the next start."""
    state.futures.is_draining = True
    deadline = time.monotonic() + _DRAIN_SECONDS
    if state.poison_guard.has_running_work:
        logger.info(
            "Finishing the work that has been accepted. "
            "Press Ctrl-C again to leave it for the next start."
        )
    while state.futures.has_running_saves or (
        state.poison_guard.has_running_work and time.monotonic() < deadline
    ):
        await asyncio.sleep(0.05)
    await state.journal.snapshot_idle_models()


@contextlib.contextmanager
def _exit_on_signals(server: uvicorn.Server) -> Iterator[None]:
    """Makes SIGINT and SIGTERM only stop the server.

    Uvicorn raises its signal again when it has stopped. With the default handlers, that would end
    the process before the store is closed.
    """
    previous_handlers = {}
    for number in (signal.SIGINT, signal.SIGTERM):
        previous_handlers[number] = signal.signal(number, server.handle_exit)
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _reduce_event_loop_stalls() -> None:
    """Tunes the garbage collector and the GIL, both of which can keep the event loop waiting."""
    gc.collect()
    gc.freeze()  # Otherwise each full collection would go through the libraries' million objects.
    gc.set_threshold(_GC_THRESHOLD)
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
