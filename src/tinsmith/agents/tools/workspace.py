"""An episode's working folder and interpreter in the sandbox, and the three tools that use them.

The model sees the tools' names, signatures and docstrings, so a change to any changes its prompt.
"""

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
from tinsmith.sandbox.factory import ConfiguredSandbox, as_sandbox_error, call_run_method
from tinsmith.system import plugins


class Workspace(ToolContext):
    """The context of an episode that has sandboxed tools. `timeout` is seconds for one command.

    The folder and the interpreter are made when a tool first needs them.
    """

    def __init__(self, row: Row, sandbox: ConfiguredSandbox, timeout: float) -> None:
        super().__init__(row)
        self._sandbox = sandbox
        self._timeout = timeout
        self._folder: Path | None = None
        self._interpreter: Interpreter | None = None
        self._stack = contextlib.AsyncExitStack()

    async def run(self, command: Sequence[str], stdin: str = "") -> Ran:
        with as_sandbox_error():
            folder = await self._get_folder()
            return await self._sandbox.run(
                command, folder=folder, stdin=stdin, timeout=self._timeout
            )

    async def interpret(self, code: str) -> Ran:
        with as_sandbox_error():
            if not self._interpreter:
                self._interpreter = await self._sandbox.interpreter(await self._get_folder())
                self._stack.push_async_callback(plugins.call, self._interpreter.close)
            return await call_run_method(self._interpreter.run, code, timeout=self._timeout)

    async def _get_folder(self) -> Path:
        if self._folder is None:
            self._folder = await self._stack.enter_async_context(scratch_folder())
        return self._folder

    async def close(self) -> None:
        await self._stack.aclose()


async def python(code: str, workspace: Workspace) -> str:
    """Runs Python code and shows what it prints. Variables last between calls."""
    result = await workspace.interpret(code)
    if result.exit_code is None and not result.exceeded:
        return _format_output(result)
    return _format_output(
        result, f"{_describe_exit(result)} The interpreter has lost its variables."
    )


async def shell(command: str, workspace: Workspace) -> str:
    """Runs a Bash command in the working folder. Only files last between calls."""
    result = await workspace.run(BASH, command)
    return _format_output(result, "" if result.exit_code == 0 else _describe_exit(result))


async def editor(
    command: Literal["view", "create", "replace"],
    path: str,
    workspace: Workspace,
    # A null counts as a value that was left out. The schema does not offer it, or a call in XML
    # could not pass the text "null".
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
    has_stray_text = command == "view" and text
    has_stray_old_text = command != "replace" and old_text
    has_stray_line = command != "view" and line != 1
    if has_stray_text or has_stray_old_text or has_stray_line:
        raise ToolError("view takes line, create takes text, and replace takes old_text and text")
    if command != "view" and text is None:
        raise ToolError(f"{command} needs text, which may be empty")
    request = json.dumps(
        {"command": command, "path": path, "text": text, "old_text": old_text, "line": line}
    )
    # -I keeps a json.py in the working folder from being imported.
    script_command = ["python", "-I", "-S", "-c", inspect.getsource(editor_script)]
    result = await workspace.run(script_command, request)
    if result.exit_code != 0:
        raise ToolError(result.complaint())
    return _format_output(result)


def _describe_exit(result: Ran) -> str:
    if result.exceeded:
        return f"Stopped at the limit on {result.exceeded}."
    return f"Exit code {result.exit_code}."


def _format_output(result: Ran, note: str = "") -> str:
    texts = [text.rstrip("\n") for text in (result.stdout, result.stderr, note)]
    return "\n".join(filter(None, texts)) or "No output."
