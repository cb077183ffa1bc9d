"""Accepted requests and their replies. A request that arrives twice runs once."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

from tinsmith.core.errors import NotFoundError, UserError

logger = logging.getLogger(__name__)

T = TypeVar("T")
Reply: TypeAlias = bytes | dict[str, Any]  # protobuf or JSON
# A sample changes no state, so it may be cancelled, and run again once it has been forgotten.
Kind: TypeAlias = Literal["sample", "update", "save"]

_KEEP_UNREAD_SECONDS = 24 * 3600
_KEEP_READ_SECONDS = 120  # in case the reply was lost on its way


@dataclass
class _Entry:
    task: asyncio.Task[Reply]
    scope: str
    number: int | None
    kind: Kind
    polls: int = 0
    expiry: asyncio.TimerHandle | None = None


class Futures:
    def __init__(self, keep_read_seconds: float = _KEEP_READ_SECONDS) -> None:
        self._keep_read_seconds = keep_read_seconds
        self._cancellation: Reply = {"error": "the request was cancelled", "category": "user"}
        self._entries: dict[str, _Entry] = {}
        self._forgotten: dict[str, int] = {}  # for each scope, the highest number whose reply is gone

    def submit(
        self,
        scope: str,
        number: int | None,
        start: Callable[[], Awaitable[T]],
        encode: Callable[[T], Reply],
        *,
        kind: Kind = "update",
    ) -> str:
        """Calls `start` now, unless this number of this scope has been seen. Any error becomes the reply."""
        request_id = f"{scope}:{uuid.uuid4().hex if number is None else number}"
        forgotten = number is not None and scope in self._forgotten and number <= self._forgotten[scope]
        if request_id in self._entries or forgotten:
            return request_id
        work: asyncio.Future[T]
        try:
            work = asyncio.ensure_future(start())
        except Exception as error:
            work = asyncio.get_running_loop().create_future()
            work.set_exception(error)
        task = asyncio.create_task(_reply(request_id, work, encode))
        task.add_done_callback(lambda _: work.cancel())
        task.add_done_callback(lambda _: self._expire(request_id, _KEEP_UNREAD_SECONDS))
        self._entries[request_id] = _Entry(task, scope, number, kind)
        return request_id

    async def wait(self, request_id: str, seconds: float) -> Reply | None:
        """The reply, or None if it is not ready in time."""
        if request_id not in self._entries:
            raise NotFoundError(f"request {request_id!r} is not known: it has expired, or the server has restarted")
        entry = self._entries[request_id]
        entry.polls += 1
        try:
            await asyncio.wait([entry.task], timeout=seconds)
        finally:
            entry.polls -= 1
        if not entry.task.done():
            return None
        self._expire(request_id, self._keep_read_seconds)
        return self._cancellation if entry.task.cancelled() else entry.task.result()

    def cancel(self, request_id: str) -> None:
        if entry := self._entries.get(request_id):
            if entry.kind != "sample":
                raise UserError("only sampling requests can be cancelled")
            entry.task.cancel()

    def drop_samples(self, session_id: str, *, even_if_polled: bool) -> None:
        """Stops and forgets a session's samples. If its client comes back for one, the SDK sends it again."""
        for request_id, entry in list(self._entries.items()):
            ours = entry.kind == "sample" and entry.scope.startswith(f"{session_id}:")
            if ours and (even_if_polled or not entry.polls):
                entry.task.cancel()
                self._forget(request_id)

    async def stop(self, impatient: Callable[[], bool]) -> None:
        """Lets the accepted saves finish, and fails all else, so that no client is left waiting."""
        self._cancellation = {"error": "the server stopped before this request was done", "category": "server"}
        self._cancel_all("sample")
        if saves := {entry.task for entry in self._entries.values() if entry.kind == "save" and not entry.task.done()}:
            logger.info("Stopping when %d accepted saves are done. Press Ctrl-C again to abandon them.", len(saves))
        while saves and not impatient():
            _, saves = await asyncio.wait(saves, timeout=0.1)
        self._cancel_all("sample", "update", "save")

    def _cancel_all(self, *kinds: Kind) -> None:
        for entry in self._entries.values():
            if entry.kind in kinds:
                entry.task.cancel()

    def _expire(self, request_id: str, seconds: float) -> None:
        if entry := self._entries.get(request_id):
            if entry.expiry:
                entry.expiry.cancel()
            entry.expiry = asyncio.get_running_loop().call_later(seconds, self._forget, request_id)

    def _forget(self, request_id: str) -> None:
        entry = self._entries.pop(request_id)
        if entry.expiry:
            entry.expiry.cancel()
        if entry.number is not None and entry.kind != "sample":
            self._forgotten[entry.scope] = max(entry.number, self._forgotten.get(entry.scope, entry.number))


def report_fault(what: str, error: BaseException) -> str:
    """Logs the traceback, and returns a message for the client that points to it and gives nothing else away."""
    fault_id = uuid.uuid4().hex[:12]
    logger.error("Fault %s in %s", fault_id, what, exc_info=error)
    return f"internal error {fault_id}; the server's log has the details under that id"


async def _reply(request_id: str, work: Awaitable[T], encode: Callable[[T], Reply]) -> Reply:
    try:
        return encode(await work)
    except UserError as error:
        return {"error": str(error), "category": "user"}
    except Exception as error:
        return {"error": report_fault(request_id, error), "category": "server"}
