"""The real llama.cpp and Ollama, on loopback."""

import contextlib
import os
import subprocess

import httpx

from tests.ports import free_port
from tests.store.services import find_program, wait_for
from tinsmith.system.processes import process_group

_LLAMA_CPP = "conda-forge's llama.cpp 8646"


def llama_cpp_folder():
    return find_program("convert_hf_to_gguf.py", _LLAMA_CPP).parent


@contextlib.contextmanager
def _serving(command, port, route, log, **options):
    with (
        log.open("w") as output,
        process_group(command, stdout=output, stderr=subprocess.STDOUT, **options) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):
        wait_for(lambda: client.get(route).raise_for_status(), process, log)
        yield client


def llama_server(words, folder, log):
    """Runs a card's `llama-server` command in its folder, and yields a client."""
    port = free_port()
    flags = ["--host=127.0.0.1", f"--port={port}", "--threads=1", "--ctx-size=512", "--parallel=1"]
    flags = [part for flag in flags for part in flag.split("=")]
    command = [find_program(words[0], _LLAMA_CPP), *words[1:], *flags, "--offline"]
    return _serving(command, port, "/health", log, cwd=folder)


class Ollama:
    def __init__(self, program, environment, client):
        self._program = program
        self._environment = environment
        self._client = client

    def run(self, words, folder):
        command = [self._program, *words[1:]]
        subprocess.run(command, cwd=folder, env=self._environment, check=True, capture_output=True)

    def post(self, route, **body):
        return self._client.post(route, json={"stream": False, **body}).json()

    def chat(self, model, messages, **body):
        options = {"temperature": 0, "num_predict": 40, "num_thread": 1, "num_ctx": 512}
        return self.post("/api/chat", model=model, messages=messages, options=options, **body)

    def prompt(self, model, messages, **body):
        """Returns the prompt that Ollama builds, or None if it refuses the messages."""
        reply = self.chat(model, messages, _debug_render_only=True, truncate=False, **body)
        return None if "error" in reply else reply["_debug_info"]["rendered_template"]


@contextlib.contextmanager
def ollama(home):
    # It needs a conda environment of its own, since it crashes on llama.cpp's build of ggml.
    program = find_program("ollama", "conda-forge's ollama")
    port = free_port()
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
    }
    with _serving([program, "serve"], port, "/", home / "log", env=environment) as client:
        yield Ollama(program, environment, client)
