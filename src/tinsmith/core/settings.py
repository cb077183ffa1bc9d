"""The base of every table of a run's config, which refuses what it cannot honour and says where."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from tinsmith.core.errors import SeveralErrors, describe_unknown, nearest_name


@dataclass(frozen=True)
class Mistake:
    """What is wrong at one place in a table. For an unknown key, `meant` is a known one that is spelled like it."""

    place: tuple[str | int, ...]
    message: str
    meant: str | None = None


class SettingsError(SeveralErrors):
    def __init__(self, mistakes: Sequence[Mistake]) -> None:
        super().__init__([mistake.message for mistake in mistakes])
        self.mistakes = mistakes


class _UnknownKeyError(ValueError):
    def __init__(self, key: str, known: Collection[str]) -> None:
        super().__init__(describe_unknown("key", key, known))
        self.meant = nearest_name(key, known)


class _ConflictsError(ValueError):
    """Each of its arguments is a message."""


class Settings(BaseModel):
    """A validator raises `ValueError`, and `parse` puts the key in front of its message."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, given: Any, table: str = "") -> Self:
        """Raises `SettingsError` with every mistake. `table` is where the config has `given`."""
        try:
            return cls.model_validate(given)
        except ValidationError as failure:
            raise SettingsError(_mistakes(failure, table)) from None

    @model_validator(mode="wrap")
    @classmethod
    def _explain_unknown_keys(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        """Only the table's own class knows which keys it has, so it rewrites pydantic's errors for the others."""
        try:
            return validate(given)
        except ValidationError as failure:
            errors: list[Any] = failure.errors()
        for error in errors:
            if error["type"] == "extra_forbidden":
                error["type"] = "value_error"
                error["ctx"] = {"error": _UnknownKeyError(str(error["loc"][-1]), cls.model_fields)}
        raise ValidationError.from_exception_data(cls.__name__, errors)

    def idle_keys(self, keys: Iterable[str], unless: str) -> Iterator[str]:
        """Yields a message for each that is set. A key at its default passes, so a resolved config reads again."""
        for key in keys:
            if getattr(self, key) != type(self).model_fields[key].get_default(
                call_default_factory=True
            ):
                yield f"{key} has no effect unless {unless}"

    def refuse_idle(self, keys: Iterable[str], unless: str) -> None:
        """Refuses, from within a validator, each of the keys that is set."""
        refuse_conflicts(self.idle_keys(keys, unless))


def refuse_conflicts(messages: Iterable[str]) -> None:
    """Raises, from within a validator, all of the messages if there are any."""
    found = list(messages)
    if found:
        raise _ConflictsError(*found)


def _mistakes(failure: ValidationError, table: str) -> list[Mistake]:
    mistakes = []
    for error in failure.errors():
        place = error["loc"]
        cause = error["ctx"]["error"] if error["type"] == "value_error" else None
        if isinstance(cause, _UnknownKeyError):
            mistakes.append(Mistake(place, _at(table, place[:-1], str(cause)), cause.meant))
        elif error["type"] == "missing":
            mistakes.append(Mistake(place, f"the config lacks {_dotted(table, place)}"))
        else:
            mistakes += [
                Mistake(place, _at(table, place, message)) for message in _messages(error, cause)
            ]
    misspelt = {(*mistake.place[:-1], mistake.meant) for mistake in mistakes if mistake.meant}
    lacking = {error["loc"] for error in failure.errors() if error["type"] == "missing"}
    return [mistake for mistake in mistakes if mistake.place not in misspelt & lacking]


def _messages(error: Any, cause: Exception | None) -> Sequence[str]:
    if isinstance(cause, _ConflictsError):
        return cause.args
    if cause:
        return [str(cause)]
    wanted = (
        "should be a table"
        if error["type"] == "model_type"
        else error["msg"].removeprefix("Input ")
    )
    return [f"{wanted}, not {error['input']!r:.80}"]


def _dotted(table: str, place: Sequence[str | int]) -> str:
    return ".".join(str(part) for part in (table, *place) if part != "")


def _at(table: str, place: Sequence[str | int], message: str) -> str:
    key = _dotted(table, place)
    return f"{key}: {message}" if key else message
