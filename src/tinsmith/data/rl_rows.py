"""Turns records into the rows of RL, which have SkyRL's format, and rows back into fields."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.rows import REWARD_COLUMNS, Row, is_blank
from tinsmith.data.columns.multiple_choice import ANSWER_COLUMNS
from tinsmith.data.columns.prompts import PromptReader, RecordPrompt
from tinsmith.data.columns.unused import reject_unseen_columns, reject_unsupported_columns
from tinsmith.data.conversations.message_fields import normalize_fields
from tinsmith.data.conversations.messages import check_conversation
from tinsmith.data.conversations.tools import functions_column, holds_tool_schemas, read_tools
from tinsmith.data.record import Record
from tinsmith.data.sources import DataSource

# These keys of `extras` mean something to the trainer, so an ignored column with such a name is
# left out altogether.
_RESERVED_EXTRAS = ("prompt", "answer", "tools", "env_class", "data_source", *REWARD_COLUMNS)

# Takes a row's `env_class`, and returns whether the user's own code runs the episode. Such code may
# show the model any of the row's columns.
RunsUserCode: TypeAlias = Callable[[str | None], bool]


def to_rows(
    records: Sequence[Record],
    source: DataSource,
    errors: ErrorCollector,
    runs_user_code: RunsUserCode | None = None,
) -> list[Row]:
    """Returns a row for each valid record, and adds an error for each of the others."""
    uses_answer_column = any(errors.map(records, _is_graded_by_answer_column))
    reader = _RowReader(records, source, uses_answer_column, runs_user_code)
    return errors.map(records, reader.read)


def row_fields(row: Row) -> dict[str, Any]:
    """Returns the columns that would be loaded as the same row again."""
    env_class = {"env_class": row.env_class} if row.env_class else {}
    return {"prompt": row.prompt, **env_class, **row.extras}


def _is_graded_by_answer_column(record: Record) -> bool:
    return record.has_column("answer") and not record.find(*REWARD_COLUMNS)


class _RowReader:
    """Reads the rows of one source.

    If the source `uses_answer_column` to grade any record, a record with no answer is an error.
    """

    def __init__(
        self,
        records: Sequence[Record],
        source: DataSource,
        uses_answer_column: bool,
        runs_user_code: RunsUserCode | None,
    ) -> None:
        self._source = source
        self._source_name = source.name
        self._prompts = PromptReader(records, source, sft=False)
        self._uses_answer_column = uses_answer_column
        self._runs_user_code = runs_user_code

    def read(self, record: Record) -> Row:
        """Converts one record, or raises `UserError`."""
        source = self._source
        prompt = self._read_prompt(record)
        as_written = self._prompts.add_system_message(record, prompt.messages)

        extras = _other_columns(record, prompt)
        own_env_class = _pop_text(record, "env_class", extras)
        own_data_source = _pop_text(record, "data_source", extras)
        _read_specs(record, extras)
        _read_tools(record, extras)
        self._read_answer(record, prompt, extras)

        env_class = None if source.env_class == "default" else source.env_class or own_env_class
        if self._runs_user_code and self._runs_user_code(env_class):
            reject_unsupported_columns(record, source)
        else:
            reject_unseen_columns(record, as_written, source, prompt.text_keys)

        as_written = self._prompts.mark_if_templated(record, as_written)
        messages = normalize_fields(as_written, source.message_fields)
        data_source = source.data_source or own_data_source or self._source_name
        # The extras are sorted, so that a row does not depend on the order of a file's columns.
        sorted_extras = dict(sorted(extras.items()))
        row = Row(
            messages,
            {"data_source": data_source, **sorted_extras},
            env_class,
            record.origin,
            env_from_config=bool(source.env_class),
            file=record.file,
            as_written=None if messages == as_written else as_written,
        )
        check_conversation(record, messages, row.tools)
        return row

    def _read_prompt(self, record: Record) -> RecordPrompt:
        has_reward_spec = bool(record.find(*REWARD_COLUMNS)) and not self._source.columns.answer
        keys = self._prompts.find_prompt_keys(record)
        prompt = self._prompts.read_prompt(record, keys, has_reward_spec=has_reward_spec)
        if not any(message["content"] for message in prompt.messages):
            raise record.error(
                f"the messages of {keys[0]!r} are empty. Fill them in, or remove the row"
            )
        if prompt.messages[-1]["role"] == "assistant":
            raise record.error(
                f"{keys[0]!r} ends in an assistant message, "
                "which the model would see as a finished "
                "turn and not continue. Remove that message, or put a user message after it"
            )
        return prompt

    def _read_answer(self, record: Record, prompt: RecordPrompt, extras: dict[str, Any]) -> None:
        """Puts the answer into `extras` as the ground truth, with a choice as its letter."""
        key = self._find_answer_key(record, prompt, extras)
        if key:
            truth = self._prompts.read_answer(record, key, prompt.choices)
            own_spec = extras.get("reward_spec") or {}
            extras["reward_spec"] = {"method": "rule", **own_spec, "ground_truth": truth}
            # In SkyRL's format, whose prompts are messages, every column stays under its own name.
            if prompt.is_text:
                extras.pop(key, None)
        elif prompt.choices:
            for name in REWARD_COLUMNS:
                if _has_ground_truth(extras.get(name)):
                    spec = extras[name]
                    truth = spec["ground_truth"]
                    truth = self._prompts.resolve_ground_truth(record, truth, prompt.choices)
                    extras[name] = {**spec, "ground_truth": truth}

    def _find_answer_key(
        self, record: Record, prompt: RecordPrompt, extras: Mapping[str, Any]
    ) -> str | None:
        """Returns the answer's column, or None if there is none or a reward spec outranks it."""
        if self._source.columns.answer:
            return record.require(self._source.columns.answer)
        if record.find("reward_spec") or _has_ground_truth(extras.get("reward_model")):
            return None
        names = ("answer", *ANSWER_COLUMNS) if prompt.choices else ("answer",)
        if self._uses_answer_column and prompt.is_text and not record.find("reward_model"):
            return record.require(*names)
        return record.find(*names)


