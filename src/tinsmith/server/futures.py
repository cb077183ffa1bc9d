"""Accepted requests and their replies. A request that arrives twice runs once."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

from fastapi import HTTPException

from tinsmith.core.commands import EncodedReply, RequestKey, failure
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.engine.ids import session_of
from tinsmith.engine.journal.journal import Recovered
from tinsmith.engine.model_queue import ready, spawn
from tinsmith.server.backlog import Place
from tinsmith.store.scratch import ScratchSpace

logger = logging.getLogger(__name__)

T = TypeVar("T")
# A sample changes no state, so it may be cancelled, and run again once it has been forgotten.
Kind: TypeAlias = Literal["sample", "update", "save"]

_KEEP_UNREAD_SECONDS = 24 * 3600
_KEEP_RECOVERED_SECONDS = 3600  # nearly all were read, but the journal does not say which
_KEEP_READ_SECONDS = 120  # in case the reply was lost on its way
_ABANDONED_SECONDS = 60  # after which an unread reply stops counting, so a dead script does not block its user's next
_ENTRY_BYTES = 2048  # about what an entry takes besides its reply


@dataclass
class _Entry:
    task: asyncio.Future[EncodedReply]
    ticket: RequestKey
    kind: Kind
    place: Place | None = None
    polls: int = 0
    is_read: bool = False
    file: Path | None = None  # holds the reply in the place of `task`
    timer: asyncio.TimerHandle | None = None


class Futures:
    """A reply counts against its user's limits until it is read. One that nobody reads moves to `scratch`."""

    def __init__(
        self,
        keep_read_seconds: float = _KEEP_READ_SECONDS,
        *,
        scratch: ScratchSpace | None = None,
        is_parked: Callable[[str], bool] = lambda session_id: False,
    ) -> None:
        self._keep_read_seconds = keep_read_seconds
        self._scratch = scratch
        self._is_parked = is_parked
        self.draining = False
        self._entries: dict[str, _Entry] = {}
        self._forgotten: dict[
            str, int
        ] = {}  # for each scope, the highest number whose reply is gone
        self._stop: asyncio.Future[None] | None = None
        self._offloading: set[asyncio.Task[None]] = set()

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._entries

    def is_new(self, ticket: RequestKey) -> bool:
        """A server that is stopping takes nothing new."""
        last = self._forgotten.get(ticket.scope)
        if ticket.request_id in self or (
            ticket.number is not None and last is not None and ticket.number <= last
        ):
            return False
        if self.draining:
            raise HTTPException(
                503, "the server is stopping"
            )  # which the SDK tries again, for five minutes
        return True

    def add(
        self,
        ticket: RequestKey,
        reply: Awaitable[EncodedReply],
        kind: Kind,
        place: Place | None = None,
    ) -> None:
        entry = self._entries[ticket.request_id] = _Entry(
            asyncio.ensure_future(reply), ticket, kind, place
        )
        if place:
            place.keep()
        entry.task.add_done_callback(lambda _: self._on_done(entry))

    def take_up(self, recovered: Recovered) -> None:
        """Carries on from the process before this one."""
        self._forgotten |= recovered.last_numbers
        for ticket, reply in recovered.unanswered:
            self.add(ticket, reply, "update")
        for ticket, given in recovered.answered:
            entry = self._entries[ticket.request_id] = _Entry(ready(given), ticket, "update")
            self._schedule(entry, _KEEP_RECOVERED_SECONDS, self._expire_unread)

    async def wait(self, request_id: str, seconds: float) -> EncodedReply | None:
        """The reply, or None if it is not ready in time."""
        if request_id not in self._entries:
            raise NotFoundError(
                f"request {request_id!r} is not known: it has expired, or the server has restarted"
            )
        entry = self._entries[request_id]
        entry.polls += 1
        try:
            either: list[asyncio.Future[Any]] = [entry.task, self._stopped()]
            await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            entry.polls -= 1
        if not entry.task.done():
            return None
        if entry.file and self._scratch:
            reply: EncodedReply = await self._scratch.run(entry.file.read_bytes)
        else:
            reply = _reply_of(entry)
        self._mark_read(entry)
        return reply

    def cancel(self, request_id: str) -> None:
        if entry := self._entries.get(request_id):
            if entry.kind != "sample":
                raise UserError("only sampling requests can be cancelled")
            entry.task.cancel()
            entry.task.add_done_callback(
                lambda _: self._mark_read(entry)
            )  # the SDK does not fetch this reply

    def drop_samples(self, session_id: str, *, even_if_polled: bool) -> None:
        """Stops and forgets a session's samples. If its client comes back for one, the SDK sends it again."""
        for entry in list(self._entries.values()):
            ours = entry.kind == "sample" and entry.ticket.scope.startswith(f"{session_id}:")
            if ours and (even_if_polled or not entry.polls):
                entry.task.cancel()
                self._forget(entry)

    @property
    def saving(self) -> bool:
        return any(
            entry.kind == "save" and not entry.task.done() for entry in self._entries.values()
        )

    def end_polls(self) -> None:
        """Tells each client that is waiting to ask again, which it will do until a server is back."""
        self._stopped().set_result(None)

    def _stopped(self) -> asyncio.Future[None]:
        self._stop = self._stop or asyncio.get_running_loop().create_future()
        return self._stop

    def _is_current(self, entry: _Entry) -> bool:
        return self._entries.get(entry.ticket.request_id) is entry

    def _on_done(self, entry: _Entry) -> None:
        if not self._is_current(entry):
            return
        if entry.place:
            reply = _reply_of(
                entry
            )  # a client may well never fetch the few bytes that answer a step or a save
            entry.place.mark_unread(_size_of(reply), by_size_only=not isinstance(reply, bytes))
        if entry.is_read:  # a poll came between the end of the work and this callback
            self._mark_read(entry)
        else:
            self._schedule(entry, _ABANDONED_SECONDS, self._on_abandoned)

    def _mark_read(self, entry: _Entry) -> None:
        entry.is_read = True
        if self._is_current(entry):
            self._schedule(entry, self._keep_read_seconds, self._forget)
            self._cache(entry)

    def _cache(self, entry: _Entry) -> None:
        if entry.place:
            entry.place.mark_cached(lambda: self._forget(entry))

    def _on_abandoned(self, entry: _Entry) -> None:
        """A sample can be drawn again, but a training reply must be kept."""
        self._schedule(entry, _KEEP_UNREAD_SECONDS, self._expire_unread)
        if entry.kind == "sample":
            self._cache(entry)
        else:
            task = spawn(self._offload(entry))
            self._offloading.add(task)
            task.add_done_callback(self._offloading.discard)

    async def _offload(self, entry: _Entry) -> None:
        reply = _reply_of(entry)
        if self._scratch and isinstance(reply, bytes) and len(reply) > _ENTRY_BYTES:
            file = self._scratch.new_path() / "reply"
            try:
                await self._scratch.run(file.parent.mkdir)
                await self._scratch.run(lambda: file.write_bytes(reply))
            except OSError:  # so it stays in memory, and goes on counting
                self._scratch.delete(file.parent)
                return
            if not self._is_current(entry):
                self._scratch.delete(file.parent)
                return
            entry.file = file
            entry.task = ready(b"")
        if entry.place:
            entry.place.release()

    def _expire_unread(self, entry: _Entry) -> None:
        """The client of a parked session may be asleep, and will fetch its training replies when it wakes."""
        if entry.kind != "sample" and self._is_parked(session_of(entry.ticket.scope)):
            self._schedule(entry, _KEEP_RECOVERED_SECONDS, self._expire_unread)
        else:
            self._forget(entry)

    def _schedule(self, entry: _Entry, seconds: float, action: Callable[[_Entry], None]) -> None:
        if entry.timer:
            entry.timer.cancel()
        entry.timer = asyncio.get_running_loop().call_later(seconds, action, entry)

    def _forget(self, entry: _Entry) -> None:
        del self._entries[entry.ticket.request_id]
        if entry.timer:
            entry.timer.cancel()
        if entry.place:
            entry.place.release()
        if entry.file and self._scratch:
            self._scratch.delete(entry.file.parent)
        scope, number = entry.ticket.scope, entry.ticket.number
        if number is not None and entry.kind != "sample":
            self._forgotten[scope] = max(number, self._forgotten.get(scope, number))


def _reply_of(entry: _Entry) -> EncodedReply:
    return (
        failure("the request was cancelled", "user")
        if entry.task.cancelled()
        else entry.task.result()
    )


def _size_of(reply: EncodedReply) -> int:
    return _ENTRY_BYTES + (len(reply) if isinstance(reply, bytes) else 0)


def report_fault(what: str, error: BaseException) -> str:
    """Logs the traceback, and returns a message for the client that points to it and gives nothing else away."""
    fault_id = uuid.uuid4().hex[:12]
    logger.error("Fault %s in %s", fault_id, what, exc_info=error)
    return f"internal error {fault_id}; the server's log has the details under that id"


def attempt(
    request_id: str, start: Callable[[], tuple[Awaitable[T], Callable[[T], EncodedReply]]]
) -> asyncio.Future[EncodedReply]:
    """Calls `start` now, for the work and the encoder of its result. Any error becomes the reply."""

    def reply_to(error: Exception) -> EncodedReply:
        if isinstance(error, UserError):
            return failure(str(error), "user")
        return failure(report_fault(request_id, error), "server")

    async def reply() -> EncodedReply:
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
