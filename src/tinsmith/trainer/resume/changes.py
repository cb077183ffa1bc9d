"""Notices when a run is resumed with settings, data, code or models that would make it another run."""

import fnmatch
import hashlib
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tinsmith.core.errors import UserError, error_prefix
from tinsmith.core.rows import Row
from tinsmith.data.readers.harbor_tasks import TASK_COLUMN
from tinsmith.formats.fingerprint import are_different_models, fingerprint_of
from tinsmith.store.run_folder.folder import RunFolder
from tinsmith.system.plugins import FROM_PYTHON
from tinsmith.trainer.config.loading import as_table, flatten, read_toml
from tinsmith.trainer.config.schema import Config
from tinsmith.trainer.data.stream import Splits, digest_rows
from tinsmith.trainer.resume.code_digests import code_digests, is_edited, tasks_digest

logger = logging.getLogger(__name__)

# These do not bear on what a step learns, or name something whose contents are compared instead.
_MAY_CHANGE = (
    *("run_dir", "save_trajectories", "module_path", "device", "server"),
    *("backend", "backend_config.*", "inference_config.*", "ray_address"),
    *("eval.*", "checkpoints.*", "tracking.*", "rollout.timeout", "rollout.*concurrency"),
    *("chat_template", "data.train.*.source"),
    *("data.train.*.encoding", "data.train.*.max_row_mb", "data.train.*.columns.ignore"),
    *(
        f"agent.solver.{key}"
        for key in ("base_url", "api_key_env", "timeout", "max_retries", "max_concurrency")
    ),
    "agent.solver.max_calls",
)
# These decided the weights that a run has saved, so a change could not take effect.
_FIXED = ("method", "lora.*", "checkpoint", "teacher.checkpoint")
_CHECKPOINTS = ("checkpoint", "teacher.checkpoint")


@dataclass(frozen=True)
class Digests:
    """Of what a config only names, by its key."""

    inputs: Mapping[str, str]
    code: Mapping[str, str]


def take_digests(config: Config, rows: Splits[Any]) -> Digests:
    inputs = {"data.train": digest_rows(rows.train)}
    if config.chat_template and os.path.isfile(
        config.chat_template
    ):  # opening the model refuses any other
        inputs["chat_template"] = hashlib.sha256(
            Path(config.chat_template).read_bytes()
        ).hexdigest()
    prompts = [row for source in rows.train for row in source if isinstance(row, Row)]
    code = code_digests(config, {row.env_class for row in prompts if row.env_class})
    if config.agent.get("name") == "harbor":
        tasks = dict.fromkeys(
            str(row.extras[TASK_COLUMN]) for row in prompts if row.extras.get(TASK_COLUMN)
        )
        code["the Harbor tasks"] = tasks_digest(map(Path, tasks))
    return Digests(inputs, code)


def model_fingerprints(config: Config) -> dict[str, str]:
    """Returns those of the base models whose weights are on this machine."""
    names = {"model": config.model, "teacher.model": config.teacher.model}
    found = {key: fingerprint_of(name) for key, name in names.items() if name}
    return {key: fingerprint for key, fingerprint in found.items() if fingerprint}


def refuse_changes(folder: RunFolder, config: Config, digests: Digests) -> list[str]:
    """Returns the keys that have changed and may. A run that has not made a step may change in any way."""
    if not (folder.saved.step or folder.rows("metrics")):
        return []
    stored = read_toml(folder.config_file)
    with error_prefix(
        folder.config_file
    ):  # parsed again, so that a key which is newer than the run has its default
        before, now = (_settings_of(each) for each in (Config.parse(stored), config))
    scheduled = config.optimizer.depends_on_steps or config.critic.depends_on_steps
    free = _MAY_CHANGE if scheduled else (*_MAY_CHANGE, "steps", "epochs")
    changed = [key for key in before | now if _differs(key, before.get(key), now.get(key))]
    changes = {
        key: f"{key} was {before.get(key, 'not set')} and is now {now.get(key, 'not set')}"
        for key in changed
        if not _is_among(key, free)
    }
    fixed = [key for key in changes if _is_among(key, _FIXED)]
    for key, is_same in _compare_models(folder, config, before).items():
        if is_same:
            changes.pop(key, None)
        elif key in changes:
            changes[key] += ", a base model with other weights"
            fixed += [key] if key == "model" else []
        elif key != "model" and not config.server:  # a checkpoint speaks for its own base model
            changes[key] = f"the weights of {key} are not the same"
    changes = _changed_contents(folder, digests) | changes

    listed = "; ".join(changes.values())
    can_accept = not (fixed and folder.saved.step)
    if changes and not (config.accept_changes and can_accept):
        start = (
            f", and add checkpoint={folder.path} to start from this one's weights"
            if folder.saved.step
            else ""
        )
        is_finished = folder.saved.step == folder.manifest.steps and {"steps", "epochs"}.isdisjoint(
            changed
        )
        longer = " and more steps" if is_finished else ""
        way_on = (
            f" To go on in this one all the same, add accept_changes=true{longer}."
            if can_accept
            else ""
        )
        raise UserError(
            f"the config has changed since the run in {folder.path} began: {listed}. "
            f"Give a new run_dir for a new run{'' if 'model' in fixed else start}.{way_on}"
        )
    if changes:
        logger.warning("The run goes on with changes: %s.", listed)
    return list(dict.fromkeys([*changed, *changes]))


def _settings_of(config: Config) -> dict[str, Any]:
    """Returns each value by its dotted key. Digests compare Python objects, so their names lose the mark."""

    def unmarked(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(unmarked, value))
        return value.removesuffix(FROM_PYTHON) if isinstance(value, str) else value

    return {key: unmarked(value) for key, value in flatten(as_table(config))}


def _changed_contents(folder: RunFolder, digests: Digests) -> dict[str, str]:
    manifest = folder.manifest
    changes = {}
    for key in sorted(manifest.inputs.keys() | digests.inputs.keys()):
        if manifest.inputs.get(key) != digests.inputs.get(key):
            changes[key] = f"the contents of {key} are not the same"
            if (
                key == "data.train" and not manifest.models
            ):  # which an earlier release did not record
                changes[key] += ", or Tinsmith now reads them in another way"
    for key in sorted(manifest.code.keys() & digests.code.keys()):
        if is_edited(manifest.code[key], digests.code[key]):
            changes[key] = f"the code of {key} has been edited"
    return changes


def _compare_models(
    folder: RunFolder, config: Config, before: Mapping[str, Any]
) -> dict[str, bool]:
    """Says for each base model whether its weights are the same as before, where that is known."""
    same = {}
    for key, fingerprint in model_fingerprints(config).items():
        recorded = folder.manifest.models.get(key)
        if recorded is None and key in before:
            recorded = fingerprint_of(before[key])
        if recorded:
            same[key] = not are_different_models(recorded, fingerprint)
    return same


def _is_among(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns)


def _differs(key: str, before: Any, now: Any) -> bool:
    """A file or a folder that is gone, and has a namesake elsewhere, is taken to have moved there."""
    if (
        key == "lora.train_unembed" and before is False and now is None
    ):  # false was once the default
        return False
    are_names = isinstance(before, str) and isinstance(now, str)
    if not are_names or os.path.exists(before):
        return bool(before != now)
    is_folder = (
        key in _CHECKPOINTS and "://" not in before
    )  # whose path stays as it was typed once it is gone
    if is_folder or (os.path.isabs(before) and os.path.isabs(now)):
        return Path(before).name != Path(now).name
    return bool(before != now)
