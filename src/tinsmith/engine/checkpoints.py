"""Saves models as checkpoints in the store, loads them from there, and copies checkpoints."""

import asyncio
import contextlib
import dataclasses
import uuid
import weakref
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.checkpoints import CheckpointPath, SaveOptions
from tinsmith.core.errors import NotFoundError, UserError, error_prefix, translate_os_errors
from tinsmith.core.lora_options import changed_options
from tinsmith.core.weights import LAYER_GROUPS, BaseModelInfo, ModelSpec, ModelState, partial_spec
from tinsmith.engine.engine import Engine
from tinsmith.engine.ids import model_id_of, session_of
from tinsmith.engine.registry import EngineRegistry
from tinsmith.store.checkpoints import copying
from tinsmith.store.checkpoints.continuing import continued_spec, with_spec
from tinsmith.store.store import Store
from tinsmith.system.futures import KeyedLock, spawn


class CheckpointManager:
    """Moves state between the engines and the store.

    When `save` or `load_into` is called, it takes its place both in its model's queue and among the
    other calls on its path. So a load that follows a save finds the checkpoint, even if nobody
    waited for the save.
    """

    def __init__(self, engines: EngineRegistry, store: Store) -> None:
        self._engines = engines
        self._store = store
        self._path_lock = KeyedLock()
        self._last_save_by_model = weakref.WeakValueDictionary[str, asyncio.Task[CheckpointPath]]()

    def save(
        self,
        engine: Engine,
        path: CheckpointPath,
        options: SaveOptions,
        chat: ChatFormat | None = None,
    ) -> Awaitable[CheckpointPath]:
        """Saves the model that `path` names. The result is ready once the files are on disk.

        The model trains on meanwhile, as far as its next save. If `chat` is given, it is recorded
        in the place of the model's own chat format.
        """
        model_id = path.run
        if path.kind == "external_weights":
            if options.recipients is not None:
                copying.parse_recipients(options.recipients)  # A bad key fails before any work.
            return spawn(self._store_folder(engine.write_weights(model_id), path, options))
        # Each save holds a copy of the state until it is written. So that copies cannot pile up
        # behind a slow disk, a model's next save waits for its previous one.
        previous_save = self._last_save_by_model.get(model_id)
        exporting = engine.export(model_id, optimizer=path.kind == "weights", after=previous_save)
        saving = spawn(self._store_state(exporting, engine.info.name, path, options, chat))
        self._last_save_by_model[model_id] = saving
        return saving

    async def _store_state(
        self,
        exporting: Awaitable[ModelState],
        base_model: str,
        path: CheckpointPath,
        options: SaveOptions,
        chat: ChatFormat | None,
    ) -> CheckpointPath:
        async with self._path_lock(path):
            state = await exporting
            if chat is not None:
                state = state.with_chat(chat)
            await self._store.save(path, base_model, state, options)
        return path

    async def _store_folder(
        self, writing: Awaitable[Path], path: CheckpointPath, options: SaveOptions
    ) -> CheckpointPath:
        async with self._path_lock(path):
            with translate_os_errors(f"the server could not write {path}"):
                folder = await writing
            try:
                await self._store.save_folder(path, folder, options)
            finally:
                self._store.scratch.delete(folder)
        return path

    async def load_new(
        self,
        model_id: str,
        base_model: str | None,
        path: CheckpointPath,
        *,
        optimizer: bool,
        critic: bool,
        lora_options: Mapping[str, Any],
        check_base: Callable[[BaseModelInfo], None],
    ) -> Engine:
        """Creates a model from a checkpoint, and returns its engine.

        With `critic`, the model gets a value head if the checkpoint has none. `lora_options` are
        the fields of its spec that the client has set. Weights without an optimizer stay on disk
        until they are used, because the SDK downloads a checkpoint by loading it into a model and
        exporting that. `check_base` may refuse the checkpoint's base model, as it is served now.
        """
        async with self._store.hold(path) as checkpoint:
            fingerprint = await self._store.base_fingerprint(checkpoint)
            engine = self._engines.for_checkpoint(checkpoint, base_model, fingerprint)
            check_base(engine.info)
            async with self._store.open(checkpoint, optimizer=optimizer) as opened:
                placeholders = (
                    await opened.placeholder_weights()
                )  # Only the names and shapes are read.
                engine.check_quantization(placeholders, resuming=optimizer)
                engine.check_weights(placeholders)
                saved = placeholders.spec
                wanted = partial_spec(value_head=saved.value_head or critic, **lora_options)
                with error_prefix(f"checkpoint {path}"):
                    spec = await engine.match_targets(
                        model_id,
                        lambda: continued_spec(wanted, saved, engine.metadata, optimizer=optimizer),
                    )
                if optimizer or spec != saved:
                    async with opened.lazy_state() as state:
                        await engine.restore_model(model_id, with_spec(state, spec))
                else:
                    await engine.create_offloaded_model(model_id, spec, opened.link_weights)
        return engine

    def load_into(
        self, engine: Engine, model_id: str, path: CheckpointPath, *, optimizer: bool
    ) -> Awaitable[None]:
        """Replaces a live model's weights and optimizer, and drops its pending gradient.

        The model takes the checkpoint's value of each LoRA option that it has at its default, as an
        old SDK expects: that resumes by making a model of the same rank, and loading into it.
        """

        async def read_state() -> ModelState:
            async with self._path_lock(path), self._store.hold(path) as checkpoint:
                fingerprint = await self._store.base_fingerprint(checkpoint)
                # This raises if the checkpoint belongs to another of the server's engines.
                self._engines.for_checkpoint(checkpoint, engine.info.name, fingerprint)
                engine.check_base(fingerprint)
                state = await self._store.read(checkpoint, optimizer=optimizer)
                engine.check_quantization(state.weights, resuming=optimizer)
                return state

        new_specs = []

        def fit(state: ModelState, live: ModelSpec) -> ModelState:
            saved = state.weights.spec
            _check_same_layers(path, saved, live)
            wanted = partial_spec(
                value_head=live.value_head, modules=live.modules, **changed_options(live)
            )
            with error_prefix(f"checkpoint {path}"):
                spec = continued_spec(wanted, saved, engine.metadata, optimizer=optimizer)
            spec = dataclasses.replace(spec, seed=live.seed)
            if spec != live:
                new_specs.append(spec)
            return with_spec(state, spec)

        async def record_spec(replacing: Awaitable[None]) -> None:
            await replacing
            for spec in new_specs:
                await self._store.records.set_run_spec(model_id, spec)

        return spawn(record_spec(engine.replace_model(model_id, spawn(read_state()), fit)))

    async def copy(
        self,
        source: CheckpointPath,
        project: str | None,
        ttl_seconds: int | None,
        idempotency_key: str,
        owner: str,
    ) -> CheckpointPath:
        """Copies a checkpoint to a new run. A retry with the same key finds the first copy."""
        session_id = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{source}#{idempotency_key}"))
        path = dataclasses.replace(source, run=model_id_of(session_id, 0))
        async with self._path_lock(path):
            with contextlib.suppress(NotFoundError):
                first_copy = await self._store.find(path)
                return first_copy.path
            async with (
                self._store.hold(source) as original,
                self._store.open(original, optimizer=True) as opened,
            ):
                options = SaveOptions(ttl_seconds=ttl_seconds, metadata=original.metadata)
                await self.add_standalone(
                    path, opened.folder, original.base_model, original.spec, project, options, owner
                )
        return path

    async def add_standalone(
        self,
        path: CheckpointPath,
        folder: Path,
        base_model: str,
        spec: ModelSpec,
        project: str | None,
        options: SaveOptions,
        owner: str,
    ) -> None:
        """Stores a folder that no model made, under a run and a finished session of its own."""
        records = self._store.records
        session_id = session_of(path.run)
        session_details = {"project_id": project} if project else {}

        async def add_run() -> None:
            await records.open_session(session_id, session_details, owner)
            await records.add_run(path.run, session_id, base_model, spec, {})
            await records.finish_session(session_id, "success", None)

        await self._store.save_folder(path, folder, options, add_run)


def _check_same_layers(path: CheckpointPath, saved: ModelSpec, live: ModelSpec) -> None:
    """Raises `UserError` unless a checkpoint has a live model's rank and groups of layers."""
    field_names = ("rank", *LAYER_GROUPS) if live.is_lora else ("rank",)
    for name in field_names:
        saved_value = getattr(saved, name)
        model_value = getattr(live, name)
        if saved_value != model_value:
            raise UserError(
                f"checkpoint {path} has {name}={saved_value}, but this model has "
                f"{name}={model_value}. Use create_training_client_from_state."
            )
