"""Loads a `Config` from a TOML file or a mapping with overrides, and writes one back as TOML."""

import codecs
import contextlib
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import tomli_w

from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import UserError, translate_os_errors
from tinsmith.data.readers.locations import parse_name_and_split
from tinsmith.data.sources import is_row
from tinsmith.store.checkpoints import hub
from tinsmith.store.run_folder.layout import CONFIG, is_run_folder, list_checkpoints
from tinsmith.store.run_folder.python_rows import read_rows
from tinsmith.system.plugins import stored_name
from tinsmith.trainer.config.checkpoints import complete_from_checkpoints
from tinsmith.trainer.config.mistakes import parse_config
from tinsmith.trainer.config.schema import Config

# A TOML file, a run's folder, or a mapping of the same shape as the file.
ConfigSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]

_DATA_SOURCE_KEYS = ("data.train", "data.train.source", "eval.data", "eval.data.source")
CHECKPOINT_KEYS = ("checkpoint", "teacher.checkpoint")
# These keys may hold a path, and so may any key that ends in `_path`.
_PATH_KEYS = (
    "model",
    "chat_template",
    "response_template",
    "teacher.model",
    *CHECKPOINT_KEYS,
    *_DATA_SOURCE_KEYS,
)
_COMMAND_KEY = "agent.command"
# The keys within these tables are not ours, so none of them is taken for a path.
_FREE_FORM_TABLES = frozenset(
    {"backend_config", "inference_config", "chat_template_kwargs", "options", "columns", "trial"}
)
# An override of one of these is always text, even if it looks like a number.
_TEXT_KEYS = frozenset({"model", "checkpoint", "run_dir"})
_RUN_LENGTH_KEYS = ("steps", "epochs")
# What a stored config has in place of rows that were given in Python.
_PYTHON_ROWS_PLACEHOLDER = re.compile(r"<\d+ rows from Python>")
# A number such as `.5` or `5.`, for which TOML would want digits on both sides of the point.
_SHORT_FLOAT = re.compile(r"-?(\.\d+|\d+\.)([eE][-+]?\d+)?")
# Stored configs of the demo name its reward, which some of them have in another module.
_MOVED_REWARDS = {"tinsmith.trainer.parcels:reward": "tinsmith.trainer.demo:reward"}


def load_config(
    source: ConfigSource,
    overrides: Mapping[str, Any],
    *,
    evaluating: bool = False,
    errors: ErrorCollector | None = None,
) -> Config:
    """Returns the config with the overrides applied, and with its paths made absolute.

    A path in a file is looked for beside the file first. Any other path is relative to the current
    folder. A run's folder, or the config in it, stands for that run wherever it has been moved to.
    Given `errors`, mistakes in keys are recorded there, as `parse_config` describes.
    """
    run_dir = None
    if isinstance(source, Mapping):
        table = _merge({}, source)
    else:
        file = _find_config_file(source)
        defaults = {"run_dir": f"runs/{file.stem}", "module_path": str(file.parent)}
        table = defaults | _resolve_paths(read_toml(file), file.parent)
        if file.name == CONFIG and is_run_folder(file.parent):
            run_dir = file.parent
            table["run_dir"] = str(run_dir)
            if evaluating:
                table["checkpoint"] = str(run_dir)
    if run_dir and evaluating and "checkpoint" not in overrides:
        # The run's checkpoint has those that it was trained with.
        table.pop("chat_template", None)
        table.pop("response_template", None)
    if any(key in overrides for key in _RUN_LENGTH_KEYS):  # Either takes the other's place.
        table = {key: value for key, value in table.items() if key not in _RUN_LENGTH_KEYS}
    table = _resolve_paths(_merge(table, overrides), Path.cwd())
    if isinstance(table.get("run_dir"), str) and table["run_dir"]:
        table["run_dir"] = os.path.abspath(os.path.expanduser(table["run_dir"]))
    if not evaluating:
        _restore_python_rows(table, "data.train", run_dir)
    _restore_python_rows(table, "eval.data", run_dir)
    follow_moved_reward(table)
    complete_from_checkpoints(table, None if evaluating else _stored_table(table))
    return parse_config(table, errors)


