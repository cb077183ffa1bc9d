"""Runs a repository's own tests in a new sandbox: once as it is given, and then with each attempt's changes."""

import asyncio
import collections
import inspect
import json
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from tinsmith.agents.miniswe import pytest_script
from tinsmith.agents.miniswe.repository import Repository
from tinsmith.agents.scratch import scratch_folder, uninterrupted
from tinsmith.core.errors import UserError
from tinsmith.core.rows import Row
from tinsmith.envs.base import row_error
from tinsmith.sandbox.base import Ran, SandboxError
from tinsmith.sandbox.factory import ConfiguredSandbox
from tinsmith.sandbox.supervisor_script import disk_used

# Not -I, which would undo the sandbox's PYTHONHASHSEED.
_COMMAND = ("python", "-P", "-s", "-c", inspect.getsource(pytest_script))
_ALL_RAN = (0, 1)  # pytest's statuses
_NO_MODULE = (
    ". Install it beside Tinsmith. If it is in a folder of the repo, such as src, "
    'set agent.config.environment.env.PYTHONPATH = "src"'
)


class _Report(NamedTuple):
    status: int
    tests: Mapping[str, str]
    errors: Sequence[str]
    canary_failed: bool


_REPORT = TypeAdapter(_Report)


class Grader:
    def __init__(
        self, sandbox: ConfiguredSandbox, timeout: float, disk_mb: int, variables: Mapping[str, str]
    ) -> None:
        self._sandbox, self._timeout, self._disk_mb = sandbox, timeout, disk_mb
        self._variables = variables
        self._required: dict[Repository, frozenset[str]] = {}
        self._finding: dict[Repository, asyncio.Lock] = collections.defaultdict(asyncio.Lock)

    async def required(self, row: Row, repository: Repository) -> frozenset[str]:
        """The tests that an attempt has to pass: all that the original does not skip. Some of them fail."""
        async with self._finding[repository]:
            if repository not in self._required:
                try:
                    self._required[repository] = await self._find_required(repository)
                except (ValueError, OSError) as error:
                    raise row_error(row, f"{repository.folder}: {error}") from None
        return self._required[repository]

    async def share_passed(
        self, repository: Repository, work: Path, required: frozenset[str]
    ) -> float:
        # A command is stopped only after it has passed the limit, and sparse files and hard links are quick to make.
        if await uninterrupted(disk_used, str(work)) > self._disk_mb << 20:
            return 0.0
        async with scratch_folder() as folder:
            added = await uninterrupted(repository.copy_changed, work, folder)
            _, report = await self._run(repository, folder, added)
        if report is None or report.status not in _ALL_RAN or not report.canary_failed:
            return 0.0
        return sum(report.tests.get(test) == "passed" for test in required) / len(required)

    async def _find_required(self, repository: Repository) -> frozenset[str]:
        if await asyncio.to_thread(repository.size) >= self._disk_mb << 20:
            raise ValueError(f"it leaves no room within the {self._disk_mb} MB of agent.disk_mb")
        async with scratch_folder() as folder:
            await uninterrupted(repository.copy, folder)
            ran, report = await self._run(repository, folder, [])
        if report and report.errors:
            raise ValueError(_cannot_run(report.errors[0][:300]))
        if report is None or report.status not in _ALL_RAN:
            remedy = " (agent.test_timeout)" if ran.exceeded == "time" else ""
            cause = ran.complaint().rpartition(pytest_script.STARTED)[2]
            raise ValueError(_cannot_run(cause) + remedy)
        if not report.canary_failed:
            raise ValueError(
                "its pytest settings hide the failure of a test that grading adds, "
                "which always fails"
            )
        if "failed" not in report.tests.values():
            raise ValueError("none of its tests fails, so there is nothing to fix")
        return frozenset(test for test, outcome in report.tests.items() if outcome != "skipped")

    async def _run(
        self, repository: Repository, folder: Path, added: Sequence[str]
    ) -> tuple[Ran, _Report | None]:
        """There is no report if the run was cut short, whatever its exit code."""
        token = secrets.token_hex()
        request = json.dumps(
            {
                "token": token,
                "tests": repository.tests,
                "added": added,
                "variables": self._variables,
            }
        )
        ran = await self._sandbox.run(_COMMAND, folder=folder, stdin=request, timeout=self._timeout)
        if pytest_script.STARTED not in ran.stderr:
            if "No module named 'pytest'" in ran.stderr:
                raise UserError(
                    "the miniswe agent needs pytest in the sandbox's Python: "
                    "pip install 'tinsmith[miniswe]'"
                )
            raise SandboxError(f"Python stopped before it came to the tests: {ran.complaint()}")
        try:
            return ran, _REPORT.validate_json(ran.stdout.partition(token)[2].partition("\n")[0])
        except ValidationError:
            return ran, None


def _cannot_run(cause: str) -> str:
    return (
        f"its tests cannot run: {cause.rstrip()}{_NO_MODULE if 'No module named' in cause else ''}"
    )
