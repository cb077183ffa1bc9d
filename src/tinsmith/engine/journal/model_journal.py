"""One model's commands: each is on disk before it runs, and they are trimmed behind a snapshot now and then."""

import asyncio
import contextlib
import dataclasses
import errno
import functools
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from tinsmith.core.commands import Command, Effect, EncodedReply, RequestKey, failure, has_failed
from tinsmith.core.errors import UserError
from tinsmith.engine.journal.autosave import Autosaves
from tinsmith.engine.journal.poison_requests import Release, Suspects, fingerprint
from tinsmith.engine.model_queue import ModelQueue, ended, ready, spawn
from tinsmith.engine.registry import EngineRegistry
from tinsmith.engine.samplers import SamplerRegistry
from tinsmith.store.checkpoints import files
from tinsmith.store.journal.logs import LogBase, ModelLog, ModelLogContents
from tinsmith.store.scratch import ScratchSpace

logger = logging.getLogger(__name__)

T = TypeVar("T")

_COST_FACTOR = 25  # the wait between snapshots is at least this many times what one takes
_RETRY_SECONDS = 1.0


@dataclass(frozen=True)
class Context:
    """What the journals of all models share."""

    start: Callable[
        [Command], Awaitable[EncodedReply]
    ]  # gives the command its place in the model's queue at once
    is_wanted: Callable[[str], bool]  # whether a client may still ask for this request's reply
    engines: EngineRegistry
    samplers: SamplerRegistry
    scratch: ScratchSpace
    suspects: Suspects
    autosaves: Autosaves
    interval: float
    snapshots: set[asyncio.Task[None]] = field(
        default_factory=set
    )  # each holds a copy of a model in memory


