"""Finishes a session only after the calls that its script made before closing it.

The SDK sends a model's calls one at a time, each when the last is acknowledged. Its request to finish does not wait in
that line, and once it is answered the SDK sends nothing more. So the answer is held until the line has run dry.
"""

import asyncio
import contextlib
import time

from fastapi import HTTPException

from tinsmith.engine.journal.model_journal import ModelJournal
from tinsmith.engine.model_queue import spawn
from tinsmith.engine.sessions import Sessions
from tinsmith.server.backlog import Backlog
from tinsmith.server.futures import Futures

_HOLD_SECONDS = 40  # the SDK gives up on one request after 60
_PATIENCE_SECONDS = 240  # for all its tries together. It makes 11, and raises if they fail.
_INTERRUPTED_SECONDS = 3  # whoever pressed Ctrl-C is waiting
_AUTOSAVE_SECONDS = 2  # the script did not ask for it, so a slow one goes on after the answer

# How long a session must be quiet before the SDK is taken to have nothing more to send.
_QUIET_SECONDS = 0.1
_QUIET_AFTER_CALLS_SECONDS = 0.5
_QUIET_AFTER_FORWARD_SECONDS = (
    10.0  # the client may be computing a custom loss, with the backward pass to follow
)


class Finishing:
    def __init__(self, sessions: Sessions, futures: Futures, training: Backlog) -> None:
        self._sessions = sessions
        self._futures = futures
        self._training = training
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._idle_at_first: dict[
            str, dict[ModelJournal, int]
        ] = {}  # see `_idle_models`, at a session's first request

    def sync_with_sdk(self, session_id: str) -> None:
        """Has the SDK repeat its first request to finish.

        That request can arrive while the SDK's event loop is still encoding a large batch, for any length of time. The
        repeat comes from the same loop, so by then the batch is on its way.
        """
        if self._sessions.journal.models(session_id) and session_id not in self._idle_at_first:
            self._idle_at_first[session_id] = self._idle_models(session_id)
            raise HTTPException(
                408, "the session's calls may still be arriving", {"Retry-After-Ms": "10"}
            )

    async def finish(
        self, session_id: str, user: str, reason: str | None, detail: str | None
    ) -> None:
        """Returns when the session has finished. Until then it raises statuses on which the SDK asks again."""
        task = self._tasks.get(session_id)
        if task is None:
            task = self._tasks[session_id] = spawn(self._finish(session_id, user, reason, detail))
            task.add_done_callback(lambda _: self._tasks.pop(session_id))
        await asyncio.wait([task], timeout=_HOLD_SECONDS)
        if not task.done():
            raise HTTPException(408, "the session's calls are still running")
        task.result()

    async def _finish(
        self, session_id: str, user: str, reason: str | None, detail: str | None
    ) -> None:
        """Work that outlasts the patience still runs, after the client has gone."""
        patience = _INTERRUPTED_SECONDS if reason == "interrupted" else _PATIENCE_SECONDS
        self._futures.drop_samples(session_id, even_if_polled=True)
        if self._sessions.journal.models(session_id):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._until_quiet(session_id, user), patience)
            if (
                self._futures.draining
            ):  # the session may be quiet only because its calls are being put off
                raise HTTPException(503, "the server is stopping")
        await self._sessions.finish(session_id, reason, detail)
        self._idle_at_first.pop(session_id, None)
        self._futures.drop_samples(session_id, even_if_polled=True)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._sessions.closed(session_id), _AUTOSAVE_SECONDS)

    async def _until_quiet(self, session_id: str, user: str) -> None:
        """Returns when the session's work has run, and nothing more has come for a while."""
        journal = self._sessions.journal
        seen = self._idle_at_first.get(session_id, self._idle_models(session_id))
        quiet_until: dict[ModelJournal, float] = {}
        while True:
            for model in journal.models(session_id):
                if model.accepted != seen.get(model):
                    await model.idle()
                    seen[model] = model.accepted
                    quiet_until[model] = time.monotonic() + _quiet_seconds(model)
            await asyncio.sleep(_QUIET_SECONDS)
            await self._training.arrived(
                user
            )  # whose session a request is of shows only when its body has been read
            # The SDK sleeps before it repeats a call that a full queue refused, or that found the server down.
            repeats_until = [
                self._training.repeats_until(user),
                self._sessions.repeats_until(session_id),
            ]
            unchanged = all(
                model.accepted == seen.get(model) for model in journal.models(session_id)
            )
            if unchanged and time.monotonic() >= max(*repeats_until, *quiet_until.values()):
                return

    def _idle_models(self, session_id: str) -> dict[ModelJournal, int]:
        """Returns the number of calls that each idle model of the session has accepted."""
        return {
            model: model.accepted
            for model in self._sessions.journal.models(session_id)
            if not model.is_busy
        }


def _quiet_seconds(model: ModelJournal) -> float:
    return (
        _QUIET_AFTER_FORWARD_SECONDS if model.last_effect == "read" else _QUIET_AFTER_CALLS_SECONDS
    )