def _has_ground_truth(spec: Any) -> bool:
    return isinstance(spec, Mapping) and not is_blank(spec.get("ground_truth"))


def _other_columns(record: Record, prompt: RecordPrompt) -> dict[str, Any]:
    """Returns the columns that start out in a row's `extras`: all but those of its prompt."""
    prompt_keys = (*prompt.keys, "prompt")
    extras = {key: value for key, value in record.fields.items() if key not in prompt_keys}
    extras |= {key: value for key, value in record.ignored.items() if key not in _RESERVED_EXTRAS}
    # If another column is the prompt, the column named `prompt` needs a new name.
    if "prompt" not in prompt.keys and record.find("prompt") == "prompt":
        extras["original_prompt"] = record.fields["prompt"]
    if prompt.is_text and "system" not in record.ignored:
        extras.pop(record.find("system") or "system", None)
    return extras


def _pop_column(record: Record, name: str, extras: dict[str, Any]) -> str | None:
    """Removes a column from `extras` in any letter case, and returns its key if it has a value."""
    for key in record.columns(name):
        extras.pop(key, None)
    return record.find(name)


def _pop_text(record: Record, name: str, extras: dict[str, Any]) -> str | None:
    key = _pop_column(record, name, extras)
    return record.text(key) if key else None


def _read_specs(record: Record, extras: dict[str, Any]) -> None:
    """Puts the reward specs and `extra_info` into `extras` as objects, under SkyRL's names."""
    for name in (*REWARD_COLUMNS, "extra_info"):
        key = record.find(name)
        if key is None:
            continue
        _pop_column(record, name, extras)
        value = record.fields[key]
        is_csv_object = record.format == "csv" and isinstance(value, str) and value.startswith("{")
        extras[name] = record.nested(key) if is_csv_object or name == "reward_spec" else value
        if name in REWARD_COLUMNS:
            record.use(key)
    spec = extras.get("reward_spec") or {}
    if not isinstance(spec, Mapping):
        raise record.error(f'reward_spec should be like {{"ground_truth": "42"}}, not {spec!r:.80}')


def _read_tools(record: Record, extras: dict[str, Any]) -> None:
    """Puts tool schemas into `extras`. A `tools` column with anything else is left as it is."""
    tools_key = record.find("tools")
    if tools_key and not holds_tool_schemas(record.fields[tools_key]):
        return
    keys = [key for key in (tools_key, functions_column(record)) if key]
    if keys:
        for name in ("tools", *keys):
            _pop_column(record, name, extras)
        extras["tools"] = read_tools(record, keys)
