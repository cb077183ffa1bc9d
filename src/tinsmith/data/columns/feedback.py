"""Reads the columns that judge a record's reply, so that SFT never imitates a bad reply."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from tinsmith.core.rows import is_blank
from tinsmith.data.columns.unused import has_value, is_shown
from tinsmith.data.conversations.content import message_text
from tinsmith.data.conversations.message_fields import REASONING_KEYS, parse_bool
from tinsmith.data.conversations.messages import MessageDict
from tinsmith.data.record import Record, column_name
from tinsmith.data.sources import DataSource

# The columns of a preference pair.
_CHOSEN_COLUMNS = (
    "chosen",
    "chosen_response",
    "chosen_messages",
    "chosen_completion",
    "response_chosen",
    "preferred_output",
)
_REJECTED_COLUMNS = (
    "rejected",
    "rejected_response",
    "rejected_messages",
    "rejected_completion",
    "response_rejected",
    "non_preferred_output",
)

# The columns that mark a row's reply as good or bad.
_GOOD_IF_TRUE = (
    "label",
    "kto_tag",
    "desirable",
    "is_desirable",
    "is_good",
    "thumbs_up",
    "accepted",
    "chosen",
    "is_chosen",
    "preferred",
    "correct",
    "is_correct",
    "correctness",
    "labels",
    "loss",
    "train",
)
_BAD_IF_TRUE = (
    "rejected",
    "is_rejected",
    "bad",
    "is_bad",
    "undesirable",
    "thumbs_down",
    "is_negative",
    "incorrect",
    "is_incorrect",
    "is_wrong",
)

# The values of those columns.
_GOOD_WORDS = ("good", "desirable", "chosen", "accepted", "correct", "thumbs_up", "thumbs up", "👍")
_FALSE_IN_EXCEL_LOCALES = ("falsch", "faux", "falso", "onwaar", "fałsz", "ложь")
_BAD_WORDS = (
    "bad",
    "undesirable",
    "rejected",
    "incorrect",
    "wrong",
    "thumbs_down",
    "thumbs down",
    "👎",
    *_FALSE_IN_EXCEL_LOCALES,
)
# As a `label`, each of these may either mark a bad reply or name a class.
_AMBIGUOUS_WORDS = ("0", "0.0", "-1", "no", "n", "f", "negative")
_BOOLEAN_WORDS = ("true", "false", "1", "1.0", "yes", "y", "t", "positive")
_VERDICT_WORDS = frozenset((*_BOOLEAN_WORDS, *_GOOD_WORDS, *_BAD_WORDS, *_AMBIGUOUS_WORDS))

# The columns that say what to learn from a row in a way that is not supported.
_LABEL_COLUMNS = ("label", "labels")
_SCORE_COLUMNS = ("reward", "score", "rating")
_ROW_WEIGHT_COLUMNS = ("weight", "sample_weight", "loss_weight", "loss_scale")
_MASK_COLUMNS = ("loss_mask", "message_loss_mask", "mask", "train_on_turns")
# These may judge the reply, or something else such as the prompt.
_JUDGEMENT_COLUMN = re.compile(
    r"(is_)?(passed|resolved|solved|success(ful)?|verified|approved|valid|safe|helpful)"
    r"|feedback|verdict|rating|quality|grade|outcome|judge?ment|vote"
)
_CANDIDATE_REPLY_COLUMN = re.compile(r"(response|completion|answer|output|reply)(s|_?[abjk\d])")
_REASONING_COLUMN = re.compile(
    r"(reasoning|thinking)(_content|_trace|_process)?|(complex_|long_)?cot|chain_of_thought"
)
# In a reasoning column, these name a mode and are not reasoning themselves.
_REASONING_MODES = ("on", "off", "true", "false", "none", "low", "medium", "high")


def chosen_column(record: Record) -> str | None:
    """Returns the key of a preference pair's better reply, or None if the record has none."""
    key = record.find(*_CHOSEN_COLUMNS)
    if key is None and record.has_column(*_CHOSEN_COLUMNS) and rejected_column(record):
        record.require(*_CHOSEN_COLUMNS)  # This raises the error for an empty cell.
    return None if key is None or _is_flag(record, key) else key


def rejected_column(record: Record) -> str | None:
    """Returns the key of a preference pair's worse reply, or None if the record has none."""
    key = record.find(*_REJECTED_COLUMNS)
    return None if key is None or _is_flag(record, key) else key


def _is_flag(record: Record, key: str) -> bool:
    """Returns whether `chosen` or `rejected` is a boolean that judges another column's reply."""
    value = record.fields[key]
    has_both = record.find(*_CHOSEN_COLUMNS) and record.find(*_REJECTED_COLUMNS)
    is_pair = has_both and not record.find("completion", "response", "output")
    # In a pair, "true" or "1" may be the text of a reply.
    return isinstance(value, bool) or (parse_bool(value) is not None and not is_pair)


def find_class_columns(records: Sequence[Record]) -> set[str]:
    """Returns the `label` columns that name classes, since they have values beyond good and bad."""
    class_columns = set()
    for record in records:
        for name in _LABEL_COLUMNS:
            for key in record.columns(name):
                value = record.fields[key]
                if not is_blank(value) and _as_word(value) not in _VERDICT_WORDS:
                    class_columns.add(key)
    return class_columns


