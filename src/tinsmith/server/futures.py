"""Accepted requests and their replies. A request that arrives twice runs once."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from tinsmith.core.errors import NotFoundError, UserError

logger = logging.getLogger(__name__)

T = TypeVar("T")
Reply: TypeAlias = bytes | dict[str, Any]  # protobuf or JSON

_KEEP_UNREAD_SECONDS = 24 * 3600
_KEEP_READ_SECONDS = 120  # in case the reply was lost on its way


@dataclass
class _Entry:
    task: asyncio.Task[Reply]
    scope: str
    number: int | None
    repeatable: bool
    expiry: asyncio.TimerHandle | None = None


class Futures:
    def __init__(self, keep_read_seconds: float = _KEEP_READ_SECONDS) -> None:
        self._keep_read_seconds = keep_read_seconds
        self._entries: dict[str, _Entry] = {}
        self._forgotten: dict[str, int] = {}  # for each scope, the highest number whose reply is gone

    def submit(
        self,
        scope: str,
        number: int | None,
        start: Callable[[], Awaitable[T]],
        encode: Callable[[T], Reply],
        *,
        repeatable: bool = False,
    ) -> str:
        """Calls `start` now, unless this number of this scope has been seen. Any error becomes the reply.

        A `repeatable` request changes no state, so it may be cancelled, and run again once its reply is gone.
        """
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
        self._entries[request_id] = _Entry(task, scope, number, repeatable)
        return request_id

    async def wait(self, request_id: str, seconds: float) -> Reply | None:
        """The reply, or None if it is not ready in time."""
        if request_id not in self._entries:
            raise NotFoundError(f"request {request_id!r} is not known: it has expired, or the server has restarted")
        task = self._entries[request_id].task
        if not (await asyncio.wait([task], timeout=seconds))[0]:
            return None
        self._expire(request_id, self._keep_read_seconds)
        return {"error": "the request was cancelled", "category": "user"} if task.cancelled() else task.result()

    def cancel(self, request_id: str) -> None:
        if entry := self._entries.get(request_id):
            if not entry.repeatable:
                raise UserError("only sampling requests can be cancelled")
            entry.task.cancel()

    def _expire(self, request_id: str, seconds: float) -> None:
        if entry := self._entries.get(request_id):
            if entry.expiry:
                entry.expiry.cancel()
            entry.expiry = asyncio.get_running_loop().call_later(seconds, self._forget, request_id)

    def _forget(self, request_id: str) -> None:
        entry = self._entries.pop(request_id)
        if entry.number is not None and not entry.repeatable:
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
