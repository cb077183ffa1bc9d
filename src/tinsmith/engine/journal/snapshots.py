"""A model's snapshots: when one is due, writing it, and making the model from it again.

A snapshot is a folder in the model's journal with its whole train state. The weights of the
samplers that the model has published are written beside it.
"""

import asyncio
import contextlib
import dataclasses
import errno
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import tenacity

from tinsmith.engine.ids import session_of
from tinsmith.engine.journal.context import JournalContext
from tinsmith.engine.journal.poison_requests import work_id
from tinsmith.engine.model_queue import ModelQueue
from tinsmith.store.checkpoints import files
from tinsmith.store.journal.logs import LogBase, ModelLog

logger = logging.getLogger(__name__)

_INTERVAL_PER_COST = 25  # The wait between snapshots is at least this many times what one takes.
_RETRY_SECONDS = 1.0


class SnapshotTimer:
    """Says when a snapshot is due: one interval after the first command since the last one."""

    def __init__(self, min_interval: float, on_due: Callable[[], None]) -> None:
        self.is_due = False
        self._min_interval = min_interval
        self._interval = min_interval
        self._on_due = on_due
        self._handle: asyncio.TimerHandle | None = None

    def start(self) -> None:
        """Starts the interval, unless it is already running."""
        self._start(self._interval)

    def retry_soon(self) -> None:
        """Has `on_due` called again, because the snapshot that is due cannot be taken yet."""
        self._start(_RETRY_SECONDS)

    def reset(self) -> None:
        if self._handle:
            self._handle.cancel()
        self._handle = None
        self.is_due = False

    def adapt_to_cost(self, snapshot_seconds: float) -> None:
        """Lengthens the interval for a model whose snapshots are slow."""
        self._interval = max(self._min_interval, _INTERVAL_PER_COST * snapshot_seconds)

    def _start(self, seconds: float) -> None:
        if not self._handle:
            self._handle = asyncio.get_running_loop().call_later(seconds, self._fire)

    def _fire(self) -> None:
        self._handle = None
        self.is_due = True
        self._on_due()


@dataclass(frozen=True)
class WrittenSnapshot:
    """A snapshot whose files are on disk, although the log does not name it yet."""

    base: LogBase
    cost_seconds: float  # The part of its time that taking snapshots less often would save.


async def write_snapshot(
    context: JournalContext,
    model_id: str,
    model: ModelQueue,
    log: ModelLog,
    position: LogBase,
    on_copied: Callable[[], None],
) -> WrittenSnapshot:
    """Writes a model, which is at `position` in its log, and its samplers' weights.

    The model's queue must be held until `on_copied` is called. A failure leaves no model folder.
    """
    folder = log.new_folder()
    base = dataclasses.replace(position, state=folder.name, failed_passes=model.failed_passes)
    published = context.samplers.published_by(model_id)
    with contextlib.ExitStack() as on_exit, contextlib.ExitStack() as on_failure:
        on_exit.callback(context.poison_guard.track(work_id(b"snapshot", model_id.encode())))
        on_failure.callback(context.scratch.delete, folder)
        started_at = time.monotonic()
        await model.write_state(folder, on_copied)
        state_seconds = time.monotonic() - started_at
        base = await context.samplers.write_to_journal(published, base, log.folder)
        total_seconds = time.monotonic() - started_at
        on_failure.pop_all()
    # Each published adapter is written by some snapshot however rare they are, so that time is no
    # cost of this one. Published full models are large and soon expire, so rarer snapshots write
    # fewer of them.
    cost_seconds = state_seconds if model.spec.is_lora else total_seconds
    return WrittenSnapshot(base, cost_seconds)


async def restore_snapshot(
    context: JournalContext, model_id: str, log: ModelLog, base: LogBase
) -> None:
    """Creates a model and its samplers from the snapshot that `base` names, if it names one.

    Their tensors stay on disk until they are used. Raises `OSError` or `UserError` on failure.
    """
    if base.state is None:
        return
    folder = log.folder / base.state
    manifest = await context.scratch.run(lambda: files.read_manifest(folder))
    engine = context.engines.for_weights(manifest.base_model, manifest.base_fingerprint)
    engine.check_base(manifest.base_fingerprint)
    context.sessions[session_of(model_id)].check_quantization(engine.info)
    await context.samplers.restore_from_journal(engine, model_id, base, log.folder)
    await engine.create_offloaded_model(
        model_id, manifest.spec, lambda: _link_into_scratch(context, model_id, folder)
    )

    async def restore_failed_passes(model: ModelQueue) -> None:
        model.failed_passes = base.failed_passes

    await engine.enqueue(model_id, restore_failed_passes)


async def _link_into_scratch(context: JournalContext, model_id: str, folder: Path) -> Path:
    """Returns a scratch folder that shares the files of `folder`, once the disk has space."""

    def warn_once(retry_state: tenacity.RetryCallState) -> None:
        if retry_state.attempt_number == 1:
            logger.warning("Model %s waits for space on the disk.", model_id)

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(_is_disk_full),
        wait=tenacity.wait_fixed(_RETRY_SECONDS),
        before_sleep=warn_once,
    )
    return await retrying(context.scratch.link, folder)


def _is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
