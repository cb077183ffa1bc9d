"""One run of `vllm serve` on this node. A Ray actor holds it, and it cannot outlive that actor."""

import collections
import contextlib
import os
import re
import shutil
import socket
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from concurrent import futures
from pathlib import Path

import httpx
import psutil
import ray

from tinsmith.backends.vllm import extensions
from tinsmith.backends.vllm.client import GENERATE
from tinsmith.backends.vllm.managed.launch_config import Launch, Patience
from tinsmith.backends.vllm.managed.port import ReservedPort
from tinsmith.core.errors import UserError
from tinsmith.system.processes import process_group

_LAST_LINES, _CAUSES, _LINE_LENGTH = 12, 4, 600
_CAUSE = re.compile(r"\b\w*(Error|Exception): .*")


class Server:
    """Its methods raise `UserError` with the end of the log, and any thread may call `stop`."""

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._process: subprocess.Popen[bytes] | None = None
        self._lines: collections.deque[str] = collections.deque(maxlen=1000)
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._heard_at = time.monotonic()
        self._url = ""
        self._patience = Patience()
        self._http = httpx.Client(trust_env=False)
        self._askers = futures.ThreadPoolExecutor()

    def start(self, launch: Launch, variables: Mapping[str, str]) -> str:
        """Returns its URL once it has sampled. `variables` are this replica's own."""
        program, self._patience = _find(launch.executable), launch.patience
        if launch.marker and not os.path.isdir(launch.marker):
            raise UserError(
                f"a vLLM replica on {socket.gethostname()} cannot see what is written to "
                f"{Path(launch.marker).parent}. "
                "Set lora_base in the inference config to a folder that every node has at the "
                "same path"
            )
        host = "127.0.0.1" if launch.local else ray.util.get_node_ip_address()
        spare_port = self._stack.enter_context(contextlib.closing(ReservedPort(host))).number
        environment = {**launch.environment(os.environ, program, host, spare_port), **variables}
        environment["PYTHONPATH"] = os.pathsep.join(
            filter(None, [extensions.FOLDER, environment.get("PYTHONPATH")])
        )
        port = self._stack.enter_context(contextlib.closing(ReservedPort(host)))
        self._url = (
            f"http://[{host}]:{port.number}" if ":" in host else f"http://{host}:{port.number}"
        )
        # The last middleware is the outermost, so none of the user's answers a request that lacks the key.
        access = [
            f"--middleware={extensions.MIDDLEWARE}",
            f"--host={host}",
            f"--port={port.number}",
        ]
        command = [program, *launch.arguments, *access]
        pipes = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        try:
            # The umask keeps other accounts from the Unix sockets and files through which its processes talk.
            self._process = self._stack.enter_context(
                process_group(command, env=environment, umask=0o077, **pipes)
            )
        except OSError as error:
            raise UserError(
                f"{program} cannot be run on {socket.gethostname()}: {error.strerror}"
            ) from None
        self._heard_at = time.monotonic()
        _make_log_private()
        self._reader.start()
        self._http.headers["Authorization"] = f"Bearer {launch.api_key}"
        # Until vLLM listens, another account could, and must not be sent the key.
        while not (port.is_served_by(self._process.pid) and self._health()):
            if (
                self._process.poll() is not None
                or time.monotonic() - self._heard_at > self._patience.silence
            ):
                raise self._failure(
                    f"wrote nothing for {self._patience.silence:g} s, and is not ready"
                )
            time.sleep(self._patience.poll / 4)
        port.stop_sharing()
        # Some kernels are first compiled or run for a sample, and only the log can say why one failed.
        self._http.timeout = httpx.Timeout(self._patience.answer)
        self._ask(
            "POST",
            GENERATE,
            {"token_ids": [1], "sampling_params": {"max_tokens": 2, "top_k": 1, "logprobs": 1}},
        )
        return self._url

    def check(self) -> None:
        self._ask(
            "GET", "/is_sleeping"
        )  # unlike /health, it reaches the engine's process, and so shows a hang there

    def sleep(self) -> None:
        # Level 1 keeps the weights, those that we loaded and the adapters too, in the host's memory.
        self._ask("POST", "/sleep?level=1")

    def wake(self) -> None:
        self._ask("POST", "/wake_up")

    def stop(self) -> None:
        """When it returns, the server's memory is free."""
        if self._process is None:
            return
        family = []
        with contextlib.suppress(psutil.Error):
            family = (
                psutil.Process(self._process.pid).children(recursive=True)
                if self._process.poll() is None
                else []
            )
        self._process.terminate()  # lets it delete its shared memory
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(self._patience.exit)
        self._stack.close()
        for process in family:  # one may have taken a group of its own
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._process.wait()
        self._reader.join(self._patience.exit)
        deadline = (
            time.monotonic() + self._patience.exit
        )  # a process closes its log before it has given all back
        while any(map(_is_running, family)) and time.monotonic() < deadline:
            time.sleep(0.01)

    def _health(self) -> bool | None:
        """None if it is slow to say."""
        try:
            return self._http.get(f"{self._url}/health", timeout=self._patience.poll).is_success
        except httpx.HTTPError as error:
            return False if isinstance(error, httpx.ConnectError) else None

    def _ask(self, method: str, path: str, body: object = None) -> None:
        asked = self._askers.submit(self._http.request, method, self._url + path, json=body)
        # vLLM never answers a call that its engine died in, and cannot exit while that call is open.
        while not futures.wait([asked], self._patience.poll).done:
            if self._health() is False:
                raise self._failure("has lost its engine")
        try:
            reply = asked.result()
        except httpx.HTTPError as error:
            raise self._failure(f"did not answer {path} ({type(error).__name__})") from None
        if not reply.is_success:
            raise self._failure(f"answered {path} with status {reply.status_code}")

    def _read_log(self) -> None:
        assert self._process is not None
        assert self._process.stdout is not None
        with self._process.stdout as log:
            for raw in log:
                self._heard_at = time.monotonic()
                self._lines.append(line := raw.decode(errors="replace").rstrip())
                with contextlib.suppress(
                    OSError, ValueError
                ):  # a full disk must not block the server
                    print(line, file=sys.stderr, flush=True)  # into the actor's log

    def _failure(self, symptom: str) -> UserError:
        assert self._process is not None
        self._reader.join(self._patience.poll)
        if (code := self._process.poll()) is not None:
            symptom = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return UserError(
            f"vLLM on {socket.gethostname()} {symptom}. Its log ends:\n{_ending(list(self._lines))}"
        )


def _make_log_private() -> None:
    """The server's output goes to the actor's log, which a cluster that we have joined lets every account read."""
    descriptor = sys.stderr.fileno()
    if stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.fchmod(descriptor, 0o600)


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _find(executable: str) -> str:
    """A bare name is first looked for beside this Python, whose environment need not be active."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    if found := shutil.which(executable, path=path):
        return found
    raise UserError(
        f"there is no program {executable!r} on {socket.gethostname()}. In Tinsmith's folder, run "
        "pip install '.[vllm]', or set `executable` in the inference config to the vllm of "
        "another environment"
    )


def _ending(lines: list[str]) -> str:
    """When the engine fails, its cause lies far above the last lines, which are the API process's own traceback."""
    last = [line for line in lines if line][-_LAST_LINES:]
    errors = dict.fromkeys(
        found.group() for line in lines if "WARNING" not in line and (found := _CAUSE.search(line))
    )
    causes = [error for error in errors if not any(error in line for line in last)][-_CAUSES:]
    return "\n".join(
        f"  {line[:_LINE_LENGTH]}" for line in [*causes, *(["..."] if causes else []), *last]
    )
