"""One model's write-ahead log: each command is on disk before it runs.

A command goes through these stages, both when it arrives and when it is replayed:

1. It is *appended* to the log. A replayed command is there already.
2. It is *submitted* to the model's queue, after the command before it. A replay skips a command
   whose recorded reply shows that it left the model as it was.
3. It is *completed*: its reply is appended to the log, and only then given to the client.
4. The position is *advanced* past it, by a small piece of work that follows it in the model's
   queue. There the model has had exactly the commands up to this one, so a snapshot is taken there
   if one is due. The log is then trimmed up to that position.
"""

import asyncio
import contextlib
import dataclasses
import functools
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from tinsmith.core.commands import (
    Command,
    Effect,
    EncodedReply,
    RequestKey,
    error_reply,
    is_error_reply,
)
from tinsmith.core.errors import UserError
from tinsmith.engine.journal.context import JournalContext
from tinsmith.engine.journal.poison_requests import Release, work_id
from tinsmith.engine.journal.snapshots import SnapshotTimer, restore_snapshot, write_snapshot
from tinsmith.engine.model_queue import ModelQueue
from tinsmith.store.journal.logs import LogBase, ModelLog, ModelLogContents
from tinsmith.system.futures import resolved, spawn, wait_until_done

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class _LogEntry:
    """A command at its place in the log."""

    index: int
    command: Command
    appending: asyncio.Future[None] | None = None  # For a new command, its write to the log.
    recorded_reply: EncodedReply | None = None  # For a replayed one, the reply that it had.

    @property
    def append_failed(self) -> bool:
        """Whether the log has no trace of the command. Ask only once `appending` is done."""
        return self.appending is not None and self.appending.exception() is not None


@dataclass(frozen=True)
class _Execution:
    """A command that has been given to the engine, or has been answered without running."""

    reply: Awaitable[EncodedReply]
    # Tells the poison request guard that the command has ended. It is None if it never ran.
    release: Release | None = None

    @property
    def was_skipped(self) -> bool:
        return self.release is None


@dataclass(frozen=True)
class ModelReplay:
    """A replay that has been started."""

    unanswered: list[tuple[RequestKey, Awaitable[EncodedReply]]]  # Replies that were never given.
    caught_up: asyncio.Future[Any]  # Done when the commands that were answered have run again.


