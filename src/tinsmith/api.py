"""The Python API, which the `train` and `eval` commands call too."""

import asyncio
import concurrent.futures
import contextlib
import os
import sys
import threading
from collections.abc import Coroutine, Mapping
from typing import Any, TypeAlias, TypeVar

from tinsmith import launch
from tinsmith.trainer import run
from tinsmith.trainer.config import Config
from tinsmith.trainer.config_file import load_config
from tinsmith.trainer.display import Display
from tinsmith.trainer.run import Run

T = TypeVar("T")
Given: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]


def train(config: Given, /, *, progress: bool = True, **overrides: Any) -> Run:
    """Trains, or resumes the run that is in `run_dir`. It may be called inside a running event loop.

    `config` is a TOML file or a mapping of the same shape. An override replaces a key, or is merged into a table.
    """
    return wait_for(train_async(config, progress=progress, **overrides))


async def train_async(config: Given, /, *, progress: bool = True, **overrides: Any) -> Run:
    """As `train`. When it is cancelled, it saves the steps that it has made."""
    return await displayed(resolve(config, overrides), quiet=not progress)


def evaluate(config: Given, /, **overrides: Any) -> dict[str, float]:
    """The metrics on `eval.data` of `checkpoint` or, without one, of the base model."""
    return wait_for(evaluate_async(config, **overrides))


async def evaluate_async(config: Given, /, **overrides: Any) -> dict[str, float]:
    """As `evaluate`."""
    resolved = resolve(config, overrides)
    return dict((await run.evaluate(resolved, launch.services(resolved))).metrics)


def resolve(given: Given, overrides: Mapping[str, Any]) -> Config:
    """Also makes the modules that it names importable. They come last, so that they hide no library."""
    config = load_config(given, overrides)
    sys.path += [folder for folder in (config.module_path, os.getcwd()) if folder and folder not in sys.path]
    return config


async def displayed(config: Config, *, quiet: bool = False) -> Run:
    with Display(quiet=quiet) as display:
        return await run.train(config, launch.services(config), display)


def wait_for(work: Coroutine[Any, Any, T]) -> T:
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
        while concurrent.futures.wait([outcome], 0.2).not_done:  # a signal that another thread took wakes no wait
            pass
    except KeyboardInterrupt:
        stop.set_result(None)
        with contextlib.suppress(asyncio.CancelledError):
            outcome.result()
        raise
    return outcome.result()