class ModelJournal:
    def __init__(self, model_id: str, log: ModelLog, context: Context) -> None:
        self._id = model_id
        self._log = log
        self._context = context
        self._writing = asyncio.Lock()
        self.accepted = 0  # the index of the last command
        self.last_effect: Effect | None = None
        # The model has unsaved steps if the first is above the second. They are as in `LogBase`.
        self._last_step = 0
        self._last_save = 0
        self._last_export = 0  # the index of the last save of the weights without the optimizer
        self._autosaving = asyncio.Lock()
        self._reached = LogBase()  # as far as commands have had their turn
        self._trimmed = 0
        self._broken: EncodedReply | None = None
        # Each is the last of a chain.
        self.stored: asyncio.Future[Any] | None = None
        self._fed: asyncio.Future[Any] | None = None
        self._snapshot: asyncio.Task[None] | None = None
        self._unsettled: dict[int, asyncio.Future[Any]] = {}
        self._interval = context.interval
        self._due = False
        self._timer: asyncio.TimerHandle | None = None

    def accept(self, command: Command) -> Awaitable[EncodedReply]:
        """The command is safe once `stored` is done."""
        self.accepted += 1
        self.stored = spawn(
            self._write(functools.partial(self._log.add_command, self.accepted, command))
        )
        return self._run(self.accepted, command, self.stored, None)

    @property
    def is_busy(self) -> bool:
        return any(
            future and not future.done() for future in (self._fed, *self._unsettled.values())
        )

    async def idle(self) -> None:
        """Waits until every accepted command has its reply."""
        while self.is_busy:
            await ended(self._fed, *self._unsettled.values())

    async def autosave(self, *, completed: bool = False) -> bool:
        """Makes a checkpoint of any steps that none holds, and says whether all are now saved.

        A script that has `completed` will not train on, so for it a checkpoint without the optimizer is enough.
        """
        async with self._autosaving:
            await self.idle()
            if self._broken:
                return False
            last_save = max(self._last_save, self._last_export) if completed else self._last_save
            if self._last_step <= last_save or self._id not in self._context.engines.holding(
                self._id
            ):
                return True
            return await self._context.autosaves.save(self._id, self._last_step)

    def restore(
        self, contents: ModelLogContents
    ) -> tuple[list[tuple[RequestKey, Awaitable[EncodedReply]]], asyncio.Future[Any]]:
        """Starts from the base, and runs the commands since.

        Returns the replies that were never given, and a future for when the model is where its client knows it to be.
        """
        base = self._reached = contents.base
        self._trimmed, self.accepted = base.index, max([base.index, *contents.commands])
        self._last_step = base.index if base.last_step is None else base.last_step
        self._last_save = base.last_save
        caught_up = self._fed = spawn(self._adopt(base))
        unanswered: list[tuple[RequestKey, Awaitable[EncodedReply]]] = []
        for index, command in contents.commands.items():
            known = contents.outcomes[index][1] if index in contents.outcomes else None
            if known is not None and command.effect == "load" and not has_failed(known):
                known = None  # it is answered only once it has been trimmed
                del contents.outcomes[index]
            reply = self._run(index, command, None, known)
            if known is None:
                unanswered.append((command.key, reply))
            else:
                caught_up = self._fed
        return unanswered, caught_up

    async def snapshot_if_idle(self) -> None:
        """Leaves nothing to replay, unless commands are still running."""
        if not self._unsettled and self._id in (engine := self._context.engines.holding(self._id)):
            await engine.in_turn(self._id, lambda model: self._take_snapshot(model, now=True))
        await ended(self._snapshot)
        with contextlib.suppress(OSError):
            await self._write(self._log.write_pending)

    async def close(self, *, completed: bool) -> bool:
        """Removes the model, when all that was accepted has run. Says whether its journal can be deleted."""
        saved = await self.autosave(completed=completed)
        if self._broken:
            await ended(self._snapshot)
            await self._context.autosaves.save_last_snapshot(self._id, self._log)
        if self._id in (engine := self._context.engines.holding(self._id)):
            await engine.remove_model(self._id)
        await ended(*self._unsettled.values(), self._snapshot)
        if self._timer:
            self._timer.cancel()
        return saved

    async def _adopt(self, base: LogBase) -> None:
        """The model stays on disk until it is used."""
        if base.state is None:
            return
        context, state = self._context, self._log.folder / base.state

        async def link() -> Path:
            warned = False
            while True:
                try:
                    return await context.scratch.link(state)
                except OSError as error:
                    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                        raise
                    if not warned:
                        logger.warning("Model %s waits for room on the disk.", self._id)
                    warned = True
                    await asyncio.sleep(_RETRY_SECONDS)

        async def count(model: ModelQueue) -> None:
            model.failed_passes = base.failed_passes

        try:
            manifest = await context.scratch.run(lambda: files.read_manifest(state))
            engine = context.engines.of_weights(manifest.base_model, manifest.base_fingerprint)
            engine.check_base(manifest.base_fingerprint)
            await context.samplers.restore(engine, self._id, base, self._log.folder)
            await engine.adopt_model(self._id, manifest.spec, link)
            await engine.in_turn(self._id, count)
        except (OSError, UserError) as error:
            self._break(getattr(error, "strerror", None) or str(error))

    def _run(
        self,
        index: int,
        command: Command,
        stored: asyncio.Future[None] | None,
        known: EncodedReply | None,
    ) -> asyncio.Future[EncodedReply]:
        """`known` is the reply that the command has had, if it is being replayed."""
        self.last_effect = command.effect
        fed = self._fed = spawn(self._feed(self._fed, index, command, stored, known))

        async def reply() -> EncodedReply:
            settled: Awaitable[EncodedReply] = await fed
            return await settled

        return spawn(reply())

    async def _feed(
        self,
        previous: asyncio.Future[Any] | None,
        index: int,
        command: Command,
        stored: asyncio.Future[None] | None,
        known: EncodedReply | None,
    ) -> Awaitable[EncodedReply]:
        """Hands the command to the engine, after those before it."""
        await ended(previous)
        del previous
        work, release = await self._begin(command, stored, known)
        if (
            stored and stored.exception()
        ):  # the journal has no trace of it, and so must have no outcome
            known = await work
        settled = self._unsettled[index] = spawn(
            self._settle(index, command, work, known, skipped=release is None)
        )
        settled.add_done_callback(lambda _: self._unsettled.pop(index))
        if command.effect in ("create", "load"):
            await ended(settled)  # only then is there a model for the next command

        async def after(model: ModelQueue | None) -> None:
            if (
                command.effect != "save"
            ):  # so that no command is answered before an earlier failure is on disk
                await ended(settled)
            self._reach(index, command)
            if model:
                model.failed_passes += (
                    release is None and command.effect == "gradient" and has_failed(await work)
                )
                await self._take_snapshot(model, now=loaded)

        loaded = command.effect == "load" and not has_failed(settled.result())
        engine = self._context.engines.holding(self._id)
        turn = asyncio.ensure_future(
            engine.in_turn(self._id, after) if self._id in engine else after(None)
        )
        if release:
            spawn(ended(turn, settled)).add_done_callback(lambda _: release())
        if known is not None or loaded:
            await turn  # if it turns out to have failed, nothing may run after it
        return (
            ready(await self._confirm_load(index, command, settled.result())) if loaded else settled
        )

    async def _confirm_load(
        self, index: int, command: Command, reply: EncodedReply
    ) -> EncodedReply:
        """A load counts only once a snapshot has it, because its checkpoint may change or go before a replay."""
        await ended(self._snapshot)
        if self._trimmed < index:
            message = (
                "the server could not write down the loaded model, perhaps because its disk is full"
            )
            reply = self._broken = failure(
                f"{message}. Create a training client from the checkpoint again", "server"
            )
            await self._record(index, command, reply)
        return reply

    async def _begin(
        self, command: Command, stored: asyncio.Future[None] | None, known: EncodedReply | None
    ) -> tuple[Awaitable[EncodedReply], Release | None]:
        """There is nothing to release if the command is answered without being run."""
        if known is not None and (has_failed(known) or command.effect in ("read", "save")):
            return ready(known), None
        try:
            if stored:
                await stored
            if self._broken:
                return ready(self._broken), None
            release = await self._context.suspects.admit(fingerprint(command.key.nonce.encode()))
        except OSError as error:
            return ready(
                failure(f"the server could not record this request: {error.strerror}", "server")
            ), None
        except UserError as error:
            if known is not None:
                self._break(str(error))
            return ready(failure(str(error), "user")), None
        return self._context.start(command), release

    async def _settle(
        self,
        index: int,
        command: Command,
        work: Awaitable[EncodedReply],
        known: EncodedReply | None,
        *,
        skipped: bool,
    ) -> EncodedReply:
        reply = await work
        if not has_failed(reply):
            self._note_progress(index, command)
        if known is not None:
            if isinstance(reply, dict) and has_failed(reply) and not skipped:
                self._break(reply["error"])
            return known
        await self._record(index, command, reply)
        return reply

    def _note_progress(self, index: int, command: Command) -> None:
        if command.kind == "optim_step":
            self._last_step = max(self._last_step, index)
        elif command.kind in ("save_weights", "load_weights"):
            self._last_save = max(self._last_save, index)
        elif command.effect == "save":
            self._last_export = max(self._last_export, index)

    async def _record(self, index: int, command: Command, reply: EncodedReply) -> None:
        # A success would come again from a replay. A failure might not, and a save must not be made twice.
        flush = has_failed(reply) or command.effect == "save"
        try:
            await self._write(lambda: self._log.add_outcome(index, command.key, reply, flush=flush))
        except OSError as error:
            logger.warning(
                "The outcome of %s is not recorded yet: %s",
                command.key.request_id,
                error.strerror,
            )

    def _break(self, cause: str) -> None:
        """The journal is then left whole, so that the next start can try again."""
        if not self._broken:
            logger.error("Model %s cannot be rebuilt from its journal: %s", self._id, cause)
            message = f"this model could not be rebuilt after the server restarted ({cause})"
            self._broken = failure(
                f"{message}. Create a training client from its last saved state", "server"
            )

    def _reach(self, index: int, command: Command) -> None:
        numbers = [
            self._reached.last_number,
            command.key.number if command.key.scope == self._id else None,
        ]
        last = max((number for number in numbers if number is not None), default=None)
        self._reached = dataclasses.replace(self._reached, index=index, last_number=last)
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(self._interval, self._fall_due)

    def _fall_due(self) -> None:
        """A busy model takes the snapshot after its next command, and an idle one here."""
        self._due, self._timer = True, None
        if self._id in (engine := self._context.engines.holding(self._id)):
            engine.in_turn(self._id, functools.partial(self._take_snapshot, now=False))

    async def _take_snapshot(self, model: ModelQueue, *, now: bool) -> None:
        """Copies the state, in the model's turn. It is written while training goes on."""
        context = self._context
        if now:
            await ended(self._snapshot)
        if self._broken or self._reached.index == self._trimmed or not (now or self._due):
            return
        if not now and (context.snapshots or context.suspects.isolating):
            self._timer = self._timer or asyncio.get_running_loop().call_later(
                _RETRY_SECONDS, self._fall_due
            )
            return
        if self._timer:
            self._timer.cancel()
        self._due, self._timer = False, None
        copied = asyncio.get_running_loop().create_future()
        self._snapshot = spawn(self._write_snapshot(model, copied))
        context.snapshots.add(self._snapshot)
        self._snapshot.add_done_callback(context.snapshots.discard)
        await asyncio.wait([copied, self._snapshot], return_when=asyncio.FIRST_COMPLETED)

    async def _write_snapshot(self, model: ModelQueue, copied: asyncio.Future[None]) -> None:
        context, folder = self._context, self._log.new_folder()
        base = dataclasses.replace(
            self._reached, state=folder.name, failed_passes=model.failed_passes
        )
        published = context.samplers.made_by(self._id)
        try:
            with contextlib.ExitStack() as stack, contextlib.ExitStack() as unless_written:
                stack.callback(context.suspects.hold(fingerprint(b"snapshot", self._id.encode())))
                unless_written.callback(context.scratch.delete, folder)
                started = time.monotonic()
                await model.write_state(folder, lambda: copied.set_result(None))
                cost = time.monotonic() - started
                base = await context.samplers.keep(published, base, self._log.folder)
                # Every published adapter is written in the end, so waiting saves nothing. Whole models soon expire.
                cost = cost if model.spec.is_lora else time.monotonic() - started
                self._interval = max(context.interval, _COST_FACTOR * cost)
                unless_written.pop_all()
            await ended(
                *(settled for index, settled in self._unsettled.items() if index <= base.index)
            )
            base = dataclasses.replace(base, last_step=self._last_step, last_save=self._last_save)
            await self._write(lambda: self._log.trim(base, context.is_wanted))
            self._trimmed = base.index
            await context.scratch.run(lambda: self._log.delete_unused_folders(base))
        except Exception as error:
            expected = isinstance(error, OSError | UserError)
            logger.warning(
                "The journal of %s grows, as a snapshot failed: %s",
                self._id,
                error,
                exc_info=not expected,
            )

    async def _write(self, work: Callable[[], T]) -> T:
        async with self._writing:
            return await self._context.scratch.run(work)
