"""Opens a run's base models, in this process or on the run's server."""

import asyncio
import contextlib
import datetime
import functools
import tempfile
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.errors import UserError
from tinsmith.core.options import ModelOptions
from tinsmith.core.protocols import Tokenizer
from tinsmith.core.service import ModelOpener, Service, UnloadedModel
from tinsmith.core.weights import BaseModelInfo, ModelSpec
from tinsmith.engine.local_service import LocalService, check_checkpoint
from tinsmith.launch.engines import (
    describe_model,
    estimate_memory,
    load_tokenizer,
    open_engine,
    read_metadata,
    with_end_of_turn,
)
from tinsmith.launch.inheritance import run_chat_format
from tinsmith.store.checkpoints.copying import duplicate
from tinsmith.store.run_folder.layout import (
    copy_logs,
    is_run_folder,
    read_manifest,
)
from tinsmith.system.files import check_destination
from tinsmith.trainer import run
from tinsmith.trainer.config.schema import Config
from tinsmith.trainer.loop import Observer


def models(config: Config, *, evaluating: bool = False, memory: int | None = None) -> ModelOpener:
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


@contextlib.asynccontextmanager
async def _open_remote_model(
    url: str, name: str, chat: ChatFormat, date: datetime.date
) -> AsyncIterator[UnloadedModel]:
    from tinsmith.remote.service import connect

    load_run_tokenizer = functools.partial(_load_run_tokenizer, chat=chat, date=date)
    async with connect(url, name, load_run_tokenizer) as service:
        service.chat = with_end_of_turn(chat, service.tokenizer)

        async def load() -> Service:
            return service

        yield UnloadedModel(service.info, service.tokenizer, load, service.check_checkpoint)


@contextlib.asynccontextmanager
async def _open_local_model(
    config: Config,
    name: str,
    chat: ChatFormat,
    date: datetime.date,
    memory: int | None,
    *,
    evaluating: bool,
) -> AsyncIterator[UnloadedModel]:
    options = _model_options(config, name, chat)
    info = await asyncio.to_thread(describe_model, options.without_gpu() if memory else options)
    on_device = [options]
    if config.teacher.model not in (None, name) and not evaluating:
        on_device.append(_model_options(config, str(config.teacher.model), chat))
    estimate = functools.partial(estimate_memory, on_device, memory)
    tokenizer = await asyncio.to_thread(_load_run_tokenizer, info.name, chat, date)
    if tokenizer is None:
        raise UserError(f"training needs a tokenizer, and {info.name} has none")
    # The metadata is read through PyTorch, which the JAX backend does without.
    uses_torch = options.backend != "jax"
    metadata_reader = functools.partial(read_metadata, info.name) if uses_torch else None
    with contextlib.ExitStack() as stack:

        async def load() -> Service:
            context = open_engine(options, tokenizer=tokenizer)
            engine, _ = await asyncio.to_thread(stack.enter_context, context)
            return LocalService(engine, with_end_of_turn(chat, tokenizer))

        async def check(checkpoint: str | None, spec: ModelSpec | None) -> ModelSpec | None:
            if spec:
                info.check_can_hold(spec)
            return await asyncio.to_thread(
                check_checkpoint, checkpoint, spec, info.name, metadata_reader
            )

        sampled_info = _within_cache(info, options)
        yield UnloadedModel(sampled_info, tokenizer, load, check, estimate, info.context_length)


def _within_cache(info: BaseModelInfo, options: ModelOptions) -> BaseModelInfo:
    """Limits the context to the built-in sampler's KV cache, which a whole sample must fit."""
    cache_tokens = options.backend_config.get("kv_cache_tokens")
    if options.inference_config or not cache_tokens:
        return info
    return replace(info, context_length=min(info.context_length, cache_tokens))


def _model_options(config: Config, name: str, chat: ChatFormat) -> ModelOptions:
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


def _load_run_tokenizer(name: str, chat: ChatFormat, date: datetime.date) -> Tokenizer | None:
    tokenizer = load_tokenizer(name, chat)
    return tokenizer.with_date(date) if tokenizer else None


def _run_date(config: Config) -> datetime.date:
    """Returns the day on which the run began, so that its prompts are the same on every day."""
    if config.run_dir and is_run_folder(Path(config.run_dir)):
        with contextlib.suppress(UserError):  # Opening the folder reports a damaged manifest.
            return read_manifest(Path(config.run_dir)).date
    return datetime.date.today()


async def demo(config: Config, out: Path, observer: Observer) -> None:
    """Trains in a temporary folder, and keeps the adapter in `out` and the logs in `out/run`."""
    check_destination(out)
    with tempfile.TemporaryDirectory() as run_dir:
        run_config = config.model_copy(update={"run_dir": run_dir})
        result = await run.train(run_config, models(config), observer)
        duplicate(result.checkpoint, out, None, optimizer=False)
        copy_logs(result.run_dir, out / "run")
