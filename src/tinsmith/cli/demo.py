"""The command that trains a small model on a built-in task."""

import itertools
import shlex
from pathlib import Path
from typing import Annotated

import typer

from tinsmith.cli import flags


def demo(
    base_model: Annotated[
        str, typer.Option(help="A Hugging Face model name, or a folder.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    steps: Annotated[int, typer.Option(min=1, help="Updates to make.")] = 16,
    seed: Annotated[
        int, typer.Option(min=0, help="Fixes the data, the adapter and the sampling.")
    ] = 0,
    out: Annotated[
        Path | None,
        typer.Option(
            help="A new folder for the adapter.", show_default="runs/demo-1, -2 and so on"
        ),
    ] = None,
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
    quantization: flags.Quantization = None,
    backend: flags.Backend = "torch",
    backend_config: flags.BackendConfig = "{}",
) -> None:
    """Teach a small model a task by RL, in a few minutes on a CPU."""
    from tinsmith import api
    from tinsmith.cli.demo_display import DemoDisplay
    from tinsmith.launch import runs
    from tinsmith.trainer.demo import demo_config

    folder = out.expanduser() if out else _first_unused_folder()
    model_keys = {
        "model": base_model,
        "device": device,
        "dtype": dtype,
        "quantization": quantization,
        "backend": backend,
        "backend_config": flags.parse_json_object("--backend-config", backend_config),
    }
    with DemoDisplay() as display:
        config = api.resolve_config(demo_config(steps, seed), model_keys)
        api.run_blocking(runs.demo(config, folder, display))
    print(f"The PEFT adapter is in {folder}")
    print(f"To see the curves and every reply: tinsmith dashboard {shlex.quote(str(folder))}")


def _first_unused_folder() -> Path:
    folders = (Path("runs", f"demo-{number}") for number in itertools.count(1))
    return next(folder for folder in folders if not folder.exists())
