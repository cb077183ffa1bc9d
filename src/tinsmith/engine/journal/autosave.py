"""Makes a checkpoint of a model whose client left without saving, or whose journal is damaged.

The SDK sends each call only after the one before it, so a script can end before its last
`save_state` was ever sent.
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
from tinsmith.engine.journal.poison_requests import PoisonRequestGuard, work_id
from tinsmith.engine.registry import EngineRegistry
from tinsmith.store.checkpoints import files
from tinsmith.store.db.checkpoints import AUTOSAVE_PREFIX
from tinsmith.store.journal.logs import ModelLog
from tinsmith.store.store import Store

logger = logging.getLogger(__name__)

_TTL_DAYS = 7
_TTL_SECONDS = _TTL_DAYS * 24 * 3600


class Autosaver:
    """Writes autosaves. A state always gets the same path, so no crash leads to a second copy."""

    def __init__(
        self,
        engines: EngineRegistry,
        checkpoints: CheckpointManager,
        store: Store,
        poison_guard: PoisonRequestGuard,
    ) -> None:
        self._engines = engines
        self._checkpoints = checkpoints
        self._store = store
        self._poison_guard = poison_guard
        self._one_at_a_time = asyncio.Lock()  # Each save holds a copy of a model in memory.

    async def save_live_model(self, model_id: str, last_step_index: int) -> bool:
        """Saves a model as it is now, and returns whether that worked.

        `last_step_index` is the journal's index of the model's last optimizer step.
        """
        path, options = _destination(model_id, version=str(last_step_index))
        try:
            if await self._renew_if_exists(path):
                return True
            async with self._one_at_a_time, self._poison_guard.guard(work_id(str(path).encode())):
                await self._checkpoints.save(self._engines.for_model(model_id), path, options)
        except Exception as error:
            logger.error(
                "Model %s has unsaved steps, and saving failed: %s",
                model_id,
                error,
                exc_info=not isinstance(error, UserError),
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
        """Saves the newest trained snapshot in a model's journal that can be read, if any."""
        for folder in await self._store.scratch.run(lambda: _trained_snapshots(log)):
            path, options = _destination(model_id, version=folder.name)
            try:
                if not await self._renew_if_exists(path):
                    await self._save_snapshot(folder, path, options)
            except (OSError, UserError) as error:
                logger.error("A snapshot of model %s could not be saved: %s", model_id, error)
                continue
            logger.warning(
                "The last snapshot of model %s is kept for %d days as %s", model_id, _TTL_DAYS, path
            )
            return path
        return None

    async def _save_snapshot(
        self, folder: Path, path: CheckpointPath, options: SaveOptions
    ) -> None:
        scratch = self._store.scratch
        manifest = await scratch.run(lambda: files.read_manifest(folder))
        async with self._one_at_a_time:
            state = await scratch.read(folder)
            state = dataclasses.replace(state, gradient=None)
            await self._store.save(path, manifest.base_model, state, options)

    async def _renew_if_exists(self, path: CheckpointPath) -> bool:
        """Returns whether a checkpoint exists, and renews its TTL unless its owner set a longer."""
        try:
            checkpoint = await self._store.find(path)
        except NotFoundError:
            return False
        if checkpoint.expires_at is not None and checkpoint.expires_at < time.time() + _TTL_SECONDS:
            await self._store.registry.set_ttl(path, _TTL_SECONDS)
        return True


def _destination(model_id: str, version: str) -> tuple[CheckpointPath, SaveOptions]:
    """Returns where and how to autosave. `version` tells a model's states from one another."""
    checkpoint_id = uuid.uuid5(uuid.NAMESPACE_URL, f"{model_id}#{version}").hex
    path = CheckpointPath(model_id, "weights", AUTOSAVE_PREFIX + checkpoint_id[:8])
    return path, SaveOptions(ttl_seconds=_TTL_SECONDS, id=checkpoint_id)


def _trained_snapshots(log: ModelLog) -> list[Path]:
    """Lists a journal's folders that have optimizer steps, those with the most first.

    The log itself is not read, since it may be damaged.
    """
    steps_by_folder = {}
    for folder in log.checkpoint_folders():
        try:
            steps = files.read_manifest(folder).optimizer_steps
        except UserError:
            continue
        if steps:
            steps_by_folder[folder] = steps
    return sorted(steps_by_folder, key=lambda folder: steps_by_folder[folder], reverse=True)
