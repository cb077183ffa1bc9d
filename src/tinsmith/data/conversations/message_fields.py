"""Checks and normalises a message's fields other than its role and content.

Trainers have many names for a message's reasoning, and for the *training flag* that says whether
the message is trained. They become `reasoning_content` and `weight`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from tinsmith.core.errors import UserError
from tinsmith.data.conversations.media import MEDIA_NAME, TEXT_ONLY
from tinsmith.data.sources import DataSource, MessageFields

# These flags are false or 0 on a message that is not to be trained.
_TRAIN_FLAGS = (
    "weight",
    "loss",
    "loss_mask",
    "step_loss_mask",
    "loss_weight",
    "loss_scale",
    "compute_loss",
    "calculate_loss",
    "train",
    "training",
    "trainable",
    "do_train",
    "should_train",
    "learn",
    "label",
)
# These flags are true on a message that is not to be trained.
_SKIP_FLAGS = ("masked", "skip_loss", "no_loss", "ignore_loss")
_TRAINING_FLAGS = frozenset((*_TRAIN_FLAGS, *_SKIP_FLAGS))
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_OPENAI_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id")
# Client libraries add these to a reply. A chat template is never given them.
_CLIENT_FIELDS = ("annotations", "cache_control", "parsed", "provider_specific_fields")
_PLAIN_FIELDS = frozenset((*_OPENAI_FIELDS, *_CLIENT_FIELDS))
_KNOWN_FIELDS = _PLAIN_FIELDS.union(_TRAINING_FLAGS, REASONING_KEYS)

_BOOLEANS = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}


def parse_bool(value: Any) -> bool | None:
    """Reads true, false, 1 or 0, which may be text. Returns None for anything else."""
    if not isinstance(value, str | int | float):
        return None
    return _BOOLEANS.get(str(value).strip().lower())


def check_fields(message: Mapping[str, Any], source: DataSource, *, sft: bool) -> None:
    """Raises `UserError` for a field that would be lost, unless the source says what to do."""
    if _PLAIN_FIELDS.issuperset(message):
        return
    configured = (*source.message_fields.to_template, *source.message_fields.ignore)
    fields = {key: value for key, value in message.items() if key not in configured}
    unknown = [str(key) for key in fields if key not in _KNOWN_FIELDS]
    if unknown:
        raise UserError(_describe_unknown_fields(unknown, source))
    _check_reasoning(fields)
    if sft:
        _check_training_flags(fields, source)


def normalize_fields(
    messages: Sequence[Mapping[str, Any]], settings: MessageFields
) -> list[dict[str, Any]]:
    """Returns checked messages with `weight` and `reasoning_content`, and no ignored fields."""
    return [_normalize_message(message, settings) for message in messages]


def mark_untrained(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the messages with a `weight` of 0 on each of the assistant's."""
    return [{**each, "weight": 0} if each["role"] == "assistant" else each for each in messages]


def _normalize_message(message: Mapping[str, Any], settings: MessageFields) -> dict[str, Any]:
    if not settings.ignore and _PLAIN_FIELDS.issuperset(message):
        return dict(message)
    normalized = {}
    is_skipped = False
    for key, value in message.items():
        if key in settings.ignore:
            continue
        if key in _TRAINING_FLAGS:
            is_skipped = is_skipped or _asks_for_training(key, value) is False
            is_normal_already = key == "weight" and value in (0, 1)
            if is_normal_already or key in settings.to_template:
                normalized[key] = value
        elif key in REASONING_KEYS and key not in settings.to_template:
            is_worth_keeping = value or key == "reasoning_content"
            if is_worth_keeping and not normalized.get("reasoning_content"):
                normalized["reasoning_content"] = value
        else:
            normalized[key] = value
    if is_skipped and message["role"] == "assistant" and normalized.get("weight") != 0:
        normalized["weight"] = 0
    return normalized


def _asks_for_training(flag: str, value: Any) -> bool | None:
    """Returns whether a flag says to train the message, or None if its value is no boolean."""
    is_set = parse_bool(value)
    if is_set is None:
        return None
    return not is_set if flag in _SKIP_FLAGS else is_set


def _how_to_ignore(source: DataSource, *fields: str) -> str:
    return source.format_setting("message_fields.ignore", [*source.message_fields.ignore, *fields])


def _describe_unknown_fields(names: list[str], source: DataSource) -> str:
    ignore = _how_to_ignore(source, *names)
    media = [name for name in names if MEDIA_NAME.fullmatch(name)]
    if media:
        return f"it has the field {media[0]!r}, and {TEXT_ONLY}. To go without it, give {ignore}"
    to_template = source.format_setting(
        "message_fields.to_template", [*source.message_fields.to_template, *names]
    )
    listing = ", ".join(f"{name!r:.40}" for name in names)
    noun = "fields" if len(names) > 1 else "field"
    pronoun = "them" if len(names) > 1 else "it"
    return (
        f"it has the {noun} {listing}, which the trainer does not know. To leave {pronoun} out, "
        f"give {ignore}. If your chat template reads {pronoun}, give {to_template}"
    )


def _check_reasoning(fields: Mapping[str, Any]) -> None:
    """Checks that any reasoning is text, is the assistant's, and is the same under each name."""
    keys = [key for key in REASONING_KEYS if fields.get(key)]
    for key in keys:
        if not isinstance(fields[key], str):
            raise UserError(f"its {key!r} should be text, not {fields[key]!r:.80}")
        if fields["role"] != "assistant":
            raise UserError(f"it has {key!r}, which only the assistant's messages can have")
        if fields[key] != fields[keys[0]]:
            raise UserError(
                f"its {keys[0]!r} and its {key!r} differ, and a message has one reasoning. Keep one"
            )


def _check_training_flags(fields: Mapping[str, Any], source: DataSource) -> None:
    """Checks that the flags are booleans, agree, and ask to train only an assistant's message."""
    flags = {key: _asks_for_training(key, fields[key]) for key in fields if key in _TRAINING_FLAGS}
    for key, is_trained in flags.items():
        if is_trained is None:
            cause = f"should be 0 or 1, or true or false, not {fields[key]!r:.80}"
        elif is_trained and fields["role"] != "assistant":
            cause = "asks to train on it, but only the assistant's messages are trained"
        else:
            continue
        raise UserError(
            f"its {key!r} {cause}. Change it, or to leave the field out of every message, "
            f"give {_how_to_ignore(source, key)}"
        )
    if len(set(flags.values())) > 1:
        listing = " and ".join(map(repr, flags))
        raise UserError(f"its fields {listing} disagree on whether to train on it. Keep one")
