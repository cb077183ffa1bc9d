"""A `tinsmith serve` process, on loopback and a data folder of its own."""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

from benchmarks.models import RANDOM_SHAPES, Setup
from tinsmith.store.keys import KeyStore


@dataclass(frozen=True)
class Server:
    url: str
    model: str
    keys: list[str]  # one for each user
    data: Path
    process: psutil.Process


@contextlib.contextmanager
def running(setup: Setup, users: int, log: IO[bytes] | None = None) -> Iterator[Server]:
    """With no users it has no keys, and takes any."""
    with tempfile.TemporaryDirectory() as folder:
        model = setup.model
        data = Path(folder, "data")
        if model in RANDOM_SHAPES:
            setup.load(on_host=True).save_pretrained(model := str(Path(folder, "model").resolve()))
        keys = [KeyStore(data).create(f"team-{number}")[1] for number in range(users)]
        flags = [
            "--base-model",
            model,
            "--device",
            setup.device,
            "--port",
            "0",
            "--data-dir",
            str(data),
        ]
        flags += [
            "--dtype",
            setup.dtype,
            "--backend",
            setup.backend,
            "--backend-config",
            setup.backend_config,
        ]
        if setup.quantization:
            flags += ["--quantization", setup.quantization]
        command = [sys.executable, "-m", "tinsmith", "serve", *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process:
            try:
                url = next(
                    (
                        line.split("=")[1].strip()
                        for line in process.stdout
                        if "TINKER_BASE_URL=" in line
                    ),
                    None,
                )
                if url is None:
                    raise RuntimeError("the server did not start")
                yield Server(url, model, keys, data, psutil.Process(process.pid))
            finally:
                process.terminate()
