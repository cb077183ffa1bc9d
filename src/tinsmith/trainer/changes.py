"""Notices when a run is resumed with settings or data that would make it another run."""

import fnmatch
import os
from collections.abc import Mapping
from typing import Any

from tinsmith.core.errors import UserError, prefixed
from tinsmith.store.run_folder import RunFolder
from tinsmith.trainer.config import Config
from tinsmith.trainer.config_file import as_table, flattened, read_toml

# These do not bear on what a step learns, or name something whose contents are compared instead.
_MAY_CHANGE = (
    *("run_dir", "save_trajectories", "module_path", "device", "server"),
    *("backend", "backend_config.*", "inference_config.*", "ray_address"),
    *("eval.*", "checkpoints.*", "tracking.*", "rollout.timeout", "rollout.*concurrency"),
    *("chat_template", "data.train.*.source"),
    *("data.train.*.encoding", "data.train.*.max_row_mb", "data.train.*.columns.ignore"),
    *(f"agent.solver.{key}" for key in ("base_url", "api_key_env", "timeout", "max_retries", "max_concurrency")),
    "agent.solver.max_calls",
)


def refuse_changes(folder: RunFolder, config: Config, inputs: Mapping[str, str]) -> list[str]:
    """Returns the keys that have changed and may. A run that has not made a step may change in any way."""
    if not (folder.saved.step or folder.rows("metrics")):
        return []
    stored = read_toml(folder.config_file)
    with prefixed(folder.config_file):  # parsed again, so that a key which is newer than the run has its default
        before, now = (dict(flattened(as_table(each))) for each in (Config.parse(stored), config))
    scheduled = config.optimizer.depends_on_steps or config.critic.depends_on_steps
    free = _MAY_CHANGE if scheduled else (*_MAY_CHANGE, "steps", "epochs")
    changed = [key for key in before | now if _differs(before.get(key), now.get(key))]
    changes = [
        f"{key} was {before.get(key, 'not set')} and is now {now.get(key, 'not set')}"
        for key in changed
        if not any(fnmatch.fnmatchcase(key, pattern) for pattern in free)
    ]
    remedy = f" To go on in this one all the same, make the change in {folder.config_file} too."
    for key in folder.manifest.inputs.keys() | inputs.keys():
        if folder.manifest.inputs.get(key) != inputs.get(key):
            changes, remedy = [*changes, f"the contents of {key} are not the same"], ""
    if changes:
        start = f", and add checkpoint={folder.path} to start from this one's weights" if folder.saved.step else ""
        raise UserError(
            f"the config has changed since the run in {folder.path} began: {'; '.join(changes)}. "
            f"Give a new run_dir for a new run{start}.{remedy}"
        )
    return changed


def _differs(before: Any, now: Any) -> bool:
    """A file or a folder that is gone, and has a namesake elsewhere, is taken to have moved there."""
    if all(isinstance(each, str) and os.path.isabs(each) for each in (before, now)) and not os.path.exists(before):
        before, now = os.path.basename(before), os.path.basename(now)
    return bool(before != now)
