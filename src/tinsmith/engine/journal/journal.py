"""The journals of all open sessions, and bringing them back when the server starts."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tinsmith.core.commands import Command, EncodedReply, RequestKey, failure
from tinsmith.core.errors import UserError
from tinsmith.engine.ids import model_id_of, session_of
from tinsmith.engine.journal.model_journal import Context, ModelJournal
from tinsmith.engine.model_queue import ended, ready, spawn
from tinsmith.store.journal.logs import JournalFolder, ModelLog, SessionLog
from tinsmith.system.futures import Turns

logger = logging.getLogger(__name__)


@dataclass
class Recovered:
    """What clients may still ask for, or send again."""

    unanswered: list[tuple[RequestKey, Awaitable[EncodedReply]]] = field(default_factory=list)
    answered: list[tuple[RequestKey, EncodedReply]] = field(default_factory=list)
    last_numbers: dict[str, int] = field(
        default_factory=dict
    )  # for each model, the highest that was trimmed


@dataclass(frozen=True)
class SavedSession:
    id: str
    events: list[dict[str, Any]]
    touched_at: float


class Journal:
    def __init__(self, folder: JournalFolder, context: Context) -> None:
        self._folder = folder
        self._context = context
        self._run = context.scratch.run
        self._turn = Turns()
        self._open: dict[str, dict[str, ModelJournal]] = {}
        self._replays: dict[str, list[asyncio.Future[Any]]] = {}
        self._damaged: dict[
            str, EncodedReply
        ] = {}  # the reply to any call of a model whose log could not be read
        self._closing: dict[str, asyncio.Task[None]] = {}

    async def open(self, session_id: str) -> None:
        await self._write(session_id, self._folder.session(session_id).create)
        self._open.setdefault(session_id, {})

    async def note(self, session_id: str, event: Mapping[str, Any]) -> None:
        await self._write(session_id, lambda: self._folder.session(session_id).add(event))

    async def touch(self, session_ids: Iterable[str]) -> None:
        """Records that these sessions are alive."""
        for session_id in list(session_ids):
            if session_id in self._open:
                await self._write(session_id, self._folder.session(session_id).touch)

    def accept(self, command: Command) -> Awaitable[EncodedReply]:
        model_id, session_id = command.model_id, session_of(command.model_id)
        models = self._open.get(session_id)
        ticket = command.key
        makes = (
            ticket.scope != model_id
            and ticket.number is not None
            and model_id == model_id_of(session_id, ticket.number)
        )
        if model_id in self._damaged:
            return ready(self._damaged[model_id])
        if makes and models is not None and model_id not in models:
            log = self._folder.session(session_id).model(str(ticket.number))
            models[model_id] = ModelJournal(model_id, log, self._context)
        if models and model_id in models:
            return models[model_id].accept(command)
        what = (
            f"model {model_id[:200]!r} is not loaded: it was never made, "
            "or its session has finished"
        )
        return ready(
            failure(f"{what}. Create a training client from its last saved state.", "user")
        )

    def models(self, session_id: str) -> list[ModelJournal]:
        return list(self._open.get(session_id, {}).values())

    async def stored(self, model_id: str) -> None:
        """Waits until all that has been accepted for the model is on disk, or has failed."""
        if model := self._open.get(session_of(model_id), {}).get(model_id):
            await ended(model.stored)

    async def replayed(self, session_id: str) -> None:
        """Waits until the session's models are where its client knows them to be."""
        await ended(*self._replays.get(session_id, ()))
        self._replays.pop(session_id, None)

    def close(self, session_id: str, *, completed: bool) -> asyncio.Task[None]:
        """Removes the session's models, and then its journal, when all that was accepted has run."""

        async def work(models: Collection[ModelJournal]) -> None:
            deletable = [await model.close(completed=completed) for model in models]
            log = self._folder.session(session_id)
            if session_id in map(session_of, self._damaged) or not all(deletable):
                logger.warning(
                    "The journal of session %s is kept in %s.",
                    session_id,
                    await self._run(log.set_aside),
                )
            else:
                await self._write(session_id, log.delete)

        self._replays.pop(session_id, None)
        task = spawn(work(self._open.pop(session_id).values()))
        self._closing[session_id] = task
        task.add_done_callback(lambda _: self._closing.pop(session_id))
        return task

    async def closed(self, session_id: str) -> None:
        """Waits for `close`, if it has been called."""
        await ended(self._closing.get(session_id))

    async def snapshot_idle_models(self) -> None:
        """So that the next start has nothing to replay for them."""
        for model in [model for models in self._open.values() for model in models.values()]:
            await model.snapshot_if_idle()

    async def saved_sessions(self) -> list[SavedSession]:
        saved = []
        for log in await self._run(self._folder.sessions):
            try:
                saved.append(
                    SavedSession(
                        log.id,
                        await self._run(functools.partial(_events_of, log)),
                        log.touched_at(),
                    )
                )
            except (OSError, UserError) as error:
                logger.error(
                    "Session %s is not restored, and its journal is left as it is: %s",
                    log.id,
                    error,
                )
        return saved

    async def revive(self, session_id: str, recovered: Recovered) -> set[str]:
        """Starts the replay of a saved session's models, and names them."""
        self._open[session_id], self._replays[session_id] = {}, []
        for number, log in (await self._run(self._folder.session(session_id).models)).items():
            model_id = model_id_of(session_id, number)
            try:
                await self._revive_model(model_id, log, recovered)
            except Exception as error:  # one model's journal must not keep the server from starting
                logger.error(
                    "Model %s of session %s is not restored: %s", number, session_id, error
                )
                self._damaged[model_id] = await self._rescue(model_id, log)
        return set(self._open[session_id])

    async def _rescue(self, model_id: str, log: ModelLog) -> EncodedReply:
        """Saves what it can of a model whose log is damaged, and returns the reply that tells its client."""
        path = await self._context.autosaves.save_last_snapshot(model_id, log)
        source = (
            f"its last snapshot, {path}, or from a later checkpoint"
            if path
            else "its last saved state"
        )
        return failure(
            "this model's journal on the server is damaged. "
            f"Create a training client from {source}",
            "server",
        )

    async def _revive_model(self, model_id: str, log: ModelLog, recovered: Recovered) -> None:
        contents, session_id = await self._run(log.read), session_of(model_id)
        await self._run(functools.partial(log.delete_unused_folders, contents.base))
        model = self._open[session_id][model_id] = ModelJournal(model_id, log, self._context)
        unanswered, caught_up = model.restore(contents)
        self._replays[session_id].append(caught_up)
        recovered.unanswered += unanswered
        recovered.answered += contents.outcomes.values()
        if contents.base.last_number is not None:
            recovered.last_numbers[model_id] = contents.base.last_number

    async def _write(self, session_id: str, work: Callable[[], None]) -> None:
        try:
            async with self._turn(session_id):
                await self._run(work)
        except OSError as error:
            raise UserError(
                f"the server could not record this request: {error.strerror}"
            ) from error


def _events_of(log: SessionLog) -> list[dict[str, Any]]:
    """A session's models have logs of their own, so damage to this one does not keep them from coming back."""
    try:
        return log.events()
    except UserError as error:
        logger.error("Session %s may have lost a sampling client, as its %s", log.id, error)
        log.repair()
        return log.events()
