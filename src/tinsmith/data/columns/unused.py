"""Refuses a column that bears on what the model should see, and that no reader has used."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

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

_QUESTION_PART = re.compile(
    r"(question|problem|instruction|input|context|passage|paragraph|article|document|sentence|excerpt|table)s?(_?\d)?"
    r"|(question|problem|input|context|passage|article|document)_?(text|body|stem|statement)"
    r"|body|story|stem|scenario|premises?|hypothesis|background|abstract|ctxs?|(pre_|post_)?text|starter_code"
    r"|(sql|long|retrieved|supporting)_?(context|passage|document|doc)s?|docs|transcript|vignette"
    r"|stimulus|evidence|facts|dialog(ue)?|conversation|(reading|source|input|question)_(passage|context|text)"
    r"|(chat_?|conversation_?)?history|system_?(prompt|message|instruction)|developer_?(prompt|message)"
)
_CHOICE_LIST = re.compile(
    r"(answer_?|question_|mc_|multiple_?)?(choices|options)|endings|alternatives|candidates"
    r"|(mc\d|multiple_choice)_targets"
)
_ONE_CHOICE = re.compile(
    r"(choice|option|ending|distractor)s?_?([a-j]|\d)|(op|answer_?)[a-e]|[a-j]"
)
_FILE = re.compile(
    r"(file|figure|diagram|chart|frame|media|attachment|path|url)s?(_?(name|path|url)s?)?"
)
_TEMPLATE_COLUMNS = ("chat_template", "chat_template_kwargs", "enable_thinking")


def is_shown(value: Any, messages: Sequence[Mapping[str, Any]]) -> bool:
    """Says whether the messages have every text within the value, whatever its spacing."""
    texts = [message_text(message) for message in messages]
    missing = [each for each in _texts_within(value) if not any(each in text for text in texts)]
    if not missing:
        return True
    squeezed = [_squeezed(text) for text in texts]
    return all(any(_squeezed(each) in text for text in squeezed) for each in missing)


def has_value(value: Any) -> bool:
    """Says whether a cell holds anything but nulls and empty texts, lists and objects."""
    return any(True for _ in _texts_within(value))


def refuse_media_columns(record: Record, source: DataSource) -> None:
    media = [
        key
        for key, value in record.fields.items()
        if key not in record.used and _is_media(key, value)
    ]
    if media:
        raise record.error(
            f"there are images, audio or video in {' and '.join(map(repr, media))}, "
            f"and {TEXT_ONLY}. "
            f"If the model does not need to see them, give {source.how_to_ignore(*media)}"
        )


def refuse_unusable_columns(record: Record, source: DataSource) -> None:
    """Refuses the columns that not even the user's own environment could show to the model."""
    refuse_media_columns(record, source)
    settings = [key for key in _unused_columns(record) if _kind(key) == "template"]
    if settings:
        raise record.error(
            f"the column {settings[0]!r} would change the chat template for one row, "
            "which is not offered. Set "
            "chat_template or rollout.chat_template_kwargs for the run, "
            f"and give {source.how_to_ignore(*settings)}"
        )


def refuse_unseen_columns(
    record: Record,
    messages: Sequence[Mapping[str, Any]],
    source: DataSource,
    prompt_columns: Sequence[str],
) -> None:
    """`prompt_columns` are those whose text made the user's message. There are none if the record has messages."""
    refuse_unusable_columns(record, source)
    questions: list[str] = []
    choices: list[str] = []
    causes = []
    for key in _unused_columns(record):
        kind = _kind(key)
        if (
            kind in ("question", "choice")
            and has_value(record.fields[key])
            and not _is_harmless(record, key, messages)
        ):
            (choices if kind == "choice" else questions).append(key)
    if questions:
        joined = [key for key in record.fields if key in (*questions, *prompt_columns)]
        can_join = prompt_columns and all(
            isinstance(record.fields[key], str | int | float) for key in joined
        )
        use = (
            f"give {source.setting('columns.prompt', joined)}"
            if can_join
            else "put the text in the prompt"
        )
        causes.append(_unseen(questions, "part of the question", use, source))
    if choices:
        all_choices = [
            key for key in record.fields if _kind(key) == "choice" and key not in record.used
        ]
        named = source.setting(
            "columns.choices", all_choices if len(all_choices) > 1 else all_choices[0]
        )
        lacks_right_one = all(column_name(key).startswith("distractor") for key in all_choices)
        use = (
            f"give {named}"
            if prompt_columns and not lacks_right_one
            else "put the choices in the prompt"
        )
        causes.append(_unseen(all_choices, "the question's choices", use, source))
    if len(causes) > 1:
        raise MultipleErrors([f"{record.origin}: {cause}" for cause in causes])
    if causes:
        raise record.error(causes[0])


def _unused_columns(record: Record) -> Iterator[str]:
    """Yields the filled columns that have a well-known name, and that no reader has used."""
    for key, value in record.fields.items():
        if _kind(key) and key not in record.used and not is_blank(value) and value not in ([], {}):
            yield key


def _is_media(key: str, value: Any) -> bool:
    kind = _kind(key)
    if kind == "media":
        return has_value(value) and not is_container_image(value)
    if kind == "file" and any(map(MEDIA_FILE.search, _texts_within(value))):
        return True
    return holds_media(value)


@functools.lru_cache(4096)
def _kind(key: str) -> str | None:
    name = column_name(key)
    if MEDIA_NAME.fullmatch(name):
        return "media"
    if _FILE.fullmatch(name):
        return "file"
    if name in _TEMPLATE_COLUMNS:
        return "template"
    if _CHOICE_LIST.fullmatch(name) or _ONE_CHOICE.fullmatch(name):
        return "choice"
    return "question" if _QUESTION_PART.fullmatch(name) else None


def _is_harmless(record: Record, key: str, messages: Sequence[Mapping[str, Any]]) -> bool:
    """Says whether the model sees a column's text after all, or the column only shares its name with such a part."""
    name = column_name(key)
    value = record.fields[key]
    if len(name) == 1 and not all(record.columns(each) for each in "abc"):
        return (
            _is_number(value)
            or not all(record.columns(each) for each in "ab")
            or is_shown(value, messages)
        )
    if name == "options" and isinstance(
        parse_if_nested(value), Mapping
    ):  # the environment's settings
        return True
    if (
        _is_number(value) and _kind(key) == "question" and not name.startswith("input")
    ):  # as "problem 12" is
        return True
    if name == "text" and isinstance(
        value, str
    ):  # many data sets have the whole conversation again, as one text
        asked = [message_text(message) for message in messages if message["role"] == "user"]
        if all(
            _squeezed(part) in _squeezed(value)
            for text in asked[-1:]
            for part in text.split("\n\n")[:1]
        ):
            return True
    return is_shown(value, messages)


def _unseen(keys: Sequence[str], what: str, use: str, source: DataSource) -> str:
    listed = ", ".join(map(repr, keys))
    columns, look, them = (
        ("columns", "look", "them") if len(keys) > 1 else ("column", "looks", "it")
    )
    return (
        f"the model would not see the {columns} {listed}, which {look} like {what}. "
        f"To show {them}, {use}. To leave {them} out, give {source.how_to_ignore(*keys)}"
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, str) and value.strip().isdecimal())


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _texts_within(given: Any) -> Iterator[str]:
    value = parse_if_nested(given)
    if is_message(value):
        yield from _texts_within(value.get("content", value.get("value")))
    elif isinstance(value, Mapping):
        for key, each in value.items():
            if key != "type":
                yield from _texts_within(each)
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _texts_within(each)
    elif not is_blank(value) and value is not False:
        yield str(value).strip()
