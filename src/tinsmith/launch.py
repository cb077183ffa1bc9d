"""Builds an engine, a server or a run's models from options. Only this module picks a backend."""

import asyncio
import contextlib
import datetime
import functools
import importlib
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from tinsmith.chat.response_template import read_response_template
from tinsmith.chat.template import get_chat_template
from tinsmith.chat.template_file import read_template
from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.checkpoints import CheckpointPath
from tinsmith.core.errors import UserError, error_prefix
from tinsmith.core.limits import Limits
from tinsmith.core.memory import MemoryEstimate, Workload
from tinsmith.core.model_metadata import ModelMetadata
from tinsmith.core.options import LoadedBackend, ModelOptions
from tinsmith.core.protocols import RemoteSampler, Sampler, Tokenizer
from tinsmith.core.service import ModelOpener, Service, UnloadedModel
from tinsmith.core.weights import BaseModelInfo, ModelSpec, canonical_name
from tinsmith.engine.engine import Engine
from tinsmith.engine.ids import session_of
from tinsmith.engine.local_service import LocalService, check_checkpoint
from tinsmith.engine.model_queue import OffloadPool
from tinsmith.engine.named_checkpoint import read_named_checkpoint
from tinsmith.engine.registry import EngineRegistry
from tinsmith.engine.sampler_weights import SamplerWeightsCache
from tinsmith.store.checkpoints.copying import duplicate
from tinsmith.store.checkpoints.pointer import SCHEME
from tinsmith.store.checkpoints.user_folder import trained_quantization
from tinsmith.store.journal.logs import JournalFolder
from tinsmith.store.keys import KeyStore, signing_secret
from tinsmith.store.run_folder.layout import (
    copy_logs,
    fetch_checkpoint,
    find_policy,
    is_run_folder,
    read_manifest,
    sibling_checkpoints,
)
from tinsmith.store.run_folder.recorded_chat import recorded_chat, stored_chat
from tinsmith.store.store import Store
from tinsmith.system.addresses import bind
from tinsmith.system.files import check_destination

if TYPE_CHECKING:  # A server imports none of the trainer.
    from tinsmith.trainer.config.schema import Config
    from tinsmith.trainer.loop import Observer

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


@contextlib.contextmanager
def open_engine(
    options: ModelOptions,
    offload_pool: OffloadPool | None = None,
    *,
    tokenizer: Tokenizer | None = None,
    user_of: Callable[[str], str] | None = None,
) -> Iterator[tuple[Engine, Tokenizer | None]]:
    """Loads a base model, and yields its engine and its tokenizer, if it has one.

    Pass `tokenizer` if it has been loaded already. `offload_pool` and `user_of` go to the `Engine`.
    """
    with contextlib.ExitStack() as stack:
        loaded: LoadedBackend = stack.enter_context(_factory(options.backend).open_backend(options))
        backend = loaded.backend
        chat = ChatFormat(options.chat_template, response_template=options.response_template)
        tokenizer = tokenizer or _load_tokenizer(backend.info.name, chat)
        if options.chat_template and tokenizer is None:
            raise UserError(f"--chat-template needs a tokenizer, and {backend.info.name} has none")
        sampler: Sampler | RemoteSampler
        colocated = None
        if options.inference_config:
            vllm = _factory("vllm").open_sampler(options, loaded, tokenizer)
            backend, sampler, colocated = stack.enter_context(vllm)
        else:
            sampler = loaded.create_sampler(tokenizer)
        chat = _with_end_of_turn(chat, tokenizer)
        engine = Engine(
            backend,
            sampler,
            offload_pool,
            tokenizer,
            colocated,
            chat,
            user_of,
            is_quantization_chosen=options.quantization is not None,
        )
        stack.callback(engine.close)
        yield engine, tokenizer


def _with_end_of_turn(chat: ChatFormat, tokenizer: Tokenizer | None) -> ChatFormat:
    """Fills in the ends of a turn in the format's template, which the tokenizer must have."""
    if not (chat.template and tokenizer) or chat.plain_text:
        return chat
    ends = get_chat_template(tokenizer).info.ends
    end_of_turn = None if ends.end_of_turn == tokenizer.eos_token else ends.end_of_turn
    return replace(chat, end_of_turn=end_of_turn, other_ends=ends.other_ends)


def _factory(backend: str) -> ModuleType:
    """Imports a backend's factory. That is slow, so it waits until the quick checks have passed."""
    return importlib.import_module(f"tinsmith.backends.{backend}.factory")


def _load_tokenizer(name: str, chat: ChatFormat) -> Tokenizer | None:
    """Loads a tokenizer with these templates. Raises `UserError` if they do not fit each other."""
    from tinsmith.backends.common.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(name, chat.template)
    if chat.response_template is None:
        return tokenizer
    if tokenizer is None:
        raise UserError(f"a response template needs a tokenizer, and {name} has none")
    tokenizer = tokenizer.with_response_template(chat.response_template)
    with error_prefix(name):
        get_chat_template(tokenizer)
    return tokenizer


