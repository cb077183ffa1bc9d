"""A real `tinsmith serve` process."""

import contextlib
import functools
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests import forking

TINSMITH = (sys.executable, "-m", "tinsmith")


@dataclass
class Server:
    process: forking.Process | subprocess.Popen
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
def serve(model, data, *flags, command=TINSMITH, forked=True):
    """Yields a running server. Without `forked` it starts as a user's does, which is slower.

    If `model` is None, the flags say what to serve.
    """
    base_model = ["--base-model", model] if model else []
    places = [*base_model, "--data-dir", data, "--port", "0"]
    arguments = [*command, "serve", *places, "--device", "cpu", *flags]
    start = forking.Process if forked else functools.partial(subprocess.Popen, text=True)
    with (
        tempfile.NamedTemporaryFile() as log_file,
        start(arguments, stdout=subprocess.PIPE, stderr=log_file) as process,
    ):
        log = Path(log_file.name)
        try:
            yield Server(process, str(model), data, exported(process.stdout, log), log)
        finally:
            process.kill()
