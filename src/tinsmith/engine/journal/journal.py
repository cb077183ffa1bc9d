"""The journals of all open sessions, and their replay when the server starts."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from tinsmith.core.commands import Command, EncodedReply, RequestKey, error_reply
from tinsmith.core.errors import UserError, translate_os_errors
from tinsmith.engine.ids import model_id_of, session_of
from tinsmith.engine.journal.context import JournalContext
from tinsmith.engine.journal.model_journal import ModelJournal
from tinsmith.store.journal.logs import JournalFolder, ModelLog, SessionLog
from tinsmith.system.futures import KeyedLock, resolved, spawn, wait_until_done

logger = logging.getLogger(__name__)


@dataclass
class RecoveredRequests:
    """The requests from before a restart that clients may still poll for, or send again."""

    unanswered: list[tuple[RequestKey, Awaitable[EncodedReply]]] = field(default_factory=list)
    answered: list[tuple[RequestKey, EncodedReply]] = field(default_factory=list)
    # By model id, the highest sequence number that has been trimmed from the log. A request with
    # that number or a lower one is a retry, and must not run again.
    last_trimmed_numbers: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class SavedSession:
    """A session's own log, as read at start-up."""

    id: str
    events: list[dict[str, Any]]
    last_seen_at: float  # From `time.time`.


