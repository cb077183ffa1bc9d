"""Rejects a column that no reader has used, if it looks like something that the model should see.

A data set's passage, choices or image would otherwise be dropped in silence, and the model would be
trained on questions that it cannot answer.
"""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from tinsmith.core.errors import MultipleErrors
from tinsmith.core.rows import is_blank
from tinsmith.data.conversations.content import message_text
from tinsmith.data.conversations.media import (
    MEDIA_FILE,
    MEDIA_NAME,
    TEXT_ONLY,
    holds_media,
    is_container_image,
)
from tinsmith.data.conversations.messages import is_message
from tinsmith.data.record import Record, column_name, parse_if_nested
from tinsmith.data.sources import DataSource

_QUESTION_COLUMN = re.compile(
    r"(question|problem|instruction|input|context|passage|paragraph|article|document|sentence"
    r"|excerpt|table)s?(_?\d)?"
    r"|(question|problem|input|context|passage|article|document)_?(text|body|stem|statement)"
    r"|body|story|stem|scenario|premises?|hypothesis|background|abstract|ctxs?"
    r"|(pre_|post_)?text|starter_code"
    r"|(sql|long|retrieved|supporting)_?(context|passage|document|doc)s?|docs|transcript|vignette"
    r"|stimulus|evidence|facts|dialog(ue)?|conversation"
    r"|(reading|source|input|question)_(passage|context|text)"
    r"|(chat_?|conversation_?)?history|system_?(prompt|message|instruction)"
    r"|developer_?(prompt|message)"
)
_CHOICE_LIST_COLUMN = re.compile(
    r"(answer_?|question_|mc_|multiple_?)?(choices|options)|endings|alternatives|candidates"
    r"|(mc\d|multiple_choice)_targets"
)
_SINGLE_CHOICE_COLUMN = re.compile(
    r"(choice|option|ending|distractor)s?_?([a-j]|\d)|(op|answer_?)[a-e]|[a-j]"
)
_FILE_COLUMN = re.compile(
    r"(file|figure|diagram|chart|frame|media|attachment|path|url)s?(_?(name|path|url)s?)?"
)
_TEMPLATE_COLUMNS = ("chat_template", "chat_template_kwargs", "enable_thinking")

_ColumnKind = Literal["media", "file", "template", "choice", "question"]


def is_shown(value: Any, messages: Sequence[Mapping[str, Any]]) -> bool:
    """Returns whether the messages contain every text within the value, ignoring whitespace."""
    texts = [message_text(message) for message in messages]
    missing = [piece for piece in _texts_within(value) if not _is_in_any(piece, texts)]
    if not missing:
        return True
    unspaced_texts = [_remove_whitespace(text) for text in texts]
    return all(_is_in_any(_remove_whitespace(piece), unspaced_texts) for piece in missing)


def has_value(value: Any) -> bool:
    """Returns whether a cell holds anything but nulls and empty texts, lists and objects."""
    return any(True for _ in _texts_within(value))


def reject_media_columns(record: Record, source: DataSource) -> None:
    """Raises `UserError` if an unused column has images, audio or video."""
    media_keys = [
        key
        for key, value in record.fields.items()
        if key not in record.used_keys and _is_media(key, value)
    ]
    if media_keys:
        listing = " and ".join(map(repr, media_keys))
        raise record.error(
            f"there are images, audio or video in {listing}, and {TEXT_ONLY}. "
            f"If the model does not need to see them, give {source.how_to_ignore(*media_keys)}"
        )


def reject_unsupported_columns(record: Record, source: DataSource) -> None:
    """Raises `UserError` for columns that not even the user's own environment could honour."""
    reject_media_columns(record, source)
    template_keys = _unused_keys(record, "template")
    if template_keys:
        raise record.error(
            f"the column {template_keys[0]!r} would change the chat template for one row, which is "
            "not offered. Set chat_template or rollout.chat_template_kwargs for the run, "
            f"and give {source.how_to_ignore(*template_keys)}"
        )


def reject_unseen_columns(
    record: Record,
    messages: Sequence[Mapping[str, Any]],
    source: DataSource,
    prompt_keys: Sequence[str],
) -> None:
    """Raises `UserError` for unsupported columns, and for parts of the question that are not shown.

    `prompt_keys` are the columns whose text made the user's message, so there are none if the
    record has messages.
    """
    if record.used_keys.issuperset(record.fields):
        return
    reject_unsupported_columns(record, source)
    problems = []
    question_keys = _unseen_keys(record, "question", messages)
    if question_keys:
        problems.append(_describe_unseen_question(record, question_keys, prompt_keys, source))
    if _unseen_keys(record, "choice", messages):
        problems.append(_describe_unseen_choices(record, prompt_keys, source))
    if len(problems) > 1:
        raise MultipleErrors([f"{record.origin}: {problem}" for problem in problems])
    if problems:
        raise record.error(problems[0])


