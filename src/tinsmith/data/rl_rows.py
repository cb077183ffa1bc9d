"""Turns records into the prompts of RL, in SkyRL's row format, and back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.rows import REWARD_COLUMNS, Row, is_blank
from tinsmith.data.columns.multiple_choice import ANSWER_COLUMNS
from tinsmith.data.columns.prompts import Prompt, PromptReader
from tinsmith.data.columns.unused import refuse_unseen_columns, refuse_unusable_columns
from tinsmith.data.conversations.message_fields import with_standard_fields
from tinsmith.data.conversations.messages import check_conversation
from tinsmith.data.conversations.tools import functions_column, holds_schemas, read_tools
from tinsmith.data.record import Record
from tinsmith.data.sources import DataSource

# In `extras` these have a meaning for the trainer, so an ignored column of such a name is left out altogether.
_MEANINGFUL_EXTRAS = ("prompt", "answer", "tools", "env_class", "data_source", *REWARD_COLUMNS)

# Takes a row's `env_class`. Says whether the user's code plays the row, and so may show the model any of its columns.
RunsOwnCode: TypeAlias = Callable[[str | None], bool]


def load_rows(source: DataSource) -> list[Row]:
    """Returns the source's rows, or raises all of its problems together."""
    problems = ErrorCollector()
    rows = to_rows(source.records(problems), source, problems)
    problems.raise_if_any()
    return rows


def to_rows(
    records: Sequence[Record],
    source: DataSource,
    problems: ErrorCollector,
    runs_own_code: RunsOwnCode | None = None,
) -> list[Row]:
    answered = any(
        problems.map(
            records, lambda each: each.columns("answer") and not each.find(*REWARD_COLUMNS)
        )
    )
    reader = PromptReader(records, source, sft=False)
    return problems.map(records, lambda record: _row(record, reader, answered, runs_own_code))


def row_fields(row: Row) -> dict[str, Any]:
    """What `load_rows` reads as the same row."""
    return {
        "prompt": row.prompt,
        **({"env_class": row.env_class} if row.env_class else {}),
        **row.extras,
    }


def _row(
    record: Record, reader: PromptReader, answered: bool, runs_own_code: RunsOwnCode | None
) -> Row:
    """`answered` says that some record of the source is graded by its `answer` column."""
    source = reader.source
    has_own_truth = bool(record.find(*REWARD_COLUMNS)) and not source.columns.answer
    prompt = reader.prompt(record, reader.columns(record), has_own_truth=has_own_truth)
    _check_prompt(record, prompt)
    as_written = reader.with_system(record, prompt.messages)

    extras = _other_columns(record, prompt)
    env_class = _take_text(record, "env_class", extras)
    data_source = _take_text(record, "data_source", extras)
    _read_specs(record, extras)
    _read_tools(record, extras)
    _read_answer(record, reader, prompt, extras, required=answered and prompt.is_text)
    env_class = None if source.env_class == "default" else source.env_class or env_class
    if runs_own_code and runs_own_code(env_class):
        refuse_unusable_columns(record, source)
    else:
        refuse_unseen_columns(record, as_written, source, prompt.text_columns)

    as_written = reader.with_templated_mark(record, as_written)
    messages = with_standard_fields(as_written, source.message_fields)
    # In order of name, so that a row does not depend on the order of a file's columns.
    extras = {
        "data_source": source.data_source or data_source or source.name,
        **dict(sorted(extras.items())),
    }
    row = Row(
        messages,
        extras,
        env_class,
        record.origin,
        env_from_config=bool(source.env_class),
        file=record.file,
        as_written=None if messages == as_written else as_written,
    )
    check_conversation(record, messages, row.tools)
    return row


