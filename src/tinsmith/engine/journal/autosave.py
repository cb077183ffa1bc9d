"""Makes a checkpoint of a model whose client has gone without saving it, or whose journal cannot be replayed.

The SDK sends each call only after the one before it, so a script can end before its last `save_state` was ever sent.
"""

import asyncio
import dataclasses
import logging
import time
import uuid
from pathlib import Path

from tinsmith.core.checkpoints import CheckpointPath, SaveOptions
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.engine.checkpoints import CheckpointManager
from tinsmith.engine.journal.poison_requests import Suspects, fingerprint
from tinsmith.engine.registry import EngineRegistry
from tinsmith.store.checkpoints import files
from tinsmith.store.db.checkpoints import AUTOSAVE_PREFIX
from tinsmith.store.journal.logs import ModelLog
from tinsmith.store.store import Store

logger = logging.getLogger(__name__)

_TTL_DAYS = 7
_TTL_SECONDS = _TTL_DAYS * 24 * 3600


class Autosaves:
    """One state always gets the same path, so a repeat after a crash makes no second checkpoint."""

    def __init__(
        self,
        engines: EngineRegistry,
        checkpoints: CheckpointManager,
        store: Store,
        suspects: Suspects,
    ) -> None:
        self._engines = engines
        self._checkpoints = checkpoints
        self._store = store
        self._suspects = suspects
        self._one_at_a_time = asyncio.Lock()  # each holds a copy of a model in memory

    async def save(self, model_id: str, last_step: int) -> bool:
        """Saves a live model, and says whether that worked. `last_step` is its last update's index in the journal."""
        path, options = _destination(model_id, str(last_step))
        try:
            if await self._renew(path):
                return True
            async with self._one_at_a_time:
                release = await self._suspects.admit(fingerprint(str(path).encode()))
                try:
                    await self._checkpoints.save(self._engines.holding(model_id), path, options)
                finally:
                    release()
        except Exception as error:
            expected = isinstance(error, UserError)
            logger.error(
                "Model %s has unsaved steps, and saving failed: %s",
                model_id,
                error,
                exc_info=not expected,
            )
            return False
        logger.warning(
            "Model %s had unsaved steps. Its state is kept for %d days as %s",
            model_id,
            _TTL_DAYS,
            path,
        )
        return True

    async def save_last_snapshot(self, model_id: str, log: ModelLog) -> CheckpointPath | None:
        """Saves the newest state in a model's journal that can be read, if it has been trained."""
        scratch = self._store.scratch
        for folder in await scratch.run(lambda: _trained_states(log)):
            path, options = _destination(model_id, folder.name)
            try:
                if not await self._renew(path):
                    manifest = await scratch.run(lambda: files.read_manifest(folder))  # noqa: B023
                    async with self._one_at_a_time:
                        state = dataclasses.replace(await scratch.read(folder), gradient=None)
                        await self._store.save(path, manifest.base_model, state, options)
            except (OSError, UserError) as error:
                logger.error("A snapshot of model %s could not be saved: %s", model_id, error)
                continue
            logger.warning(
                "The last snapshot of model %s is kept for %d days as %s", model_id, _TTL_DAYS, path
            )
            return path
        return None

    async def _renew(self, path: CheckpointPath) -> bool:
        """Says whether the checkpoint exists, and renews its TTL unless its owner has set a longer one."""
        try:
            checkpoint = await self._store.find(path)
        except NotFoundError:
            return False
        if checkpoint.expires_at is not None and checkpoint.expires_at < time.time() + _TTL_SECONDS:
            await self._store.registry.set_ttl(path, _TTL_SECONDS)
        return True


def _destination(model_id: str, version: str) -> tuple[CheckpointPath, SaveOptions]:
    checkpoint_id = uuid.uuid5(uuid.NAMESPACE_URL, f"{model_id}#{version}").hex
    path = CheckpointPath(model_id, "weights", AUTOSAVE_PREFIX + checkpoint_id[:8])
    return path, SaveOptions(ttl_seconds=_TTL_SECONDS, id=checkpoint_id)


def _trained_states(log: ModelLog) -> list[Path]:
    """Lists the folders that hold an optimizer, the one with the most steps first. The log itself is not read."""
    steps = {}
    for folder in log.checkpoint_folders():
        try:
            steps[folder] = files.read_manifest(folder).optimizer_steps or 0
        except UserError:
            continue
    return sorted(
        (folder for folder in steps if steps[folder]), key=steps.__getitem__, reverse=True
    )
