"""Accepted requests and their replies. A request that arrives twice runs once."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

from fastapi import HTTPException

from tinsmith.core.commands import Reply, Ticket, failure
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.engine.journal import Recovered
from tinsmith.engine.model_queue import ready

logger = logging.getLogger(__name__)

T = TypeVar("T")
# A sample changes no state, so it may be cancelled, and run again once it has been forgotten.
Kind: TypeAlias = Literal["sample", "update", "save"]

_KEEP_UNREAD_SECONDS = 24 * 3600
_KEEP_RECOVERED_SECONDS = 3600  # nearly all were read, but the journal does not say which
_KEEP_READ_SECONDS = 120  # in case the reply was lost on its way


@dataclass
class _Entry:
    task: asyncio.Future[Reply]
    ticket: Ticket
    kind: Kind
    polls: int = 0
    expiry: asyncio.TimerHandle | None = None


class Futures:
    def __init__(self, keep_read_seconds: float = _KEEP_READ_SECONDS) -> None:
        self._keep_read_seconds = keep_read_seconds
        self.draining = False
        self._entries: dict[str, _Entry] = {}
        self._forgotten: dict[str, int] = {}  # for each scope, the highest number whose reply is gone
        self._stop: asyncio.Future[None] | None = None

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._entries

    def is_new(self, ticket: Ticket) -> bool:
        """A server that is stopping takes nothing new."""
        last = self._forgotten.get(ticket.scope)
        if ticket.request_id in self or (ticket.number is not None and last is not None and ticket.number <= last):
            return False
        if self.draining:
            raise HTTPException(503, "the server is stopping")  # which the SDK tries again, for five minutes
        return True

    def add(self, ticket: Ticket, reply: Awaitable[Reply], kind: Kind) -> asyncio.Future[Reply]:
        request_id, task = ticket.request_id, asyncio.ensure_future(reply)
        task.add_done_callback(lambda _: self._expire(request_id, _KEEP_UNREAD_SECONDS))
        self._entries[request_id] = _Entry(task, ticket, kind)
        return task

    def take_up(self, recovered: Recovered) -> None:
        """Carries on from the process before this one."""
        self._forgotten |= recovered.last_numbers
        for ticket, reply in recovered.unanswered:
            self.add(ticket, reply, "update")
        for ticket, given in recovered.answered:
            self._entries[ticket.request_id] = _Entry(ready(given), ticket, "update")
            self._expire(ticket.request_id, _KEEP_RECOVERED_SECONDS)

    async def wait(self, request_id: str, seconds: float) -> Reply | None:
        """The reply, or None if it is not ready in time."""
        if request_id not in self._entries:
            raise NotFoundError(f"request {request_id!r} is not known: it has expired, or the server has restarted")
        entry = self._entries[request_id]
        entry.polls += 1
        try:
            either: list[asyncio.Future[Any]] = [entry.task, self._stopped()]
            await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            entry.polls -= 1
        if not entry.task.done():
            return None
        self._expire(request_id, self._keep_read_seconds)
        return failure("the request was cancelled", "user") if entry.task.cancelled() else entry.task.result()

    def cancel(self, request_id: str) -> None:
        if entry := self._entries.get(request_id):
            if entry.kind != "sample":
                raise UserError("only sampling requests can be cancelled")
            entry.task.cancel()

    def drop_samples(self, session_id: str, *, even_if_polled: bool) -> None:
        """Stops and forgets a session's samples. If its client comes back for one, the SDK sends it again."""
        for request_id, entry in list(self._entries.items()):
            ours = entry.kind == "sample" and entry.ticket.scope.startswith(f"{session_id}:")
            if ours and (even_if_polled or not entry.polls):
                entry.task.cancel()
                self._forget(request_id)

    @property
    def saving(self) -> bool:
        return any(entry.kind == "save" and not entry.task.done() for entry in self._entries.values())

    def end_polls(self) -> None:
        """Tells each client that is waiting to ask again, which it will do until a server is back."""
        self._stopped().set_result(None)

    def _stopped(self) -> asyncio.Future[None]:
        self._stop = self._stop or asyncio.get_running_loop().create_future()
        return self._stop

    def _expire(self, request_id: str, seconds: float) -> None:
        if entry := self._entries.get(request_id):
            if entry.expiry:
                entry.expiry.cancel()
            entry.expiry = asyncio.get_running_loop().call_later(seconds, self._forget, request_id)

    def _forget(self, request_id: str) -> None:
        entry = self._entries.pop(request_id)
        if entry.expiry:
            entry.expiry.cancel()
        scope, number = entry.ticket.scope, entry.ticket.number
        if number is not None and entry.kind != "sample":
            self._forgotten[scope] = max(number, self._forgotten.get(scope, number))


def report_fault(what: str, error: BaseException) -> str:
    """Logs the traceback, and returns a message for the client that points to it and gives nothing else away."""
    fault_id = uuid.uuid4().hex[:12]
    logger.error("Fault %s in %s", fault_id, what, exc_info=error)
    return f"internal error {fault_id}; the server's log has the details under that id"


def attempt(request_id: str, start: Callable[[], tuple[Awaitable[T], Callable[[T], Reply]]]) -> asyncio.Future[Reply]:
    """Calls `start` now, for the work and the encoder of its result. Any error becomes the reply."""

    def reply_to(error: Exception) -> Reply:
        if isinstance(error, UserError):
            return failure(str(error), "user")
        return failure(report_fault(request_id, error), "server")

    async def reply() -> Reply:
        try:
            return encode(await work)
        except Exception as error:
            return reply_to(error)

    try:
        started, encode = start()
    except Exception as error:
        return ready(reply_to(error))
    work, task = asyncio.ensure_future(started), asyncio.create_task(reply())
    task.add_done_callback(lambda _: work.cancel())
    return task
