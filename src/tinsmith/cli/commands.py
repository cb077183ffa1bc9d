"""The commands that load a model. Each imports what it runs only when it runs, so that `--help` is instant."""

import itertools
import json
from pathlib import Path
from typing import Annotated, Any

import platformdirs
import typer

from tinsmith.core.errors import UserError

BaseModel = Annotated[str, typer.Option(help="A Hugging Face model name, or a folder.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Dtype = Annotated[str, typer.Option(help="auto, float32 or bfloat16.")]
BackendConfig = Annotated[str, typer.Option(help="Backend settings as a JSON object.", metavar="JSON")]


def serve(
    base_model: Annotated[list[str], typer.Option(help="A Hugging Face model name, or a folder. May be repeated.")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")] = 8000,
    host: Annotated[str, typer.Option(help="A loopback address.")] = "127.0.0.1",
    data_dir: Annotated[
        Path | None, typer.Option(help="Holds the database and checkpoints.", show_default="your user data folder")
    ] = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    backend_config: BackendConfig = "{}",
    language_model_only: Annotated[
        bool, typer.Option("--language-model-only", help="Load a vision model without its vision tower.")
    ] = False,
) -> None:
    """Serve the Tinker API."""
    from tinsmith import launch

    folder = (data_dir or platformdirs.user_data_path("tinsmith")).expanduser().absolute()

    def ready(url: str, models: list[str]) -> None:
        print(f"Serving {' and '.join(models)}, with its data in {folder}. In the client's shell:\n")
        print(f"  export TINKER_BASE_URL={url}\n  export TINKER_API_KEY=tml-local\n", flush=True)

    config = _json_object(backend_config)
    models = [launch.ModelOptions(name, device, dtype, config, language_model_only) for name in base_model]
    launch.serve(models, host, port, folder, ready)


def demo(
    base_model: BaseModel = "HuggingFaceTB/SmolLM2-135M-Instruct",
    steps: Annotated[int, typer.Option(min=1, help="Updates to make.")] = 16,
    seed: Annotated[int, typer.Option(min=0, help="Fixes the data, the adapter and the sampling.")] = 0,
    out: Annotated[
        Path | None, typer.Option(help="A new folder for the adapter.", show_default="runs/demo-1, -2 and so on")
    ] = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    backend_config: BackendConfig = "{}",
) -> None:
    """Teach a small model a task by RL, in a few minutes on a CPU."""
    from tinsmith import launch
    from tinsmith.cli.demo_display import DemoDisplay

    numbered = (Path("runs", f"demo-{number}") for number in itertools.count(1))
    folder = out.expanduser() if out else next(path for path in numbered if not path.exists())
    options = launch.ModelOptions(base_model, device, dtype, _json_object(backend_config))
    with DemoDisplay(base_model, steps) as display:
        launch.demo(options, steps, seed, folder, display)
    print(f"The PEFT adapter is in {folder}")


def _json_object(text: str) -> dict[str, Any]:
    try:
        config = json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"--backend-config is not JSON: {error}") from error
    if not isinstance(config, dict):
        raise UserError(f'--backend-config must be a JSON object, such as {{"micro_batch_tokens": 512}}, not {text}')
    return config
