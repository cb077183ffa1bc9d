"""Reads the values of flags, and refuses a bad one before any model loads."""

import json
import math
from typing import Any

import typer

from tinsmith.core.errors import UserError


def json_object(text: str) -> dict[str, Any]:
    try:
        config = json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"--backend-config is not JSON: {error}") from error
    if not isinstance(config, dict):
        raise UserError(f'--backend-config must be a JSON object, such as {{"micro_batch_tokens": 512}}, not {text}')
    return config


def check_backend(name: str) -> str:
    if name != "torch":
        raise UserError(f"--backend {name} is not offered. The only backend is torch, which is the default")
    return name


def refuse_inference(flag: typer.CallbackParam, value: str | None) -> None:
    if value is not None:
        raise UserError(f"{flag.opts[0]} is not offered: this server samples from the model that it trains")


def seconds(flag: str, value: float) -> float | None:
    if value != -1 and not 0 < value < math.inf:
        raise UserError(f"{flag} must be a positive number of seconds, or -1 for never, not {value:g}")
    return None if value == -1 else value
