"""The base class of all settings, which rejects what it cannot honour and names the key."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from tinsmith.core.errors import (
    InvalidField,
    MultipleErrors,
    describe_unknown,
    invalid_fields,
    nearest_name,
)


@dataclass(frozen=True)
class InvalidSetting:
    """One error in a table of settings."""

    location: tuple[str | int, ...]  # The keys and list indices that lead to the value.
    message: str
    suggestion: str | None = None  # For an unknown key, a known key that is spelled like it.


class SettingsError(MultipleErrors):
    """All the errors that were found in a table of settings."""

    def __init__(self, invalid_settings: Sequence[InvalidSetting]) -> None:
        super().__init__([setting.message for setting in invalid_settings])
        self.invalid_settings = invalid_settings


class _UnknownKeyError(ValueError):
    def __init__(self, key: str, known: Collection[str]) -> None:
        super().__init__(describe_unknown("key", key, known))
        self.suggestion = nearest_name(key, known)


class _ConflictsError(ValueError):
    """Carries several messages out of one validator, as its arguments."""


class Settings(BaseModel):
    """A frozen table of settings that converts no types and accepts no unknown keys.

    A subclass's validator raises `ValueError`, and `parse` puts the key before its message.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Any, table: str = "") -> Self:
        """Validates the values, or raises a `SettingsError` that lists every error in them.

        `table` is the dotted key under which the config has the values, for use in messages.
        """
        try:
            return cls.model_validate(values)
        except ValidationError as failure:
            raise SettingsError(_invalid_settings(failure, table)) from None

    @model_validator(mode="wrap")
    @classmethod
    def _explain_unknown_keys(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        """Replaces pydantic's error for an unknown key with one that lists the known keys.

        This cannot wait for `parse`, because only a nested table's own class knows its keys.
        """
        try:
            return validate(values)
        except ValidationError as failure:
            errors: list[Any] = failure.errors()
        for error in errors:
            if error["type"] == "extra_forbidden":
                error["type"] = "value_error"
                error["ctx"] = {"error": _UnknownKeyError(str(error["loc"][-1]), cls.model_fields)}
        raise ValidationError.from_exception_data(cls.__name__, errors)

    def ineffective_keys(self, keys: Iterable[str], unless: str) -> Iterator[str]:
        """Yields "<key> has no effect unless <unless>" for each of the keys that is set.

        A key at its default counts as unset, so that a config with every key filled in is valid.
        """
        for key in keys:
            default = type(self).model_fields[key].get_default(call_default_factory=True)
            if getattr(self, key) != default:
                yield f"{key} has no effect unless {unless}"

    def reject_ineffective(self, keys: Iterable[str], unless: str) -> None:
        """Makes the calling validator fail with the messages of `ineffective_keys`, if any."""
        reject_conflicts(self.ineffective_keys(keys, unless))


def reject_conflicts(messages: Iterable[str]) -> None:
    """Makes the calling validator fail with all of the messages, if there are any."""
    conflicts = list(messages)
    if conflicts:
        raise _ConflictsError(*conflicts)


def _invalid_settings(failure: ValidationError, table: str) -> list[InvalidSetting]:
    settings = []
    missing = set()
    misspelled = set()
    for field in invalid_fields(failure):
        location = field.location
        if isinstance(field.cause, _UnknownKeyError):
            message = _with_key(table, location[:-1], str(field.cause))
            settings.append(InvalidSetting(location, message, field.cause.suggestion))
            misspelled.add((*location[:-1], field.cause.suggestion))
        elif field.kind == "missing":
            message = f"the config lacks {_dotted_key(table, location)}"
            settings.append(InvalidSetting(location, message))
            missing.add(location)
        else:
            for message in _messages_of(field):
                settings.append(InvalidSetting(location, _with_key(table, location, message)))
    # A required key that is only misspelled is not reported a second time as missing.
    return [setting for setting in settings if setting.location not in missing & misspelled]


def _messages_of(field: InvalidField) -> Sequence[str]:
    if isinstance(field.cause, _ConflictsError):
        return field.cause.args
    if field.cause:
        return [str(field.cause)]
    if field.kind == "model_type":
        requirement = "should be a table"
    else:
        requirement = field.message.removeprefix("Input ")
    return [f"{requirement}, not {field.value!r:.80}"]


def _dotted_key(table: str, location: Sequence[str | int]) -> str:
    return ".".join(str(part) for part in (table, *location) if part != "")


def _with_key(table: str, location: Sequence[str | int], message: str) -> str:
    key = _dotted_key(table, location)
    return f"{key}: {message}" if key else message
