"""The command that runs the Tinker API server."""

import functools
import math
from pathlib import Path
from typing import Annotated, Any

import typer

from tinsmith.cli import flags, log
from tinsmith.core.errors import UserError


def serve(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            help="Runs, checkpoints, adapters or whole models. Each is served under the last part "
            "of its path, with its base model and its chat template.",
            show_default=False,
        ),
    ] = None,
    base_model: Annotated[
        list[str] | None,
        typer.Option(help="A Hugging Face model name, or a folder. May be repeated."),
    ] = None,
    served_model_name: Annotated[
        list[str] | None,
        typer.Option(
            help="The name that clients use, such as a folder's Hub name. Give one for each of "
            "MODELS or, if there are none, for each --base-model.",
            metavar="NAME",
        ),
    ] = None,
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
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
    quantization: flags.Quantization = None,
    backend_config: flags.BackendConfig = "{}",
    language_model_only: Annotated[
        bool,
        typer.Option("--language-model-only", help="Load a vision model without its vision tower."),
    ] = False,
    chat_template: Annotated[
        Path | None,
        typer.Option(
            help="A Jinja file, or chatml, in place of the model's template on the OpenAI routes.",
            metavar="FILE",
        ),
    ] = None,
    response_template: Annotated[
        Path | None,
        typer.Option(
            help="A JSON file that describes the markup of reasoning and tool calls in replies, "
            "for a format that is not built in.",
            metavar="FILE",
        ),
    ] = None,
    backend: flags.Backend = "torch",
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
            "-1 offloads no session."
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
    """Serve the Tinker API and the OpenAI API, for base models and for trained ones."""
    from tinsmith.chat.response_template import read_response_template
    from tinsmith.chat.template_file import read_template
    from tinsmith.cli.served_models import choose_models
    from tinsmith.core.limits import Limits
    from tinsmith.core.options import ModelOptions
    from tinsmith.launch import server

    folder = flags.data_folder(data_dir)
    log.hide_path(str(folder), "data-dir")
    if checkpoints_base:
        log.hide_path(checkpoints_base.removeprefix("file://"), "checkpoints-base")

    backend_settings = flags.parse_json_object("--backend-config", backend_config)
    inference_settings = _parse_inference_config(
        inference_config,
        urls=external_inference_url,
        lora_base=external_inference_lora_base,
        max_connections=forwarding_inference_max_connections,
    )
    template = read_template(chat_template, "--chat-template") if chat_template else None
    description = None
    if response_template:
        description = read_response_template(response_template, "--response-template")
    model_options = ModelOptions(
        base_model="",
        device=device,
        dtype=dtype,
        quantization=quantization,
        backend_config=backend_settings,
        language_model_only=language_model_only,
        chat_template=template,
        response_template=description,
        backend=backend,
        inference_config=inference_settings,
        inference_api_key=external_inference_api_key,
        ray_address=ray_address,
    )
    options = server.ServerOptions(
        host=host,
        port=port,
        data_dir=folder,
        checkpoints_base=checkpoints_base,
        database_url=database_url,
        session_timeout=_seconds("--session-timeout-sec", session_timeout_sec),
        cleanup_interval=_seconds("--session-cleanup-interval-sec", session_cleanup_interval_sec),
        session_retention=_seconds("--session-retention-sec", session_retention_sec),
        snapshot_interval=_seconds("--snapshot-interval-sec", snapshot_interval_sec) or math.inf,
        limits=Limits.parse(limit or ()),
        public_url=public_url,
    )
    served = choose_models(models or (), base_model or (), served_model_name or (), model_options)
    server.serve(served, options, functools.partial(_print_ready, folder))


def _print_ready(data_folder: Path, url: str, models: list[str], requires_key: bool) -> None:
    key = "YOUR_KEY" if requires_key else "tml-local"
    print(f"Serving {' and '.join(models)}, with its data in {data_folder}.")
    print(f"The dashboard is at {url}/ in a browser. In the client's shell:\n")
    print(f"  export TINKER_BASE_URL={url}\n  export TINKER_API_KEY={key}\n", flush=True)


def _parse_inference_config(
    text: str, *, urls: list[str] | None, lora_base: str | None, max_connections: int | None
) -> dict[str, Any]:
    """Parses `--inference-config`, and adds to it the keys that SkyRL's three flags stand for."""
    config = flags.parse_json_object("--inference-config", text)

    def add(flag: str, key: str, value: object) -> None:
        if value is None:
            return
        if key in config:
            raise UserError(f"give {flag}, or {key} in --inference-config, but not both")
        config[key] = value

    add("--external-inference-url", "urls", urls or None)
    add("--external-inference-lora-base", "lora_base", lora_base)
    add("--forwarding-inference-max-connections", "max_connections", max_connections)
    return config


def _seconds(flag: str, value: float) -> float | None:
    """Returns a flag's positive duration, or None for -1, which means never."""
    if value == -1:
        return None
    if not 0 < value < math.inf:
        raise UserError(
            f"{flag} must be a positive number of seconds, or -1 for never, not {value:g}"
        )
    return value
