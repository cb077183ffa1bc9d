"""The real vLLM, on loopback. TINSMITH_VLLM names its program, or the environment that has it."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import httpx

from tests import needs, tiny
from tests.ports import free_port
from tinsmith.backends.vllm.managed.launch_config import LaunchConfig, SupervisionTimeouts
from tinsmith.system.processes import process_group

KEY = "a-key-for-vllm"
LORA = ("--enable-lora", "--max-loras=2", "--max-lora-rank=32")

_FLAGS = (
    *("--host=127.0.0.1", "--enforce-eager", "--max-num-seqs=16", "--max-num-batched-tokens=512"),
    *(f"--kv-cache-memory-bytes={2**26}", "--enable-scale-out", "--enable-prompt-tokens-details"),
)
_GPU_FLAGS = ("--dtype=bfloat16", "--gpu-memory-utilization=0.3")
# On a CPU, a seeded prompt in two chunks kills vLLM.
_CPU_FLAGS = ("--dtype=float32", "--no-enable-chunked-prefill")


def program():
    name = os.environ.get("TINSMITH_VLLM", "vllm")
    found = shutil.which(os.path.join(name, "bin", "vllm") if os.path.isdir(name) else name)
    return found or needs.lacking(f"needs vLLM: {name} is not a program. Set TINSMITH_VLLM")


def save_model(folder, family="llama", **overrides):
    """Saves a tiny model with the narrowest attention heads that vLLM takes.

    Its generation_config is extreme, so that a test would notice if vLLM used it.
    """
    model = tiny.model(family, head_dim=32, **overrides)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    extreme = {"temperature": 0.1, "top_k": 2, "min_p": 0.9, "max_new_tokens": 2}
    generation_config = {"eos_token_id": tiny.EOS, **extreme}
    (folder / "generation_config.json").write_text(json.dumps(generation_config))
    return folder.resolve()


class RealVllm:
    def __init__(self, model, *flags, gpu=False):
        port = free_port()
        self.model = model
        self.url = f"http://127.0.0.1:{port}"
        self._gpu = gpu
        for_device = _GPU_FLAGS if gpu else _CPU_FLAGS
        self._command = [
            program(),
            "serve",
            str(model),
            f"--port={port}",
            *_FLAGS,
            *for_device,
            *flags,
        ]
        self._stack = contextlib.ExitStack()

    def start(self):
        config = LaunchConfig(
            executable="",
            arguments=(),
            api_key=KEY,
            marker_folder=None,
            is_local=True,
            use_gpus=self._gpu,
            num_threads=1,
            python_path="",
            timeouts=SupervisionTimeouts(),
        )
        environment = config.environment(os.environ, self._command[0], "127.0.0.1", 0)
        # Without this, the first log-probability waits for a compiler.
        environment["TORCHDYNAMO_DISABLE"] = "1"
        log = self._stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        options = {
            "env": environment,
            "stdout": log,
            "stderr": subprocess.STDOUT,
            "cwd": self.model,
        }
        process = self._stack.enter_context(process_group(self._command, **options))
        while process.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                return self.ask("GET", "/health")
            time.sleep(0.5)
        raise AssertionError(Path(log.name).read_text()[-5000:])

    def kill(self):
        self._stack.close()

    def ask(self, method, path, /, **body):
        headers = {"Authorization": f"Bearer {KEY}"}
        reply = httpx.request(
            method, self.url + path, json=body or None, headers=headers, timeout=60, trust_env=False
        )
        return reply.raise_for_status()

    def adapters(self):
        return [
            card["id"] for card in self.ask("GET", "/v1/models").json()["data"] if card["parent"]
        ]

    def count(self, metric):
        lines = self.ask("GET", "/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{metric}{{"))


@contextlib.contextmanager
def running(model, *flags, gpu=False):
    server = RealVllm(model, *flags, gpu=gpu)
    try:
        server.start()
        yield server
    finally:
        server.kill()