class Journal:
    """Keeps a log of events for each session, and a `ModelJournal` for each of its models."""

    def __init__(self, folder: JournalFolder, context: JournalContext) -> None:
        self._folder = folder
        self._context = context
        self._in_thread = context.scratch.run
        self._session_lock = KeyedLock()
        # These three are by session id.
        self._open_sessions: dict[str, dict[str, ModelJournal]] = {}  # And then by model id.
        self._replays: dict[str, list[asyncio.Future[Any]]] = {}  # Each model's `caught_up`.
        self._closing: dict[str, asyncio.Task[None]] = {}
        # By model id, the reply to every command of a model whose log could not be read.
        self._damaged_models: dict[str, EncodedReply] = {}

    async def open_session(self, session_id: str) -> None:
        await self._write(session_id, self._folder.session(session_id).create)
        self._open_sessions.setdefault(session_id, {})

    async def add_event(self, session_id: str, event: Mapping[str, Any]) -> None:
        await self._write(session_id, lambda: self._folder.session(session_id).add(event))

    async def touch(self, session_id: str) -> None:
        """Records that a session's client is alive."""
        if session_id in self._open_sessions:
            await self._write(session_id, self._folder.session(session_id).touch)

    def accept(self, command: Command) -> Awaitable[EncodedReply]:
        """Gives a command to its model's journal, which is new if the command creates it."""
        model_id = command.model_id
        if model_id in self._damaged_models:
            return resolved(self._damaged_models[model_id])
        session_id = session_of(model_id)
        models = self._open_sessions.get(session_id)
        if models is not None and model_id not in models and _creates_model(command):
            log = self._folder.session(session_id).model(str(command.key.number))
            models[model_id] = ModelJournal(model_id, log, self._context)
        if models and model_id in models:
            return models[model_id].accept(command)
        message = (
            f"model {model_id[:200]!r} is not loaded: it was never made, or its session has "
            "finished. Create a training client from its last saved state."
        )
        return resolved(error_reply(message, "user"))

    def models(self, session_id: str) -> list[ModelJournal]:
        return list(self._open_sessions.get(session_id, {}).values())

    async def wait_until_stored(self, model_id: str) -> None:
        """Waits until a model's accepted commands are on disk, or have failed to be written."""
        models = self._open_sessions.get(session_of(model_id), {})
        if model_id in models:
            await models[model_id].wait_until_stored()

    async def wait_until_replayed(self, session_id: str) -> None:
        """Waits until a session's models have replayed each command that was already answered."""
        await wait_until_done(*self._replays.get(session_id, ()))
        self._replays.pop(session_id, None)

    def close_session(self, session_id: str, *, succeeded: bool) -> asyncio.Task[None]:
        """Refuses a session's further commands, and starts to remove its models and its journal.

        `succeeded` says that its script ran to its end.
        """
        self._replays.pop(session_id, None)
        models = self._open_sessions.pop(session_id).values()
        task = spawn(self._close_session(session_id, models, succeeded=succeeded))
        self._closing[session_id] = task
        task.add_done_callback(lambda _: self._closing.pop(session_id))
        return task

    async def _close_session(
        self, session_id: str, models: Collection[ModelJournal], *, succeeded: bool
    ) -> None:
        are_saved = [await model.close(succeeded=succeeded) for model in models]
        has_damaged_model = session_id in map(session_of, self._damaged_models)
        log = self._folder.session(session_id)
        if all(are_saved) and not has_damaged_model:
            await self._write(session_id, log.delete)
        else:
            folder = await self._in_thread(log.set_aside)
            logger.warning("The journal of session %s is kept in %s.", session_id, folder)

    async def wait_until_closed(self, session_id: str) -> None:
        """Waits for the work that `close_session` began, if it has been called."""
        await wait_until_done(self._closing.get(session_id))

    async def snapshot_idle_models(self) -> None:
        """Takes a snapshot of each idle model, so the next start has nothing to replay for it."""
        all_models = [model for session in self._open_sessions for model in self.models(session)]
        for model in all_models:
            await model.snapshot_if_idle()

    async def saved_sessions(self) -> list[SavedSession]:
        """Reads the log of each session that was open when the last process ended."""
        sessions = []
        for log in await self._in_thread(self._folder.sessions):
            try:
                events = await self._in_thread(functools.partial(_read_or_repair_events, log))
                sessions.append(SavedSession(log.id, events, log.touched_at()))
            except (OSError, UserError) as error:
                logger.error(
                    "Session %s is not restored, and its journal is left as it is: %s",
                    log.id,
                    error,
                )
        return sessions

    async def replay_session(self, session_id: str, recovered: RecoveredRequests) -> set[str]:
        """Starts the replay of a saved session's models, and returns their ids.

        Their requests are added to `recovered`.
        """
        self._open_sessions[session_id] = {}
        self._replays[session_id] = []
        logs = await self._in_thread(self._folder.session(session_id).models)
        for number, log in logs.items():
            model_id = model_id_of(session_id, number)
            try:
                await self._replay_model(model_id, log, recovered)
            except Exception as error:  # One bad journal must not keep the server from starting.
                logger.error(
                    "Model %s of session %s is not restored: %s", number, session_id, error
                )
                self._damaged_models[model_id] = await self._salvage_model(model_id, log)
        return set(self._open_sessions[session_id])

    async def _replay_model(
        self, model_id: str, log: ModelLog, recovered: RecoveredRequests
    ) -> None:
        session_id = session_of(model_id)
        contents = await self._in_thread(log.read)
        await self._in_thread(functools.partial(log.delete_unused_folders, contents.base))
        model = ModelJournal(model_id, log, self._context)
        self._open_sessions[session_id][model_id] = model
        replay = model.replay(contents)
        self._replays[session_id].append(replay.caught_up)
        recovered.unanswered += replay.unanswered
        recovered.answered += contents.outcomes.values()
        if contents.base.last_number is not None:
            recovered.last_trimmed_numbers[model_id] = contents.base.last_number

    async def _salvage_model(self, model_id: str, log: ModelLog) -> EncodedReply:
        """Autosaves what it can of a model with a damaged log, and returns the error to give."""
        path = await self._context.autosaver.save_last_snapshot(model_id, log)
        source = "its last saved state"
        if path:
            source = f"its last snapshot, {path}, or from a later checkpoint"
        return error_reply(
            "this model's journal on the server is damaged. "
            f"Create a training client from {source}",
            "server",
        )

    async def _write(self, session_id: str, write: Callable[[], None]) -> None:
        """Runs a write to a session's log on a worker thread, after all earlier ones."""
        with translate_os_errors("the server could not record this request", hide_paths=True):
            async with self._session_lock(session_id):
                await self._in_thread(write)


def _creates_model(command: Command) -> bool:
    """Returns whether a command makes its model, whether newly or from a checkpoint.

    Such a command is numbered within its session, and its number ends the new model's id. All other
    commands are numbered within their model.
    """
    key = command.key
    if key.scope == command.model_id or key.number is None:
        return False
    return command.model_id == model_id_of(session_of(command.model_id), key.number)


def _read_or_repair_events(log: SessionLog) -> list[dict[str, Any]]:
    """Returns what can be read of a session's events.

    Its models have logs of their own, so damage to this one does not keep them from coming back.
    """
    try:
        return log.events()
    except UserError as error:
        logger.error("Session %s may have lost a sampling client, as its %s", log.id, error)
        log.repair()
        return log.events()