def is_marked_bad(
    record: Record, reply: str, source: DataSource, class_columns: Collection[str]
) -> bool:
    """Returns whether a column marks the reply as bad, and raises if a mark is ambiguous."""
    is_bad = False
    for key in record.find_all(*_GOOD_IF_TRUE, *_BAD_IF_TRUE):
        value = record.fields[key]
        word = _as_word(value)
        repeats_reply = word == reply.strip().lower() and not isinstance(value, bool)
        names_a_class = key in class_columns and word != "false" and word not in _BAD_WORDS
        if key in record.used_keys or repeats_reply or names_a_class:
            continue
        name = column_name(key)
        if name in _LABEL_COLUMNS and word in _AMBIGUOUS_WORDS:
            raise record.error(
                f"{key!r} is {word}, which may mark the reply as bad. If it does, write false in "
                "its place, and the reply is not trained. If it does not, "
                f"give {source.how_to_ignore(key)}"
            )
        verdict = _parse_verdict(word)
        if verdict is not None:
            record.use(key)
            bad_verdict = name in _BAD_IF_TRUE
            is_bad = is_bad or verdict == bad_verdict
    return is_bad


def reject_unused_feedback(
    record: Record, messages: Sequence[MessageDict], source: DataSource
) -> None:
    """Raises `UserError` for an unused column that says what to learn from the record.

    `messages` is empty for a record of token ids.
    """
    for key, value in record.fields.items():
        if key in record.used_keys:
            continue
        name = column_name(key)
        problem = _judgement_problem(name, value, messages)
        if not problem and messages:
            problem = _conversation_problem(record, name, value, messages)
        if problem:
            raise record.error(
                f"{key!r} {problem}. To train without regard to it, "
                f"give {source.how_to_ignore(key)}"
            )


def _judgement_problem(name: str, value: Any, messages: Sequence[MessageDict]) -> str | None:
    """Describes what is wrong with a column that scores, judges or weights the whole row."""
    if name in _SCORE_COLUMNS:
        score = _as_number(value)
        if score is not None and score <= 0:
            return "is not above 0, which may mark the reply as bad. If it does, remove the row"
    is_judgement = name in _LABEL_COLUMNS or _JUDGEMENT_COLUMN.fullmatch(name)
    if is_judgement and _is_negative(value, messages):
        return f"is {value!r:.40}, which may mark the reply as bad. If it does, remove the row"
    if name in _ROW_WEIGHT_COLUMNS and _as_number(value) not in (None, 1):
        return (
            "would weight the row, which is not offered. Remove or repeat rows, "
            "or give their source a weight"
        )
    return None


def _conversation_problem(
    record: Record, name: str, value: Any, messages: Sequence[MessageDict]
) -> str | None:
    """Describes what is wrong with a column that has a mask, reasoning or another reply."""
    # NeMo's `mask = "User"` asks for what is done anyway.
    if name in _MASK_COLUMNS and has_value(value) and _as_word(value) != "user":
        return (
            "says what to train on, which is read only from the messages. "
            'Give "weight": 0 to a turn to leave out'
        )
    is_reasoning = _REASONING_COLUMN.fullmatch(name) and isinstance(value, str)
    if is_reasoning and _as_word(value) not in _REASONING_MODES and not _has_text(messages, value):
        return "would not be learned. Put it in the assistant's message, as its reasoning_content"
    is_candidate = _CANDIDATE_REPLY_COLUMN.fullmatch(name) and has_value(value)
    if is_candidate and (messages[-1]["role"] == "user" or chosen_column(record)):
        return "looks like one of several replies. Put the best of them in a column named 'chosen'"
    return None


def _is_negative(judgement: Any, messages: Sequence[MessageDict]) -> bool:
    """Returns whether a judgement, or any in a list, is against the reply.

    A value that only repeats the reply, as a class's name does, is no judgement.
    """
    if isinstance(judgement, list | tuple):
        return any(item is False for item in judgement)
    word = _as_word(judgement)
    repeats_reply = bool(messages) and word == message_text(messages[-1]).strip().lower()
    return word in ("false", "fail", "failed", "failure", *_BAD_WORDS) and not repeats_reply


def _has_text(messages: Sequence[MessageDict], text: str) -> bool:
    """Returns whether the text is in the content or the reasoning of any message."""
    reasoning = [message.get(key) for message in messages for key in REASONING_KEYS]
    as_messages = [{"content": each} for each in reasoning if isinstance(each, str)]
    return is_shown(text, [*messages, *as_messages])


def _as_word(value: Any) -> str:
    """Returns the start of a scalar as lowercase text, and "?" for any other value."""
    return str(value)[:20].strip().lower() if isinstance(value, str | int | float) else "?"


def _parse_verdict(word: str) -> bool | None:
    if word in _GOOD_WORDS or word == "yes":
        return True
    if word in _BAD_WORDS or word in ("no", "-1"):
        return False
    return parse_bool(word)


def _as_number(value: Any) -> float | None:
    try:
        return None if is_blank(value) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
