"""The translations of the system's and pydantic's errors into messages for users."""

import errno

import pydantic
import pytest

from tinsmith.core.errors import NotFoundError, UserError, invalid_fields, translate_os_errors

DISK_FULL = OSError(errno.ENOSPC, "No space left on device", "/private/file")
TEXT_ONLY = FileNotFoundError("/private/file is gone")


@pytest.mark.parametrize(
    ("error", "options", "message"),
    [
        (DISK_FULL, {}, "cannot save: No space left on device"),
        (DISK_FULL, {"remedy": "Free some"}, "cannot save: No space left on device. Free some"),
        (DISK_FULL, {"error_type": NotFoundError}, "cannot save: No space left on device"),
        (TEXT_ONLY, {}, "cannot save: /private/file is gone"),
        (TEXT_ONLY, {"hide_paths": True}, "cannot save: FileNotFoundError"),
    ],
)
def test_an_os_error_says_what_failed_and_why(error, options, message):
    with pytest.raises(UserError) as caught, translate_os_errors("cannot save", **options):
        raise error
    assert str(caught.value) == message
    assert type(caught.value) is options.get("error_type", UserError)
    assert caught.value.__cause__ is error


class Order(pydantic.BaseModel, extra="forbid"):
    sizes: list[int]
    metal: str

    @pydantic.field_validator("metal")
    @classmethod
    def only_tin(cls, metal):
        raise ValueError("only tin is offered")


def messages(values, **options):
    with pytest.raises(pydantic.ValidationError) as caught:
        Order.model_validate(values)
    return [str(field) for field in invalid_fields(caught.value, **options)]


def test_each_invalid_field_is_named_by_its_path():
    values = {"sizes": [1, None], "metal": "lead", "colour": "grey"}
    assert messages(values, unknown_key_message="it is not offered") == [
        "sizes.1: Input should be a valid integer",
        "metal: only tin is offered",
        "colour: it is not offered",
    ]
    assert messages(7) == ["Input should be a valid dictionary or instance of Order"]
