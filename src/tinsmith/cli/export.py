"""The commands that take a checkpoint out of a run or a server, and that publish it."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

_Public = Annotated[
    bool,
    typer.Option(
        "--public", help="Make a new repository public, or push to one that already is public."
    ),
]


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
    merge_into: Annotated[
        Literal["trained", "original"] | None,
        typer.Option(
            help="For a quantised base: its dequantised weights, which the adapter was trained "
            "on, or the 16-bit model that it was made from.",
            show_default="trained",
        ),
    ] = None,
    base_model: Annotated[
        str | None,
        typer.Option(
            help="The base's folder or its name on the Hub, which the export then names.",
            show_default="as the checkpoint says",
        ),
    ] = None,
    chat_template: Annotated[
        Path | None,
        typer.Option(
            help="A Jinja file, or `chatml`, to export as the template.",
            show_default="the checkpoint's",
        ),
    ] = None,
    gguf: Annotated[
        str | None,
        typer.Option(
            help="Write a GGUF file of this type, such as q8_0, f16 or q4_k_m, and an Ollama "
            "Modelfile. With --merge, the Hugging Face model is kept too.",
            metavar="TYPE",
        ),
    ] = None,
    llama_cpp: Annotated[
        Path | None,
        typer.Option(
            help="For --gguf: a clone of llama.cpp, or the folder that it is installed in.",
            show_default="on the PATH",
        ),
    ] = None,
    push: Annotated[
        str | None,
        typer.Option(
            help="Upload the export to this private repository on the Hugging Face Hub.",
            metavar="OWNER/NAME",
        ),
    ] = None,
    public: _Public = False,
) -> None:
    """Write a checkpoint as a PEFT adapter, a Hugging Face model or a GGUF file."""
    from tinsmith.export.checkpoint import ExportOptions, export_checkpoint

    server = os.environ.get("TINKER_BASE_URL", "").strip()
    key = os.environ.get("TINKER_API_KEY", "")
    folder = folder.expanduser()
    options = ExportOptions(
        merge=merge,
        dtype=dtype,
        base_model=base_model,
        chat_template=chat_template,
        merge_into=merge_into,
        gguf=gguf,
        llama_cpp=llama_cpp,
        push=push,
        public=public,
    )
    result = export_checkpoint(path, server, key, folder, options)
    print(f"The {result.contents.kind} is in {folder}")
    for remark in result.contents.remarks():
        print(remark)
    if result.repository:
        print(f"It is pushed to {result.repository.upload(folder)}")


def push(
    folder: Annotated[
        Path, typer.Argument(help="A folder that `tinsmith export` wrote.", metavar="DIR")
    ],
    repository: Annotated[
        str, typer.Argument(help="A repository on the Hugging Face Hub.", metavar="OWNER/NAME")
    ],
    public: _Public = False,
) -> None:
    """Upload an export to the Hugging Face Hub, privately by default."""
    from tinsmith.export.hub import HubRepository, check_publishable

    folder = folder.expanduser()
    check_publishable(folder)
    target = HubRepository(repository, public=public)
    target.create()
    print(f"It is pushed to {target.upload(folder)}")
