"""Knows the fields that a message may have beside its role and content, under each trainer's names for them."""

from collections.abc import Mapping, Sequence
from typing import Any

from tinsmith.core.errors import UserError
from tinsmith.data.conversations.media import MEDIA_NAME, TEXT_ONLY
from tinsmith.data.sources import DataSource, MessageFields

# Each of these is false or 0 on a turn that is not to be trained.
_TRAINING_MARKS = (
    *(
        "weight",
        "loss",
        "loss_mask",
        "step_loss_mask",
        "loss_weight",
        "loss_scale",
        "compute_loss",
        "calculate_loss",
    ),
    *("train", "training", "trainable", "do_train", "should_train", "learn", "label"),
)
_MASKING_MARKS = ("masked", "skip_loss", "no_loss", "ignore_loss")  # each is true on such a turn
_MARKS = (*_TRAINING_MARKS, *_MASKING_MARKS)
_REASONING = ("reasoning_content", "thinking", "reasoning")
# Client libraries add the last four to a reply, and a chat template is never given them.
_PLAIN = (
    *("role", "content", "name", "tool_calls", "tool_call_id"),
    *("annotations", "cache_control", "parsed", "provider_specific_fields"),
)
_KNOWN = frozenset((*_PLAIN, *_MARKS, *_REASONING))
_TRUTHS = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}


def as_truth(value: Any) -> bool | None:
    """Reads true, false, 1 or 0, which may be text. For anything else it returns None."""
    return _TRUTHS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def check_fields(message: Mapping[str, Any], source: DataSource, *, sft: bool) -> None:
    """Refuses a field that would be lost, unless the source says what to do with it."""
    settled = (*source.message_fields.to_template, *source.message_fields.ignore)
    fields = {key: value for key, value in message.items() if key not in settled}
    unknown = [str(key) for key in fields if key not in _KNOWN]
    if unknown:
        raise UserError(_describe_unknown(unknown, source))
    _check_reasoning(fields)
    if sft:
        _check_marks(fields, source)


def with_standard_fields(
    messages: Sequence[Mapping[str, Any]], settings: MessageFields
) -> list[dict[str, Any]]:
    """Returns checked messages with `weight` for any mark, `reasoning_content` for any reasoning, and none ignored."""
    return [_standard(message, settings) for message in messages]


def untrained(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the messages with each of the assistant's marked as not to be trained."""
    return [{**each, "weight": 0} if each["role"] == "assistant" else each for each in messages]


def _standard(message: Mapping[str, Any], settings: MessageFields) -> dict[str, Any]:
    standard = {}
    is_skipped = False
    for key, value in message.items():
        if key in settings.ignore:
            continue
        if key in _MARKS:
            is_skipped = is_skipped or _asks_for_training(key, value) is False
        is_standard_weight = key == "weight" and value in (0, 1)
        if key in settings.to_template or is_standard_weight or key not in (*_MARKS, *_REASONING):
            standard[key] = value
        elif (
            key in _REASONING
            and (value or key == "reasoning_content")
            and not standard.get("reasoning_content")
        ):
            standard["reasoning_content"] = value
    if is_skipped and message["role"] == "assistant" and standard.get("weight") != 0:
        standard["weight"] = 0
    return standard


def _asks_for_training(mark: str, value: Any) -> bool | None:
    truth = as_truth(value)
    return not truth if truth is not None and mark in _MASKING_MARKS else truth


def _describe_unknown(names: list[str], source: DataSource) -> str:
    settings = source.message_fields
    ignore = source.setting("message_fields.ignore", [*settings.ignore, *names])
    media = [name for name in names if MEDIA_NAME.fullmatch(name)]
    if media:
        return f"it has the field {media[0]!r}, and {TEXT_ONLY}. To go without it, give {ignore}"
    to_template = source.setting("message_fields.to_template", [*settings.to_template, *names])
    listed = ", ".join(f"{name!r:.40}" for name in names)
    fields, them = ("the fields", "them") if len(names) > 1 else ("the field", "it")
    return (
        f"it has {fields} {listed}, which the trainer does not know. To leave {them} out, "
        f"give {ignore}. "
        f"If your chat template reads {them}, give {to_template}"
    )


def _check_reasoning(fields: Mapping[str, Any]) -> None:
    given = [key for key in _REASONING if fields.get(key)]
    for key in given:
        if not isinstance(fields[key], str):
            raise UserError(f"its {key!r} should be text, not {fields[key]!r:.80}")
        if fields["role"] != "assistant":
            raise UserError(f"it has {key!r}, which only the assistant's messages can have")
        if fields[key] != fields[given[0]]:
            raise UserError(
                f"its {given[0]!r} and its {key!r} differ, and a message has one reasoning. "
                "Keep one"
            )


def _check_marks(fields: Mapping[str, Any], source: DataSource) -> None:
    marks = {key: _asks_for_training(key, value) for key, value in fields.items() if key in _MARKS}
    for key, is_trained in marks.items():
        if is_trained is not None and (fields["role"] == "assistant" or not is_trained):
            continue
        ignore = source.setting("message_fields.ignore", [*source.message_fields.ignore, key])
        if is_trained is None:
            cause = f"its {key!r} should be 0 or 1, or true or false, not {fields[key]!r:.80}"
        else:
            cause = (
                f"its {key!r} asks to train on it, but only the assistant's messages are trained"
            )
        raise UserError(
            f"{cause}. Change it, or to leave the field out of every message, give {ignore}"
        )
    if len(set(marks.values())) > 1:
        raise UserError(
            f"its fields {' and '.join(map(repr, marks))} disagree on whether to train on it. "
            "Keep one"
        )
