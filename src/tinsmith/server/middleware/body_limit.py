"""Reads a request's body within the limits on its size, and on its user's queued work.

A large response is also sent in chunks here, so that a slow reader cannot pile up memory either.
"""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated

import zstandard
from fastapi import Depends, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tinsmith.core.errors import HttpError
from tinsmith.core.limits import Limits
from tinsmith.server.backlog import Backlog, Backlogs, Reservation
from tinsmith.server.urls import SIGNED_LINK_PREFIXES, TINKER_PREFIX, is_openai_path

_FORWARD_BACKWARD_PATH = f"{TINKER_PREFIX}/forward_backward"
_TRAINING_PATHS = {
    _FORWARD_BACKWARD_PATH,
    f"{TINKER_PREFIX}/create_model",
    f"{TINKER_PREFIX}/load_weights",
    f"{TINKER_PREFIX}/optim_step",
    f"{TINKER_PREFIX}/save_weights",
    f"{TINKER_PREFIX}/save_weights_external",
    f"{TINKER_PREFIX}/save_weights_for_sampler",
}
_SAMPLE_PATH = f"{TINKER_PREFIX}/asample"

_SMALL_BODY_BYTES = 2**22  # For the routes whose bodies hold only ids, labels and settings.
_ZSTD_SLICE_BYTES = 256  # Compressed input is fed in slices, as it can grow 32,768 times.
_RESPONSE_CHUNK_BYTES = 2**18


@dataclass(frozen=True)
class BodyLimit:
    """The most bytes that a body may have. Past it, the methods raise a 413 `HttpError`."""

    max_bytes: int
    name: str  # What the error calls this limit.

    def check_declared_length(self, request: Request) -> int:
        """Returns the request's Content-Length, or 0 if it has none."""
        declared_bytes = int(request.headers.get("content-length", 0))
        if declared_bytes > self.max_bytes:
            raise self._too_large_error()
        return declared_bytes

    async def stream(self, request: Request) -> AsyncIterator[bytes]:
        """Yields the body's chunks, and stops reading at the limit."""
        num_bytes = 0
        async for chunk in request.stream():
            num_bytes += len(chunk)
            if num_bytes > self.max_bytes:
                raise self._too_large_error()
            yield chunk

    def decompress(self, body: bytes) -> bytes:
        """Returns the contents of one zstd frame, and stops decompressing at the limit."""
        decompressor = zstandard.ZstdDecompressor().decompressobj()
        parts = []
        num_bytes = 0
        with contextlib.suppress(zstandard.ZstdError):
            for start in range(0, len(body), _ZSTD_SLICE_BYTES):
                part = decompressor.decompress(body[start : start + _ZSTD_SLICE_BYTES])
                parts.append(part)
                num_bytes += len(part)
                if num_bytes > self.max_bytes:
                    raise self._too_large_error("once decompressed, ")
            if decompressor.eof and not decompressor.unused_data:
                return b"".join(parts)
        message = "the body is not one whole zstd frame, as its Content-Encoding says"
        raise HttpError(message, 400, "bad_encoding")

    def _too_large_error(self, prefix: str = "") -> HttpError:
        message = (
            f"{prefix}the body is larger than this server's {self.name}, "
            f"which is {self.max_bytes} bytes"
        )
        return HttpError(message, 413, "body_too_large")


class BodyLimitMiddleware:
    """Reads and decompresses each body, and then passes it on whole.

    A request that queues work first gets a reservation in its user's backlog, which is put in
    `request.state.reservation`.
    """

    def __init__(self, app: ASGIApp, limits: Limits, backlogs: Backlogs) -> None:
        self._app = app
        self._limits = limits
        self._backlogs = backlogs

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        # An upload's route streams it to disk, within a limit of its own.
        if scope["method"] == "GET" or path.startswith(SIGNED_LINK_PREFIXES):
            await self._app(scope, receive, send)
            return
        request = Request(scope, receive)
        limit = self._limit_for(path)
        declared_bytes = limit.check_declared_length(request)
        backlog = self._backlog_for(path)
        reservation = None
        with contextlib.ExitStack() as stack:
            if backlog:
                user = request.state.caller.user
                stack.enter_context(backlog.track_arrival(user))
                reservation = await backlog.reserve(user, declared_bytes)
                request.state.reservation = reservation
                stack.callback(reservation.release_unless_kept)
            # The body is only in this list, so that it can be freed once the route has taken it.
            unread: list[Message] = [
                {"type": "http.request", "body": await _read_body(request, limit, reservation)}
            ]

            async def receive_body_first() -> Message:
                return unread.pop() if unread else await receive()

            send_in_chunks = functools.partial(_send_in_chunks, send, reservation)
            await self._app(scope, receive_body_first, send_in_chunks)

    def _backlog_for(self, path: str) -> Backlog | None:
        if _is_sampling_path(path):
            return self._backlogs.sampling
        return self._backlogs.training if path in _TRAINING_PATHS else None

    def _limit_for(self, path: str) -> BodyLimit:
        if path == _FORWARD_BACKWARD_PATH:
            return BodyLimit(self._limits.pass_bytes, "pass_bytes")
        if _is_sampling_path(path):
            return BodyLimit(self._limits.prompt_bytes, "prompt_bytes")
        return BodyLimit(_SMALL_BODY_BYTES, "limit for this route")


def _is_sampling_path(path: str) -> bool:
    return path == _SAMPLE_PATH or is_openai_path(path)


async def _read_body(request: Request, limit: BodyLimit, reservation: Reservation | None) -> bytes:
    """Returns the decompressed body, and keeps the reservation as large as the memory it takes."""
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "zstd"):
        message = f"Content-Encoding {encoding[:40]!r} is not offered; use zstd or none"
        raise HttpError(message, 415, "bad_encoding")
    chunks = []
    num_bytes = 0
    async for chunk in limit.stream(request):
        chunks.append(chunk)
        num_bytes += len(chunk)
        if reservation and num_bytes > reservation.queued_bytes:
            reservation.resize(num_bytes=num_bytes)
    body = b"".join(chunks)
    if encoding == "zstd":
        if reservation:
            reservation.resize(num_bytes=limit.max_bytes)  # Its true size is not known yet.
        body = await asyncio.to_thread(limit.decompress, body)
        if reservation:
            reservation.resize(num_bytes=len(body))
    return body


async def _send_in_chunks(send: Send, reservation: Reservation | None, message: Message) -> None:
    """Sends a large response only as fast as its client reads it.

    Sent whole, it would wait in the transport's buffer, which has no limit.
    """
    body = message.get("body", b"")
    if len(body) <= _RESPONSE_CHUNK_BYTES:
        await send(message)
        return
    more_messages = message.get("more_body", False)
    if reservation and not reservation.outlives_response and not more_messages:
        reservation.mark_unread(len(body))  # The response counts until it has all been sent.
    for start in range(0, len(body), _RESPONSE_CHUNK_BYTES):
        end = start + _RESPONSE_CHUNK_BYTES
        more_body = more_messages or end < len(body)
        await send({**message, "body": body[start:end], "more_body": more_body})


async def _get_reservation(request: Request) -> Reservation:
    reservation: Reservation = request.state.reservation
    return reservation


# A route's parameter of this type gets the reservation that the middleware made.
CurrentReservation = Annotated[Reservation, Depends(_get_reservation)]
