"""Programming problems: the program in the reply runs in a sandbox, and must pass every test."""

import inspect
import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import PositiveFloat

from tinsmith.core.error_collector import ErrorCollector
from tinsmith.core.rows import Messages, Row
from tinsmith.envs.base import (
    Environment,
    Episode,
    InstructionSettings,
    Step,
    add_instruction,
    message_text,
)
from tinsmith.envs.builtin.code import runner_script
from tinsmith.envs.builtin.code.cases import Printed, Returned
from tinsmith.envs.builtin.code.extraction import Wanted, find_program
from tinsmith.envs.builtin.code.rows import columns_read, stub_of, tests_of, unnamed_call
from tinsmith.envs.parsing.answer_format import format_of
from tinsmith.sandbox.base import SandboxError
from tinsmith.sandbox.factory import ConfiguredSandbox, SandboxSettings
from tinsmith.system import plugins

FORMAT = "Write your solution in Python, in one ```python code block."
_COMMAND = ("python", "-c", inspect.getsource(runner_script))


class CodeSettings(InstructionSettings, SandboxSettings):
    timeout: PositiveFloat = 6
    """Seconds for one test, with Python's start. All of a row's asserts are one test."""


class Code(Environment):
    def __init__(self, config: Mapping[str, Any], table: str) -> None:
        self._settings = CodeSettings.parse(config, table)
        self._sandbox = ConfiguredSandbox(self._settings, table)

    async def check(self, rows: Sequence[Row]) -> None:
        problems = ErrorCollector()
        with problems.collect():
            await self._sandbox.check()
        for row in rows:
            with problems.collect():
                await plugins.call(tests_of, row)  # one row's tests can be many megabytes
        problems.raise_if_any()

    def columns(self, row: Row) -> tuple[str, ...]:
        return columns_read(row)

    async def open(self, row: Row, max_turns: int | None) -> Episode:
        return _Attempt(row, self._settings, self._sandbox)


class _Attempt(Episode):
    def __init__(self, row: Row, settings: CodeSettings, sandbox: ConfiguredSandbox) -> None:
        super().__init__(
            add_instruction(row.prompt, settings.instruction, _default_instruction(row))
        )
        self._row, self._timeout, self._sandbox = row, settings.timeout, sandbox

    async def act(self, action: str) -> Step:
        tests = await plugins.call(tests_of, self._row)
        program = await plugins.call(find_program, action, self._wanted(tests[0]))
        self.metrics.update(has_code=program is not None, crashed=False, over_limit=False)
        if program is None:
            return Step()
        for test in tests:
            if not await self._passes(program, test):
                return Step()
        return Step(reward=1.0)

    def _wanted(self, test: Printed | Returned) -> Wanted:
        asked = format_of(self.prompt)
        names = test.names if isinstance(test, Returned) else ()
        return Wanted(
            names, isinstance(test, Printed), stub_of(self._row), asked.tags, asked.bare_code
        )

    async def _passes(self, program: str, test: Printed | Returned) -> bool:
        request = json.dumps({"program": program, **test.request()})
        ran = await self._sandbox.run(_COMMAND, stdin=request, timeout=self._timeout)
        if runner_script.STARTED not in ran.stderr:
            raise SandboxError(
                f"Python stopped before it came to the model's program: {ran.complaint()}"
            )
        self.metrics.update(crashed=bool(ran.exit_code), over_limit=ran.exit_code is None)
        return ran.exit_code == 0 and await plugins.call(test.passed, ran.stdout)


def last_program(reply: str) -> str | None:
    return find_program(reply, Wanted())


def _default_instruction(row: Row) -> str:
    call = unnamed_call(row)
    sentences = [f"The tests call your function like this: {call}"] if call else []
    if not _states_a_format(row.prompt):
        sentences.append(FORMAT)
    return "\n".join(sentences)


def _states_a_format(prompt: Messages) -> bool:
    text = "\n".join(map(message_text, prompt)).casefold()
    asked = format_of(prompt)
    return (
        "```" in text
        or "code block" in text
        or any(tag.closer for tag in asked.tags)
        or asked.bare_code
    )
