"""Reads what a record says of its reply's worth, so that supervised training never imitates a bad one."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from tinsmith.core.rows import is_blank
from tinsmith.data.columns.unused import has_value, is_shown
from tinsmith.data.conversations.content import message_text
from tinsmith.data.conversations.message_fields import as_truth
from tinsmith.data.conversations.messages import Message
from tinsmith.data.record import Record, column_name
from tinsmith.data.sources import DataSource

_CHOSEN = (
    "chosen",
    "chosen_response",
    "chosen_messages",
    "chosen_completion",
    "response_chosen",
    "preferred_output",
)
_REJECTED = (
    *(
        "rejected",
        "rejected_response",
        "rejected_messages",
        "rejected_completion",
        "response_rejected",
    ),
    "non_preferred_output",
)

# Each of these is false on a row whose reply is bad.
_GOOD_IF_TRUE = (
    *(
        "label",
        "kto_tag",
        "desirable",
        "is_desirable",
        "is_good",
        "thumbs_up",
        "accepted",
        "chosen",
    ),
    *("is_chosen", "preferred", "correct", "is_correct", "correctness", "labels", "loss", "train"),
)
_BAD_IF_TRUE = (
    *("rejected", "is_rejected", "bad", "is_bad", "undesirable", "thumbs_down"),
    *("is_negative", "incorrect", "is_incorrect", "is_wrong"),
)
_GOOD_WORDS = ("good", "desirable", "chosen", "accepted", "correct", "thumbs_up", "thumbs up", "👍")
_BAD_WORDS = (
    *("bad", "undesirable", "rejected", "incorrect", "wrong", "thumbs_down", "thumbs down", "👎"),
    *(
        "falsch",
        "faux",
        "falso",
        "onwaar",
        "fałsz",
        "ложь",
    ),  # as Excel saves false in other languages
)
_DOUBTFUL_WORDS = (
    "0",
    "0.0",
    "-1",
    "no",
    "n",
    "f",
    "negative",
)  # as a `label`, each may also name a class
_LABELS = ("label", "labels")
_SCORES = ("reward", "score", "rating")
# Each of these may judge the reply, or something else such as the prompt.
_JUDGEMENT = re.compile(
    r"(is_)?(passed|resolved|solved|success(ful)?|verified|approved|valid|safe|helpful)"
    r"|feedback|verdict|rating|quality|grade|outcome|judge?ment|vote"
)
_ROW_WEIGHTS = ("weight", "sample_weight", "loss_weight", "loss_scale")
_MASKS = ("loss_mask", "message_loss_mask", "mask", "train_on_turns")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_REASONING_COLUMN = re.compile(
    r"(reasoning|thinking)(_content|_trace|_process)?|(complex_|long_)?cot|chain_of_thought"
)
_REASONING_MODES = (
    "on",
    "off",
    "true",
    "false",
    "none",
    "low",
    "medium",
    "high",
)  # these are no reasoning themselves
_CANDIDATE = re.compile(r"(response|completion|answer|output|reply)(s|_?[abjk\d])")


def chosen_column(record: Record) -> str | None:
    """Finds the better reply of a preference pair. A `chosen` that is true or false only judges another column."""
    key = record.find(*_CHOSEN)
    if key is None and rejected_column(record) and any(map(record.columns, _CHOSEN)):
        record.require(*_CHOSEN)
    return None if key is None or _is_flag(record, key) else key


def rejected_column(record: Record) -> str | None:
    key = record.find(*_REJECTED)
    return None if key is None or _is_flag(record, key) else key


def _is_flag(record: Record, key: str) -> bool:
    """In a pair, "true" or "1" may be the text of a reply."""
    value = record.fields[key]
    is_pair = (
        record.find(*_CHOSEN)
        and record.find(*_REJECTED)
        and not record.find("completion", "response", "output")
    )
    return isinstance(value, bool) or (as_truth(value) is not None and not is_pair)


def class_columns(records: Sequence[Record]) -> set[str]:
    """Finds the `label` columns that have values beyond good and bad, and so name classes."""
    verdicts = {
        "true",
        "false",
        "1",
        "1.0",
        "yes",
        "y",
        "t",
        "positive",
        *_GOOD_WORDS,
        *_BAD_WORDS,
        *_DOUBTFUL_WORDS,
    }
    labels = (
        (key, record.fields[key])
        for record in records
        for name in _LABELS
        for key in record.columns(name)
    )
    return {key for key, value in labels if not is_blank(value) and _word(value) not in verdicts}


def is_marked_bad(record: Record, reply: str, source: DataSource, classes: Collection[str]) -> bool:
    """Says whether a column marks the record's reply as bad, and refuses a mark that may mean something else."""
    is_bad = False
    for key in filter(None, map(record.find, (*_GOOD_IF_TRUE, *_BAD_IF_TRUE))):
        word = _word(record.fields[key])
        name = column_name(key)
        is_class = word == reply.strip().lower() and not isinstance(record.fields[key], bool)
        if (
            key in record.used
            or is_class
            or (key in classes and word != "false" and word not in _BAD_WORDS)
        ):
            continue
        if name in _LABELS and word in _DOUBTFUL_WORDS:
            raise record.error(
                f"{key!r} is {word}, which may mark the reply as bad. If it does, "
                "write false in its place, and the "
                f"reply is not trained. If it does not, give {source.how_to_ignore(key)}"
            )
        verdict = _verdict(word)
        if verdict is not None:
            record.use(key)
            is_bad = is_bad or verdict == (name in _BAD_IF_TRUE)
    return is_bad


