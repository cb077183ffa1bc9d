"""Makes a `Config` of a TOML file and overrides, and writes one back."""

import codecs
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import tomli_w

from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.errors import UserError
from tinsmith.data.readers.locations import parse_name_and_split
from tinsmith.data.sources import is_row
from tinsmith.store.run_folder.layout import CONFIG, is_run_folder
from tinsmith.store.run_folder.python_rows import read_rows
from tinsmith.system.plugins import stored_name
from tinsmith.trainer.config.mistakes import parse_config
from tinsmith.trainer.config.schema import Config

ConfigSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]

_SOURCES = ("data.train", "data.train.source", "eval.data", "eval.data.source")
_PATH_KEYS = (
    "model",
    "checkpoint",
    "chat_template",
    "teacher.model",
    "teacher.checkpoint",
    *_SOURCES,
)
_COMMAND = (
    "agent.command"  # only its files, since a word such as `build` may be a folder's name by chance
)
_FREE_TABLES = frozenset(
    {"backend_config", "inference_config", "chat_template_kwargs", "options", "columns", "trial"}
)
_PYTHON_ROWS = re.compile(r"<\d+ rows from Python>")
_TEXT_KEYS = frozenset({"model", "checkpoint", "run_dir"})


def load_config(
    given: ConfigSource,
    overrides: Mapping[str, Any],
    *,
    evaluating: bool = False,
    problems: ErrorCollector | None = None,
) -> Config:
    """A path in a file is looked for beside the file first. Any other is relative to the current folder.

    A run's folder, or the config in it, stands for that run wherever it has been moved to. `problems` is as for
    `parse_config`.
    """
    run = None
    if isinstance(given, Mapping):
        table = _merged({}, given)
    else:
        file = Path(given).expanduser().absolute()
        file = file / CONFIG if is_run_folder(file) else file
        if os.path.isdir(file):
            raise UserError(
                f"{given} is not a config, nor a run's folder. If it holds an adapter, "
                "give a config and "
                f"checkpoint={given}"
            )
        defaults = {"run_dir": f"runs/{file.stem}", "module_path": str(file.parent)}
        table = defaults | _anchored(read_toml(file), file.parent)
        if file.name == CONFIG and is_run_folder(file.parent):
            run = file.parent
            table |= dict.fromkeys(
                ["run_dir", "checkpoint"] if evaluating else ["run_dir"], str(file.parent)
            )
    if run and evaluating and "checkpoint" not in overrides:
        table.pop("chat_template", None)  # the run's checkpoint has it as it was trained
    if overrides.keys() & {"steps", "epochs"}:  # either takes the other's place
        table = {key: value for key, value in table.items() if key not in ("steps", "epochs")}
    table = _anchored(_merged(table, overrides), Path.cwd())
    if isinstance(folder := table.get("run_dir"), str) and folder:
        table["run_dir"] = os.path.abspath(os.path.expanduser(folder))
    _restore_rows(table, run, evaluating=evaluating)
    return parse_config(table, problems)


def _restore_rows(table: dict[str, Any], run: Path | None, *, evaluating: bool) -> None:
    """Puts the rows that a run was given in Python in the place of the words that `as_table` left for them."""
    for outer, inner in [("eval", "data")] if evaluating else [("data", "train"), ("eval", "data")]:
        sources = table[outer].get(inner) if isinstance(table.get(outer), dict) else None
        for number, source in enumerate(sources if isinstance(sources, list) else ()):
            name = source.get("source") if isinstance(source, dict) else None
            if not (isinstance(name, str) and _PYTHON_ROWS.fullmatch(name)):
                continue
            try:
                if run is None:
                    raise UserError("only the run's own folder has them")
                source["source"] = read_rows(run, f"{outer}.{inner}.{number}")
            except UserError as error:
                key = f"{outer}.{inner}"
                raise UserError(
                    f"{key}: the rows were given in Python, and {error}. Give {key} again"
                ) from error


