"""The Python API, which the `train` and `eval` commands call too."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Coroutine, Mapping
from typing import Any, TypeVar

from tinsmith import launch
from tinsmith.backends.common.host_memory import return_freed_memory
from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import UserError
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
    """Trains, or resumes the run that is in `run_dir`. It may be called inside a running event loop.

    `config` is a TOML file or a mapping of the same shape. An override replaces a key, or is merged into a table.
    """
    return run_blocking(train_async(config, progress=progress, **overrides))


async def train_async(config: ConfigSource, /, *, progress: bool = True, **overrides: Any) -> Run:
    """As `train`. When it is cancelled, it saves the steps that it has made."""
    return await _leaving_nothing(
        run_training(resolve_config(config, overrides), quiet=not progress)
    )


def evaluate(
    config: ConfigSource, /, *, progress: bool = True, **overrides: Any
) -> dict[str, float]:
    """The metrics on `eval.data` of `checkpoint`, of the run if `config` is a run's folder, or of the base model."""
    return run_blocking(evaluate_async(config, progress=progress, **overrides))


async def evaluate_async(
    config: ConfigSource, /, *, progress: bool = True, **overrides: Any
) -> dict[str, float]:
    """As `evaluate`."""
    report = await _leaving_nothing(
        run_evaluation(resolve_config(config, overrides, evaluating=True), quiet=not progress)
    )
    return dict(report.metrics)


async def _leaving_nothing(work: Coroutine[Any, Any, T]) -> T:
    """So that a sweep in one process needs no more memory than its largest run."""
    try:
        return await work
    finally:
        return_freed_memory()


def resolve_config(
    given: ConfigSource,
    overrides: Mapping[str, Any],
    *,
    evaluating: bool = False,
    problems: ErrorCollector | None = None,
) -> Config:
    """Also readies this process for it."""
    config = load_config(given, overrides, evaluating=evaluating, problems=problems)
    with contextlib.suppress(UserError):  # opening the model reports it, with any other problems
        variables = launch.run_chat_format(config, evaluating=evaluating).variables
        rollout = config.rollout.model_copy(update={"chat_template_kwargs": variables})
        config = config.model_copy(update={"rollout": rollout}) if variables else config
    use_module_path(config.module_path)
    raise_descriptor_limit()  # a rollout may hold sockets and pipes
    return config


async def run_training(config: Config, *, quiet: bool = False) -> Run:
    with Display(quiet=quiet) as display:
        return await run.train(config, launch.models(config), display)


async def run_check(config: Config, request: CheckRequest, problems: ErrorCollector) -> CheckReport:
    with Display(stderr=True) as display:
        display.entered("reading")
        return await check(config, launch.models(config), request, problems, display.counted)


async def run_evaluation(config: Config, *, quiet: bool = False) -> MetricsReport:
    with Display(quiet=quiet, stderr=True) as display:
        display.console.print(
            f"Evaluating {config.checkpoint or f'the base model, {config.model}'}"
        )
        display.entered("evaluating")
        return await run.evaluate(config, launch.models(config, evaluating=True))


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Runs it on a loop of its own, in a thread. Ctrl-C cancels it, and waits for it to wind up."""
    stop: concurrent.futures.Future[None] = concurrent.futures.Future()
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

    async def until_stopped() -> T:
        task = asyncio.create_task(work)
        asyncio.wrap_future(stop).add_done_callback(lambda _: task.cancel())
        return await task

    def main() -> None:
        try:
            outcome.set_result(asyncio.run(until_stopped()))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=main, name="tinsmith", daemon=True).start()
    try:
        while concurrent.futures.wait(
            [outcome], 0.2
        ).not_done:  # a signal that another thread took wakes no wait
            pass
    except KeyboardInterrupt:
        stop.set_result(None)
        with contextlib.suppress(asyncio.CancelledError):
            outcome.result()
        raise
    return outcome.result()