class ModelJournal:
    """Logs, runs and replays one model's commands. Their indices count from 1."""

    def __init__(self, model_id: str, log: ModelLog, context: JournalContext) -> None:
        # The index and the effect of the last command that was accepted.
        self.last_index = 0
        self.last_effect: Effect | None = None
        self._model_id = model_id
        self._log = log
        self._context = context
        self._write_lock = asyncio.Lock()
        self._autosave_lock = asyncio.Lock()
        # If the model cannot be trusted, this is the reply to all of its further commands.
        self._broken_reply: EncodedReply | None = None

        # The indices of the last successful commands of each sort, which show what is unsaved.
        self._last_step_index = 0
        self._last_full_save_index = 0  # A checkpoint has this state, with its optimizer.
        self._last_weights_save_index = 0  # A checkpoint has these weights.

        # Commands are appended and submitted in order, so waiting for the last waits for them all.
        # They may complete in any order.
        self._last_append: asyncio.Future[None] | None = None
        self._last_submission: asyncio.Future[Any] | None = None
        self._completions: dict[int, asyncio.Future[EncodedReply]] = {}  # Only the unfinished.

        # The last command that the model's queue has passed, as the base of the next snapshot.
        self._position = LogBase()
        self._snapshot_index = 0  # The log has been trimmed up to and including this command.
        self._snapshot_task: asyncio.Task[None] | None = None
        self._snapshot_timer = SnapshotTimer(context.min_snapshot_interval, self._on_snapshot_due)

    def accept(self, command: Command) -> Awaitable[EncodedReply]:
        """Logs a new command and runs it. It is safe from a crash after `wait_until_stored`."""
        self.last_index += 1
        append = functools.partial(self._log.add_command, self.last_index, command)
        self._last_append = spawn(self._write(append))
        return self._process(_LogEntry(self.last_index, command, appending=self._last_append))

    def replay(self, contents: ModelLogContents) -> ModelReplay:
        """Starts to rebuild the model from its snapshot and the commands since."""
        base = contents.base
        self.last_index = max([base.index, *contents.commands])
        self._position = base
        self._snapshot_index = base.index
        # A journal of format 1 does not record the last optimizer step, so assume the worst case:
        # that the snapshot's last command was one.
        self._last_step_index = base.index if base.last_step is None else base.last_step
        self._last_full_save_index = base.last_save

        self._last_submission = spawn(self._restore_snapshot(base))
        caught_up = self._last_submission
        unanswered: list[tuple[RequestKey, Awaitable[EncodedReply]]] = []
        for index, command in contents.commands.items():
            recorded_reply = _take_recorded_reply(contents, index)
            reply = self._process(_LogEntry(index, command, recorded_reply=recorded_reply))
            if recorded_reply is None:
                unanswered.append((command.key, reply))
            else:
                caught_up = self._last_submission
        return ModelReplay(unanswered, caught_up)

    @property
    def has_new_commands(self) -> bool:
        """Whether a command has arrived since this process started."""
        return self._last_append is not None

    @property
    def is_busy(self) -> bool:
        """Whether some accepted command has no reply yet."""
        stages = (self._last_submission, *self._completions.values())
        return any(future and not future.done() for future in stages)

    async def wait_until_stored(self) -> None:
        """Waits until every accepted command is on disk, or has failed to be written."""
        await wait_until_done(self._last_append)

    async def wait_until_idle(self) -> None:
        """Waits until every accepted command has its reply."""
        while self.is_busy:
            await wait_until_done(self._last_submission, *self._completions.values())

    async def autosave(self, *, weights_suffice: bool = False) -> bool:
        """Makes a checkpoint if some step is in none, and returns whether all steps are now saved.

        With `weights_suffice`, a checkpoint without the optimizer counts too. That is for a script
        that has succeeded, and so will not train on.
        """
        async with self._autosave_lock:
            await self.wait_until_idle()
            if self._broken_reply:
                return False
            last_save_index = self._last_full_save_index
            if weights_suffice:
                last_save_index = max(last_save_index, self._last_weights_save_index)
            has_unsaved_steps = self._last_step_index > last_save_index
            if not (has_unsaved_steps and self._context.engines.find_model(self._model_id)):
                return True
            autosaver = self._context.autosaver
            return await autosaver.save_live_model(self._model_id, self._last_step_index)

    async def snapshot_if_idle(self) -> None:
        """Leaves the next start nothing to replay, unless commands are still running."""
        engine = self._context.engines.find_model(self._model_id)
        if engine and not self._completions:
            await engine.enqueue(self._model_id, functools.partial(self._snapshot, force=True))
        await wait_until_done(self._snapshot_task)
        with contextlib.suppress(OSError):
            await self._write(self._log.write_pending)

    async def close(self, *, succeeded: bool) -> bool:
        """Saves any unsaved steps and removes the model, once its accepted commands have run.

        Returns whether the journal can be deleted without losing anything.
        """
        is_saved = await self.autosave(weights_suffice=succeeded)
        if self._broken_reply:
            await wait_until_done(self._snapshot_task)
            await self._context.autosaver.save_last_snapshot(self._model_id, self._log)
        engine = self._context.engines.find_model(self._model_id)
        if engine:
            await engine.remove_model(self._model_id)
        await wait_until_done(*self._completions.values(), self._snapshot_task)
        self._snapshot_timer.reset()
        return is_saved

    def _process(self, entry: _LogEntry) -> asyncio.Future[EncodedReply]:
        """Has a command submitted after the one before it, and returns the future of its reply."""
        self.last_effect = entry.command.effect
        submission = spawn(self._submit(entry, previous=self._last_submission))
        self._last_submission = submission

        async def reply() -> EncodedReply:
            completion = await submission
            return await completion

        return spawn(reply())

    async def _submit(
        self, entry: _LogEntry, previous: asyncio.Future[Any] | None
    ) -> Awaitable[EncodedReply]:
        """Gives a command to the engine, and returns as soon as the next command may follow.

        Usually that is before this one has run, so that the model's queue stays full. So what is
        returned is not the reply, but an awaitable of it.
        """
        await wait_until_done(previous)
        del previous  # Otherwise it would keep that command's reply in memory.
        effect = entry.command.effect

        execution = await self._start_or_skip(entry)
        completion = spawn(self._complete(entry, execution))
        self._completions[entry.index] = completion
        completion.add_done_callback(lambda _: self._completions.pop(entry.index))
        if effect in ("create", "load"):
            await wait_until_done(completion)  # Only then is there a model for the next command.

        has_loaded = effect == "load" and not is_error_reply(completion.result())
        advancing = self._enqueue_advance(entry, execution, completion, force_snapshot=has_loaded)
        release = execution.release
        if release:
            # A crash counts against the command until it has both completed and been advanced past.
            all_stages = spawn(wait_until_done(advancing, completion))
            all_stages.add_done_callback(lambda _: release())

        if has_loaded:
            await advancing
            return resolved(await self._confirm_load(entry, completion.result()))
        if entry.recorded_reply is not None or entry.append_failed:
            # If a replayed command turns out to fail this time, nothing may run after it.
            await advancing
        return completion

    async def _start_or_skip(self, entry: _LogEntry) -> _Execution:
        """Starts a command once it is on disk, unless it must not run or need not."""
        command = entry.command
        recorded = entry.recorded_reply
        if recorded is not None:
            changed_model = command.effect not in ("read", "save") and not is_error_reply(recorded)
            if not changed_model:
                return _Execution(resolved(recorded))
        try:
            if entry.appending:
                await entry.appending
            if self._broken_reply:
                return _Execution(resolved(self._broken_reply))
            release = await self._context.poison_guard.admit(work_id(command.key.nonce.encode()))
        except OSError as error:
            message = f"the server could not record this request: {error.strerror}"
            return _Execution(resolved(error_reply(message, "server")))
        except UserError as error:  # It is a poison request.
            if recorded is not None:  # Its client believes that it has succeeded.
                self._mark_broken(str(error))
            return _Execution(resolved(error_reply(str(error), "user")))
        return _Execution(self._context.start_command(command), release)

    async def _complete(self, entry: _LogEntry, execution: _Execution) -> EncodedReply:
        """Waits for a command's reply, logs it, and returns what the client is to get."""
        reply = await execution.reply
        if not is_error_reply(reply):
            self._note_step_or_save(entry)
        if entry.recorded_reply is not None:
            if isinstance(reply, dict) and is_error_reply(reply) and not execution.was_skipped:
                self._mark_broken(reply["error"])
            return entry.recorded_reply
        if not entry.append_failed:  # The log must have no reply without its command.
            await self._log_reply(entry, reply)
        return reply

    def _note_step_or_save(self, entry: _LogEntry) -> None:
        """Records what a successful command leaves unsaved. After a load, nothing is."""
        if entry.command.kind == "optim_step":
            self._last_step_index = max(self._last_step_index, entry.index)
        elif entry.command.kind in ("save_weights", "load_weights"):
            self._last_full_save_index = max(self._last_full_save_index, entry.index)
        elif entry.command.effect == "save":
            self._last_weights_save_index = max(self._last_weights_save_index, entry.index)

    async def _log_reply(self, entry: _LogEntry, reply: EncodedReply) -> None:
        key = entry.command.key
        # A success need not be flushed to disk, because a replay would give the same reply. A
        # failure might succeed in a replay, and a save must not be made twice.
        flush = is_error_reply(reply) or entry.command.effect == "save"
        try:
            await self._write(lambda: self._log.add_outcome(entry.index, key, reply, flush=flush))
        except OSError as error:
            logger.warning(
                "The outcome of %s is not recorded yet: %s", key.request_id, error.strerror
            )

    def _enqueue_advance(
        self,
        entry: _LogEntry,
        execution: _Execution,
        completion: asyncio.Future[EncodedReply],
        *,
        force_snapshot: bool,
    ) -> asyncio.Future[None]:
        """Queues the work that follows a command: moving the position, and any snapshot."""
        effect = entry.command.effect

        async def advance(model: ModelQueue | None) -> None:
            # Holding the queue here keeps a later command from being answered before this one's
            # failure is on disk. A save is not waited for, so that training goes on beside it.
            if effect != "save":
                await wait_until_done(completion)
            self._advance_position(entry)
            if model is None:
                return
            # The engine counts the failed passes that it ran. Those that it never saw count here.
            is_skipped_backward = execution.was_skipped and effect == "gradient"
            if is_skipped_backward and is_error_reply(await execution.reply):
                model.failed_passes += 1
            await self._snapshot(model, force=force_snapshot)

        engine = self._context.engines.find_model(self._model_id)
        if engine is None:  # The model could not be created.
            return asyncio.ensure_future(advance(None))
        return asyncio.ensure_future(engine.enqueue(self._model_id, advance))

    def _advance_position(self, entry: _LogEntry) -> None:
        key = entry.command.key
        last_number = self._position.last_number
        # The command that creates the model is numbered in another scope: its session's.
        if key.scope == self._model_id and key.number is not None:
            last_number = key.number if last_number is None else max(last_number, key.number)
        self._position = dataclasses.replace(
            self._position, index=entry.index, last_number=last_number
        )
        self._snapshot_timer.start()

    async def _confirm_load(self, entry: _LogEntry, reply: EncodedReply) -> EncodedReply:
        """Returns a load's reply once a snapshot has its result, or an error if that failed.

        A load cannot be left to a replay, because its checkpoint may change or go before then.
        """
        await wait_until_done(self._snapshot_task)
        if self._snapshot_index >= entry.index:
            return reply
        self._broken_reply = error_reply(
            "the server could not write down the loaded model, perhaps because its disk is full. "
            "Create a training client from the checkpoint again",
            "server",
        )
        await self._log_reply(entry, self._broken_reply)
        return self._broken_reply

    def _mark_broken(self, cause: str) -> None:
        """Fails all further commands. The log stays whole, so that the next start can try again."""
        if self._broken_reply:
            return
        logger.error("Model %s cannot be rebuilt from its journal: %s", self._model_id, cause)
        self._broken_reply = error_reply(
            f"this model could not be rebuilt after the server restarted ({cause}). "
            "Create a training client from its last saved state",
            "server",
        )

    async def _restore_snapshot(self, base: LogBase) -> None:
        try:
            await restore_snapshot(self._context, self._model_id, self._log, base)
        except (OSError, UserError) as error:
            self._mark_broken(getattr(error, "strerror", None) or str(error))

    def _on_snapshot_due(self) -> None:
        """Queues a snapshot for an idle model. A busy one takes it after its next command."""
        engine = self._context.engines.find_model(self._model_id)
        if engine:
            engine.enqueue(self._model_id, functools.partial(self._snapshot, force=False))

    async def _snapshot(self, model: ModelQueue, *, force: bool) -> None:
        """Starts a snapshot if one is due or forced, from the head of the model's queue.

        It returns once the state has been copied. The copy is written while training goes on.
        """
        context = self._context
        if force:
            await wait_until_done(self._snapshot_task)
        if self._broken_reply or self._position.index == self._snapshot_index:
            return
        if not force:
            if not self._snapshot_timer.is_due:
                return
            if context.snapshots_in_progress or context.poison_guard.is_isolating:
                self._snapshot_timer.retry_soon()
                return
        self._snapshot_timer.reset()
        copied = asyncio.get_running_loop().create_future()
        task = spawn(self._write_snapshot(model, lambda: copied.set_result(None)))
        self._snapshot_task = task
        context.snapshots_in_progress.add(task)
        task.add_done_callback(context.snapshots_in_progress.discard)
        await asyncio.wait([copied, task], return_when=asyncio.FIRST_COMPLETED)

    async def _write_snapshot(self, model: ModelQueue, on_copied: Callable[[], None]) -> None:
        try:
            snapshot = await write_snapshot(
                self._context, self._model_id, model, self._log, self._position, on_copied
            )
            self._snapshot_timer.adapt_to_cost(snapshot.cost_seconds)
            await self._trim_log(snapshot.base)
        except Exception as error:
            logger.warning(
                "The journal of %s grows, as a snapshot failed: %s",
                self._model_id,
                error,
                exc_info=not isinstance(error, OSError | UserError),
            )

    async def _trim_log(self, base: LogBase) -> None:
        """Makes the log start from a new snapshot, and deletes the older one."""
        # A save before the snapshot may still be running, and a crash must then replay it.
        earlier = [future for index, future in self._completions.items() if index <= base.index]
        await wait_until_done(*earlier)
        base = dataclasses.replace(
            base, last_step=self._last_step_index, last_save=self._last_full_save_index
        )
        await self._write(lambda: self._log.trim(base, self._context.is_reply_wanted))
        self._snapshot_index = base.index
        await self._context.scratch.run(lambda: self._log.delete_unused_folders(base))

    async def _write(self, write: Callable[[], T]) -> T:
        """Runs a write to the log on a worker thread, after all earlier ones."""
        async with self._write_lock:
            return await self._context.scratch.run(write)


def _take_recorded_reply(contents: ModelLogContents, index: int) -> EncodedReply | None:
    """Returns the reply that a command's client may have had, or None if it had none.

    A successful load is answered only once it has been trimmed. So if it is still in the log, its
    reply was never given, and is removed from `contents`.
    """
    if index not in contents.outcomes:
        return None
    _, reply = contents.outcomes[index]
    if contents.commands[index].effect == "load" and not is_error_reply(reply):
        del contents.outcomes[index]
        return None
    return reply
