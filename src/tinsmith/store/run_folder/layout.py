"""The layout of a run's folder, and how to find the weights that a user means by one.

run.json                        the manifest, which marks the folder as a run's
config.toml                     the config, with every key filled in
metrics.jsonl, eval.jsonl       the logs, with a row for each step or evaluation
trajectories/step-N.jsonl       the trajectories of a step, and eval-N.jsonl of an evaluation
checkpoints/step-N/state.json   the run's progress at step N
checkpoints/step-N/ROLE/        the checkpoint of a model, such as `policy` or `critic`
frozen/ROLE/                    a copy of weights that must not change during the run
python_rows/                    the rows that were passed in from Python
discarded/N/                    the logs of steps that had to be done again
"""

import contextlib
import datetime
import os
import re
import shutil
import tomllib
from pathlib import Path
from typing import Any, Literal, TypeAlias

from pydantic import Field

from tinsmith.core.errors import UserError, error_prefix, nearest_name
from tinsmith.formats import peft_layout
from tinsmith.formats.checksums import DamagedError
from tinsmith.formats.json_files import Versioned, read_versioned
from tinsmith.store.checkpoints import hub
from tinsmith.store.checkpoints.user_folder import (
    is_peft_adapter,
    verify_saved,
    verify_weights,
)
from tinsmith.store.run_folder.state import STATE

# Version 2 added the manifest's `date`. It also leaves those keys of `[lora]` that a checkpoint
# decides out of the config, where an earlier release would take their defaults.
FORMAT_VERSION = 2

MANIFEST = "run.json"
CONFIG = "config.toml"
CHECKPOINTS = "checkpoints"
FROZEN = "frozen"
TRAJECTORIES = "trajectories"
POLICY = "policy"

LogName: TypeAlias = Literal["metrics", "eval"]
LOGS: tuple[LogName, ...] = ("metrics", "eval")

_TRAJECTORY_PREFIXES = {"metrics": "step", "eval": "eval"}
_NAME_WITH_STEP = re.compile(r"(?:step|eval)-(\d+)(?:\.jsonl)?")
_TRAINER_CHECKPOINT = re.compile(r"checkpoint-(\d+)")  # As the `Trainer` of transformers saves one.


class RunManifest(Versioned):
    """The content of `run.json`. Its dicts are keyed by the config key that names each thing."""

    id: str
    inputs: dict[str, str] = Field(default={})  # Digests of the data and files that it names.
    steps: int | None = None  # The run's length, which the config may give only in epochs.
    # The manifests of earlier releases lack the next three fields.
    code: dict[str, str] = Field(default={})  # Digests of the user's own code.
    models: dict[str, str] = Field(default={})  # Fingerprints of the base models.
    # What a chat template that prints today's date prints throughout the run.
    date: datetime.date = Field(default_factory=datetime.date.today)


def is_run_folder(folder: Path) -> bool:
    return os.path.exists(folder / MANIFEST)


def read_manifest(run: Path) -> RunManifest:
    return read_versioned(run / MANIFEST, RunManifest, FORMAT_VERSION)


def read_config(run: Path) -> dict[str, Any]:
    """Returns the tables of the config that a run has stored."""
    file = run / CONFIG
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {file}: {error}") from error


def enclosing_run(folder: Path) -> Path | None:
    """Returns the run that has this folder as RUN/checkpoints/STEP/ROLE, if there is one."""
    checkpoints_folder = folder.resolve().parent.parent
    run = checkpoints_folder.parent
    if checkpoints_folder.name == CHECKPOINTS and (run / CONFIG).is_file() and is_run_folder(run):
        return run
    return None


def log_file(log: LogName) -> str:
    """Returns the path of a log within a run's folder."""
    return f"{log}.jsonl"


def trajectory_file(log: LogName, step: int) -> str:
    """Returns the path, within a run's folder, of the trajectories behind one row of a log."""
    return f"{TRAJECTORIES}/{_TRAJECTORY_PREFIXES[log]}-{step:06}.jsonl"


def step_of(name: str) -> int | None:
    """Returns the step in the name of a checkpoint or a trajectory file, or else None."""
    match = _NAME_WITH_STEP.fullmatch(name)
    return int(match[1]) if match else None


def entries_by_step(folder: Path) -> list[tuple[int, Path]]:
    """Returns the checkpoints or trajectory files in a folder with their steps, oldest first."""
    entries = [(step_of(entry.name), entry) for entry in folder.glob("*")]
    return sorted((step, entry) for step, entry in entries if step is not None)


def list_checkpoints(run: Path) -> list[Path]:
    """Returns the folders of a run's checkpoints, oldest first."""
    return [checkpoint for _, checkpoint in entries_by_step(run / CHECKPOINTS)]


