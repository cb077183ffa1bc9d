"""Recognises keys and passwords, and hides them in what is logged or sent to a tracker."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

_HIDDEN = "<hidden>"
_SECRET_TEXT = re.compile(
    r"tml-[\w-]{20,}"  # A Tinsmith API key.
    r"|eyJ[\w-]+\.[\w.-]+"  # A JSON web token.
    r"|(?<=://)[^\s/:@]*:[^\s/]*(?=@)"  # The user and password in a URL.
    r"|(?<=password=)[^\s&]+"
)
_URL_QUERY = re.compile(r"(\w://[^\s?]+\?)\S+")
# This does not match the options `secrets` and `registry_secret`, which hold only the names under
# which a provider keeps its secrets.
_SECRET_OPTION = re.compile(
    r"(api.?key|secret.?key|access.?key|token|password|authorization)$", re.IGNORECASE
)
_SECRET_VARIABLE = re.compile(
    r"(^|_)(\w*KEY|SECRET|TOKEN|PASSWORD|CREDENTIALS?|AUTH)(_|$)", re.IGNORECASE
)


def names_a_secret(path: Sequence[str]) -> bool:
    """Returns whether the config key at this path looks as if it holds a secret.

    The keys of an `env` table are environment variables, which are named differently.
    """
    is_variable = len(path) > 1 and path[-2] == "env"
    pattern = _SECRET_VARIABLE if is_variable else _SECRET_OPTION
    return bool(pattern.search(path[-1]))


def redact_text(text: str) -> str:
    """Returns the text with its API keys, tokens and passwords hidden."""
    return _SECRET_TEXT.sub(_HIDDEN, text)


def redact_config(value: Any, path: tuple[str, ...] = ()) -> Any:
    """Returns a copy of a config with its secrets hidden, at any depth.

    A URL's query is hidden too, because it may be a signature.
    """
    if isinstance(value, Mapping):
        return {key: redact_config(item, (*path, str(key))) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_config(item, path) for item in value]
    if not isinstance(value, str):
        return value
    if path and names_a_secret(path):
        return _HIDDEN
    return _URL_QUERY.sub(rf"\1{_HIDDEN}", redact_text(value))
