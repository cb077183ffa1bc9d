"""Keeps the one child process in which all of a run's Harbor trials take place.

Harbor takes seconds to import, may need another Python, and shares image builds only between the
trials of one process. `worker_script` describes the messages, which are lines of JSON.
"""

import asyncio
import contextlib
import itertools
import json
import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import IO, Any

from tinsmith.agents.harbor.settings import KEY_VARIABLE
from tinsmith.agents.scratch import read_tail
from tinsmith.core.errors import UserError
from tinsmith.core.grader_errors import GraderError
from tinsmith.system.addresses import no_proxy_for_loopback
from tinsmith.system.processes import kill_tree, start_process

_WORKER_SCRIPT = Path(__file__).with_name("worker_script.py")
_WORKER_VARIABLES = {
    "HARBOR_TELEMETRY": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    KEY_VARIABLE: "the-proxy-needs-no-key",
}
_INSTALL_REMEDY = (
    "Harbor needs Python 3.12 or later. There, run pip install 'tinsmith[harbor]'. Or install "
    "harbor in an environment of its own, and name that one's interpreter in agent.python_path"
)


class HarborError(UserError, GraderError):
    """Harbor refuses the config, or has a fault that no reply can have caused."""


class HarborProcess:
    """Sends requests to a worker that runs on `python`, and replaces a worker that dies.

    A cancelled trial has `grace` seconds to remove its sandbox, or its worker is shut down.
    """

    def __init__(self, python: str, grace: float = 120.0) -> None:
        self._python = python
        self._grace = grace
        self._workers: list[_HarborWorker] = []  # All but the last are shutting down.
        self._request_ids = itertools.count(1)

    async def start(self) -> "_HarborWorker":
        """Returns a worker that is ready, and raises `HarborError` if none can start."""
        if not self._workers or self._workers[-1].is_stopping:
            self._workers = [worker for worker in self._workers if not worker.task.done()]
            self._workers.append(_HarborWorker(self._python, self._grace))
        worker = self._workers[-1]
        await worker.started.wait()
        if worker.exit_cause:
            raise HarborError(worker.exit_cause)
        return worker

    async def request(
        self,
        request: Mapping[str, Any],
        on_stage: Callable[[str, float], Awaitable[None]] | None = None,
    ) -> Any:
        """Returns the result of a request, or raises `HarborError`.

        Before each stage of a trial, the worker waits for `on_stage`, which gets the stage's name
        and the seconds that Harbor allows for it.
        """
        worker = await self.start()
        request_id = next(self._request_ids)
        replies = worker.replies[request_id] = asyncio.Queue()
        try:
            worker.send(request_id, request)
            reply = await replies.get()
            while "stage" in reply:
                assert on_stage is not None, "only a trial has stages"
                await on_stage(reply["stage"], reply["seconds"])
                worker.send(request_id, {"action": "continue"})
                reply = await replies.get()
        except BaseException:
            worker.cancel(request_id)
            raise
        if "error" in reply:
            raise HarborError(reply["error"])
        return reply["result"]

    async def close(self) -> None:
        """Returns once the trials have removed their sandboxes, or have been killed."""
        for worker in self._workers:
            worker.stop()
        if self._workers:
            await asyncio.wait([worker.task for worker in self._workers])


class _HarborWorker:
    """One process of `worker_script`. `task` starts it, reads its replies, and ends with it."""

    def __init__(self, python: str, grace: float) -> None:
        # A queue for each request that the process has not finished, by the request's id.
        self.replies: dict[int, asyncio.Queue[dict[str, Any]]] = {}
        self.started = asyncio.Event()  # It is also set if the process cannot start.
        self.is_stopping = False
        self.exit_cause = ""
        self._python = python
        self._grace = grace
        self._writer: asyncio.StreamWriter | None = None
        self._deadline: asyncio.Timeout | None = None
        self.task = asyncio.create_task(self._supervise())

    def send(self, request_id: int, message: Mapping[str, Any]) -> None:
        if self._writer and not self.is_stopping:
            line = json.dumps({"id": request_id, **message}, default=str)
            self._writer.write(line.encode() + b"\n")

    def cancel(self, request_id: int) -> None:
        self.send(request_id, {"action": "cancel"})
        asyncio.get_running_loop().call_later(self._grace, self._stop_if_stuck, request_id)

    def stop(self) -> None:
        """Closes the process's input, and kills the process after the grace period.

        The end of its input has it cancel every trial, just as the trainer's death would.
        """
        if self.is_stopping:
            return
        self.is_stopping = True
        if self._writer and self._deadline:
            with contextlib.suppress(OSError):
                self._writer.write_eof()
            self._deadline.reschedule(asyncio.get_running_loop().time() + self._grace)

    def _stop_if_stuck(self, request_id: int) -> None:
        if request_id in self.replies:
            self.stop()

    async def _supervise(self) -> None:
        """Runs the process to its end, and then fails the requests that are still open."""
        cause = "Harbor's process was stopped"
        try:
            cause = await self._run_process()
        except OSError as error:
            cause = f"cannot run {self._python}: {error.strerror}. {_INSTALL_REMEDY}"
        finally:
            self.is_stopping = True
            self.exit_cause = cause
            self.started.set()
            for replies in self.replies.values():
                replies.put_nowait({"error": cause})
            self.replies.clear()

    async def _run_process(self) -> str:
        """Starts the process, serves it until it ends, and returns the cause of its end."""
        with contextlib.ExitStack() as stack:
            scratch = tempfile.mkdtemp(prefix="tinsmith-harbor-")
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            output = stack.enter_context(tempfile.TemporaryFile())
            connection, child_connection = map(stack.enter_context, socket.socketpair())
            process = self._start_process(child_connection.fileno(), scratch, output)
            try:
                child_connection.close()
                with contextlib.suppress(TimeoutError, ConnectionError):
                    await self._read_replies(connection)
            finally:
                self.is_stopping = True
                kill_tree(process)
                status = process.wait()
            last_line = read_tail(output).rpartition("\n")[2]
        if self.started.is_set():
            last_output = last_line or "none"
            return f"Harbor's process ended with status {status}. Its last output: {last_output}"
        cause = last_line or f"status {status}"
        return f"{self._python} cannot load Harbor ({cause}). {_INSTALL_REMEDY}"

    def _start_process(
        self, socket_fd: int, scratch: str, output: IO[bytes]
    ) -> subprocess.Popen[bytes]:
        # This is no `process_group`, since the worker must outlive a killed trainer for long enough
        # to remove its sandboxes. -P keeps the script's folder, and so our modules, off the path.
        return start_process(
            [self._python, "-P", str(_WORKER_SCRIPT), str(socket_fd), scratch, str(self._grace)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**os.environ, **_WORKER_VARIABLES, **no_proxy_for_loopback()},
            pass_fds=[socket_fd],
        )

    async def _read_replies(self, connection: socket.socket) -> None:
        """Hands each reply to its request's queue, until the connection or the grace ends."""
        reader, self._writer = await asyncio.open_unix_connection(sock=connection, limit=1 << 24)
        with contextlib.closing(self._writer):
            async with asyncio.timeout(0 if self.is_stopping else None) as self._deadline:
                while (line := await reader.readline()).endswith(b"\n"):
                    reply = json.loads(line)
                    if not reply:
                        self.started.set()
                    elif "stage" in reply:
                        self.replies[reply["id"]].put_nowait(reply)
                    else:
                        self.replies.pop(reply["id"]).put_nowait(reply)