def refuse_unread_feedback(record: Record, messages: Sequence[Message], source: DataSource) -> None:
    """Refuses a column that says what to learn from the record in a way that is not honoured."""
    for key, value in record.fields.items():
        cause = (
            None if key in record.used else _unread_cause(record, column_name(key), value, messages)
        )
        if cause:
            raise record.error(
                f"{key!r} {cause}. To train without regard to it, give {source.how_to_ignore(key)}"
            )


def _unread_cause(record: Record, name: str, value: Any, messages: Sequence[Message]) -> str | None:
    number = _number(value) if name in (*_SCORES, *_ROW_WEIGHTS) else None
    if name in _SCORES and number is not None and number <= 0:
        return "is not above 0, which may mark the reply as bad. If it does, remove the row"
    is_judgement = name in _LABELS or _JUDGEMENT.fullmatch(name)
    if is_judgement and _says_bad(value, messages):
        return f"is {value!r:.40}, which may mark the reply as bad. If it does, remove the row"
    if name in _ROW_WEIGHTS and number not in (None, 1):
        return (
            "would weight the row, which is not offered. Remove or repeat rows, "
            "or give their source a weight"
        )
    if not messages:
        return None
    if (
        name in _MASKS and has_value(value) and _word(value) != "user"
    ):  # NeMo's way to say what is done here
        return (
            'says what to train on, which is read only from the messages. Give "weight": '
            "0 to a turn to leave out"
        )
    is_reasoning = (
        _REASONING_COLUMN.fullmatch(name)
        and isinstance(value, str)
        and _word(value) not in _REASONING_MODES
    )
    if is_reasoning and not _shows_reasoning(value, messages):
        return "would not be learned. Put it in the assistant's message, as its reasoning_content"
    if (
        _CANDIDATE.fullmatch(name)
        and has_value(value)
        and (messages[-1]["role"] == "user" or chosen_column(record))
    ):
        return "looks like one of several replies. Put the best of them in a column named 'chosen'"
    return None


def _says_bad(value: Any, messages: Sequence[Message]) -> bool:
    """Says whether a judgement, or one in a list of them, is against the reply. The reply itself is no judgement."""
    if isinstance(value, list | tuple):
        return any(each is False for each in value)
    word = _word(value)
    is_reply = bool(messages) and word == message_text(messages[-1]).strip().lower()
    return word in ("false", "fail", "failed", "failure", *_BAD_WORDS) and not is_reply


def _shows_reasoning(text: str, messages: Sequence[Message]) -> bool:
    thoughts = [
        {"content": each[key]}
        for each in messages
        for key in _REASONING
        if isinstance(each.get(key), str)
    ]
    return is_shown(text, [*messages, *thoughts])


def _word(value: Any) -> str:
    return str(value)[:20].strip().lower() if isinstance(value, str | int | float) else "?"


def _verdict(word: str) -> bool | None:
    if word in (*_GOOD_WORDS, "yes"):
        return True
    return False if word in (*_BAD_WORDS, "no", "-1") else as_truth(word)


def _number(value: Any) -> float | None:
    try:
        return None if is_blank(value) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