def _load_run_tokenizer(name: str, chat: ChatFormat, date: datetime.date) -> Tokenizer | None:
    tokenizer = _load_tokenizer(name, chat)
    return tokenizer.with_date(date) if tokenizer else None


def _run_date(config: "Config") -> datetime.date:
    """Returns the day on which the run began, so that its prompts are the same on every day."""
    if config.run_dir and is_run_folder(Path(config.run_dir)):
        with contextlib.suppress(UserError):  # Opening the folder reports a damaged manifest.
            return read_manifest(Path(config.run_dir)).date
    return datetime.date.today()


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
            _load_tokenizer(canonical_name(model.base_model), chat)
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
        estimate = _estimate_memory(group, None, Workload())
        if isinstance(estimate, MemoryEstimate):
            estimate.enforce(" with ".join(model.base_model for model in group))


def _estimate_memory(
    models: Sequence[ModelOptions], size: int | None, workload: Workload
) -> MemoryEstimate | str:
    if models[0].backend == "jax":  # The estimate runs on PyTorch, which this backend does without.
        return "the JAX backend plans its own as it starts"
    from tinsmith.backends.estimate.estimator import estimate_memory

    return estimate_memory(models, workload, size)


def _sampler_weights_cache(store: Store, data_dir: Path) -> SamplerWeightsCache:
    """Creates the cache of sampler weights, which may use up to half of the free disk space."""
    half_of_free_disk = shutil.disk_usage(data_dir).free // 2
    disk_bytes = min(_SAMPLER_WEIGHTS_DISK_BYTES, half_of_free_disk)
    disk_bytes = max(disk_bytes, _SAMPLER_WEIGHTS_MEMORY_BYTES)
    return SamplerWeightsCache(store.scratch, _SAMPLER_WEIGHTS_MEMORY_BYTES, disk_bytes)


def models(config: "Config", *, evaluating: bool = False, memory: int | None = None) -> ModelOpener:
    """Returns a function that opens a run's base models, in this process or on the run's server.

    Opening a model loads none of its weights. With `memory`, a model is only to be checked, for a
    device of that many bytes.
    """

    @contextlib.asynccontextmanager
    async def open_model(name: str) -> AsyncIterator[UnloadedModel]:
        chat = await asyncio.to_thread(run_chat_format, config, evaluating=evaluating)
        if name != config.model:  # A teacher only scores tokens, and writes no replies.
            chat = replace(chat, response_template=None)
        date = await asyncio.to_thread(_run_date, config)
        if config.server:
            context = _open_remote_model(config.server, name, chat, date)
        else:
            context = _open_local_model(config, name, chat, date, memory, evaluating=evaluating)
        async with context as model:
            yield model

    return open_model


def run_chat_format(config: "Config", *, evaluating: bool = False) -> ChatFormat:
    """Returns a run's chat format: the one in its config, or else the one in its checkpoint."""
    variables = config.rollout.chat_template_kwargs
    if config.chat_template:
        chat = ChatFormat(read_template(Path(config.chat_template), "chat_template"))
    else:
        chat = _inherited_chat_format(config, evaluating=evaluating)
    if config.response_template:
        description = read_response_template(Path(config.response_template), "response_template")
        chat = replace(chat, response_template=description)
    plain_text = chat.plain_text and config.method == "sft"
    return replace(
        chat, variables={**chat.variables, **variables}, plain_text=plain_text, from_client=False
    )


def _inherited_chat_format(config: "Config", *, evaluating: bool) -> ChatFormat:
    """Returns the chat format of the checkpoint that a run starts from.

    It is empty if the checkpoint cannot be found, which the checks before the run then report.
    """
    checkpoint = _checkpoint_to_inherit_from(config, evaluating=evaluating)
    if checkpoint and checkpoint.startswith(SCHEME):
        return _download_chat_format(config.server, checkpoint) if config.server else ChatFormat()
    try:
        folder = find_policy(checkpoint)
    except UserError:
        return ChatFormat()
    if not folder:
        return ChatFormat()
    return recorded_chat(Path(folder), "Name it with chat_template=FILE")


def inherited_quantization(config: "Config", *, evaluating: bool = False) -> str | None:
    """Returns the quantization that a run's checkpoint was trained with, if it was.

    Raises `UserError` if the checkpoint cannot be read.
    """
    checkpoint = _checkpoint_to_inherit_from(config, evaluating=evaluating)
    folder = checkpoint and find_policy(fetch_checkpoint(checkpoint))
    return trained_quantization(Path(folder)) if folder else None


def _checkpoint_to_inherit_from(config: "Config", *, evaluating: bool) -> str | None:
    """Returns the config's checkpoint, or the run's own if it resumes: the first may be gone."""
    checkpoint = config.checkpoint
    if checkpoint and config.run_dir and not evaluating and is_run_folder(Path(config.run_dir)):
        with contextlib.suppress(UserError):  # The run may have saved nothing yet.
            checkpoint = _newest_with_chat_format(config.run_dir)
    return checkpoint


