"""Keeps the one child process in which all of a run's Harbor trials take place, and talks to it in lines of JSON.

Harbor takes seconds to import, may need another Python, and shares image builds only between trials of one process.
"""

import asyncio
import contextlib
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from tinsmith.agents.harbor.settings import KEY_VARIABLE
from tinsmith.core.errors import UserError
from tinsmith.core.grader_errors import GraderError
from tinsmith.system.addresses import no_proxy_for_loopback

_WORKER = Path(__file__).with_name("worker_script.py")
_VARIABLES = {
    "HARBOR_TELEMETRY": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    KEY_VARIABLE: "the-proxy-needs-no-key",
}
_REMEDY = (
    "Harbor needs Python 3.12 or later. There, run pip install 'tinsmith[harbor]'. "
    "Or install harbor in an environment "
    "of its own, and name that one's interpreter in agent.python_path"
)


class HarborError(UserError, GraderError):
    """Harbor refuses the config, or has a fault that no reply can have caused."""


class HarborProcess:
    """`grace` is the seconds in which a cancelled trial must remove its sandbox. A child that dies is replaced."""

    def __init__(self, python: str, grace: float = 120.0) -> None:
        self._python, self._grace = python, grace
        self._children: list[_Child] = []
        self._numbers = itertools.count(1)

    async def start(self) -> "_Child":
        if not self._children or self._children[-1].leaving:
            self._children = [child for child in self._children if not child.life.done()]
            self._children.append(_Child(self._python, self._grace))
        child = self._children[-1]
        await child.started.wait()
        if child.cause:
            raise HarborError(child.cause)
        return child

    async def ask(
        self,
        request: Mapping[str, Any],
        on_stage: Callable[[str, float], Awaitable[None]] | None = None,
    ) -> Any:
        """At each stage, the child waits for `on_stage`, which gets its name and the seconds that Harbor allows."""
        child, number = await self.start(), next(self._numbers)
        replies = child.replies[number] = asyncio.Queue()
        try:
            child.send(number, request)
            while "stage" in (reply := await replies.get()):
                assert on_stage is not None, "only a trial has stages"
                await on_stage(reply["stage"], reply["seconds"])
                child.send(number, {"do": "go"})
        except BaseException:
            child.cancel(number)
            raise
        if "error" in reply:
            raise HarborError(reply["error"])
        return reply["result"]

    async def close(self) -> None:
        """Returns once the trials have removed their sandboxes, or have been killed."""
        for child in self._children:
            child.leave()
        if self._children:
            await asyncio.wait([child.life for child in self._children])


class _Child:
    def __init__(self, python: str, grace: float) -> None:
        self.replies: dict[
            int, asyncio.Queue[dict[str, Any]]
        ] = {}  # of each request that has not ended in the child
        self.started = asyncio.Event()  # also set if it cannot start
        self.leaving = False
        self.cause = ""  # of its end
        self._python, self._grace = python, grace
        self._writer: asyncio.StreamWriter | None = None
        self._deadline: asyncio.Timeout | None = None
        self.life = asyncio.create_task(self._live())

    def send(self, number: int, message: Mapping[str, Any]) -> None:
        if self._writer and not self.leaving:
            self._writer.write(
                json.dumps({"number": number, **message}, default=str).encode() + b"\n"
            )

    def cancel(self, number: int) -> None:
        self.send(number, {"do": "cancel"})
        asyncio.get_running_loop().call_later(self._grace, self._leave_if_stuck, number)

    def _leave_if_stuck(self, number: int) -> None:
        if number in self.replies:
            self.leave()

    def leave(self) -> None:
        """The end of its input tells the child to cancel every trial, which is also what our own death tells it."""
        if not self.leaving:
            self.leaving = True
            if self._writer and self._deadline:
                with contextlib.suppress(OSError):
                    self._writer.write_eof()
                self._deadline.reschedule(asyncio.get_running_loop().time() + self._grace)

    async def _live(self) -> None:
        cause = "Harbor's process was stopped"
        try:
            cause = await self._run()
        except OSError as error:
            cause = f"cannot run {self._python}: {error.strerror}. {_REMEDY}"
        finally:
            self.leaving, self.cause = True, cause
            self.started.set()
            for replies in self.replies.values():
                replies.put_nowait({"error": cause})
            self.replies.clear()

    async def _run(self) -> str:
        """Gives the cause of its end."""
        with contextlib.ExitStack() as stack:
            scratch = tempfile.mkdtemp(prefix="tinsmith-harbor-")
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            output = stack.enter_context(tempfile.TemporaryFile())
            ours, theirs = map(stack.enter_context, socket.socketpair())
            process = subprocess.Popen(
                # Without -P, our own harbor.py would hide the package.
                [self._python, "-P", _WORKER, str(theirs.fileno()), scratch, str(self._grace)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, **_VARIABLES, **no_proxy_for_loopback()},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the run to handle
            )
            try:
                theirs.close()
                with contextlib.suppress(TimeoutError, ConnectionError):
                    await self._listen(ours)
            finally:
                self.leaving = True
                with contextlib.suppress(
                    ProcessLookupError, PermissionError
                ):  # macOS gives the second for a zombie
                    os.killpg(process.pid, signal.SIGKILL)
                status = process.wait()
            output.seek(max(0, output.seek(0, os.SEEK_END) - 300))
            last = output.read().decode(errors="replace").strip().rpartition("\n")[2]
        if self.started.is_set():
            return f"Harbor's process ended with status {status}. Its last output: {last or 'none'}"
        return f"{self._python} cannot load Harbor ({last or f'status {status}'}). {_REMEDY}"

    async def _listen(self, connection: socket.socket) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=connection, limit=1 << 24)
        with contextlib.closing(self._writer):
            async with asyncio.timeout(0 if self.leaving else None) as self._deadline:
                while (line := await reader.readline()).endswith(b"\n"):
                    if not (reply := json.loads(line)):
                        self.started.set()
                    elif "stage" in reply:
                        self.replies[reply["number"]].put_nowait(reply)
                    else:
                        self.replies.pop(reply["number"]).put_nowait(reply)