def _stored_table(table: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns the stored config of the run that the table would resume, if there is one."""
    run_dir = table.get("run_dir")
    if isinstance(run_dir, str) and list_checkpoints(Path(run_dir)):
        with contextlib.suppress(UserError):  # Opening the run reports it.
            return read_toml(Path(run_dir, CONFIG))
    return None


def _find_config_file(source: str | os.PathLike[str]) -> Path:
    file = Path(source).expanduser().absolute()
    if is_run_folder(file):
        file = file / CONFIG
    if os.path.isdir(file):
        raise UserError(
            f"{source} is not a config, nor a run's folder. "
            f"If it holds an adapter, give a config and checkpoint={source}"
        )
    return file


def _restore_python_rows(table: dict[str, Any], key: str, run_dir: Path | None) -> None:
    """Replaces each placeholder that `as_table` left under `key` with the stored rows."""
    section_name, _, name = key.partition(".")
    section = table.get(section_name)
    sources = section.get(name) if isinstance(section, dict) else None
    if not isinstance(sources, list):
        return
    for index, source in enumerate(sources):
        location = source.get("source") if isinstance(source, dict) else None
        if not (isinstance(location, str) and _PYTHON_ROWS_PLACEHOLDER.fullmatch(location)):
            continue
        try:
            if run_dir is None:
                raise UserError("only the run's own folder has them")
            source["source"] = read_rows(run_dir, f"{key}.{index}")
        except UserError as error:
            raise UserError(
                f"{key}: the rows were given in Python, and {error}. Give {key} again"
            ) from error


def follow_moved_reward(table: dict[str, Any]) -> None:
    """Gives the demo's reward its present name in the table, if a stored config has another."""
    environment = table.get("environment")
    reward = environment.get("reward") if isinstance(environment, dict) else None
    if isinstance(reward, str) and reward in _MOVED_REWARDS:
        table["environment"]["reward"] = _MOVED_REWARDS[reward]


def python_rows(config: Config) -> dict[str, list[dict[str, Any]]]:
    """Returns the data sources that are lists of rows, by keys such as `data.train.0`."""
    rows_by_key = {}
    for key, sources in (("data.train", config.data.train), ("eval.data", config.eval.data)):
        for index, source in enumerate(sources):
            if not isinstance(source.source, str):
                rows_by_key[f"{key}.{index}"] = source.source
    return rows_by_key


def read_toml(file: Path) -> dict[str, Any]:
    """Parses a TOML file in UTF-8 or UTF-16, with any kind of line ending."""
    with translate_os_errors(f"cannot read the config {file}"):
        raw = file.read_bytes()
    is_utf16 = raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    try:
        text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise UserError(
            f"{file}, line {line}: this is not UTF-8. Save the file as UTF-8"
        ) from error
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{file} is not valid TOML: {error}") from error


def parse_overrides(arguments: Sequence[str]) -> dict[str, Any]:
    """Parses the command line's `key=value` arguments, where a key has dots for tables.

    A value is TOML if it can be, and otherwise text. An empty value becomes None.
    """
    overrides: dict[str, Any] = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not (key and equals):
            raise UserError(
                f"{argument!r} should be key=value, as in steps=10 or optimizer.learning_rate=1e-4"
            )
        overrides[key.strip()] = (text or None) if key in _TEXT_KEYS else _parse_value(text)
    return overrides


def as_table(config: Config) -> dict[str, Any]:
    """Returns every key with its value, in types that TOML can hold.

    Rows that were given in Python are only counted. `accept_changes` is left out, since it is meant
    for a single command, and so are the keys of `[lora]` that a checkpoint decides.
    """
    table = config.model_dump(exclude_none=True, exclude={"accept_changes"})
    if config.checkpoint:
        for key in config.lora.unset_keys:
            table["lora"].pop(key, None)
    for source in (*table["data"]["train"], *table["eval"]["data"]):
        if not isinstance(source["source"], str):
            source["source"] = f"<{len(source['source'])} rows from Python>"
    storable: dict[str, Any] = _to_toml_value(table)
    return storable


def as_toml(config: Config) -> str:
    """Returns the text that a run's folder stores as its config."""
    return tomli_w.dumps(as_table(config))


def flatten(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value in nested tables with its dotted key.

    A list of tables has numbered keys.
    """
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flatten(item, f"{prefix}{key}.")
    else:
        yield prefix.removesuffix("."), value


def _parse_value(text: str) -> Any:
    if _SHORT_FLOAT.fullmatch(text):
        return float(text)
    if text in ("True", "False"):
        return text == "True"
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text or None


def _merge(table: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the table with the overrides merged in, key by key.

    An override's key may be dotted, and None puts a key back to its default.
    """
    merged = dict(table)
    for dotted_key, override in overrides.items():
        key, dot, inner_key = str(dotted_key).partition(".")
        value = {inner_key: override} if dot else override
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, Mapping):
            existing = merged.get(key)
            merged[key] = _merge(existing if isinstance(existing, Mapping) else {}, value)
        else:
            merged[key] = value
    return merged


def _resolve_paths(value: Any, folder: Path, key: str = "") -> Any:
    """Returns the value of the dotted `key`, with each path within it made absolute."""
    if isinstance(value, dict):
        is_free_form = key.rpartition(".")[2] in _FREE_FORM_TABLES
        if is_free_form or (key in _DATA_SOURCE_KEYS and is_row(value)):
            return value
        return {
            name: _resolve_paths(item, folder, f"{key}.{name}".removeprefix("."))
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [_resolve_paths(item, folder, key) for item in value]
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    may_be_path = key in _PATH_KEYS or key == _COMMAND_KEY or key.endswith("_path")
    if may_be_path and isinstance(value, str) and value:
        return _resolve_path(value, folder, key)
    return value


def _resolve_path(text: str, folder: Path, key: str) -> str:
    """Makes the text absolute if it names something in `folder`. Otherwise it may be a Hub name."""
    path = os.path.normpath(os.path.join(folder, os.path.expanduser(text)))
    if key in (_COMMAND_KEY, "chat_template"):
        # Only files count, since a word such as `build` or `chatml` may happen to name a folder.
        return path if os.path.isfile(path) else text
    first_part = text.partition("/")[0]
    begins_in_folder = os.path.isdir(folder / first_part) and not os.path.isdir(first_part)
    if key in CHECKPOINT_KEYS and begins_in_folder and not hub.is_hub_name(text, folder):
        return path  # If it is missing, it is a mistyped path, and no name on the Hub.
    path_without_split = parse_name_and_split(path)[0]
    return path if os.path.exists(path_without_split) else text


def _to_toml_value(value: Any) -> Any:
    """Returns the value in TOML's types. A function becomes its name, and other objects a note."""
    if isinstance(value, Mapping):
        return {str(key): _to_toml_value(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_to_toml_value(item) for item in value]
    if callable(value):
        return stored_name(value)
    if isinstance(value, str | int | float):
        return value
    return f"<{type(value).__name__} from Python>"