def _newest_with_chat_format(run_dir: str) -> str:
    """Returns the run's newest checkpoint that has a chat format, or else one that can be read.

    Every checkpoint of a run has the same chat format, but the newest may be damaged.
    """
    newest = Path(find_policy(run_dir) or run_dir)
    readable = newest
    for weights in reversed(sibling_checkpoints(newest)):
        with contextlib.suppress(UserError):
            if stored_chat(weights):  # A folder that has lost its files reads as having none.
                return str(weights)
            readable = weights
    return str(readable)


def _download_chat_format(server: str, path: str) -> ChatFormat:
    from tinsmith.remote.download import RemoteCheckpoint
    from tinsmith.remote.session import api_key_for

    url = server.strip()
    try:
        checkpoint = RemoteCheckpoint(url, api_key_for(url), CheckpointPath.parse(path))
    except UserError:  # Other Tinker servers keep no chat format, and list no such files.
        return ChatFormat()
    return checkpoint.chat_format()


@contextlib.asynccontextmanager
async def _open_remote_model(
    url: str, name: str, chat: ChatFormat, date: datetime.date
) -> AsyncIterator[UnloadedModel]:
    from tinsmith.remote.service import connect

    load_tokenizer = functools.partial(_load_run_tokenizer, chat=chat, date=date)
    async with connect(url, name, load_tokenizer) as service:
        service.chat = _with_end_of_turn(chat, service.tokenizer)

        async def load() -> Service:
            return service

        yield UnloadedModel(service.info, service.tokenizer, load, service.check_checkpoint)


@contextlib.asynccontextmanager
async def _open_local_model(
    config: "Config",
    name: str,
    chat: ChatFormat,
    date: datetime.date,
    memory: int | None,
    *,
    evaluating: bool,
) -> AsyncIterator[UnloadedModel]:
    options = _model_options(config, name, chat)
    info = await asyncio.to_thread(_describe_model, options.without_gpu() if memory else options)
    on_device = [options]
    if config.teacher.model not in (None, name) and not evaluating:
        on_device.append(_model_options(config, str(config.teacher.model), chat))
    estimate = functools.partial(_estimate_memory, on_device, memory)
    tokenizer = await asyncio.to_thread(_load_run_tokenizer, info.name, chat, date)
    if tokenizer is None:
        raise UserError(f"training needs a tokenizer, and {info.name} has none")
    # The metadata is read through PyTorch, which the JAX backend does without.
    uses_torch = options.backend != "jax"
    read_metadata = functools.partial(_read_metadata, info.name) if uses_torch else None
    with contextlib.ExitStack() as stack:

        async def load() -> Service:
            context = open_engine(options, tokenizer=tokenizer)
            engine, _ = await asyncio.to_thread(stack.enter_context, context)
            return LocalService(engine, _with_end_of_turn(chat, tokenizer))

        async def check(checkpoint: str | None, spec: ModelSpec | None) -> ModelSpec | None:
            if spec:
                info.check_can_hold(spec)
            return await asyncio.to_thread(
                check_checkpoint, checkpoint, spec, info.name, read_metadata
            )

        yield UnloadedModel(info, tokenizer, load, check, estimate)


def _model_options(config: "Config", name: str, chat: ChatFormat) -> ModelOptions:
    """Returns the options for one of a run's base models: the trained one, or its teacher."""
    options = ModelOptions(
        base_model=name,
        device=config.device,
        dtype=config.dtype,
        quantization=config.quantization,
        backend_config=config.backend_config,
        chat_template=chat.template,
        backend=config.backend,
        inference_config=config.inference_config,
        ray_address=config.ray_address,
    )
    if options.spans_hosts and config.teacher.model not in (None, config.model):
        raise UserError(
            "several hosts hold one base model, "
            "so leave out teacher.model and use teacher.checkpoint"
        )
    if name == config.model:
        return options
    # vLLM serves only the model that is trained. A teacher only scores tokens.
    quantization = config.teacher.quantization or config.quantization
    return replace(options.without_inference(), quantization=quantization)


def _read_metadata(name: str) -> ModelMetadata:
    from tinsmith.backends.torch.loading import read_metadata

    return read_metadata(name)


def _describe_model(options: ModelOptions) -> BaseModelInfo:
    """Predicts the engine's `info` from the options and the model's config, and checks both."""
    info: BaseModelInfo = _factory(options.backend).describe_model(options)
    if options.inference_config:
        from tinsmith.backends.vllm.settings import InferenceSettings

        InferenceSettings.from_mapping(options.inference_config).api_key(None)
        return info
    # One sample with its prompt must fit in the built-in sampler's KV cache.
    cache_tokens = options.backend_config.get("kv_cache_tokens") or info.context_length
    return replace(info, context_length=min(info.context_length, cache_tokens))


async def demo(config: "Config", out: Path, observer: "Observer") -> None:
    """Trains in a temporary folder, and keeps the adapter in `out` and the logs in `out/run`."""
    from tinsmith.trainer import run

    check_destination(out)
    with tempfile.TemporaryDirectory() as run_dir:
        run_config = config.model_copy(update={"run_dir": run_dir})
        result = await run.train(run_config, models(config), observer)
        duplicate(result.checkpoint, out, None, optimizer=False)
        copy_logs(result.run_dir, out / "run")
