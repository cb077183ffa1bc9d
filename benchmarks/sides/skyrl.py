"""A peer: SkyRL's JAX server, from an environment of its own. It needs Linux."""

import contextlib
import dataclasses
import json
import os
import select
import socket
import sqlite3
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from transformers import AutoTokenizer

from benchmarks.measure.memory import peak_of
from benchmarks.models import Setup
from benchmarks.sides.served import COMPILED
from benchmarks.workloads import RANK, Example, Rollout
from tinsmith.system.addresses import no_proxy_for_loopback
from tinsmith.system.processes import process_group

_SETTINGS = {
    "max_lora_adapters": 2,  # one is the base model
    "max_lora_rank": RANK,
    "train_micro_batch_size": 8,
    "loss_chunk_size": 0,  # its default pads the output head's rows to a multiple of 1,024
}
_QUIET = {"HF_HUB_OFFLINE": "1", "UV_OFFLINE": "1", "TINKER_TELEMETRY": "0", "DO_NOT_TRACK": "1"}


class SkyRL:
    def __init__(self, setup: Setup) -> None:
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._log = folder / "log"
            self._database = folder / "tinker.db"
            model = str(folder / "model")
            venv = Path(setup.skyrl).resolve()
            _save_copy(setup, model)
            settings = _SETTINGS | (
                {"train_micro_batch_size": setup.micro_batch} if setup.micro_batch else {}
            )
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            environment = _environment(venv, port, setup.device)
            shared = {"env": environment, "stderr": stack.enter_context(self._log.open("ab"))}
            command = [
                *(str(venv / "bin/uv"), "run", "--no-project", "-m", "skyrl.tinker.api"),
                *(
                    "--host",
                    "127.0.0.1",
                    "--port",
                    str(port),
                    "--base-model",
                    model,
                    "--backend",
                    "jax",
                ),
                *("--backend-config", json.dumps(settings), "--session-cleanup-interval-sec", "-1"),
                *(
                    "--database-url",
                    f"sqlite:///{self._database}",
                    "--checkpoints-base",
                    str(folder / "checkpoints"),
                ),
            ]
            self._server = stack.enter_context(
                process_group(command, cwd=folder, stdout=shared["stderr"], **shared)
            )
            self._wait(lambda: _listens(port))
            command = [str(venv / "bin/python"), "-m", "benchmarks.sides.skyrl_client", model]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._client = stack.enter_context(
                process_group(command, cwd=Path(__file__).parents[2], **pipes, **shared)
            )
            self._answer()
            family = psutil.Process(self._server.pid).children(recursive=True)
            (self._engine,) = (
                each for each in family if each.cmdline()[1:3] == ["-m", "skyrl.tinker.engine"]
            )
            self._stack = stack.pop_all()

    async def train(self, tenant: int, examples: list[Example]) -> float:
        self._ask("train", list(map(dataclasses.asdict, examples)))
        return self._answer()

    async def sample(self, tenant: int, work: Rollout) -> list[list[int]]:
        self._ask("publish")
        self._answer()
        # Its engine batches what it finds when it polls. Half of the requests would be slower, and
        # a new shape.
        self._engine.suspend()
        self._ask("sample", work.prompts, work.samples, work.max_tokens)
        with contextlib.closing(sqlite3.connect(self._database)) as database:
            pending = "SELECT count(*) FROM futures WHERE status = 'PENDING'"
            self._wait(
                lambda: database.execute(pending).fetchall() == [(len(work.prompts),)], seconds=60
            )
        self._engine.resume()
        return self._answer()

    def compilations(self) -> int:
        return self._log.read_bytes().count(COMPILED)

    def close(self) -> int:
        """The peak resident memory of its engine, without that of its API's process."""
        with self._stack, contextlib.suppress(OSError, IndexError):
            return peak_of(self._engine.pid)
        return 0

    def _ask(self, *call: object) -> None:
        self._client.stdin.write(json.dumps(call).encode() + b"\n")
        self._client.stdin.flush()

    def _answer(self) -> Any:
        self._wait(lambda: select.select([self._client.stdout], [], [], 1)[0])
        line = self._client.stdout.readline()
        if not line:
            raise self._failure("client ended")
        return json.loads(line)

    def _wait(self, is_done: Callable[[], object], seconds: float = 3600) -> None:
        deadline = time.monotonic() + seconds
        while not is_done():
            if self._server.poll() is not None or time.monotonic() > deadline:
                raise self._failure("server ended, or does not answer")
            time.sleep(0.01)

    def _failure(self, what: str) -> RuntimeError:
        return RuntimeError(f"SkyRL's {what}:\n{self._log.read_text(errors='replace')[-4000:]}")


def _save_copy(setup: Setup, folder: str) -> None:
    """SkyRL computes in the dtype of the files, so they are given ours."""
    setup.load(on_host=True).save_pretrained(folder)
    AutoTokenizer.from_pretrained(setup.model).save_pretrained(folder)


def _environment(venv: Path, port: int, device: str) -> dict[str, str]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PYTHONPATH", "TINKER_"))
    }
    own = {"VIRTUAL_ENV": str(venv), "PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    server = {"JAX_LOG_COMPILES": "1", "COLUMNS": "500"} | (
        {"JAX_PLATFORMS": "cpu"} if device == "cpu" else {}
    )
    client = {"TINKER_BASE_URL": f"http://127.0.0.1:{port}", "TINKER_API_KEY": "tml-benchmark"}
    return inherited | own | server | client | _QUIET | no_proxy_for_loopback()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
