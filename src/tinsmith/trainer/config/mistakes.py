"""Finds all the mistakes in a config's keys at once, and says which key was meant."""

from collections.abc import Iterator, Mapping
from typing import Any

from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import UserError
from tinsmith.core.settings import InvalidSetting, Settings, SettingsError
from tinsmith.trainer.config.schema import Config

# What SkyRL and TRL call some of our keys.
_OTHER_NAMES = {
    "lr": "learning_rate",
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

# Without one of these keys, a check of the data would be a check of some other run.
_DECISIVE = frozenset(
    {"model", "method", "data", "environment", "agent", "chat_template", "server"}
)
_TABLES = {
    name: type(field.default).model_fields
    for name, field in Config.model_fields.items()
    if isinstance(field.default, Settings)
}
_OUR_KEYS = [
    *Config.model_fields,
    *(f"{name}.{key}" for name, keys in _TABLES.items() for key in keys),
]


def parse_config(table: dict[str, Any], problems: ErrorCollector | None = None) -> Config:
    """Raises `UserError` with every mistake. It changes `table`.

    Given `problems`, it records the mistakes there instead, so that further checks can run. It then returns the config
    with each misspelt key corrected and each other bad key left out, and raises only if no such config would be of use.
    """
    found = ErrorCollector() if problems is None else problems
    while True:
        try:
            config = Config.parse(table)
        except SettingsError as error:
            corrected = []
            for mistake in error.invalid_settings:
                for message in list(_pointers_to_our_names(table, mistake)) or [mistake.message]:
                    found.add(UserError(message))
            for mistake in {each.location: each for each in error.invalid_settings}.values():
                corrected.append(_correct(table, mistake))
            if not all(corrected):
                found.raise_if_any()
        else:
            if problems is None:
                found.raise_if_any()
            return config


def _correct(table: dict[str, Any], mistake: InvalidSetting) -> bool:
    """Renames or removes the mistake's key. Returns whether the checks can go on."""
    holder = _holder(table, mistake)
    if holder is None:
        return False
    is_elsewhere = any(_pointers_to_our_names(table, mistake))
    value = holder.pop(mistake.location[-1])
    if mistake.suggestion and mistake.suggestion not in holder and not is_elsewhere:
        holder[mistake.suggestion] = value
        return True
    return mistake.location[0] not in _DECISIVE


def _holder(table: dict[str, Any], mistake: InvalidSetting) -> dict[Any, Any] | None:
    """Returns the table that has the mistake's key, unless the mistake is in no one key."""
    holder: Any = table
    for part in mistake.location[:-1]:
        if isinstance(part, int):  # a lone source counts as a list of one
            holder = holder[part] if isinstance(holder, list) else holder
        elif isinstance(holder, dict):
            holder = holder.get(part)
    return (
        holder
        if mistake.location and isinstance(holder, dict) and mistake.location[-1] in holder
        else None
    )


def _pointers_to_our_names(table: dict[str, Any], mistake: InvalidSetting) -> Iterator[str]:
    """Yields a message for each key within an unknown one that is in the wrong table, or has another trainer's name."""
    holder = _holder(table, mistake)
    place = ".".join(map(str, mistake.location))
    top = mistake.location[0] if mistake.location else ""
    is_near_the_top = len(mistake.location) == 1 or (len(mistake.location) == 2 and top in _TABLES)
    if holder is None or not is_near_the_top or place in _OUR_KEYS:
        return
    value = holder[mistake.location[-1]]
    if (
        mistake.suggestion in _TABLES
        and isinstance(value, Mapping)
        and value.keys() <= _TABLES[mistake.suggestion].keys()
    ):
        return  # only the table's name is wrong
    for key in _dotted_keys(value, place):
        if key.startswith(("columns.", "data.columns.", "eval.columns.")):
            source = "eval.data" if top == "eval" else "data.train"
            example = (
                f'{source} = {{ source = "FILE", columns = {{ prompt = "...", answer = "..." }} }}'
            )
            yield f"unknown key {key!r}. Columns are named with their source, as in {example}"
            continue
        name = key.rpartition(".")[2]
        namesakes = [
            each for each in _OUR_KEYS if each.rpartition(".")[2] == _OTHER_NAMES.get(name, name)
        ]
        meant = [each for each in namesakes if each.startswith(f"{top}.")] or namesakes
        if meant:
            yield f"unknown key {key!r}. Did you mean {' or '.join(meant)}?"


def _dotted_keys(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, each in value.items():
            yield from _dotted_keys(each, f"{key}.{name}")
    else:
        yield key