@functools.lru_cache(4096)
def _column_kind(key: str) -> _ColumnKind | None:
    """Returns what a column's name suggests that it holds, or None if it is not well known."""
    name = column_name(key)
    if MEDIA_NAME.fullmatch(name):
        return "media"
    if _FILE_COLUMN.fullmatch(name):
        return "file"
    if name in _TEMPLATE_COLUMNS:
        return "template"
    if _CHOICE_LIST_COLUMN.fullmatch(name) or _SINGLE_CHOICE_COLUMN.fullmatch(name):
        return "choice"
    return "question" if _QUESTION_COLUMN.fullmatch(name) else None


def _unused_keys(record: Record, kind: _ColumnKind) -> list[str]:
    """Returns the columns of this kind that are not empty, and that no reader has used."""
    keys = []
    for key, value in record.fields.items():
        is_unused = _column_kind(key) == kind and key not in record.used_keys
        if is_unused and not is_blank(value) and value not in ([], {}):
            keys.append(key)
    return keys


def _unseen_keys(
    record: Record, kind: _ColumnKind, messages: Sequence[Mapping[str, Any]]
) -> list[str]:
    """Returns the unused columns of this kind whose content the model would miss."""
    return [
        key
        for key in _unused_keys(record, kind)
        if has_value(record.fields[key]) and not _is_harmless(record, key, messages)
    ]


def _is_media(key: str, value: Any) -> bool:
    kind = _column_kind(key)
    if kind == "media":
        return has_value(value) and not is_container_image(value)
    if kind == "file" and any(map(MEDIA_FILE.search, _texts_within(value))):
        return True
    return holds_media(value)


def _is_harmless(record: Record, key: str, messages: Sequence[Mapping[str, Any]]) -> bool:
    """Returns whether the model sees a column's text after all, or only its name is suspicious."""
    name = column_name(key)
    value = record.fields[key]
    # Columns such as `a` and `b` are choices only if there is a `c` too, or if they hold text.
    if len(name) == 1 and not _has_all_columns(record, "a", "b", "c"):
        is_choice = not _is_number(value) and _has_all_columns(record, "a", "b")
        return not is_choice or is_shown(value, messages)
    # An object in `options` has the environment's settings.
    if name == "options" and isinstance(parse_if_nested(value), Mapping):
        return True
    # A number in a column such as `problem` is an id, but one in `input` is part of the question.
    if _is_number(value) and _column_kind(key) == "question" and not name.startswith("input"):
        return True
    if name == "text" and isinstance(value, str) and _repeats_question(value, messages):
        return True
    return is_shown(value, messages)


def _repeats_question(text: str, messages: Sequence[Mapping[str, Any]]) -> bool:
    """Returns whether a text has the start of the last user message.

    Many data sets have the whole conversation a second time, in a column named `text`.
    """
    user_messages = [message for message in messages if message["role"] == "user"]
    if not user_messages:
        return True
    first_paragraph = message_text(user_messages[-1]).partition("\n\n")[0]
    return _remove_whitespace(first_paragraph) in _remove_whitespace(text)


def _describe_unseen_question(
    record: Record, keys: Sequence[str], prompt_keys: Sequence[str], source: DataSource
) -> str:
    keys_to_join = [key for key in record.fields if key in keys or key in prompt_keys]
    are_scalars = all(isinstance(record.fields[key], str | int | float) for key in keys_to_join)
    if prompt_keys and are_scalars:
        remedy = f"give {source.format_setting('columns.prompt', keys_to_join)}"
    else:
        remedy = "put the text in the prompt"
    return _describe_unseen(keys, "part of the question", remedy, source)


def _describe_unseen_choices(record: Record, prompt_keys: Sequence[str], source: DataSource) -> str:
    unused_keys = [key for key in record.fields if key not in record.used_keys]
    keys = [key for key in unused_keys if _column_kind(key) == "choice"]
    lacks_right_choice = all(column_name(key).startswith("distractor") for key in keys)
    if prompt_keys and not lacks_right_choice:
        setting = source.format_setting("columns.choices", keys if len(keys) > 1 else keys[0])
        remedy = f"give {setting}"
    else:
        remedy = "put the choices in the prompt"
    return _describe_unseen(keys, "the question's choices", remedy, source)


def _describe_unseen(keys: Sequence[str], kind: str, remedy: str, source: DataSource) -> str:
    listing = ", ".join(map(repr, keys))
    if len(keys) > 1:
        subject = f"the columns {listing}, which look like {kind}"
        pronoun = "them"
    else:
        subject = f"the column {listing}, which looks like {kind}"
        pronoun = "it"
    return (
        f"the model would not see {subject}. To show {pronoun}, {remedy}. "
        f"To leave {pronoun} out, give {source.how_to_ignore(*keys)}"
    )


def _has_all_columns(record: Record, *names: str) -> bool:
    return all(record.has_column(name) for name in names)


def _is_in_any(piece: str, texts: Sequence[str]) -> bool:
    return any(piece in text for text in texts)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, str) and value.strip().isdecimal())


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())


def _texts_within(cell: Any) -> Iterator[str]:
    """Yields each scalar in a cell as text, leaving out blanks, False, roles and parts' types."""
    value = parse_if_nested(cell)
    if is_message(value):
        yield from _texts_within(value.get("content", value.get("value")))
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if key != "type":
                yield from _texts_within(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts_within(item)
    elif not is_blank(value) and value is not False:
        yield str(value).strip()
