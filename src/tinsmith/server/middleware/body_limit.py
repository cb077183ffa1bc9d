"""Reads a request's body within the limits on its size, and on the work that its user has queued."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from typing import Annotated

import zstandard
from fastapi import Depends, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tinsmith.core.errors import HttpError
from tinsmith.core.limits import Limits
from tinsmith.server.backlog import Backlog, Place
from tinsmith.server.errors import OPENAI_PREFIXES, TINKER_PREFIX
from tinsmith.server.middleware.auth import LINKS

_PASS = f"{TINKER_PREFIX}/forward_backward"
_SAMPLE = f"{TINKER_PREFIX}/asample"
_TRAINING = {_PASS} | {
    f"{TINKER_PREFIX}/{name}"
    for name in (
        *("create_model", "load_weights", "optim_step"),
        *("save_weights", "save_weights_external", "save_weights_for_sampler"),
    )
}
_OTHER_BYTES = 2**22  # the routes that queue no work carry only ids and labels
_SLICE_BYTES = 256  # of zstd, which can grow 32,768 times
_PART_BYTES = 2**18


class Backlogs:
    """The SDK repeats a refused sample without end, but a training call only for minutes, so that is held first."""

    def __init__(self, limits: Limits) -> None:
        self.training = Backlog(
            "training requests", limits.queued_requests, limits.queued_bytes, 40, retry_after=30
        )
        self.sampling = Backlog(
            "samples", limits.queued_samples, limits.queued_bytes, 0, retry_after=1
        )


class Intake:
    def __init__(self, app: ASGIApp, limits: Limits, backlogs: Backlogs) -> None:
        self._app = app
        self._limits = limits
        self._backlogs = backlogs

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if scope["method"] == "GET" or path.startswith(LINKS):  # an upload is streamed to disk
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        most, name = self._limit(path)
        declared = check_length(request, most, name)
        backlog = self._backlog(path)
        place = None
        with contextlib.ExitStack() as stack:
            if backlog:
                user = request.state.caller.user
                stack.enter_context(backlog.arriving(user))
                place = request.state.place = await backlog.enter(user, declared)
                stack.callback(place.leave)
            unread: list[Message] = [
                {"type": "http.request", "body": await _read(request, most, name, place)}
            ]

            async def replay() -> Message:
                return unread.pop() if unread else await receive()

            await self._app(scope, replay, functools.partial(_send_in_parts, send, place))

    def _backlog(self, path: str) -> Backlog | None:
        if path == _SAMPLE or path.startswith(OPENAI_PREFIXES):
            return self._backlogs.sampling
        return self._backlogs.training if path in _TRAINING else None

    def _limit(self, path: str) -> tuple[int, str]:
        if path == _PASS:
            return self._limits.pass_bytes, "pass_bytes"
        if self._backlog(path) is self._backlogs.sampling:
            return self._limits.prompt_bytes, "prompt_bytes"
        return _OTHER_BYTES, "limit for this route"


async def _place(request: Request) -> Place:
    place: Place = request.state.place
    return place


Queued = Annotated[Place, Depends(_place)]


def check_length(request: Request, most: int, name: str) -> int:
    """The length that the request declares, if any."""
    declared = int(request.headers.get("content-length", 0))
    if declared > most:
        raise _too_large(most, name)
    return declared


async def bounded_stream(request: Request, most: int, name: str) -> AsyncIterator[bytes]:
    size = 0
    async for chunk in request.stream():
        size += len(chunk)
        if size > most:
            raise _too_large(most, name)
        yield chunk


async def _read(request: Request, most: int, name: str, place: Place | None) -> bytes:
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "zstd"):
        raise HttpError(
            f"Content-Encoding {encoding[:40]!r} is not offered; use zstd or none",
            415,
            "bad_encoding",
        )
    chunks, size = [], 0
    async for chunk in bounded_stream(request, most, name):
        chunks.append(chunk)
        size += len(chunk)
        if place and size > place.size:
            place.resize(size=size)
    body = b"".join(chunks)
    if encoding == "zstd":
        if place:
            place.resize(size=most)
        body = await asyncio.to_thread(_decompressed, body, most, name)
        if place:
            place.resize(size=len(body))
    return body


async def _send_in_parts(send: Send, place: Place | None, message: Message) -> None:
    """Sends a large reply only as fast as its client reads, or it would wait in a buffer that has no limit."""
    body = message.get("body", b"")
    if len(body) <= _PART_BYTES:
        return await send(message)
    more_body = message.get("more_body", False)
    if place and not place.is_kept and not more_body:
        place.mark_unread(len(body))
    for start in range(0, len(body), _PART_BYTES):
        end = start + _PART_BYTES
        await send({**message, "body": body[start:end], "more_body": more_body or end < len(body)})


def _decompressed(body: bytes, most: int, name: str) -> bytes:
    frame, parts, size = zstandard.ZstdDecompressor().decompressobj(), [], 0
    try:
        for start in range(0, len(body), _SLICE_BYTES):
            parts.append(frame.decompress(body[start : start + _SLICE_BYTES]))
            size += len(parts[-1])
            if size > most:
                raise _too_large(most, name, "once decompressed, ")
        if frame.eof and not frame.unused_data:
            return b"".join(parts)
    except zstandard.ZstdError:
        pass
    raise HttpError(
        "the body is not one whole zstd frame, as its Content-Encoding says", 400, "bad_encoding"
    )


def _too_large(most: int, name: str, when: str = "") -> HttpError:
    return HttpError(
        f"{when}the body is larger than this server's {name}, which is {most} bytes",
        413,
        "body_too_large",
    )
