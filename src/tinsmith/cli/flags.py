"""Reads the values of flags, and refuses a bad one before any model loads."""

import json
import math
from typing import Any

from tinsmith.core.errors import UserError


def json_object(flag: str, text: str) -> dict[str, Any]:
    try:
        config = json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{flag} is not JSON: {error}") from error
    if not isinstance(config, dict):
        raise UserError(f'{flag} must be a JSON object, as in {{"key": 1}}, not {text}')
    return config


def inference_config(
    text: str, urls: list[str] | None, lora_base: str | None, max_connections: int | None
) -> dict[str, Any]:
    """SkyRL's flags are keys of `--inference-config`."""
    config = json_object("--inference-config", text)
    for flag, key, value in (
        ("--external-inference-url", "urls", urls or None),
        ("--external-inference-lora-base", "lora_base", lora_base),
        ("--forwarding-inference-max-connections", "max_connections", max_connections),
    ):
        if value is not None:
            if key in config:
                raise UserError(f"give {flag}, or {key} in --inference-config, but not both")
            config[key] = value
    return config


def seconds(flag: str, value: float) -> float | None:
    if value != -1 and not 0 < value < math.inf:
        raise UserError(
            f"{flag} must be a positive number of seconds, or -1 for never, not {value:g}"
        )
    return None if value == -1 else value
