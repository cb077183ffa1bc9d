"""Notices when a run is resumed with settings, data, code or models that make it another run."""

import fnmatch
import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tinsmith.chat.template_file import template_path
from tinsmith.core.errors import UserError, error_prefix
from tinsmith.core.rows import Row
from tinsmith.data.readers.harbor_tasks import TASK_COLUMN
from tinsmith.formats.fingerprint import are_different_models, fingerprint_of
from tinsmith.store.run_folder.folder import RunFolder
from tinsmith.system.plugins import FROM_PYTHON
from tinsmith.trainer.config.loading import (
    CHECKPOINT_KEYS,
    as_table,
    flatten,
    follow_moved_reward,
    read_toml,
)
from tinsmith.trainer.config.schema import Config
from tinsmith.trainer.data.stream import Splits, digest_rows
from tinsmith.trainer.resume.code_digests import code_digests, harbor_tasks_digest, is_edited

logger = logging.getLogger(__name__)

# Patterns of the keys that may change freely. They do not bear on what a step learns, or they name
# something whose contents are compared instead.
_FREE_KEYS = (
    "run_dir",
    "save_trajectories",
    "module_path",
    "device",
    "server",
    "backend",
    "backend_config.*",
    "inference_config.*",
    "ray_address",
    "eval.*",
    "checkpoints.*",
    "tracking.*",
    "rollout.timeout",
    "rollout.*concurrency",
    "chat_template",
    "response_template",
    "data.train.*.source",
    "data.train.*.encoding",
    "data.train.*.max_row_mb",
    "data.train.*.columns.ignore",
    "agent.solver.base_url",
    "agent.solver.api_key_env",
    "agent.solver.timeout",
    "agent.solver.max_retries",
    "agent.solver.max_concurrency",
    "agent.solver.max_calls",
)
# These may change too, unless a learning rate's schedule depends on the run's length.
_RUN_LENGTH_KEYS = ("steps", "epochs")
# These decided the weights that a run has saved, so a change to one could not take effect.
_FIXED_KEYS = ("method", "lora.*", "checkpoint", "teacher.checkpoint")


@dataclass(frozen=True)
class Digests:
    """Digests of the things that a config only names, each by the key that names it."""

    inputs: Mapping[str, str]  # The training rows and the templates.
    code: Mapping[str, str]  # The user's own code.


def take_digests(config: Config, rows: Splits[Any]) -> Digests:
    """Returns the digests of this config's training rows, templates and code."""
    inputs = {"data.train": digest_rows(rows.train)}
    # A template that is not a file is rejected when the model is opened.
    template_files = {
        "chat_template": template_path(Path(config.chat_template or "")),
        "response_template": Path(config.response_template or "").expanduser(),
    }
    for key, file in template_files.items():
        if os.path.isfile(file):
            inputs[key] = hashlib.sha256(file.read_bytes()).hexdigest()
    rl_rows = [row for source in rows.train for row in source if isinstance(row, Row)]
    code = code_digests(config, {row.env_class for row in rl_rows if row.env_class})
    if config.agent.get("name") == "harbor":
        task_folders = dict.fromkeys(
            str(row.extras[TASK_COLUMN]) for row in rl_rows if row.extras.get(TASK_COLUMN)
        )
        code["the Harbor tasks"] = harbor_tasks_digest(map(Path, task_folders))
    return Digests(inputs, code)


def model_fingerprints(config: Config) -> dict[str, str]:
    """Returns the fingerprint of each base model whose weights are on this machine, by its key."""
    fingerprints = {}
    for key, name in (("model", config.model), ("teacher.model", config.teacher.model)):
        fingerprint = fingerprint_of(name) if name else None
        if fingerprint:
            fingerprints[key] = fingerprint
    return fingerprints


