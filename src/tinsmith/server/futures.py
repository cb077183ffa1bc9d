"""Keeps the reply of each accepted request for its client to poll, so a retry does not run twice.

Once its work is done, a reply goes one of three ways:

- It is fetched, kept a little longer in case it was lost on its way, and then forgotten.
- Nobody fetches it, and it is a sample's. It is then dropped when its memory is needed, because the
  SDK sends a forgotten sample again.
- Nobody fetches it, and it is a training request's, which cannot be run again. It moves to disk.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

from fastapi import HTTPException

from tinsmith.core.commands import EncodedReply, RequestKey, error_reply
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.engine.ids import session_of
from tinsmith.engine.journal.journal import RecoveredRequests
from tinsmith.server.backlog import Reservation
from tinsmith.server.errors import report_fault
from tinsmith.store.scratch import ScratchSpace
from tinsmith.system.futures import resolved, spawn

# A "sample" changes no state, so it may be cancelled, or run again. A "save" writes a checkpoint,
# and a server that is stopping waits for it. An "update" is any other training request.
RequestKind: TypeAlias = Literal["sample", "update", "save"]

_KEEP_FETCHED_SECONDS = 120
_KEEP_UNREAD_SECONDS = 24 * 3600
_KEEP_RECOVERED_SECONDS = 3600  # Nearly all were fetched, but the journal does not say which.
# After this, an unread reply stops counting, so that a dead script does not block its user's next.
_ABANDONED_SECONDS = 60
_ENTRY_OVERHEAD_BYTES = 2048  # About what an entry takes besides its reply.


@dataclass
class _FutureEntry:
    future: asyncio.Future[EncodedReply]
    key: RequestKey
    kind: RequestKind
    reservation: Reservation | None = None
    num_open_polls: int = 0
    was_fetched: bool = False
    reply_file: Path | None = None  # If it is set, this holds the reply in the place of `future`.
    timer: asyncio.TimerHandle | None = None

    @property
    def reply(self) -> EncodedReply:
        """The reply of work that is done."""
        if self.future.cancelled():
            return error_reply("the request was cancelled", "user")
        return self.future.result()


class FutureRegistry:
    """The accepted requests, by id.

    A reply counts against its user's limits until it is fetched.
    """

    def __init__(
        self,
        keep_fetched_seconds: float = _KEEP_FETCHED_SECONDS,
        *,
        scratch: ScratchSpace | None = None,
        is_session_offloaded: Callable[[str], bool] = lambda session_id: False,
    ) -> None:
        self.is_draining = False  # The server is stopping, and accepts nothing new.
        self._keep_fetched_seconds = keep_fetched_seconds
        self._scratch = scratch
        self._is_session_offloaded = is_session_offloaded
        self._entries: dict[str, _FutureEntry] = {}
        # By scope, the highest number of a training request whose reply has been forgotten.
        self._last_forgotten_numbers: dict[str, int] = {}
        self._polls_ended: asyncio.Future[None] | None = None
        self._offload_tasks: set[asyncio.Task[None]] = set()

    def has_request(self, request_id: str) -> bool:
        return request_id in self._entries

    def is_new(self, key: RequestKey) -> bool:
        """Returns False for a retry, even one whose reply has been forgotten. It must not run.

        Raises a 503 for a new request while the server is stopping, which the SDK retries for five
        minutes.
        """
        if key.request_id in self._entries:
            return False
        last_forgotten = self._last_forgotten_numbers.get(key.scope)
        if key.number is not None and last_forgotten is not None and key.number <= last_forgotten:
            return False
        if self.is_draining:
            raise HTTPException(503, "the server is stopping")
        return True

    def add(
        self,
        key: RequestKey,
        reply: Awaitable[EncodedReply],
        kind: RequestKind,
        reservation: Reservation | None = None,
    ) -> None:
        """Registers an accepted request, and takes over its reservation in the user's backlog."""
        entry = _FutureEntry(asyncio.ensure_future(reply), key, kind, reservation)
        self._entries[key.request_id] = entry
        if reservation:
            reservation.keep_after_response()
        entry.future.add_done_callback(lambda _: self._on_done(entry))

    def add_recovered(self, recovered: RecoveredRequests) -> None:
        """Registers the training requests that the previous process accepted."""
        self._last_forgotten_numbers |= recovered.last_trimmed_numbers
        for key, pending_reply in recovered.unanswered:
            self.add(key, pending_reply, "update")
        for key, reply in recovered.answered:
            entry = _FutureEntry(resolved(reply), key, "update")
            self._entries[key.request_id] = entry
            self._set_timer(entry, _KEEP_RECOVERED_SECONDS, self._expire_unread)

    async def poll(self, request_id: str, timeout: float) -> EncodedReply | None:
        """Returns a request's reply, or None if it is not ready within `timeout` seconds."""
        if request_id not in self._entries:
            raise NotFoundError(
                f"request {request_id!r} is not known: it has expired, or the server has restarted"
            )
        entry = self._entries[request_id]
        entry.num_open_polls += 1
        try:
            wakers: list[asyncio.Future[Any]] = [entry.future, self._polls_ended_future()]
            await asyncio.wait(wakers, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            entry.num_open_polls -= 1
        if not entry.future.done():
            return None
        reply: EncodedReply
        if entry.reply_file and self._scratch:
            reply = await self._scratch.run(entry.reply_file.read_bytes)
        else:
            reply = entry.reply
        self._mark_fetched(entry)
        return reply

    def cancel(self, request_id: str) -> None:
        """Cancels a sample, if it is known. Raises `UserError` for any other request."""
        entry = self._entries.get(request_id)
        if entry is None:
            return
        if entry.kind != "sample":
            raise UserError("only sampling requests can be cancelled")
        entry.future.cancel()
        # The SDK does not fetch the reply to a request that it has cancelled.
        entry.future.add_done_callback(lambda _: self._mark_fetched(entry))

    def drop_samples(self, session_id: str, *, even_if_polled: bool) -> None:
        """Stops and forgets a session's samples. If the SDK still wants one, it sends it again."""
        for entry in list(self._entries.values()):
            is_match = entry.kind == "sample" and entry.key.scope.startswith(f"{session_id}:")
            if is_match and (even_if_polled or not entry.num_open_polls):
                entry.future.cancel()
                self._forget(entry)

    @property
    def has_running_saves(self) -> bool:
        entries = self._entries.values()
        return any(entry.kind == "save" and not entry.future.done() for entry in entries)

    def end_polls(self) -> None:
        """Makes every poll return at once. The SDK then polls again until a server is back."""
        self._polls_ended_future().set_result(None)

    def _polls_ended_future(self) -> asyncio.Future[None]:
        if self._polls_ended is None:  # It can be made only within the event loop.
            self._polls_ended = asyncio.get_running_loop().create_future()
        return self._polls_ended

    def _is_current(self, entry: _FutureEntry) -> bool:
        """Returns whether an entry has been neither forgotten nor replaced by a retry."""
        return self._entries.get(entry.key.request_id) is entry

    def _on_done(self, entry: _FutureEntry) -> None:
        if not self._is_current(entry):
            return
        if entry.reservation:
            reply = entry.reply
            if isinstance(reply, bytes):
                entry.reservation.mark_unread(_ENTRY_OVERHEAD_BYTES + len(reply))
            else:
                # A client may well never fetch the short JSON that answers a step or a save.
                entry.reservation.mark_unread(_ENTRY_OVERHEAD_BYTES, bytes_only=True)
        if entry.was_fetched:  # A poll came between the end of the work and this callback.
            self._mark_fetched(entry)
        else:
            self._set_timer(entry, _ABANDONED_SECONDS, self._on_abandoned)

    def _mark_fetched(self, entry: _FutureEntry) -> None:
        entry.was_fetched = True
        if self._is_current(entry):
            self._set_timer(entry, self._keep_fetched_seconds, self._forget)
            self._make_evictable(entry)

    def _make_evictable(self, entry: _FutureEntry) -> None:
        if entry.reservation:
            entry.reservation.mark_cached(lambda: self._forget(entry))

    def _on_abandoned(self, entry: _FutureEntry) -> None:
        """Stops counting a reply that nobody has fetched. Only a sample's may then be dropped."""
        self._set_timer(entry, _KEEP_UNREAD_SECONDS, self._expire_unread)
        if entry.kind == "sample":
            self._make_evictable(entry)
        else:
            task = spawn(self._offload_reply(entry))
            self._offload_tasks.add(task)
            task.add_done_callback(self._offload_tasks.discard)

    async def _offload_reply(self, entry: _FutureEntry) -> None:
        """Stops counting a training reply against its user, after moving a large one to disk."""
        reply = entry.reply
        if self._scratch and isinstance(reply, bytes) and len(reply) > _ENTRY_OVERHEAD_BYTES:
            folder = self._scratch.new_path()
            file = folder / "reply"
            try:
                await self._scratch.run(folder.mkdir)
                await self._scratch.run(lambda: file.write_bytes(reply))
            except OSError:  # The reply stays in memory, and goes on counting.
                self._scratch.delete(folder)
                return
            if not self._is_current(entry):
                self._scratch.delete(folder)
                return
            entry.reply_file = file
            entry.future = resolved(b"")
        if entry.reservation:
            entry.reservation.release()

    def _expire_unread(self, entry: _FutureEntry) -> None:
        # An offloaded session's client may be asleep, and wants its training replies on waking.
        if entry.kind != "sample" and self._is_session_offloaded(session_of(entry.key.scope)):
            self._set_timer(entry, _KEEP_RECOVERED_SECONDS, self._expire_unread)
        else:
            self._forget(entry)

    def _set_timer(
        self, entry: _FutureEntry, seconds: float, action: Callable[[_FutureEntry], None]
    ) -> None:
        """Schedules the next thing to happen to an entry, in the place of any earlier one."""
        if entry.timer:
            entry.timer.cancel()
        entry.timer = asyncio.get_running_loop().call_later(seconds, action, entry)

    def _forget(self, entry: _FutureEntry) -> None:
        key = entry.key
        del self._entries[key.request_id]
        if entry.timer:
            entry.timer.cancel()
        if entry.reservation:
            entry.reservation.release()
        if entry.reply_file and self._scratch:
            self._scratch.delete(entry.reply_file.parent)
        if key.number is not None and entry.kind != "sample":
            previous = self._last_forgotten_numbers.get(key.scope, key.number)
            self._last_forgotten_numbers[key.scope] = max(previous, key.number)


@dataclass(frozen=True)
class StartedWork:
    """A request's work, and the function that turns its result into the reply."""

    result: Awaitable[Any]
    encode: Callable[[Any], EncodedReply]


def start_and_encode(
    request_id: str, start: Callable[[], StartedWork]
) -> asyncio.Future[EncodedReply]:
    """Calls `start` now, and returns the future of the reply. Cancelling that cancels the work.

    An error from starting, running or encoding the work becomes the reply.
    """
    try:
        work = start()
    except Exception as error:
        return resolved(_reply_for_error(request_id, error))
    result = asyncio.ensure_future(work.result)

    async def encode_when_done() -> EncodedReply:
        try:
            return work.encode(await result)
        except Exception as error:
            return _reply_for_error(request_id, error)

    reply = asyncio.create_task(encode_when_done())
    reply.add_done_callback(lambda _: result.cancel())
    return reply


def _reply_for_error(request_id: str, error: Exception) -> EncodedReply:
    if isinstance(error, UserError):
        return error_reply(str(error), "user")
    return error_reply(report_fault(request_id, error), "server")
