"""The flags that several commands share, and how their values are read."""

import json
from pathlib import Path
from typing import Annotated, Any

import platformdirs
import typer

from tinsmith.core.errors import UserError

DataDir = Annotated[
    Path | None,
    typer.Option(help="The server's data folder.", show_default="your user data folder"),
]
Device = Annotated[
    str,
    typer.Option(
        help="cpu, cuda, cuda:N, or tpu with --backend jax. "
        "auto takes an accelerator if there is any."
    ),
]
Dtype = Annotated[
    str,
    typer.Option(
        help="float32 or bfloat16, for the base model. "
        "auto is bfloat16 where an accelerator has it."
    ),
]
Quantization = Annotated[
    str | None,
    typer.Option(
        help="nf4 holds the base model in 4 bits, with bitsandbytes. none holds it in the dtype, "
        "even if it or a checkpoint was made in 4 bits.",
        show_default="as the model is published",
    ),
]
BackendConfig = Annotated[
    str, typer.Option(help="The backend's settings, as a JSON object.", metavar="JSON")
]
Backend = Annotated[
    str, typer.Option(help="torch on one device; fsdp, megatron or jax on several.")
]


def data_folder(data_dir: Path | None) -> Path:
    """Returns the server's data folder: `--data-dir`, or else the user's own for Tinsmith."""
    return (data_dir or platformdirs.user_data_path("tinsmith")).expanduser().absolute()


def parse_json_object(flag: str, text: str) -> dict[str, Any]:
    """Returns the JSON object that a flag was given, or raises `UserError`."""
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{flag} is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise UserError(f'{flag} must be a JSON object, as in {{"key": 1}}, not {text}')
    return value
