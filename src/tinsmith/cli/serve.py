"""The commands that load a model. Each imports what it runs only when it runs, so that `--help` is instant."""

import itertools
import math
import shlex
from pathlib import Path
from typing import Annotated

import typer

from tinsmith.cli import flags, log
from tinsmith.cli.keys import data_folder

BaseModel = Annotated[str, typer.Option(help="A Hugging Face model name, or a folder.")]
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
BackendConfig = Annotated[
    str, typer.Option(help="The backend's settings, as a JSON object.", metavar="JSON")
]
Backend = Annotated[
    str, typer.Option(help="torch on one device; fsdp, megatron or jax on several.")
]


def serve(
    base_model: Annotated[
        list[str], typer.Option(help="A Hugging Face model name, or a folder. May be repeated.")
    ],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")] = 8000,
    host: Annotated[
        str, typer.Option(help="An IP address. Any but loopback needs keys.")
    ] = "127.0.0.1",
    public_url: Annotated[
        str | None,
        typer.Option(
            help="Where clients reach the server, if through a reverse proxy.", metavar="URL"
        ),
    ] = None,
    limit: Annotated[
        list[str] | None,
        typer.Option(help="Changes a limit, such as rank=64. May be repeated.", metavar="NAME=N"),
    ] = None,
    data_dir: Annotated[
        Path | None,
        typer.Option(
            help="Holds the database and checkpoints.", show_default="your user data folder"
        ),
    ] = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    backend_config: BackendConfig = "{}",
    language_model_only: Annotated[
        bool,
        typer.Option("--language-model-only", help="Load a vision model without its vision tower."),
    ] = False,
    chat_template: Annotated[
        Path | None,
        typer.Option(
            help="A Jinja file that replaces the model's chat template on the OpenAI routes.",
            metavar="FILE",
        ),
    ] = None,
    backend: Backend = "torch",
    checkpoints_base: Annotated[
        str | None,
        typer.Option(
            help="A folder for checkpoints, or s3://, gs:// or az://BUCKET/PREFIX.",
            show_default="in the data folder",
        ),
    ] = None,
    database_url: Annotated[
        str | None,
        typer.Option(
            help="sqlite:///FILE, or postgresql://USER@HOST/DATABASE.",
            envvar="SKYRL_DATABASE_URL",
            show_default="in the data folder",
        ),
    ] = None,
    session_timeout_sec: Annotated[
        float,
        typer.Option(help="The silence after which a session is moved to disk. -1 means never."),
    ] = 300,
    session_cleanup_interval_sec: Annotated[
        float,
        typer.Option(
            help="How often to look for silent sessions and expired checkpoints. "
            "-1 parks no session."
        ),
    ] = 60,
    session_retention_sec: Annotated[
        float,
        typer.Option(
            help="The silence after which a session is ended, and its models deleted. "
            "-1 means never."
        ),
    ] = 14 * 24 * 3600,
    snapshot_interval_sec: Annotated[
        float,
        typer.Option(
            help="How often models are written down, to bound the replay after a crash. "
            "-1 means only at a stop."
        ),
    ] = 45,
    ray_address: Annotated[
        str | None,
        typer.Option(
            help="A Ray cluster to join, or auto for the one that runs here.",
            metavar="HOST:PORT",
            show_default="a local one",
        ),
    ] = None,
    inference_config: Annotated[
        str,
        typer.Option(
            help="vLLM's settings, as a JSON object. With none, the built-in sampler is used.",
            metavar="JSON",
        ),
    ] = "{}",
    external_inference_url: Annotated[
        list[str] | None,
        typer.Option(help="A running vLLM server to sample with. May be repeated.", metavar="URL"),
    ] = None,
    external_inference_api_key: Annotated[
        str | None, typer.Option(help="The key of those servers. It is never saved or logged.")
    ] = None,
    external_inference_lora_base: Annotated[
        str | None,
        typer.Option(
            help="A folder for weights, which the vLLM servers can read too.", metavar="DIR"
        ),
    ] = None,
    forwarding_inference_max_connections: Annotated[
        int | None, typer.Option(help="The most samples in flight on each vLLM server.")
    ] = None,
) -> None:
    """Serve the Tinker API."""
    from tinsmith import launch
    from tinsmith.chat.template_file import read_template
    from tinsmith.core.limits import Limits
    from tinsmith.core.options import ModelOptions

    folder = data_folder(data_dir)
    log.hide_path(str(folder), "data-dir")
    if checkpoints_base:
        log.hide_path(checkpoints_base.removeprefix("file://"), "checkpoints-base")

    def ready(url: str, models: list[str], keyed: bool) -> None:
        key = "YOUR_KEY" if keyed else "tml-local"
        print(f"Serving {' and '.join(models)}, with its data in {folder}.")
        print(f"The dashboard is at {url}/ in a browser. In the client's shell:\n")
        print(f"  export TINKER_BASE_URL={url}\n  export TINKER_API_KEY={key}\n", flush=True)

    config = flags.json_object("--backend-config", backend_config)
    inference = flags.inference_config(
        inference_config,
        external_inference_url,
        external_inference_lora_base,
        forwarding_inference_max_connections,
    )
    template = read_template(chat_template, "--chat-template") if chat_template else None
    shared = (
        config,
        language_model_only,
        template,
        backend,
        inference,
        external_inference_api_key,
        ray_address,
    )
    models = [ModelOptions(name, device, dtype, *shared) for name in base_model]
    options = launch.ServerOptions(
        host,
        port,
        folder,
        checkpoints_base,
        database_url,
        flags.seconds("--session-timeout-sec", session_timeout_sec),
        flags.seconds("--session-cleanup-interval-sec", session_cleanup_interval_sec),
        flags.seconds("--session-retention-sec", session_retention_sec),
        flags.seconds("--snapshot-interval-sec", snapshot_interval_sec) or math.inf,
        Limits.parse(limit or ()),
        public_url,
    )
    launch.serve(models, options, ready)


def demo(
    base_model: BaseModel = "HuggingFaceTB/SmolLM2-135M-Instruct",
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
    device: Device = "auto",
    dtype: Dtype = "auto",
    backend: Backend = "torch",
    backend_config: BackendConfig = "{}",
) -> None:
    """Teach a small model a task by RL, in a few minutes on a CPU."""
    from tinsmith import api, launch
    from tinsmith.cli.demo_display import DemoDisplay
    from tinsmith.trainer.demo import demo_config

    numbered = (Path("runs", f"demo-{number}") for number in itertools.count(1))
    folder = out.expanduser() if out else next(path for path in numbered if not path.exists())
    config = flags.json_object("--backend-config", backend_config)
    model = {
        "model": base_model,
        "device": device,
        "dtype": dtype,
        "backend": backend,
        "backend_config": config,
    }
    with DemoDisplay() as display:
        api.run_blocking(
            launch.demo(api.resolve_config(demo_config(steps, seed), model), folder, display)
        )
    print(f"The PEFT adapter is in {folder}")
    print(f"To see the curves and every reply: tinsmith dashboard {shlex.quote(str(folder))}")
