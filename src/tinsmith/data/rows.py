"""Turns records into the prompts of RL, in SkyRL's row format, and back."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tinsmith.core.problems import Problems
from tinsmith.core.rows import REWARD_COLUMNS, Row
from tinsmith.data.messages import holds_messages, read_tools, read_turn, warn_of_unseen_columns, with_system
from tinsmith.data.record import Record
from tinsmith.data.sources import PROMPT_COLUMNS, DataSource

_log = logging.getLogger(__name__)


def load_rows(source: DataSource) -> list[Row]:
    problems = Problems()
    rows = to_rows(source.records(problems), source, problems)
    problems.raise_any()
    return rows


def to_rows(records: Sequence[Record], source: DataSource, problems: Problems) -> list[Row]:
    answered = any(problems.each(records, lambda each: each.columns("answer") and not each.find(*REWARD_COLUMNS)))
    pairs = problems.each(records, lambda record: (record, _row(record, source, answered)))
    rows = [row for _, row in pairs]
    warn_of_unseen_columns((record, row.prompt) for record, row in pairs)
    if ended := next((row for row in rows if row.prompt[-1]["role"] == "assistant"), None):
        _log.warning(
            "%s: the prompt ends in an assistant message. The model replies after it, in a new turn", ended.origin
        )
    return rows


def row_fields(row: Row) -> dict[str, Any]:
    """What `load_rows` reads as the same row."""
    return {"prompt": row.prompt, **({"env_class": row.env_class} if row.env_class else {}), **row.extras}


def prompt_column(record: Record, source: DataSource) -> str:
    if source.columns.prompt:
        return record.require(source.columns.prompt)
    return record.require(*PROMPT_COLUMNS, remedy='Name the prompt\'s with columns.prompt = "..."')


def _row(record: Record, source: DataSource, answered: bool) -> Row:
    """`answered` says that some record of the source is graded by its `answer` column."""
    key = prompt_column(record, source)
    prompt, plain = read_turn(record, key, "user"), not holds_messages(record.fields[key])
    if not any(message["content"] for message in prompt):
        raise record.error(f"the messages of {key!r} are empty. Fill them in, or remove the row")
    extras = {name: value for name, value in record.fields.items() if name not in (key, "prompt")}
    if key != "prompt" and record.find("prompt") == "prompt":  # set aside by `columns`, and its name is taken
        extras["original_prompt"] = record.fields["prompt"]
    prompt = with_system(record, prompt)
    if plain:
        extras.pop(record.find("system") or "system", None)

    def take(name: str) -> str | None:
        for column in record.columns(name):
            extras.pop(column, None)
        return record.find(name)

    env_class, data_source = (
        record.text(own) if (own := take(name)) else None for name in ("env_class", "data_source")
    )
    for name in (*REWARD_COLUMNS, "extra_info"):
        if own := record.find(name):
            take(name)
            if name in REWARD_COLUMNS:
                record.use(own)
            as_text = record.format == "delimited" and record.fields[own].startswith("{")
            extras[name] = record.nested(own) if as_text or name == "reward_spec" else record.fields[own]
    if not isinstance(spec := extras.get("reward_spec") or {}, Mapping):
        raise record.error(f'reward_spec should be like {{"ground_truth": "42"}}, not {spec!r:.80}')
    if (tools := record.find("tools")) and _holds_schemas(record.fields[tools]):
        take("tools")
        extras["tools"] = read_tools(record, tools)

    if answer := _answer_column(record, source, extras, required=answered and plain):
        several = isinstance(record.fields[answer], list | Mapping)
        truth = record.use(answer) if several else record.text(answer)
        extras["reward_spec"] = {"method": "rule", **spec, "ground_truth": truth}
        if plain:  # in SkyRL's format, every column reaches the environment under its own name
            extras.pop(answer, None)
    # In order of name, so that a row does not depend on the order of a file's columns.
    extras = {"data_source": source.data_source or data_source or source.name, **dict(sorted(extras.items()))}
    env_class = None if source.env_class == "default" else source.env_class or env_class
    return Row(prompt, extras, env_class, record.origin, env_from_config=bool(source.env_class), file=record.file)


def _holds_schemas(value: Any) -> bool:
    if isinstance(value, str):
        return bool(re.match(r"\s*\[\s*\{", value))
    return isinstance(value, list) and all(isinstance(tool, Mapping) for tool in value)


def _answer_column(record: Record, source: DataSource, extras: Mapping[str, Any], *, required: bool) -> str | None:
    if source.columns.answer:
        return record.require(source.columns.answer)
    if record.find("reward_spec") or Row([], {"reward_model": extras.get("reward_model")}).answer is not None:
        return None
    return record.require("answer") if required and not record.find("reward_model") else record.find("answer")
