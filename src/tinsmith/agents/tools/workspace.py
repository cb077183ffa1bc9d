"""An episode's working folder and interpreter in the sandbox, and the three tools that use them."""

import contextlib
import inspect
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic.json_schema import SkipJsonSchema

from tinsmith.agents.scratch import scratch_folder
from tinsmith.agents.tools import editor_script
from tinsmith.agents.tools.tool import ToolContext, ToolError
from tinsmith.core.rows import Row
from tinsmith.sandbox.base import BASH, Interpreter, Ran
from tinsmith.sandbox.factory import ConfiguredSandbox, as_sandbox_error, ran_by
from tinsmith.system import plugins


class Workspace(ToolContext):
    """Nothing is made until a tool needs it. `timeout` is for one command."""

    def __init__(self, row: Row, sandbox: ConfiguredSandbox, timeout: float) -> None:
        super().__init__(row)
        self._sandbox = sandbox
        self._timeout = timeout
        self._folder: Path | None = None
        self._interpreter: Interpreter | None = None
        self._made = contextlib.AsyncExitStack()

    async def run(self, command: Sequence[str], stdin: str = "") -> Ran:
        with as_sandbox_error():
            return await self._sandbox.run(
                command, folder=await self._place(), stdin=stdin, timeout=self._timeout
            )

    async def interpret(self, code: str) -> Ran:
        with as_sandbox_error():
            if not self._interpreter:
                self._interpreter = await self._sandbox.interpreter(await self._place())
                self._made.push_async_callback(plugins.call, self._interpreter.close)
            return await ran_by(self._interpreter.run, code, timeout=self._timeout)

    async def _place(self) -> Path:
        self._folder = self._folder or await self._made.enter_async_context(scratch_folder())
        return self._folder

    async def close(self) -> None:
        await self._made.aclose()


async def python(code: str, workspace: Workspace) -> str:
    """Runs Python code and shows what it prints. Variables last between calls."""
    ran = await workspace.interpret(code)
    if ran.exit_code is None and not ran.exceeded:
        return _shown(ran)
    return _shown(ran, f"{_ending(ran)} The interpreter has lost its variables.")


async def shell(command: str, workspace: Workspace) -> str:
    """Runs a Bash command in the working folder. Only files last between calls."""
    ran = await workspace.run(BASH, command)
    return _shown(ran, "" if ran.exit_code == 0 else _ending(ran))


async def editor(
    command: Literal["view", "create", "replace"],
    path: str,
    workspace: Workspace,
    # A null is taken for a value that was left out. The schema offers none, or XML calls could not write "null".
    text: str | SkipJsonSchema[None] = None,
    old_text: str | SkipJsonSchema[None] = None,
    line: int | SkipJsonSchema[None] = 1,
) -> str:
    """Views a file or folder, creates a file, or replaces a part of one.

    Args:
        text: All of a new file, or what replaces old_text.
        old_text: It must occur once in the file.
        line: The first line to view.
    """
    line = line or 1
    if (
        (command == "view" and text)
        or (command != "replace" and old_text)
        or (command != "view" and line != 1)
    ):
        raise ToolError("view takes line, create takes text, and replace takes old_text and text")
    if command != "view" and text is None:
        raise ToolError(f"{command} needs text, which may be empty")
    request = json.dumps(
        {"command": command, "path": path, "text": text, "old_text": old_text, "line": line}
    )
    # Isolated, so that a json.py in the folder is not imported.
    ran = await workspace.run(
        ["python", "-I", "-S", "-c", inspect.getsource(editor_script)], request
    )
    if ran.exit_code != 0:
        raise ToolError(ran.complaint())
    return _shown(ran)


def _ending(ran: Ran) -> str:
    return (
        f"Stopped at the limit on {ran.exceeded}."
        if ran.exceeded
        else f"Exit code {ran.exit_code}."
    )


def _shown(ran: Ran, note: str = "") -> str:
    return (
        "\n".join(text for each in (ran.stdout, ran.stderr, note) if (text := each.rstrip("\n")))
        or "No output."
    )