def python_rows(config: Config) -> dict[str, list[dict[str, Any]]]:
    """Returns the sources that are lists of rows, by their keys."""
    found = {}
    for key, sources in (("data.train", config.data.train), ("eval.data", config.eval.data)):
        for number, source in enumerate(sources):
            if not isinstance(source.source, str):
                found[f"{key}.{number}"] = source.source
    return found


def read_toml(file: Path) -> dict[str, Any]:
    try:
        raw = file.read_bytes()
        text = raw.decode(
            "utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
        )
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise UserError(f"cannot read the config {file}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise UserError(
            f"{file}, line {line}: this is not UTF-8. Save the file as UTF-8"
        ) from error
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{file} is not valid TOML: {error}") from error


def parse_overrides(settings: Sequence[str]) -> dict[str, Any]:
    """Each is `key=value`, with dots in the key for tables. A value is TOML if it can be, and otherwise text."""
    overrides: dict[str, Any] = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not (key and equals):
            raise UserError(
                f"{setting!r} should be key=value, as in steps=10 or optimizer.learning_rate=1e-4"
            )
        overrides[key.strip()] = (text or None) if key in _TEXT_KEYS else _value(text)
    return overrides


def as_table(config: Config) -> dict[str, Any]:
    """Every key with its value, as TOML can hold it. Rows that were given in Python are only counted."""
    table = config.model_dump(
        exclude_none=True, exclude={"accept_changes"}
    )  # which is for one command
    for source in (*table["data"]["train"], *table["eval"]["data"]):
        if not isinstance(source["source"], str):
            source["source"] = f"<{len(source['source'])} rows from Python>"
    plain: dict[str, Any] = _plain(table)
    return plain


def as_toml(config: Config) -> str:
    return tomli_w.dumps(as_table(config))


def flatten(table: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value under its dotted key."""
    is_list_of_tables = (
        isinstance(table, list) and table and all(isinstance(each, dict) for each in table)
    )
    if isinstance(table, dict) or is_list_of_tables:
        for key, value in enumerate(table) if is_list_of_tables else table.items():
            yield from flatten(value, f"{prefix}{key}.")
    else:
        yield prefix.removesuffix("."), table


def _value(text: str) -> Any:
    if re.fullmatch(
        r"-?(\.\d+|\d+\.)([eE][-+]?\d+)?", text
    ):  # TOML wants digits on both sides of the point
        return float(text)
    try:
        return tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")[
            "value"
        ]
    except tomllib.TOMLDecodeError:
        return text or None


def _merged(table: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Tables are merged key by key. None puts a key back to its default."""
    merged = dict(table)
    for key, value in overrides.items():
        key, dot, rest = str(key).partition(".")
        value = {rest: value} if dot else value
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, Mapping):
            under = merged.get(key)
            merged[key] = _merged(under if isinstance(under, Mapping) else {}, value)
        else:
            merged[key] = value
    return merged


def _anchored(value: Any, folder: Path, key: str = "") -> Any:
    """Makes absolute each path that names something in `folder`. What names nothing may be a Hub name."""
    if isinstance(value, dict):
        if key.rpartition(".")[2] in _FREE_TABLES or (key in _SOURCES and is_row(value)):
            return value
        return {
            name: _anchored(each, folder, f"{key}.{name}".removeprefix("."))
            for name, each in value.items()
        }
    if isinstance(value, list):
        return [_anchored(each, folder, key) for each in value]
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if (
        isinstance(value, str)
        and value
        and (key in (*_PATH_KEYS, _COMMAND) or key.endswith("_path"))
    ):
        path = os.path.normpath(os.path.join(folder, os.path.expanduser(value)))
        if (
            os.path.isfile(path)
            if key == _COMMAND
            else os.path.exists(parse_name_and_split(path)[0])
        ):
            return path
    return value


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if callable(value):
        return stored_name(value)
    return (
        value if isinstance(value, str | int | float) else f"<{type(value).__name__} from Python>"
    )
