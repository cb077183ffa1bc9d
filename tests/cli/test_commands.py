"""The command line, and the rest of the public surface.

A line here may be added to, but never changed or removed.
"""

import socket
import subprocess
import sys
from unittest import mock

import pytest
import typer.main

import tinsmith
from tinsmith import cli
from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.cli.app import app
from tinsmith.core.limits import Limits
from tinsmith.dashboard.runs import RunIndex
from tinsmith.server.app import create_app

MODEL_FLAGS = {
    "--base-model",
    "--device",
    "--dtype",
    "--quantization",
    "--backend",
    "--backend-config",
}
SKYRL_FLAGS = {
    "--checkpoints-base",
    "--database-url",
    "--session-timeout-sec",
    "--session-cleanup-interval-sec",
    "--external-inference-url",
    "--external-inference-api-key",
    "--external-inference-lora-base",
    "--forwarding-inference-max-connections",
}


def parameters_by_command(group):
    """Returns the flags and the arguments' names of each command in a group."""
    parameters = {}
    for name, command in group.commands.items():
        parameters[name] = {parameter.opts[0] for parameter in command.params}
    return parameters


def test_public_names():
    names = {name for name in tinsmith.__all__ if getattr(tinsmith, name)}
    assert names == {
        "__version__",
        "train",
        "train_async",
        "evaluate",
        "evaluate_async",
        "Run",
        "UserError",
        "Row",
        "Trajectory",
        "Turn",
        "Sandbox",
        "Ran",
        "ToolContext",
        "GraderError",
        "AdvisorTask",
        "Score",
    }


def test_public_commands_and_flags():
    root = typer.main.get_command(app)
    assert parameters_by_command(root) == {
        "serve": {
            *MODEL_FLAGS,
            *SKYRL_FLAGS,
            "models",
            "--served-model-name",
            "--port",
            "--host",
            "--data-dir",
            "--language-model-only",
            "--chat-template",
            "--response-template",
            "--session-retention-sec",
            "--snapshot-interval-sec",
            "--public-url",
            "--limit",
            "--inference-config",
            "--ray-address",
        },
        "demo": {*MODEL_FLAGS, "--steps", "--seed", "--out"},
        "dashboard": {"folders", "--port", "--host", "--key"},
        "export": {
            *("path", "folder", "--merge", "--dtype", "--base-model", "--chat-template"),
            *("--merge-into", "--gguf", "--llama-cpp", "--push", "--public"),
        },
        "push": {"folder", "repository", "--public"},
        "train": {"config", "overrides"},
        "check": {
            "config",
            "overrides",
            "--reply",
            "--reply-column",
            "--rows",
            "--json",
            "--memory",
        },
        "eval": {"config", "overrides", "--json", "--trajectories"},
        "worker": {"--coordinator-address", "--num-processes", "--process-id"},
        "copy-database": {"target_url", "--from", "--data-dir"},
        "keys": set(),
        "data": set(),
    }
    assert parameters_by_command(root.commands["data"]) == {
        "show": {
            "source",
            "--json",
            "--sft",
            "--limit",
            "--subset",
            "--prompt-column",
            "--answer-column",
            "--choices-column",
            "--ignore-column",
            "--ignore-field",
            "--template-field",
            "--encoding",
            "--max-row-mb",
        },
    }
    assert parameters_by_command(root.commands["keys"]) == {
        "create": {"user", "--data-dir"},
        "list": {"--data-dir"},
        "revoke": {"key_id", "--data-dir"},
    }


def test_public_limits_and_backend_settings():
    assert set(vars(Limits())) == {
        "pass_bytes",
        "prompt_bytes",
        "upload_bytes",
        "request_tokens",
        "samples",
        "rank",
        "image_pixels",
        "queued_requests",
        "queued_samples",
        "queued_bytes",
    }
    assert set(vars(TorchSettings())) == {
        "micro_batch_tokens",
        "gradient_checkpointing",
        "kv_cache_tokens",
        "max_batch_sequences",
        "prefill_tokens",
        "fused_decoding",
        "cuda_graphs",
        "flex_attention",
        "run_ahead",
    }


