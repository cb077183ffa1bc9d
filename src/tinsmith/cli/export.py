"""The command that takes a checkpoint out of a server."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from tinsmith.core.errors import UserError


def export(
    path: Annotated[str, typer.Argument(help="The checkpoint.", metavar="tinker://PATH")],
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.", metavar="DIR")],
    merge: Annotated[bool, typer.Option("--merge", help="Write a whole model, with the adapter folded in.")] = False,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        typer.Option(help="Of a whole model. The smaller ones round a small update away.", show_default="float32"),
    ] = None,
    base_model: Annotated[
        str | None, typer.Option(help="Where the base of a whole model is.", show_default="as the server names it")
    ] = None,
) -> None:
    """Write a checkpoint from the server at TINKER_BASE_URL as a PEFT adapter or a Hugging Face model."""
    from tinsmith.core.checkpoints import CheckpointPath
    from tinsmith.export import ExportOptions, export_checkpoint

    if not (server := os.environ.get("TINKER_BASE_URL", "").strip()):
        raise UserError("TINKER_BASE_URL is not set. Set it to the address that `tinsmith serve` printed")
    key, folder = os.environ.get("TINKER_API_KEY", ""), folder.expanduser()
    kind = export_checkpoint(server, key, CheckpointPath.parse(path), folder, ExportOptions(merge, dtype, base_model))
    print(f"The {kind} is in {folder}")
