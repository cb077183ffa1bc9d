"""A whole run, or an evaluation alone. All that can be refused without the model is refused before it loads."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tinsmith.core import plugins
from tinsmith.core.errors import UserError
from tinsmith.core.service import OpenService
from tinsmith.data.examples import load_examples
from tinsmith.data.rows import load_rows
from tinsmith.data.sources import DataSource
from tinsmith.store.run_folder import RunFolder
from tinsmith.trainer import rl, sft
from tinsmith.trainer.changes import refuse_changes
from tinsmith.trainer.config import Config
from tinsmith.trainer.config_file import as_table, as_toml
from tinsmith.trainer.datasets import Data, digest
from tinsmith.trainer.loop import Loop, Observer, Report
from tinsmith.trainer.tracking import Trackers


@dataclass(frozen=True)
class Run:
    """A finished run. `checkpoint` has its last weights, and the lists have the rows of its two logs."""

    run_dir: Path
    checkpoint: Path
    metrics: list[dict[str, float]] = field(repr=False)
    evaluations: list[dict[str, float]] = field(repr=False)


async def train(config: Config, services: OpenService, observer: Observer) -> Run:
    if config.run_dir is None or not config.data.train:
        raise UserError(f"the config lacks {'data.train' if config.run_dir else 'run_dir'}")
    config.tracking.check()
    data = await _load(config, config.data.train)
    inputs = {"data.train": await plugins.call(digest, data.train)}
    if config.chat_template:
        inputs["chat_template"] = hashlib.sha256(Path(config.chat_template).read_bytes()).hexdigest()
    with contextlib.closing(RunFolder(Path(config.run_dir))) as folder:
        changed, saved = refuse_changes(folder, config, inputs), folder.saved
        if not saved.step:
            _check_checkpoints(config)
        open_method = sft.open_method if config.method == "sft" else rl.open_method
        async with open_method(config, data, services, folder) as method:
            if method.steps < saved.step:
                raise UserError(f"the run in {folder.path} is already at step {saved.step}, past {method.steps}")
            folder.begin(as_toml(config), inputs, method.steps)
            with Trackers(config.tracking, folder.path, folder.manifest.id, as_table(config), saved.step + 1) as sinks:
                evaluate_anew = any(key.startswith("eval.") for key in changed)
                await Loop(config, method, folder, sinks, observer).run(evaluate_anew=evaluate_anew)
        return Run(folder.path, folder.checkpoints()[-1] / "policy", folder.rows("metrics"), folder.rows("eval"))


async def evaluate(config: Config, services: OpenService) -> Report:
    if not config.eval.data:
        raise UserError("the config lacks eval.data, so there is nothing to evaluate on")
    _check_checkpoints(config)
    data = await _load(config, ())
    return await (sft.evaluate if config.method == "sft" else rl.evaluate)(config, data, services)


def _check_checkpoints(config: Config) -> None:
    for key, path in (("checkpoint", config.checkpoint), ("teacher.checkpoint", config.teacher.checkpoint)):
        if path and "://" not in path and not os.path.isdir(path):
            raise UserError(f"{key}: {path} is not a folder")


async def _load(config: Config, train: Sequence[DataSource]) -> Data[Any]:
    load: Callable[[DataSource], list[Any]] = load_examples if config.method == "sft" else load_rows
    data: Data[Any] = await plugins.call(lambda: Data(list(map(load, train)), list(map(load, config.eval.data))))
    return data
