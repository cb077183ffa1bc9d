"""The `code` environment: the program in a reply runs in a sandbox, and must pass every test."""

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
    StepResult,
    add_instruction,
    prompt_text,
)
from tinsmith.envs.builtin.code import runner_script
from tinsmith.envs.builtin.code.cases import FunctionCase, StdioCase
from tinsmith.envs.builtin.code.extraction import ProgramSpec, extract_program
from tinsmith.envs.builtin.code.rows import columns_read, example_call, function_stub, read_cases
from tinsmith.envs.parsing.answer_format import requested_format
from tinsmith.sandbox.base import SandboxError
from tinsmith.sandbox.factory import ConfiguredSandbox, SandboxSettings
from tinsmith.system import plugins

FORMAT = "Write your solution in Python, in one ```python code block."
_RUNNER_COMMAND = ("python", "-c", inspect.getsource(runner_script))


class CodeSettings(InstructionSettings, SandboxSettings):
    """The config table of `code` or `lcb`."""

    timeout: PositiveFloat = 6
    """Seconds for one test, with Python's start. All of a row's asserts are one test."""


class CodeEnvironment(Environment):
    """Gives 1 if the reply's program passes every test of the row, else 0."""

    def __init__(self, config: Mapping[str, Any], table: str) -> None:
        self._settings = CodeSettings.parse(config, table)
        self._sandbox = ConfiguredSandbox(self._settings, table)

    async def check(self, rows: Sequence[Row]) -> None:
        errors = ErrorCollector()
        with errors.collect():
            await self._sandbox.check()
        for row in rows:
            with errors.collect():
                # One row's tests can be many megabytes, so a thread reads them.
                await plugins.call(read_cases, row)
        errors.raise_if_any()

    def columns(self, row: Row) -> tuple[str, ...]:
        return columns_read(row)

    async def open(self, row: Row, max_turns: int | None) -> Episode:
        return _CodeEpisode(row, self._settings, self._sandbox)


class _CodeEpisode(Episode):
    def __init__(self, row: Row, settings: CodeSettings, sandbox: ConfiguredSandbox) -> None:
        prompt = add_instruction(row.prompt, settings.instruction, _default_instruction(row))
        super().__init__(prompt)
        self._row = row
        self._timeout = settings.timeout
        self._sandbox = sandbox

    async def act(self, action: str) -> StepResult:
        cases = await plugins.call(read_cases, self._row)
        program = await plugins.call(extract_program, action, self._program_spec(cases[0]))
        self.metrics.update(has_code=program is not None, crashed=False, over_limit=False)
        if program is None:
            return StepResult()
        for case in cases:
            if not await self._passes(program, case):
                return StepResult()
        return StepResult(reward=1.0)

    def _program_spec(self, case: StdioCase | FunctionCase) -> ProgramSpec:
        requested = requested_format(self.prompt)
        return ProgramSpec(
            names=case.names if isinstance(case, FunctionCase) else (),
            is_script=isinstance(case, StdioCase),
            stub=function_stub(self._row),
            tags=requested.tags,
            is_bare=requested.bare_code,
        )

    async def _passes(self, program: str, case: StdioCase | FunctionCase) -> bool:
        request = json.dumps({"program": program, **case.request()})
        result = await self._sandbox.run(_RUNNER_COMMAND, stdin=request, timeout=self._timeout)
        if runner_script.STARTED not in result.stderr:
            raise SandboxError(
                f"Python stopped before it came to the model's program: {result.complaint()}"
            )
        self.metrics.update(crashed=bool(result.exit_code), over_limit=result.exit_code is None)
        return result.exit_code == 0 and await plugins.call(case.passed, result.stdout)


def _default_instruction(row: Row) -> str:
    sentences = []
    call = example_call(row)
    if call:
        sentences.append(f"The tests call your function like this: {call}")
    if not _states_code_format(row.prompt):
        sentences.append(FORMAT)
    return "\n".join(sentences)


def _states_code_format(prompt: Messages) -> bool:
    text = prompt_text(prompt).casefold()
    if "```" in text or "code block" in text:
        return True
    requested = requested_format(prompt)
    return requested.bare_code or any(tag.closer for tag in requested.tags)
