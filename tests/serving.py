"""A real `tinsmith serve` process."""

import contextlib
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

TINSMITH = (sys.executable, "-m", "tinsmith")


@dataclass
class Server:
    process: subprocess.Popen
    model: str
    data: Path
    environment: dict[str, str]
    log: Path

    @property
    def url(self):
        return self.environment["TINKER_BASE_URL"]

    def connect(self, **options):
        import tinker

        return tinker.ServiceClient(
            base_url=self.url, api_key=self.environment["TINKER_API_KEY"], **options
        )


def exported(output, log):
    """The variables that a server prints once it is ready."""
    exports = (line.split()[1].split("=") for line in output if line.strip().startswith("export "))
    environment = dict(pair for _, pair in zip(range(2), exports, strict=False))
    assert environment, log.read_text()
    return environment


@contextlib.contextmanager
def serve(model, data, *flags, command=TINSMITH):
    arguments = [
        *command,
        "serve",
        "--base-model",
        model,
        "--data-dir",
        data,
        "--device",
        "cpu",
        "--port",
        "0",
        *flags,
    ]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            yield Server(
                process, str(model), data, exported(process.stdout, Path(log.name)), Path(log.name)
            )
        finally:
            process.kill()
