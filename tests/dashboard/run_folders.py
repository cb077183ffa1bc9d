"""Run folders that the trainer's own writer fills, and a real `tinsmith dashboard` process."""

import contextlib
import subprocess
import sys
from pathlib import Path

from tinsmith.store.run_folder.folder import RunFolder

RELEASED = Path(__file__).with_name("released")  # as version 0.1.0 wrote it, less its weights
HEALTHY = {
    "groups/sampled": 4,
    "groups/constant": 1,
    "grad_norm": 0.5,
    "gap/mean": 1e-6,
    "truncated": 0.1,
}


@contextlib.contextmanager
def open_run_folder(path, config="steps = 100"):
    """Begins a run in the folder, and yields it for logging."""
    with contextlib.closing(RunFolder(path)) as folder:
        folder.begin(config, {})
        yield folder


@contextlib.contextmanager
def dashboard(*folders):
    """Runs `tinsmith dashboard` with PyTorch and JAX blocked, and yields its URL."""
    code = (
        "import sys; sys.modules.update(torch=None, jax=None); "
        "from tinsmith.cli import main; main()"
    )
    command = [sys.executable, "-c", code, "dashboard", "--port", "0", *folders]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.kill()
