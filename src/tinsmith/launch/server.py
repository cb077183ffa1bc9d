"""Starts a server: its socket, its store, and an engine for each base model."""

import asyncio
import contextlib
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.errors import UserError
from tinsmith.core.limits import Limits
from tinsmith.core.memory import MemoryEstimate, Workload
from tinsmith.core.options import ModelOptions
from tinsmith.core.weights import canonical_name
from tinsmith.engine.ids import session_of
from tinsmith.engine.model_queue import OffloadPool
from tinsmith.engine.named_checkpoint import read_named_checkpoint
from tinsmith.engine.registry import EngineRegistry
from tinsmith.engine.sampler_weights import SamplerWeightsCache
from tinsmith.launch.engines import (
    estimate_memory,
    load_tokenizer,
    open_engine,
)
from tinsmith.store.journal.logs import JournalFolder
from tinsmith.store.keys import KeyStore, signing_secret
from tinsmith.store.store import Store
from tinsmith.system.addresses import bind

_OFFLOAD_AFTER_SECONDS = 600
_SWEEP_SECONDS = 60
_SAMPLER_WEIGHTS_MEMORY_BYTES = 10**9
_SAMPLER_WEIGHTS_DISK_BYTES = 20 * 10**9


@dataclass(frozen=True)
class ServerOptions:
    """The options of `tinsmith serve` that do not concern a model. Times are in seconds."""

    host: str
    port: int
    data_dir: Path
    checkpoints_base: str | None = None
    database_url: str | None = field(default=None, repr=False)  # It may hold a password.
    # Silent sessions are never offloaded if either of the next two is None.
    session_timeout: float | None = 300
    cleanup_interval: float | None = _SWEEP_SECONDS
    session_retention: float | None = None
    snapshot_interval: float = 45
    limits: Limits = field(default_factory=Limits)
    public_url: str | None = None


@dataclass(frozen=True)
class CheckpointToServe:
    """Trained weights that a server is to offer under a name."""

    name: str
    source: str  # The folder of the weights, or of a run, which stands for its newest checkpoint.
    base_model: str  # The canonical name of one of the server's base models.


@dataclass(frozen=True)
class ServedModels:
    """The models of one server."""

    bases: Sequence[ModelOptions]
    names: Mapping[str, str]  # The served name of each base that has one, by its canonical name.
    checkpoints: Sequence[CheckpointToServe]


def serve(
    served: ServedModels,
    options: ServerOptions,
    ready: Callable[[str, list[str], bool], None],
) -> None:
    """Runs a server for the models until SIGINT or SIGTERM.

    Once it accepts requests, it calls `ready` with its base URL, the models' names and whether
    clients need a key. Everything that can fail quickly is checked before a model loads.
    """
    from tinsmith.server import serve
    from tinsmith.server.auth.access import Access
    from tinsmith.server.auth.signing import Signer
    from tinsmith.server.state import ServerState, build_state

    _check_can_serve_together(served.bases)
    for model in served.bases:
        if model.response_template:
            chat = ChatFormat(model.chat_template, response_template=model.response_template)
            load_tokenizer(canonical_name(model.base_model), chat)
    keys = KeyStore(options.data_dir)
    address = serve.address_of(options.host, keyed=keys.required)
    public_url = None
    if options.public_url is not None:
        public_url = serve.public_url(options.public_url, keyed=keys.required)

    async def listen(state: ServerState) -> None:
        timeout = None if options.cleanup_interval is None else options.session_timeout
        tasks = []  # The event loop keeps only a weak reference to a task.

        def on_listening(url: str) -> None:
            housekeeping = state.session_manager.run_housekeeping(
                options.cleanup_interval or _SWEEP_SECONDS, timeout, options.session_retention
            )
            tasks.append(asyncio.create_task(housekeeping))
            ready(public_url or url, state.engines.all_names(), keys.required)

        await serve.serve(state, socket, on_listening)

    with contextlib.ExitStack() as stack:
        socket = stack.enter_context(bind(address, options.port))
        store = Store(
            options.data_dir,
            checkpoints_base=options.checkpoints_base,
            database_url=options.database_url,
        )
        stack.callback(store.close)
        access = Access(keys, Signer(signing_secret(options.data_dir)), options.limits, public_url)
        journal = JournalFolder(options.data_dir / "journal")
        stack.callback(journal.in_flight_log.close)
        engines = _open_engines(stack, served, store)
        weights = _sampler_weights_cache(store, options.data_dir)
        state = build_state(engines, store, weights, journal, access, options.snapshot_interval)
        asyncio.run(listen(state))


def _check_can_serve_together(models: Sequence[ModelOptions]) -> None:
    names = [canonical_name(model.base_model) for model in models]
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"--base-model names {name} more than once")
    if len(models) > 1 and models[0].inference_config:
        raise UserError("vLLM serves one base model, so start a server for each --base-model")
    if len(models) > 1 and models[0].spans_hosts:
        raise UserError(
            "several hosts hold one base model, so start a server for each --base-model"
        )


def _open_engines(
    stack: contextlib.ExitStack, served: ServedModels, store: Store
) -> EngineRegistry:
    """Opens a server's engine for each base model, and reads the checkpoints that it serves.

    The engines share one pool for offloaded models.
    """
    _check_server_memory(served.bases)
    offload_pool = OffloadPool(store.scratch, _OFFLOAD_AFTER_SECONDS)

    def user_of(model_id: str) -> str:
        return store.records.unfinished.get(session_of(model_id), "")

    engines = []
    named_checkpoints = {}
    for model in served.bases:
        engine, _ = stack.enter_context(open_engine(model, offload_pool, user_of=user_of))
        engines.append(engine)
        for checkpoint in served.checkpoints:
            if checkpoint.base_model == engine.info.name:
                named_checkpoints[checkpoint] = read_named_checkpoint(
                    checkpoint.name, checkpoint.source, engine
                )
    in_order = [named_checkpoints[checkpoint] for checkpoint in served.checkpoints]
    return EngineRegistry(engines, served.names, in_order)


def _check_server_memory(models: Sequence[ModelOptions]) -> None:
    """Refuses base models that cannot fit. They share a device, unless each has its own workers."""
    groups = [models] if models[0].backend == "torch" else [[model] for model in models]
    for group in groups:
        estimate = estimate_memory(group, None, Workload())
        if isinstance(estimate, MemoryEstimate):
            estimate.enforce(" with ".join(model.base_model for model in group))


def _sampler_weights_cache(store: Store, data_dir: Path) -> SamplerWeightsCache:
    """Creates the cache of sampler weights, which may use up to half of the free disk space."""
    half_of_free_disk = shutil.disk_usage(data_dir).free // 2
    disk_bytes = min(_SAMPLER_WEIGHTS_DISK_BYTES, half_of_free_disk)
    disk_bytes = max(disk_bytes, _SAMPLER_WEIGHTS_MEMORY_BYTES)
    return SamplerWeightsCache(store.scratch, _SAMPLER_WEIGHTS_MEMORY_BYTES, disk_bytes)