def steps_with_trajectories(run: Path, log: LogName) -> list[int]:
    """Returns the steps for which the log has a trajectory file, in order."""
    try:
        names = os.listdir(run / TRAJECTORIES)
    except OSError:
        return []
    steps = [step_of(name) for name in names if name.startswith(_TRAJECTORY_PREFIXES[log])]
    return sorted(step for step in steps if step is not None)


def copy_logs(run: Path, target: Path) -> None:
    """Copies everything in a run's folder except for its weights."""
    shutil.copytree(run, target, ignore=shutil.ignore_patterns(CHECKPOINTS, FROZEN, ".*"))


def find_policy(checkpoint: str | None) -> str | None:
    """Returns the folder of the policy's weights in a run's checkpoint.

    A run's folder stands for its newest checkpoint, and so does a `Trainer`'s that has no adapter
    of its own. A Hub name stands for its folder in the cache, if it has one. Anything else is
    returned as it is.
    """
    if checkpoint is not None and hub.is_hub_name(checkpoint):
        return str(hub.cached_folder(checkpoint) or checkpoint)
    if checkpoint is None or not os.path.isdir(Path(checkpoint)):
        return checkpoint
    folder = Path(checkpoint)
    if is_run_folder(folder):
        checkpoints = list_checkpoints(folder)
        if not checkpoints:
            raise UserError(f"the run in {folder} has no checkpoint yet")
        return str(checkpoints[-1] / POLICY)
    has_state = (folder / STATE).exists()
    looks_like_checkpoint = step_of(folder.name) is not None and (folder / POLICY).is_dir()
    return str(folder / POLICY if has_state or looks_like_checkpoint else _newest_adapter(folder))


def _newest_adapter(folder: Path) -> Path:
    """Returns the newest `checkpoint-N` adapter in a folder without one of its own, if any."""
    if (folder / peft_layout.CONFIG).exists():
        return folder
    adapters = {}
    for entry in folder.glob("checkpoint-*"):
        match = _TRAINER_CHECKPOINT.fullmatch(entry.name)
        if match and is_peft_adapter(entry):
            adapters[int(match[1])] = entry
    return adapters[max(adapters)] if adapters else folder


def sibling_checkpoints(weights: Path) -> list[Path]:
    """Given RUN/checkpoints/STEP/ROLE, returns that role's folder for every step, oldest first.

    The list is empty if the weights are not in a run's folder.
    """
    checkpoints_folder = weights.parent.parent
    run = checkpoints_folder.parent
    if checkpoints_folder.name != CHECKPOINTS or not is_run_folder(run):
        return []
    return [checkpoint / weights.name for checkpoint in list_checkpoints(run)]


def find_intact_policy(checkpoint: str) -> str:
    """Returns what `find_policy` does, after verifying the checksums of the weights.

    If a run's weights are damaged, the error names that run's newest intact checkpoint.
    """
    if not os.path.isdir(checkpoint):
        return checkpoint
    weights = Path(find_policy(checkpoint) or checkpoint)
    siblings = sibling_checkpoints(weights)
    with error_prefix(f"checkpoint {weights}"):
        if not siblings:
            verify_weights(weights)
            return str(weights)
        try:
            verify_saved(weights, optimizer=False)
        except DamagedError as error:
            others = [sibling for sibling in siblings if sibling != weights]
            raise DamagedError(f"{error}. {_suggest_intact(others)}") from error
    return str(weights)


def fetch_checkpoint(checkpoint: str) -> str:
    """Returns the folder or the URL that a user's `checkpoint` names, or raises `UserError`.

    An adapter on the Hub is downloaded.
    """
    if hub.is_hub_name(checkpoint):
        return str(hub.download_adapter(checkpoint))
    if "://" not in checkpoint:
        check_is_folder(checkpoint)
    return checkpoint


def check_is_folder(checkpoint: str) -> None:
    """Raises `UserError` unless the path is a folder, and suggests one that is spelled like it."""
    if os.path.isdir(checkpoint):
        return
    path = Path(checkpoint)
    siblings = [entry.name for entry in path.parent.glob("*") if os.path.isdir(entry)]
    nearest = nearest_name(path.name, siblings)
    if os.path.isfile(path):
        advice = "Name the folder that holds the weights"
    elif nearest:
        advice = f"Did you mean {path.parent / nearest}?"
    else:
        advice = "An adapter on the Hub is OWNER/NAME, or OWNER/NAME@main beside a folder OWNER"
    raise UserError(f"{checkpoint} is not a folder. {advice}")


def _suggest_intact(candidates: list[Path]) -> str:
    for weights in reversed(candidates):
        with contextlib.suppress(DamagedError):
            verify_saved(weights, optimizer=False)
            return f"Name {weights} instead, which is whole"
    return "The run has no other checkpoint that is whole"
