"""The base of every table of a run's config, which refuses what it cannot honour and says where."""

from collections.abc import Iterable
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from tinsmith.core.errors import UserError, refuse_unknown


class Settings(BaseModel):
    """A validator raises `ValueError`, and `parse` puts the key in front of its message."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, given: Any, table: str = "") -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as failure:
            error = failure.errors()[0]
            key = ".".join(str(part) for part in (table, *error["loc"]) if part != "")
            if error["type"] == "missing":
                raise UserError(f"the config lacks {key}") from None
            if error["type"] == "value_error":
                message = str(error["ctx"]["error"])
            elif error["type"] == "model_type":
                message = f"should be a table, not {error['input']!r:.80}"
            else:
                message = f"{error['msg'].removeprefix('Input ')}, not {error['input']!r:.80}"
            raise UserError(f"{key}: {message}" if key else message) from None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, dict):
            try:
                refuse_unknown("key", map(str, given), cls.model_fields)
            except UserError as error:
                raise ValueError(str(error)) from None
        return given

    def refuse_idle(self, keys: Iterable[str], unless: str) -> None:
        """For a validator. A key at its default passes, so that a resolved config can be read again."""
        for key in keys:
            if getattr(self, key) != type(self).model_fields[key].get_default(call_default_factory=True):
                raise ValueError(f"{key} has no effect unless {unless}")