def test_public_routes():
    served = create_app(mock.MagicMock())
    assert {path.removeprefix("/api/v1/") for path in served.openapi()["paths"]} == {
        "/metrics",
        "healthz",
        "client/config",
        "client/dynamic_config",
        "telemetry",
        "get_server_capabilities",
        "create_session",
        "session_heartbeat",
        "sessions/{session_id}/finish",
        "retrieve_future",
        "cancel_future",
        "create_model",
        "get_info",
        "forward_backward",
        "optim_step",
        "save_weights",
        "save_weights_for_sampler",
        "load_weights",
        "weights_info",
        "checkpoints",
        "training_runs/{run}/checkpoints",
        "training_runs/{run}/checkpoints/{kind}/{name}",
        "training_runs/{run}/checkpoints/{kind}/{name}/ttl",
        "create_sampling_session",
        "samplers/{sampler_id}",
        "asample",
        "auth/token",
        "auth/apikey/me",
        "join_sampling_session",
        "save_weights_external",
        "copy_weights",
        "sessions",
        "sessions/{session_id}",
        "sessions/search",
        "checkpoints/search",
        "training_runs",
        "training_runs/{run}",
        "training_runs/{run}/checkpoints/{kind}/{name}/publish",
        "training_runs/{run}/checkpoints/{kind}/{name}/external_weights_urls",
        "training_runs/{run}/checkpoints/{kind}/{name}/archive",
        "external_weights_upload_start",
        "external_weights_upload_finish",
        "downloads/{token}/{name}",
        "uploads/{upload_id}/{name}",
    }


def test_help_imports_no_model_framework():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tinsmith", "--help"],
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "serve" in done.stdout
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "jax", "flax"}


@pytest.fixture
def run(monkeypatch, model_folder, tmp_path):
    """Runs a command on the tiny model, and returns its exit status or message."""

    def run(command, *flags):
        server_flags = (
            ["--data-dir", str(tmp_path / "data"), "--port", "0"] if command == "serve" else []
        )
        monkeypatch.setattr(
            sys,
            "argv",
            ["tinsmith", command, "--base-model", str(model_folder), *server_flags, *flags],
        )
        monkeypatch.chdir(tmp_path)
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code

    return run


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0"], "not a loopback address"),
        (["--host", "lab.example"], "localhost or an IP address"),
        (["--public-url", "https://lab.example"], "tinsmith keys create"),
        (["--public-url", "lab.example"], "must be like https://HOST"),
        (["--limit", "ranks=8"], "Did you mean 'rank'"),
        (["--limit", "rank=2000"], "at most 1024"),
        (["--limit", "queued_bytes=1GB"], "positive whole number"),
        (["--backend-config", "{"], "not JSON"),
        (["--backend-config", "[]"], "must be a JSON object"),
        (["--backend-config", '{"micro_batch_token": 8}'], "Did you mean 'micro_batch_tokens'"),
        (
            ["--backend-config", '{"kv_cache_tokens": 0}'],
            "kv_cache_tokens: should be greater than 0",
        ),
        (["--backend-config", '{"kv_cache_tokens": 1000000000000}'], "free memory holds only"),
        (["--base-model", "./missing"], "not a folder"),
        (["--data-dir", __file__], "as the data folder"),
        (
            ["--backend-config", '{"trainer.placement.colocate_all": true}'],
            "dotted key of SkyRL's trainer",
        ),
        (["--base-model", "./twice", "--base-model", "./twice"], "more than once"),
        (["--backend", "fdsp"], "Did you mean 'fsdp'"),
        (["--ray-address", "127.0.0.1:1"], "no effect unless the backend is fsdp"),
        (["--checkpoints-base", "ftp://127.0.0.1/runs"], "must be a folder, or s3://"),
        (["--checkpoints-base", __file__], "as a checkpoint folder"),
        (["--database-url", "postgresql://user@127.0.0.1:1/db"], "cannot open the database"),
        (["--database-url", "sqlite:///:memory:"], "must be sqlite:///FILE"),
        (["--session-timeout-sec", "0"], "or -1 for never"),
        (["--session-cleanup-interval-sec", "nan"], "or -1 for never"),
        (["--external-inference-api-key", "secret"], "no effect without --external-inference-url"),
        (
            [
                "--external-inference-url",
                "http://127.0.0.1:1",
                "--inference-config",
                '{"urls": []}',
            ],
            "not both",
        ),
        (
            [
                "--external-inference-url",
                "http://127.0.0.1:1",
                "--base-model",
                "a",
                "--base-model",
                "b",
            ],
            "one base",
        ),
        (
            ["--backend", "jax", "--backend-config", '{"num_processes": 2}', "--base-model", "a"],
            "several hosts hold",
        ),
        (["--response-template", "missing.json"], "missing.json cannot be read"),
        (["--chat-template", "missing.jinja"], "missing.jinja cannot be read"),
    ],
)
def test_serve_says_why_it_cannot_start(run, flags, message):
    assert message in run("serve", *flags)


