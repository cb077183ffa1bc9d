"""Recognises keys and passwords, and hides them in what is logged or sent to a tracker."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

_HIDDEN = "<hidden>"
_SECRET_TEXT = re.compile(
    r"tml-[\w-]{20,}"  # one of our API keys
    r"|eyJ[\w-]+\.[\w.-]+"  # a JSON web token
    r"|(?<=://)[^\s/:@]*:[^\s/]*(?=@)"  # the user and password of a URL
    r"|(?<=password=)[^\s&]+"
)
_QUERY = re.compile(r"(\w://[^\s?]+\?)\S+")
# Among options, `secrets` and `registry_secret` hold the names under which a provider keeps its secrets.
_SECRET_OPTION = re.compile(
    r"(api.?key|secret.?key|access.?key|token|password|authorization)$", re.IGNORECASE
)
_SECRET_VARIABLE = re.compile(
    r"(^|_)(\w*KEY|SECRET|TOKEN|PASSWORD|CREDENTIALS?|AUTH)(_|$)", re.IGNORECASE
)


def names_a_secret(path: Sequence[str]) -> bool:
    """Says whether the config key at this path looks like a secret's. The keys of an `env` table are variables."""
    is_variable = len(path) > 1 and path[-2] == "env"
    pattern = _SECRET_VARIABLE if is_variable else _SECRET_OPTION
    return bool(pattern.search(path[-1]))


def redact_text(text: str) -> str:
    return _SECRET_TEXT.sub(_HIDDEN, text)


def redact_config(value: Any, path: tuple[str, ...] = ()) -> Any:
    """Returns a copy without its secrets, at any depth. A URL's query may be a signature, so that goes too."""
    if isinstance(value, Mapping):
        return {key: redact_config(each, (*path, str(key))) for key, each in value.items()}
    if isinstance(value, list):
        return [redact_config(each, path) for each in value]
    if not isinstance(value, str):
        return value
    if path and names_a_secret(path):
        return _HIDDEN
    return _QUERY.sub(rf"\1{_HIDDEN}", redact_text(value))
