"""Programming problems: the last Python block of the reply runs in a sandbox, and must pass every test."""

import inspect
import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import PositiveFloat

from tinsmith.core import plugins
from tinsmith.core.problems import Problems
from tinsmith.core.rows import Row
from tinsmith.envs import code_harness
from tinsmith.envs.base import (
    Environment,
    Episode,
    Instructions,
    Step,
    fenced,
    ground_truth,
    instructed,
    refusal,
)
from tinsmith.envs.code_tests import Printed, Returned, read_tests
from tinsmith.envs.reasoning import conclusion
from tinsmith.envs.sandbox import SandboxError
from tinsmith.envs.sandbox_choice import ChosenSandbox, SandboxSettings

FORMAT = "Write your solution in Python, in one ```python code block."
_COMMAND = ("python", "-c", inspect.getsource(code_harness))


class CodeSettings(Instructions, SandboxSettings):
    timeout: PositiveFloat = 6
    """Seconds for one test, with Python's start. All of a row's asserts are one test."""


class Code(Environment):
    def __init__(self, config: Mapping[str, Any], table: str) -> None:
        self._settings = CodeSettings.parse(config, table)
        self._sandbox = ChosenSandbox(self._settings, table)

    async def check(self, rows: Sequence[Row]) -> None:
        problems = Problems()
        with problems.caught():
            await self._sandbox.check()
        for row in rows:
            with problems.caught():
                await plugins.call(_tests, row)  # one row's tests can be many megabytes
        problems.raise_any()

    def columns(self, row: Row) -> tuple[str, ...]:
        return ()

    async def open(self, row: Row, max_turns: int | None) -> Episode:
        return _Attempt(row, self._settings, self._sandbox)


class _Attempt(Episode):
    def __init__(self, row: Row, settings: CodeSettings, sandbox: ChosenSandbox) -> None:
        super().__init__(instructed(row.prompt, settings.instruction, FORMAT, "```", "code block"))
        self._row, self._timeout, self._sandbox = row, settings.timeout, sandbox

    async def act(self, action: str) -> Step:
        program = last_program(action)
        self.metrics.update(has_code=program is not None, crashed=False, over_limit=False)
        if program is None:
            return Step()
        for test in await plugins.call(_tests, self._row):
            if not await self._passes(program, test):
                return Step()
        return Step(reward=1.0)

    async def _passes(self, program: str, test: Printed | Returned) -> bool:
        request = json.dumps({"program": program, **test.request()})
        ran = await self._sandbox.run(_COMMAND, stdin=request, timeout=self._timeout)
        if code_harness.STARTED not in ran.stderr:
            raise SandboxError(f"Python stopped before it came to the model's program: {ran.complaint()}")
        self.metrics.update(crashed=bool(ran.exit_code), over_limit=ran.exit_code is None)
        return ran.exit_code == 0 and await plugins.call(test.passed, ran.stdout)


def last_program(reply: str) -> str | None:
    return fenced(conclusion(reply), "python", "python3", "py")


def _tests(row: Row) -> list[Printed] | list[Returned]:
    try:
        return read_tests(ground_truth(row))
    except ValueError as error:
        raise refusal(row, f"its tests cannot be used: {error}") from None
