"""Imports mini-swe-agent with its outside calls turned off, and reads the package's own config."""

import importlib
import importlib.util
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tinsmith.core.errors import UserError, reject_unknown

# The package's config file for each `model_class` that talks to an OpenAI-compatible URL.
_DEFAULT_CONFIGS = {"litellm": "mini.yaml", "litellm_textbased": "mini_textbased.yaml"}
# The keys that a user may set, in each table of the package's config.
_ALLOWED_KEYS = {
    "agent": (
        "system_template",
        "instance_template",
        "step_limit",
        "cost_limit",
        "wall_time_limit_seconds",
        "max_consecutive_format_errors",
    ),
    "environment": ("env",),
    "model": ("model_class", "observation_template", "format_error_template", "action_regex"),
}
# Why the other keys of each table do not apply.
_REASONS = {
    "agent": "no person confirms commands, and save_trajectories keeps the episodes",
    "environment": (
        "commands run in agent.sandbox, in a copy of the row's repo, for agent.command_timeout"
    ),
    "model": "the model is the one in training, and [rollout] says how it is sampled",
}


def import_package() -> None:
    """Imports mini-swe-agent and litellm, which takes seconds.

    Left alone, these imports would fetch a price list, read two `.env` files and print a banner.
    """
    if importlib.util.find_spec("minisweagent") is None:
        raise UserError("the miniswe agent needs mini-swe-agent: pip install 'tinsmith[miniswe]'")
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    with tempfile.TemporaryDirectory() as empty_folder:
        overrides = {
            "LITELLM_MODE": "PRODUCTION",
            "MSWEA_SILENT_STARTUP": "1",
            "MSWEA_GLOBAL_CONFIG_DIR": empty_folder,
            "MSWEA_GLOBAL_COST_LIMIT": "0",
            "MSWEA_GLOBAL_CALL_LIMIT": "0",
        }
        previous = {name: os.environ[name] for name in overrides if name in os.environ}
        os.environ.update(overrides)
        try:
            importlib.import_module("minisweagent.models.litellm_textbased_model")
        finally:
            for name in overrides:
                del os.environ[name]
            os.environ.update(previous)


def read_config(file: str | None, table: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the package's own config for the chosen mode, under `file` and then `table`.

    The result has only the keys that a user may set. Call `import_package` first.
    """
    from minisweagent.config import builtin_config_dir
    from minisweagent.utils.serialize import recursive_merge

    # Each layer is under the words that name it in an error.
    layers = {f"agent.config_path: {file}": _read_yaml(Path(file))} if file else {}
    layers["agent.config"] = table
    for where, layer in layers.items():
        _check_tables(layer, where)
    user_config = recursive_merge(*map(dict, layers.values()))
    model_class = _model_class(user_config.get("model", {}))
    defaults = _read_yaml(builtin_config_dir / _DEFAULT_CONFIGS[model_class])
    for where, layer in layers.items():
        _check_keys(layer, defaults, where)
    merged = recursive_merge(defaults, user_config)
    config = {}
    for section, keys in _ALLOWED_KEYS.items():
        config[section] = {key: merged[section][key] for key in keys if key in merged[section]}
    return config


def _check_tables(layer: Any, where: str) -> None:
    if not (isinstance(layer, Mapping) and all(isinstance(t, Mapping) for t in layer.values())):
        raise UserError(f"{where} should hold only the tables {', '.join(_ALLOWED_KEYS)}")
    reject_unknown(f"table in {where}:", map(str, layer), _ALLOWED_KEYS)


def _model_class(model_table: Mapping[str, Any]) -> str:
    model_class = str(model_table.get("model_class", "litellm"))
    reject_unknown("model.model_class in mini-swe-agent's config:", [model_class], _DEFAULT_CONFIGS)
    if model_class == "litellm" and "action_regex" in model_table:
        raise UserError(
            "mini-swe-agent's model.action_regex has no effect unless model_class is "
            '"litellm_textbased"'
        )
    return model_class


def _check_keys(layer: Mapping[str, Any], defaults: Mapping[str, Any], where: str) -> None:
    for section, keys in _ALLOWED_KEYS.items():
        for key, value in layer.get(section, {}).items():
            # A key at the package's own value passes, so that a copy of its file can be edited.
            if key not in keys and value != defaults[section].get(key):
                raise UserError(
                    f"{where}: {section}.{key} cannot be set. Known: {', '.join(keys)}. "
                    f"Here {_REASONS[section]}"
                )


def _read_yaml(file: Path) -> Any:
    import yaml  # type: ignore[import-untyped]

    try:
        return yaml.safe_load(file.read_text(encoding="utf-8"))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"agent.config_path: cannot read {file}: {error}") from None
