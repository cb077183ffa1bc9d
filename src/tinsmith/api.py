"""The Python API, and what the `train`, `eval` and `check` commands share with it."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Coroutine, Mapping
from typing import Any, TypeVar

from tinsmith.backends.common.host_memory import return_freed_memory
from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import UserError
from tinsmith.launch import inheritance, runs
from tinsmith.system.descriptors import raise_descriptor_limit
from tinsmith.trainer import run
from tinsmith.trainer.check.report import CheckReport, CheckRequest, check
from tinsmith.trainer.config.loading import ConfigSource, load_config
from tinsmith.trainer.config.module_path import use_module_path
from tinsmith.trainer.config.schema import Config
from tinsmith.trainer.loop import MetricsReport
from tinsmith.trainer.run import Run
from tinsmith.trainer.tracking.display import Display

T = TypeVar("T")


def train(config: ConfigSource, /, *, progress: bool = True, **overrides: Any) -> Run:
    """Trains, or resumes the run that is in `run_dir`. It works inside a running event loop too.

    `config` is a TOML file, a run's folder, or a mapping of the same shape as the file. An override
    replaces a key, or is merged into a table. With `progress=False`, nothing is printed.
    """
    return run_blocking(train_async(config, progress=progress, **overrides))


async def train_async(config: ConfigSource, /, *, progress: bool = True, **overrides: Any) -> Run:
    """Does what `train` does, as a coroutine. If cancelled, it saves the steps that it has made."""
    resolved = resolve_config(config, overrides)
    return await _then_return_memory(run_training(resolved, quiet=not progress))


def evaluate(
    config: ConfigSource, /, *, progress: bool = True, **overrides: Any
) -> dict[str, float]:
    """Returns a model's metrics on `eval.data`. The arguments are those of `train`.

    The model is `checkpoint` if that is set, the run's own if `config` is a run's folder, and
    otherwise the base model.
    """
    return run_blocking(evaluate_async(config, progress=progress, **overrides))


async def evaluate_async(
    config: ConfigSource, /, *, progress: bool = True, **overrides: Any
) -> dict[str, float]:
    """Does what `evaluate` does, as a coroutine."""
    resolved = resolve_config(config, overrides, evaluating=True)
    report = await _then_return_memory(run_evaluation(resolved, quiet=not progress))
    return dict(report.metrics)


async def _then_return_memory(work: Coroutine[Any, Any, T]) -> T:
    """Awaits the work, and then gives the memory that it freed back to the operating system.

    A sweep in one process therefore needs no more memory than its largest run.
    """
    try:
        return await work
    finally:
        return_freed_memory()


def resolve_config(
    source: ConfigSource,
    overrides: Mapping[str, Any],
    *,
    evaluating: bool = False,
    errors: ErrorCollector | None = None,
) -> Config:
    """Loads a config, and prepares this process to run it.

    The result includes the quantization and chat template variables that it inherits from its
    checkpoint.
    """
    config = load_config(source, overrides, evaluating=evaluating, errors=errors)
    with contextlib.suppress(UserError):  # Opening the model reports it, with any other errors.
        variables = inheritance.run_chat_format(config, evaluating=evaluating).variables
        if variables:
            rollout = config.rollout.model_copy(update={"chat_template_kwargs": variables})
            config = config.model_copy(update={"rollout": rollout})
    if config.quantization is None and not config.server:
        with contextlib.suppress(UserError):  # The check of the checkpoint reports it.
            quantization = inheritance.inherited_quantization(config, evaluating=evaluating)
            config = config.model_copy(update={"quantization": quantization})
    use_module_path(config.module_path)
    raise_descriptor_limit()  # Each rollout may hold sockets and pipes.
    return config


async def run_training(config: Config, *, quiet: bool = False) -> Run:
    """Trains on a resolved config, and shows the progress on standard output."""
    with Display(quiet=quiet) as display:
        return await run.train(config, runs.models(config), display)


async def run_check(config: Config, request: CheckRequest, errors: ErrorCollector) -> CheckReport:
    """Checks a resolved config, and shows the progress on standard error."""
    with Display(stderr=True) as display:
        display.on_phase("reading")
        open_model = runs.models(config, memory=request.memory)
        return await check(config, open_model, request, errors, display.on_progress)


async def run_evaluation(config: Config, *, quiet: bool = False) -> MetricsReport:
    """Evaluates on a resolved config, and shows the progress on standard error."""
    with Display(quiet=quiet, stderr=True) as display:
        subject = config.checkpoint or f"the base model, {config.model}"
        display.console.print(f"Evaluating {subject}")
        display.on_phase("evaluating")
        return await run.evaluate(config, runs.models(config, evaluating=True))


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Runs the coroutine on an event loop in a thread of its own, and returns its result.

    Unlike `asyncio.run`, this works where a loop is already running, as in a notebook. Ctrl-C
    cancels the coroutine, and is raised once that has wound up.
    """
    cancel_request: concurrent.futures.Future[None] = concurrent.futures.Future()
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

    async def run_until_cancelled() -> T:
        task = asyncio.create_task(work)
        asyncio.wrap_future(cancel_request).add_done_callback(lambda _: task.cancel())
        return await task

    def run_loop() -> None:
        try:
            outcome.set_result(asyncio.run(run_until_cancelled()))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run_loop, name="tinsmith", daemon=True).start()
    try:
        # The wait is short, because a signal that another thread receives does not interrupt it.
        while not outcome.done():
            concurrent.futures.wait([outcome], timeout=0.2)
    except KeyboardInterrupt:
        cancel_request.set_result(None)
        with contextlib.suppress(asyncio.CancelledError):
            outcome.result()
        raise
    return outcome.result()
