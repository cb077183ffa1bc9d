"""Finishes a session only after the calls that its script made before closing it.

The SDK sends a model's calls one at a time, each when the last is acknowledged. Its request to
finish overtakes the calls that it has yet to send, and once that is answered the SDK sends nothing
more. So the answer is held back until no call has arrived for a while.
"""

import asyncio
import contextlib
import time

from fastapi import HTTPException

from tinsmith.engine.journal.model_journal import ModelJournal
from tinsmith.server.state import ServerState
from tinsmith.system.futures import spawn

_HOLD_REQUEST_SECONDS = 40  # The SDK gives up on one request after 60.
_MAX_WAIT_SECONDS = 240  # For all of the SDK's tries together. It makes 11, and then raises.
_MAX_WAIT_IF_INTERRUPTED_SECONDS = 3  # Whoever pressed Ctrl-C is waiting.
# The script did not ask for an autosave, so a slow one goes on after the answer.
_AUTOSAVE_WAIT_SECONDS = 2

# How long a session must be quiet before the SDK is taken to have nothing more to send.
_QUIET_SECONDS = 0.1
_QUIET_AFTER_CALL_SECONDS = 0.5
# After a forward pass the client may be computing a custom loss, with the backward pass to follow.
_QUIET_AFTER_FORWARD_SECONDS = 10.0


class SessionFinisher:
    """Answers the requests to finish a session, over as many retries as that takes."""

    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._tasks: dict[str, asyncio.Task[None]] = {}  # By session id, as is the next.
        # What `_idle_models` gave at the first request, so that calls since then are noticed.
        self._idle_at_first_request: dict[str, dict[ModelJournal, int]] = {}

    def require_one_retry(self, session_id: str) -> None:
        """Raises a 408 for the SDK's first request to finish, so that it sends another.

        The first can arrive while the SDK's event loop is still encoding a large batch, for any
        length of time. The retry comes from that same loop, so by then the batch is on its way.
        """
        has_models = bool(self._state.journal.models(session_id))
        if has_models and session_id not in self._idle_at_first_request:
            self._idle_at_first_request[session_id] = self._idle_models(session_id)
            headers = {"Retry-After-Ms": "10"}
            raise HTTPException(408, "the session's calls may still be arriving", headers)

    async def finish(
        self, session_id: str, user: str, reason: str | None, detail: str | None
    ) -> None:
        """Returns once a session has finished, or raises a status on which the SDK asks again."""
        task = self._tasks.get(session_id)
        if task is None:
            task = spawn(self._finish(session_id, user, reason, detail))
            self._tasks[session_id] = task
            task.add_done_callback(lambda _: self._tasks.pop(session_id))
        await asyncio.wait([task], timeout=_HOLD_REQUEST_SECONDS)
        if not task.done():
            raise HTTPException(408, "the session's calls are still running")
        task.result()

    async def _finish(
        self, session_id: str, user: str, reason: str | None, detail: str | None
    ) -> None:
        """Waits for quiet, and finishes the session. Work that outlasts the wait still runs."""
        state = self._state
        state.futures.drop_samples(session_id, even_if_polled=True)
        if state.journal.models(session_id):
            is_interrupted = reason == "interrupted"
            timeout = _MAX_WAIT_IF_INTERRUPTED_SECONDS if is_interrupted else _MAX_WAIT_SECONDS
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wait_until_quiet(session_id, user), timeout)
            # The session may be quiet only because a stopping server is putting off its calls.
            if state.futures.is_draining:
                raise HTTPException(503, "the server is stopping")
        await state.session_manager.finish(session_id, reason, detail)
        self._idle_at_first_request.pop(session_id, None)
        state.futures.drop_samples(session_id, even_if_polled=True)
        with contextlib.suppress(TimeoutError):
            closing = state.journal.wait_until_closed(session_id)
            await asyncio.wait_for(closing, _AUTOSAVE_WAIT_SECONDS)

    async def _wait_until_quiet(self, session_id: str, user: str) -> None:
        """Waits until a session's commands have run, and no more have come for a while."""
        journal = self._state.journal
        backlog = self._state.backlogs.training
        # For each model, its last command's index when it was last seen to be idle.
        idle_at_index = self._idle_at_first_request.get(session_id, self._idle_models(session_id))
        quiet_until: dict[ModelJournal, float] = {}

        def has_had_commands(model: ModelJournal) -> bool:
            return model.last_index != idle_at_index.get(model)

        while True:
            for model in journal.models(session_id):
                if has_had_commands(model):
                    await model.wait_until_idle()
                    idle_at_index[model] = model.last_index
                    quiet_until[model] = time.monotonic() + _quiet_seconds(model)
            await asyncio.sleep(_QUIET_SECONDS)
            # Which session a request belongs to shows only once its body has been read.
            await backlog.wait_for_arrivals(user)
            # The SDK sleeps before it retries a call that found the queue full or the server down.
            earliest_finish = max(
                backlog.retries_expected_until(user),
                self._state.session_manager.retries_expected_until(session_id),
                *quiet_until.values(),
            )
            is_unchanged = not any(map(has_had_commands, journal.models(session_id)))
            if is_unchanged and time.monotonic() >= earliest_finish:
                return

    def _idle_models(self, session_id: str) -> dict[ModelJournal, int]:
        """Returns the index of the last command of each of a session's idle models."""
        models = self._state.journal.models(session_id)
        return {model: model.last_index for model in models if not model.is_busy}


def _quiet_seconds(model: ModelJournal) -> float:
    if model.last_effect == "read":
        return _QUIET_AFTER_FORWARD_SECONDS
    return _QUIET_AFTER_CALL_SECONDS