def _check_prompt(record: Record, prompt: Prompt) -> None:
    key = prompt.columns[0]
    if not any(message["content"] for message in prompt.messages):
        raise record.error(f"the messages of {key!r} are empty. Fill them in, or remove the row")
    if prompt.messages[-1]["role"] == "assistant":
        raise record.error(
            f"{key!r} ends in an assistant message, "
            "which the model would see as a finished turn and not continue. "
            "Remove that message, or put a user message after it"
        )


def _other_columns(record: Record, prompt: Prompt) -> dict[str, Any]:
    extras = {
        name: value
        for name, value in record.fields.items()
        if name not in (*prompt.columns, "prompt")
    }
    extras |= {
        name: value for name, value in record.ignored.items() if name not in _MEANINGFUL_EXTRAS
    }
    if (
        "prompt" not in prompt.columns and record.find("prompt") == "prompt"
    ):  # set aside, and its name is taken
        extras["original_prompt"] = record.fields["prompt"]
    if prompt.is_text and "system" not in record.ignored:
        extras.pop(record.find("system") or "system", None)
    return extras


def _take(record: Record, name: str, extras: dict[str, Any]) -> str | None:
    """Removes a column from `extras` in every letter case, and returns its name if it has a value."""
    for column in record.columns(name):
        extras.pop(column, None)
    return record.find(name)


def _take_text(record: Record, name: str, extras: dict[str, Any]) -> str | None:
    key = _take(record, name, extras)
    return record.text(key) if key else None


def _read_specs(record: Record, extras: dict[str, Any]) -> None:
    """Puts the columns that hold objects under SkyRL's names. A CSV cell has them as text."""
    for name in (*REWARD_COLUMNS, "extra_info"):
        key = record.find(name)
        if key is None:
            continue
        _take(record, name, extras)
        value = record.fields[key]
        is_text = record.format == "delimited" and isinstance(value, str) and value.startswith("{")
        extras[name] = record.nested(key) if is_text or name == "reward_spec" else value
        if name in REWARD_COLUMNS:
            record.use(key)
    spec = extras.get("reward_spec") or {}
    if not isinstance(spec, Mapping):
        raise record.error(f'reward_spec should be like {{"ground_truth": "42"}}, not {spec!r:.80}')


def _read_tools(record: Record, extras: dict[str, Any]) -> None:
    """A `tools` column that holds anything but schemas is the environment's own."""
    key = record.find("tools")
    if key and not holds_schemas(record.fields[key]):
        return
    keys = [each for each in (key, functions_column(record)) if each]
    if keys:
        for name in ("tools", *keys):
            _take(record, name, extras)
        extras["tools"] = read_tools(record, keys)


def _read_answer(
    record: Record, reader: PromptReader, prompt: Prompt, extras: dict[str, Any], *, required: bool
) -> None:
    key = _answer_column(record, reader.source, prompt, extras, required=required)
    if key:
        truth = reader.answer(record, key, prompt.choices)
        extras["reward_spec"] = {
            "method": "rule",
            **(extras.get("reward_spec") or {}),
            "ground_truth": truth,
        }
        if (
            prompt.is_text
        ):  # in SkyRL's format, every column reaches the environment under its own name
            extras.pop(key, None)
    elif prompt.choices:
        for name in REWARD_COLUMNS:
            spec = extras.get(name)
            if isinstance(spec, Mapping) and not is_blank(spec.get("ground_truth")):
                extras[name] = {
                    **spec,
                    "ground_truth": reader.resolve(record, spec["ground_truth"], prompt.choices),
                }


def _answer_column(
    record: Record, source: DataSource, prompt: Prompt, extras: Mapping[str, Any], *, required: bool
) -> str | None:
    if source.columns.answer:
        return record.require(source.columns.answer)
    if (
        record.find("reward_spec")
        or Row([], {"reward_model": extras.get("reward_model")}).answer is not None
    ):
        return None
    names = ("answer", *ANSWER_COLUMNS) if prompt.choices else ("answer",)
    return (
        record.require(*names)
        if required and not record.find("reward_model")
        else record.find(*names)
    )
