"""The command that takes a checkpoint out of a run or a server."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer


def export(
    path: Annotated[
        str,
        typer.Argument(
            help="A run's folder, one of its checkpoints, "
            "or a tinker:// path on the server at TINKER_BASE_URL.",
            metavar="CHECKPOINT",
        ),
    ],
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.", metavar="DIR")],
    merge: Annotated[
        bool, typer.Option("--merge", help="Write a whole model, with the adapter folded in.")
    ] = False,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        typer.Option(
            help="Of a whole model. The smaller ones round a small update away.",
            show_default="float32",
        ),
    ] = None,
    base_model: Annotated[
        str | None,
        typer.Option(
            help="Where the base of a whole model is.", show_default="as the checkpoint says"
        ),
    ] = None,
    chat_template: Annotated[
        Path | None,
        typer.Option(
            help="A Jinja file, or chatml, to export as the template.",
            show_default="the checkpoint's",
        ),
    ] = None,
) -> None:
    """Write a checkpoint as a PEFT adapter or a Hugging Face model."""
    from tinsmith.export.checkpoint import ExportOptions, export_checkpoint

    server = os.environ.get("TINKER_BASE_URL", "").strip()
    key = os.environ.get("TINKER_API_KEY", "")
    folder = folder.expanduser()
    options = ExportOptions(merge, dtype, base_model, chat_template)
    kind = export_checkpoint(path, server, key, folder, options)
    print(f"The {kind} is in {folder}")
