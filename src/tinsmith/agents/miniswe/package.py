"""Imports mini-swe-agent with its outside calls turned off, and reads its own config."""

import importlib
import importlib.util
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tinsmith.core.errors import UserError, reject_unknown

# Each `model_class` that talks to an OpenAI-compatible URL, and the package's config that goes with it.
_MODES = {"litellm": "mini.yaml", "litellm_textbased": "mini_textbased.yaml"}
_PASSED_THROUGH = {
    "agent": (
        *("system_template", "instance_template", "step_limit", "cost_limit"),
        *("wall_time_limit_seconds", "max_consecutive_format_errors"),
    ),
    "environment": ("env",),
    "model": ("model_class", "observation_template", "format_error_template", "action_regex"),
}
_REMEDIES = {
    "agent": "no person confirms commands, and save_trajectories keeps the episodes",
    "environment": "commands run in agent.sandbox, in a copy of the row's repo, "
    "for agent.command_timeout",
    "model": "the model is the one in training, and [rollout] says how it is sampled",
}


def import_package() -> None:
    """Takes seconds. Left alone, these imports would fetch a price list, read two `.env` files and print a banner."""
    if importlib.util.find_spec("minisweagent") is None:
        raise UserError("the miniswe agent needs mini-swe-agent: pip install 'tinsmith[miniswe]'")
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    with tempfile.TemporaryDirectory() as empty:
        quiet = {
            "LITELLM_MODE": "PRODUCTION",
            "MSWEA_SILENT_STARTUP": "1",
            "MSWEA_GLOBAL_CONFIG_DIR": empty,
        }
        quiet |= {"MSWEA_GLOBAL_COST_LIMIT": "0", "MSWEA_GLOBAL_CALL_LIMIT": "0"}
        before = {name: os.environ[name] for name in quiet if name in os.environ}
        os.environ.update(quiet)
        try:
            importlib.import_module("minisweagent.models.litellm_textbased_model")
        finally:
            for name in quiet:
                del os.environ[name]
            os.environ.update(before)


def read_config(file: str | None, table: Mapping[str, Any]) -> dict[str, Any]:
    """The package's own config for the chosen mode, then `file`, then `table`. Call `import_package` first."""
    from minisweagent.config import builtin_config_dir
    from minisweagent.utils.serialize import recursive_merge

    layers = {f"agent.config_path: {file}": _read(Path(file))} if file else {}
    layers["agent.config"] = table
    for where, layer in layers.items():
        if not (
            isinstance(layer, Mapping)
            and all(isinstance(section, Mapping) for section in layer.values())
        ):
            raise UserError(f"{where} should hold only the tables {', '.join(_PASSED_THROUGH)}")
        reject_unknown(f"table in {where}:", map(str, layer), _PASSED_THROUGH)
    given = recursive_merge(*map(dict, layers.values()))
    mode = str(given.get("model", {}).get("model_class", "litellm"))
    reject_unknown("model.model_class in mini-swe-agent's config:", [mode], _MODES)
    if mode == "litellm" and "action_regex" in given.get("model", {}):
        raise UserError(
            "mini-swe-agent's model.action_regex has no effect unless model_class is "
            '"litellm_textbased"'
        )

    defaults = _read(builtin_config_dir / _MODES[mode])
    for where, layer in layers.items():
        for section, keys in _PASSED_THROUGH.items():
            for key, value in layer.get(section, {}).items():
                # A key at the package's value passes, so that a copy of its file can be edited.
                if key not in keys and value != defaults[section].get(key):
                    raise UserError(
                        f"{where}: {section}.{key} cannot be set. Known: {', '.join(keys)}. "
                        f"Here {_REMEDIES[section]}"
                    )
    merged = recursive_merge(defaults, given)
    return {
        name: {key: merged[name][key] for key in keys if key in merged[name]}
        for name, keys in _PASSED_THROUGH.items()
    }


def _read(file: Path) -> Any:
    import yaml  # type: ignore[import-untyped]

    try:
        return yaml.safe_load(file.read_text(encoding="utf-8"))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"agent.config_path: cannot read {file}: {error}") from None