def reject_changes(folder: RunFolder, config: Config, digests: Digests) -> list[str]:
    """Raises `UserError` if the run may not go on with this config. Returns the changed keys.

    A run that has not made a step may change in any way. With `accept_changes`, any run may change
    in every way that can still take effect.
    """
    if not (folder.resume_point.step or folder.rows("metrics")):
        return []
    stored_table = read_toml(folder.config_file)
    follow_moved_reward(stored_table)
    with error_prefix(folder.config_file):
        # It is parsed again, so that a key which is newer than the run has its default.
        old = _flat_settings(Config.parse(stored_table))
        new = _flat_settings(config)
    changed_keys = [key for key in old | new if _differs(key, old.get(key), new.get(key))]
    if config.checkpoint:  # A key that is left out is as the run's own checkpoints have it.
        changed_keys = [key for key in changed_keys if key in new or not key.startswith("lora.")]

    has_schedule = config.optimizer.depends_on_steps or config.critic.depends_on_steps
    free_keys = _FREE_KEYS if has_schedule else _FREE_KEYS + _RUN_LENGTH_KEYS
    # A description of each change that makes this another run, by its key.
    changes = {
        key: f"{key} was {old.get(key, 'not set')} and is now {new.get(key, 'not set')}"
        for key in changed_keys
        if not _matches_any(key, free_keys)
    }
    fixed_keys = [key for key in changes if _matches_any(key, _FIXED_KEYS)]
    for key, has_same_weights in _compare_models(folder, config, old).items():
        if has_same_weights:
            changes.pop(key, None)
        elif key in changes:
            changes[key] += ", a base model with other weights"
            if key == "model":
                fixed_keys.append(key)
        elif key != "model" and not config.server:  # A checkpoint checks its own base model.
            changes[key] = f"the weights of {key} are not the same"
    changes = _changed_contents(folder, digests) | changes

    if changes:
        summary = "; ".join(changes.values())
        can_accept = not (fixed_keys and folder.resume_point.step)
        if not (config.accept_changes and can_accept):
            advice = _advice(folder, changed_keys, fixed_keys, can_accept=can_accept)
            raise UserError(
                f"the config has changed since the run in {folder.path} began: {summary}. {advice}"
            )
        logger.warning("The run goes on with changes: %s.", summary)
    return list(dict.fromkeys([*changed_keys, *changes]))


def _advice(
    folder: RunFolder, changed_keys: Sequence[str], fixed_keys: Sequence[str], *, can_accept: bool
) -> str:
    """Returns the ways to go on after a change: in a new run, and if possible in this one."""
    advice = "Give a new run_dir for a new run"
    if folder.resume_point.step and "model" not in fixed_keys:
        advice += f", and add checkpoint={folder.path} to start from this one's weights"
    if can_accept:
        advice += ". To go on in this one all the same, add accept_changes=true"
        has_new_length = any(key in changed_keys for key in _RUN_LENGTH_KEYS)
        if folder.resume_point.step == folder.manifest.steps and not has_new_length:
            advice += " and more steps"
    return f"{advice}."


def _flat_settings(config: Config) -> dict[str, Any]:
    """Returns each of the config's values by its dotted key."""
    return {key: _strip_python_mark(value) for key, value in flatten(as_table(config))}


def _strip_python_mark(value: Any) -> Any:
    """Takes the mark off the name of a Python object, since its digest is what is compared."""
    if isinstance(value, list):
        return [_strip_python_mark(item) for item in value]
    return value.removesuffix(FROM_PYTHON) if isinstance(value, str) else value


def _changed_contents(folder: RunFolder, digests: Digests) -> dict[str, str]:
    """Returns a description of each digest that differs from the recorded one, by its key."""
    manifest = folder.manifest
    changes = {}
    for key in sorted(manifest.inputs.keys() | digests.inputs.keys()):
        if manifest.inputs.get(key) != digests.inputs.get(key):
            changes[key] = f"the contents of {key} are not the same"
            # A manifest with no models may be from a release that read some rows differently.
            if key == "data.train" and not manifest.models:
                changes[key] += ", or Tinsmith now reads them in another way"
    for key in sorted(manifest.code.keys() & digests.code.keys()):
        if is_edited(manifest.code[key], digests.code[key]):
            changes[key] = f"the code of {key} has been edited"
    return changes


def _compare_models(
    folder: RunFolder, config: Config, old_settings: Mapping[str, Any]
) -> dict[str, bool]:
    """Returns, for each base model where it is known, whether its weights are still the same."""
    has_same_weights = {}
    for key, fingerprint in model_fingerprints(config).items():
        old_fingerprint = folder.manifest.models.get(key)
        if old_fingerprint is None and key in old_settings:
            old_fingerprint = fingerprint_of(old_settings[key])
        if old_fingerprint:
            has_same_weights[key] = not are_different_models(old_fingerprint, fingerprint)
    return has_same_weights


def _matches_any(key: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns)


def _differs(key: str, old: Any, new: Any) -> bool:
    """Returns whether a key's value has changed.

    A file or a folder that is gone, and has a namesake elsewhere, is taken to have moved there.
    """
    if key == "lora.train_unembed" and old is False and new is None:
        return False  # Older runs stored false as the default.
    if isinstance(old, str) and isinstance(new, str) and not os.path.exists(old):
        # Once a checkpoint's folder is gone, its path is no longer made absolute.
        is_checkpoint_folder = key in CHECKPOINT_KEYS and "://" not in old
        if is_checkpoint_folder or (os.path.isabs(old) and os.path.isabs(new)):
            return Path(old).name != Path(new).name
    return bool(old != new)
