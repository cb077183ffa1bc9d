"""Finds all the mistakes in a config's keys at once, and says which key was meant."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import UserError
from tinsmith.core.settings import InvalidSetting, Settings, SettingsError
from tinsmith.trainer.config.schema import Config

# The names that SkyRL, TRL and PEFT use for some of our keys.
_FOREIGN_KEY_NAMES = {
    "lr": "learning_rate",
    "r": "rank",
    "lora_r": "rank",
    "lora_rank": "rank",
    "lora_alpha": "alpha",
    "rslora": "use_rslora",
    "lora_target_modules": "target_modules",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "train_batch_size": "batch_size",
    "output_dir": "run_dir",
    "train_data": "train",
    "num_generations": "n_samples_per_prompt",
    "max_generate_length": "max_tokens",
    "max_completion_length": "max_tokens",
    "max_prompt_length": "max_length",
    "max_staleness_steps": "max_staleness",
    "zero_variance_filter": "dynamic_sampling",
}

# If a bad key under one of these were left out, further checks would be of some other run.
_ESSENTIAL_KEYS = frozenset(
    {
        "model",
        "method",
        "data",
        "environment",
        "agent",
        "chat_template",
        "response_template",
        "server",
    }
)
# The fields of each of the config's tables, by the table's name.
_TABLE_FIELDS = {
    name: type(field.default).model_fields
    for name, field in Config.model_fields.items()
    if isinstance(field.default, Settings)
}
# The top-level keys, and the dotted keys one level down.
_KNOWN_KEYS = [
    *Config.model_fields,
    *(f"{name}.{key}" for name, keys in _TABLE_FIELDS.items() for key in keys),
]


def parse_config(table: dict[str, Any], errors: ErrorCollector | None = None) -> Config:
    """Validates the table, and raises `UserError` with every mistake. It may change `table`.

    Given `errors`, it records the mistakes there instead, so that further checks can run. It then
    returns the config with each misspelt key corrected and each other bad key left out, and raises
    only if no such config would be of use.
    """
    collector = ErrorCollector() if errors is None else errors
    while True:
        try:
            config = Config.parse(table)
        except SettingsError as error:
            _record_mistakes(table, error.invalid_settings, collector)
            one_per_key = {mistake.location: mistake for mistake in error.invalid_settings}
            can_go_on = [_correct(table, mistake) for mistake in one_per_key.values()]
            if not all(can_go_on):
                collector.raise_if_any()
        else:
            if errors is None:
                collector.raise_if_any()
            return config


def _record_mistakes(
    table: dict[str, Any], mistakes: Sequence[InvalidSetting], errors: ErrorCollector
) -> None:
    for mistake in mistakes:
        messages = list(_misplaced_key_messages(table, mistake)) or [mistake.message]
        for message in messages:
            errors.add(UserError(message))


def _correct(table: dict[str, Any], mistake: InvalidSetting) -> bool:
    """Renames or removes the mistake's key. Returns whether the checks can go on."""
    parent = _parent_table(table, mistake)
    if parent is None:
        return False
    is_misplaced = any(_misplaced_key_messages(table, mistake))
    value = parent.pop(mistake.location[-1])
    if mistake.suggestion and mistake.suggestion not in parent and not is_misplaced:
        parent[mistake.suggestion] = value
        return True
    return mistake.location[0] not in _ESSENTIAL_KEYS


def _parent_table(table: dict[str, Any], mistake: InvalidSetting) -> dict[Any, Any] | None:
    """Returns the table that holds the mistake's key, or None if no one key is at fault."""
    parent: Any = table
    for part in mistake.location[:-1]:
        if isinstance(part, int):
            if isinstance(parent, list):  # A lone data source counts as a list of one.
                parent = parent[part]
        elif isinstance(parent, dict):
            parent = parent.get(part)
    if mistake.location and isinstance(parent, dict) and mistake.location[-1] in parent:
        return parent
    return None


def _misplaced_key_messages(table: dict[str, Any], mistake: InvalidSetting) -> Iterator[str]:
    """Yields a message for each key, at or under an unknown one, that we have in another place.

    Such a key is in the wrong table, or has the name that another trainer gives it.
    """
    parent = _parent_table(table, mistake)
    if parent is None:
        return
    location = mistake.location
    top_key = str(location[0])
    dotted_key = ".".join(map(str, location))
    is_near_top = len(location) == 1 or (len(location) == 2 and top_key in _TABLE_FIELDS)
    if not is_near_top or dotted_key in _KNOWN_KEYS:
        return
    value = parent[location[-1]]
    suggested_fields = _TABLE_FIELDS.get(mistake.suggestion or "")
    if suggested_fields and isinstance(value, Mapping) and value.keys() <= suggested_fields.keys():
        return  # Only the table's name is wrong.
    for key in _leaf_keys(value, dotted_key):
        advice = _advice_on_key(key, top_key)
        if advice:
            yield f"unknown key {key!r}. {advice}"


def _advice_on_key(key: str, top_key: str) -> str | None:
    """Says where an unknown dotted key belongs, if a key of that name is known elsewhere."""
    if key.startswith(("columns.", "data.columns.", "eval.columns.")):
        source_key = "eval.data" if top_key == "eval" else "data.train"
        source = '{ source = "FILE", columns = { prompt = "...", answer = "..." } }'
        return f"Columns are named with their source, as in {source_key} = {source}"
    name = key.rpartition(".")[2]
    our_name = _FOREIGN_KEY_NAMES.get(name, name)
    namesakes = [known for known in _KNOWN_KEYS if known.rpartition(".")[2] == our_name]
    in_same_table = [known for known in namesakes if known.startswith(f"{top_key}.")]
    candidates = in_same_table or namesakes
    return f"Did you mean {' or '.join(candidates)}?" if candidates else None


def _leaf_keys(value: Any, key: str) -> Iterator[str]:
    """Yields the dotted key of each value under `key` that is not itself a table."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _leaf_keys(item, f"{key}.{name}")
    else:
        yield key
