"""Moves weights between models and the store, and from one checkpoint to another."""

import asyncio
import contextlib
import dataclasses
import uuid
import weakref
from collections.abc import Awaitable
from pathlib import Path

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.checkpoints import CheckpointPath, SaveOptions
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.core.weights import LAYER_GROUPS, ModelSpec, ModelState, Weights
from tinsmith.engine.engine import Engine
from tinsmith.engine.ids import model_id_of, session_of
from tinsmith.engine.model_queue import spawn
from tinsmith.engine.registry import EngineRegistry
from tinsmith.store.checkpoints import copying
from tinsmith.store.db.checkpoints import CheckpointRecord
from tinsmith.store.store import Store
from tinsmith.system.futures import Turns


class CheckpointManager:
    """A call on a model takes its place in the model's queue, and among the calls on its path, at once."""

    def __init__(self, engines: EngineRegistry, store: Store) -> None:
        self._engines = engines
        self._store = store
        self._turn = Turns()
        self._last_saves = weakref.WeakValueDictionary[str, asyncio.Task[CheckpointPath]]()

    def save(
        self,
        engine: Engine,
        path: CheckpointPath,
        options: SaveOptions,
        chat: ChatFormat | None = None,
    ) -> Awaitable[CheckpointPath]:
        """Done only when the checkpoint is on disk. A model trains on meanwhile, as far as its next save.

        `chat` is recorded in the place of the model's own format.
        """

        async def write(exported: Awaitable[ModelState]) -> CheckpointPath:
            async with self._turn(path):
                state = await exported
                await self._store.save(
                    path,
                    engine.info.name,
                    state if chat is None else state.with_chat(chat),
                    options,
                )
            return path

        async def link(written: Awaitable[Path]) -> CheckpointPath:
            async with self._turn(path):
                try:
                    folder = await written
                except OSError as error:
                    raise UserError(
                        f"the server could not write {path}: {error.strerror or error}"
                    ) from error
                try:
                    await self._store.save_folder(path, folder, options)
                finally:
                    self._store.scratch.delete(folder)
            return path

        if path.kind != "external_weights":
            # Each holds a copy of the state until it is written, so they must not pile up behind a slow disk.
            exported = engine.export(
                path.run, optimizer=path.kind == "weights", after=self._last_saves.get(path.run)
            )
            saving = self._last_saves[path.run] = spawn(write(exported))
            return saving
        if options.recipients is not None:
            copying.parse_recipients(options.recipients)
        return spawn(link(engine.write_weights(path.run)))

    async def load_new(
        self,
        model_id: str,
        base_model: str | None,
        path: CheckpointPath,
        *,
        optimizer: bool,
        critic: bool,
    ) -> Engine:
        """Creates a model. Weights alone stay on disk until they are used, because the SDK downloads this way."""
        async with self._store.hold(path) as checkpoint:
            engine = self._engines.for_checkpoint(
                checkpoint, base_model, await self._store.base_fingerprint(checkpoint)
            )
            async with self._store.open(checkpoint, optimizer=optimizer) as opened:
                outline = await opened.placeholder_weights()
                engine.check_weights(outline)
                spec = dataclasses.replace(
                    outline.spec, value_head=outline.spec.value_head or critic
                )
                if optimizer or spec != outline.spec:
                    _check_optimizer(checkpoint, spec, optimizer=optimizer)
                    async with opened.lazy_state() as state:
                        await engine.restore_model(model_id, _for_model(state, spec))
                else:
                    await engine.adopt_model(model_id, spec, opened.link_weights)
        return engine

    def load_into(
        self, engine: Engine, model_id: str, path: CheckpointPath, *, optimizer: bool
    ) -> Awaitable[None]:
        """Replaces a live model's weights and optimizer, and drops its pending gradient."""
        spec = engine.spec(model_id)

        async def read() -> ModelState:
            async with self._turn(path), self._store.hold(path) as checkpoint:
                fingerprint = await self._store.base_fingerprint(checkpoint)
                self._engines.for_checkpoint(checkpoint, engine.info.name, fingerprint)
                engine.check_base(fingerprint)
                for name in ("rank", *(LAYER_GROUPS if spec.is_lora else ())):
                    if (saved := getattr(checkpoint.spec, name)) != getattr(spec, name):
                        raise UserError(
                            f"checkpoint {path} has {name}={saved}, "
                            f"but this model has {name}={getattr(spec, name)}. "
                            "Use create_training_client_from_state."
                        )
                _check_optimizer(checkpoint, spec, optimizer=optimizer)
                return _for_model(await self._store.read(checkpoint, optimizer=optimizer), spec)

        return engine.replace_model(model_id, spawn(read()))

    async def copy(
        self, source: CheckpointPath, project: str | None, ttl: int | None, key: str, owner: str
    ) -> CheckpointPath:
        """A repeat with the same `key` finds the first copy."""
        session_id = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{source}#{key}"))
        path = dataclasses.replace(source, run=model_id_of(session_id, 0))
        async with self._turn(path):
            with contextlib.suppress(NotFoundError):
                return (await self._store.find(path)).path
            async with (
                self._store.hold(source) as found,
                self._store.open(found, optimizer=True) as opened,
            ):
                options = SaveOptions(ttl_seconds=ttl, metadata=found.metadata)
                await self.add_alone(
                    path, opened.folder, found.base_model, found.spec, project, options, owner
                )
        return path

    async def add_alone(
        self,
        path: CheckpointPath,
        folder: Path,
        base_model: str,
        spec: ModelSpec,
        project: str | None,
        options: SaveOptions,
        owner: str,
    ) -> None:
        """Adds a checkpoint that no model made, in a run and a finished session of its own."""
        records, session_id = self._store.records, session_of(path.run)

        async def add_run() -> None:
            await records.open_session(
                session_id, {"project_id": project} if project else {}, owner
            )
            await records.add_run(path.run, session_id, base_model, spec, {})
            await records.finish_session(session_id, "success", None)

        await self._store.save_folder(path, folder, options, add_run)


def _check_optimizer(checkpoint: CheckpointRecord, spec: ModelSpec, *, optimizer: bool) -> None:
    if optimizer and spec.value_head and not checkpoint.spec.value_head:
        raise UserError(
            f"{checkpoint.path} has no value head, "
            "so a critic can take its weights but not its optimizer"
        )


def _for_model(state: ModelState, spec: ModelSpec) -> ModelState:
    """A critic starts its own value head if the state has none."""
    return ModelState(
        Weights(spec, state.weights.tensors, chat=state.weights.chat), state.optimizer
    )
