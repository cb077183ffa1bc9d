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
from collections.abc import Mapping, Sequence
from concurrent import futures
from pathlib import Path

import httpx
import ray

from tinsmith.backends.vllm import extensions
from tinsmith.backends.vllm.client import GENERATE_PATH
from tinsmith.backends.vllm.managed.launch_config import LaunchConfig, SupervisionTimeouts
from tinsmith.backends.vllm.managed.port import ReservedPort
from tinsmith.core.errors import UserError, translate_os_errors
from tinsmith.system.processes import process_group, stop_tree

# How much of the log an error message quotes.
_TAIL_LINES = 12
_MAX_EARLIER_ERRORS = 4
_MAX_LINE_LENGTH = 600
_EXCEPTION_LINE = re.compile(r"\b\w*(Error|Exception): .*")


class VllmProcess:
    """The Ray actor of one server, whose methods `ServerSupervisor` calls.

    They raise `UserError` with the end of the server's log. Any thread may call `stop`.
    """

    def __init__(self) -> None:
        self._cleanup = contextlib.ExitStack()
        self._process: subprocess.Popen[bytes] | None = None
        self._log_lines: collections.deque[str] = collections.deque(maxlen=1000)
        self._log_reader = threading.Thread(target=self._read_log, daemon=True)
        self._last_output_at = time.monotonic()
        self._url = ""
        self._timeouts = SupervisionTimeouts()
        self._http = httpx.Client(trust_env=False)
        self._request_threads = futures.ThreadPoolExecutor()

    def start(self, config: LaunchConfig, extra_environment: Mapping[str, str]) -> str:
        """Starts the server, and returns its URL once it has sampled."""
        program = _find_program(config.executable)
        self._timeouts = config.timeouts
        _check_sees_lora_base(config.marker_folder)
        host = "127.0.0.1" if config.is_local else ray.util.get_node_ip_address()
        side_channel_port = self._reserve_port(host)
        environment = config.environment(os.environ, program, host, side_channel_port.number)
        environment.update(extra_environment)
        python_path = [extensions.FOLDER, environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, python_path))

        port = self._reserve_port(host)
        url_host = f"[{host}]" if ":" in host else host
        self._url = f"http://{url_host}:{port.number}"
        command = [
            program,
            *config.arguments,
            # The last middleware is the outermost, so none of the user's sees a request that lacks
            # the key.
            f"--middleware={extensions.MIDDLEWARE}",
            f"--host={host}",
            f"--port={port.number}",
        ]
        self._spawn(command, environment)
        self._http.headers["Authorization"] = f"Bearer {config.api_key}"
        self._wait_until_healthy(port)
        port.stop_sharing()

        # Some kernels are first compiled or run for a sample, and only the log can say why one
        # failed.
        self._http.timeout = httpx.Timeout(self._timeouts.response)
        params = {"max_tokens": 2, "top_k": 1, "logprobs": 1}
        self._request("POST", GENERATE_PATH, {"token_ids": [1], "sampling_params": params})
        return self._url

    def check(self) -> None:
        # Unlike /health, this route reaches the engine's process, and so shows a hang there.
        self._request("GET", "/is_sleeping")

    def sleep(self) -> None:
        # Level 1 keeps the weights in the host's memory, reloaded ones and adapters included.
        self._request("POST", "/sleep?level=1")

    def wake(self) -> None:
        self._request("POST", "/wake_up")

    def stop(self) -> None:
        """Stops the server, and returns once its memory is free."""
        if self._process is None:
            return
        # The grace period lets vLLM delete its shared memory.
        stop_tree(self._process, self._timeouts.exit)
        self._cleanup.close()
        self._log_reader.join(self._timeouts.exit)

    def _reserve_port(self, host: str) -> ReservedPort:
        return self._cleanup.enter_context(contextlib.closing(ReservedPort(host)))

    def _spawn(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        group = process_group(
            command,
            env=environment,
            # This keeps other accounts from the Unix sockets and files that vLLM's processes share.
            umask=0o077,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        with translate_os_errors(f"{command[0]} cannot be run on {socket.gethostname()}"):
            self._process = self._cleanup.enter_context(group)
        self._last_output_at = time.monotonic()
        _make_actor_log_private()
        self._log_reader.start()

    def _wait_until_healthy(self, port: ReservedPort) -> None:
        assert self._process is not None
        # Until vLLM listens, another account could, and that must not be sent the key.
        while not (port.is_served_by(self._process.pid) and self._is_healthy()):
            has_exited = self._process.poll() is not None
            silent_seconds = time.monotonic() - self._last_output_at
            if has_exited or silent_seconds > self._timeouts.silence:
                raise self._error(
                    f"wrote nothing for {self._timeouts.silence:g} s, and is not ready"
                )
            time.sleep(self._timeouts.poll / 4)

    def _is_healthy(self) -> bool | None:
        """Returns the answer of /health, or None if the server is slow to give one."""
        try:
            return self._http.get(f"{self._url}/health", timeout=self._timeouts.poll).is_success
        except httpx.ConnectError:
            return False
        except httpx.HTTPError:
            return None

    def _request(self, method: str, path: str, body: object = None) -> None:
        call = self._request_threads.submit(self._http.request, method, self._url + path, json=body)
        # vLLM never answers a call that its engine died in, and cannot exit while that is open.
        while not futures.wait([call], self._timeouts.poll).done:
            if self._is_healthy() is False:
                raise self._error("has lost its engine")
        try:
            response = call.result()
        except httpx.HTTPError as error:
            raise self._error(f"did not answer {path} ({type(error).__name__})") from None
        if not response.is_success:
            raise self._error(f"answered {path} with status {response.status_code}")

    def _read_log(self) -> None:
        """Keeps the server's latest output, and copies all of it to the actor's log."""
        assert self._process is not None
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for raw_line in output:
                self._last_output_at = time.monotonic()
                line = raw_line.decode(errors="replace").rstrip()
                self._log_lines.append(line)
                # A full disk must not block the server.
                with contextlib.suppress(OSError, ValueError):
                    print(line, file=sys.stderr, flush=True)

    def _error(self, problem: str) -> UserError:
        """Returns an error that quotes the log. An exit status takes the place of `problem`."""
        assert self._process is not None
        self._log_reader.join(self._timeouts.poll)
        status = self._process.poll()
        if status is not None and status < 0:
            problem = f"was killed by signal {-status}"
        elif status is not None:
            problem = f"exited with status {status}"
        excerpt = _log_excerpt(list(self._log_lines))
        return UserError(f"vLLM on {socket.gethostname()} {problem}. Its log ends:\n{excerpt}")


def _check_sees_lora_base(marker_folder: str | None) -> None:
    if marker_folder and not os.path.isdir(marker_folder):
        raise UserError(
            f"a vLLM replica on {socket.gethostname()} cannot see what is written to "
            f"{Path(marker_folder).parent}. Set lora_base in the inference config to a folder "
            "that every node has at the same path"
        )


def _make_actor_log_private() -> None:
    """Hides the server's output. On the user's own cluster, every account can read Ray's logs."""
    descriptor = sys.stderr.fileno()
    if stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.fchmod(descriptor, 0o600)


def _find_program(executable: str) -> str:
    """Looks for a bare name first beside this Python, whose environment need not be active."""
    python_folder = str(Path(sys.executable).parent)
    search_path = os.pathsep.join([python_folder, os.environ.get("PATH", os.defpath)])
    program = shutil.which(executable, path=search_path)
    if not program:
        raise UserError(
            f"there is no program {executable!r} on {socket.gethostname()}. In Tinsmith's folder, "
            "run pip install '.[vllm]', or set `executable` in the inference config to the vllm of "
            "another environment"
        )
    return program


def _log_excerpt(lines: list[str]) -> str:
    """Returns the log's last lines, after any exceptions that came earlier.

    When the engine fails, the cause lies far above the last lines, which are the API process's own
    traceback.
    """
    tail = [line for line in lines if line][-_TAIL_LINES:]
    earlier_errors: list[str] = []
    for line in lines:
        match = _EXCEPTION_LINE.search(line)
        if match is None or "WARNING" in line:
            continue
        error = match.group()
        is_in_tail = any(error in tail_line for tail_line in tail)
        if not is_in_tail and error not in earlier_errors:
            earlier_errors.append(error)
    excerpt = tail
    if earlier_errors:
        excerpt = [*earlier_errors[-_MAX_EARLIER_ERRORS:], "...", *tail]
    return "\n".join(f"  {line[:_MAX_LINE_LENGTH]}" for line in excerpt)