@pytest.mark.parametrize(("text", "message"), [("a\n{% if %}", "line 2"), (" ", "is empty")])
def test_a_broken_chat_template_is_refused_before_a_model_is_looked_for(
    run, tmp_path, text, message
):
    (tmp_path / "template").write_text(text)
    assert message in run("serve", "--base-model", "./missing", "--chat-template", "template")


def test_skyrls_variable_names_the_database_and_minus_one_means_never(run, monkeypatch):
    captured = []
    monkeypatch.setattr(
        "tinsmith.launch.server.serve", lambda models, options, ready: captured.append(options)
    )
    monkeypatch.setenv("SKYRL_DATABASE_URL", "sqlite:///named.db")
    assert run("serve", "--session-timeout-sec", "-1", "--session-cleanup-interval-sec", "-1") == 0
    assert (
        captured[0].database_url,
        captured[0].session_timeout,
        captured[0].cleanup_interval,
    ) == (
        "sqlite:///named.db",
        None,
        None,
    )


@pytest.mark.parametrize(
    ("address", "index", "message"),
    [("127.0.0.1", "1", "must be host:port"), ("127.0.0.1:1", "2", "from 1 to 1")],
)
def test_a_worker_says_why_it_cannot_start(monkeypatch, address, index, message):
    flags = ["--coordinator-address", address, "--num-processes", "2", "--process-id", index]
    monkeypatch.setattr(sys, "argv", ["tinsmith", "worker", *flags])
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with pytest.raises(SystemExit, match=message):
        cli.main()


@pytest.mark.parametrize(
    "words", [["a.toml", "--steps", "3"], ["a.toml", "--steps=3"], ["--steps", "3", "a.toml"]]
)
def test_a_key_that_is_given_as_a_flag_is_shown_its_form(monkeypatch, words):
    monkeypatch.setattr(sys, "argv", ["tinsmith", "train", *words])
    with pytest.raises(SystemExit, match=r"no flag --steps\. .*steps=10"):
        cli.main()


def test_serve_says_when_its_port_is_taken(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in run("serve", "--port", str(taken.getsockname()[1]))


def test_the_demo_never_writes_over_a_folder(run, tmp_path, capsys):
    assert [run("demo", "--steps", "1") for _ in range(2)] == [0, 0]
    assert sorted(path.parent.name for path in tmp_path.glob("runs/*/adapter_config.json")) == [
        "demo-1",
        "demo-2",
    ]
    assert "tinsmith dashboard runs/demo-2" in capsys.readouterr().out
    assert [
        (each.name, each.summary()["step"]) for each in RunIndex([tmp_path / "runs"]).scan()
    ] == [
        ("demo-1", 1),
        ("demo-2", 1),
    ]
    assert "already exists" in run("demo", "--out", "runs/demo-1")
    assert "Before training" not in capsys.readouterr().out
