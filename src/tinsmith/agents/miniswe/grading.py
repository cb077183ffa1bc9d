"""Runs a repository's own tests in a new sandbox: once as it is, and then after each attempt."""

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
from tinsmith.agents.scratch import run_uninterrupted, scratch_folder
from tinsmith.core.errors import UserError
from tinsmith.core.rows import Row
from tinsmith.envs.base import row_error
from tinsmith.sandbox.base import Ran, SandboxError
from tinsmith.sandbox.factory import ConfiguredSandbox
from tinsmith.sandbox.supervisor_script import disk_used

# -P and -s stand in for -I, which would undo the sandbox's PYTHONHASHSEED.
_COMMAND = ("python", "-P", "-s", "-c", inspect.getsource(pytest_script))
_COMPLETED_STATUSES = (0, 1)  # pytest ran every test, and all passed or some failed.
_MISSING_MODULE_REMEDY = (
    ". Install it beside Tinsmith. If it is in a folder of the repo, such as src, "
    'set agent.config.environment.env.PYTHONPATH = "src"'
)


class _PytestReport(NamedTuple):
    """What `pytest_script` prints."""

    status: int  # pytest's exit status
    tests: Mapping[str, str]  # "passed", "failed" or "skipped", by node id
    errors: Sequence[str]  # why some tests cannot run at all
    canary_failed: bool  # whether the added test that always fails was reported as failed


_REPORT_ADAPTER = TypeAdapter(_PytestReport)


class RepositoryGrader:
    """Runs tests for at most `timeout` seconds, with the environment `variables`."""

    def __init__(
        self, sandbox: ConfiguredSandbox, timeout: float, disk_mb: int, variables: Mapping[str, str]
    ) -> None:
        self._sandbox = sandbox
        self._timeout = timeout
        self._disk_mb = disk_mb
        self._variables = variables
        self._required: dict[Repository, frozenset[str]] = {}
        self._locks: dict[Repository, asyncio.Lock] = collections.defaultdict(asyncio.Lock)

    async def required_tests(self, row: Row, repository: Repository) -> frozenset[str]:
        """Returns the tests that an attempt has to pass: all that the original does not skip.

        They run once for each repository. Raises `UserError` if they cannot run, or none fails.
        """
        async with self._locks[repository]:
            if repository not in self._required:
                try:
                    self._required[repository] = await self._find_required_tests(repository)
                except (ValueError, OSError) as error:
                    raise row_error(row, f"{repository.folder}: {error}") from None
        return self._required[repository]

    async def share_passed(
        self, repository: Repository, work_folder: Path, required: frozenset[str]
    ) -> float:
        """Returns the share of the `required` tests that pass with an attempt's changes."""
        # The folder may be far over the limit: a command is stopped only after it has passed it,
        # and sparse files and hard links are quick to make.
        if await run_uninterrupted(disk_used, str(work_folder)) > self._disk_mb << 20:
            return 0.0
        async with scratch_folder() as folder:
            added = await run_uninterrupted(repository.copy_for_grading, work_folder, folder)
            _, report = await self._run_tests(repository, folder, added)
        if report is None or report.status not in _COMPLETED_STATUSES or not report.canary_failed:
            return 0.0
        return sum(report.tests.get(test) == "passed" for test in required) / len(required)

    async def _find_required_tests(self, repository: Repository) -> frozenset[str]:
        if await asyncio.to_thread(repository.size) >= self._disk_mb << 20:
            raise ValueError(f"it leaves no room within the {self._disk_mb} MB of agent.disk_mb")
        async with scratch_folder() as folder:
            await run_uninterrupted(repository.copy, folder)
            result, report = await self._run_tests(repository, folder, added=[])
        if report and report.errors:
            raise ValueError(_cannot_run_message(report.errors[0][:300]))
        if report is None or report.status not in _COMPLETED_STATUSES:
            remedy = " (agent.test_timeout)" if result.exceeded == "time" else ""
            cause = result.complaint().rpartition(pytest_script.STARTED)[2]
            raise ValueError(_cannot_run_message(cause) + remedy)
        if not report.canary_failed:
            raise ValueError(
                "its pytest settings hide the failure of a test that grading adds, "
                "which always fails"
            )
        if "failed" not in report.tests.values():
            raise ValueError("none of its tests fails, so there is nothing to fix")
        return frozenset(test for test, outcome in report.tests.items() if outcome != "skipped")

    async def _run_tests(
        self, repository: Repository, folder: Path, added: Sequence[str]
    ) -> tuple[Ran, _PytestReport | None]:
        """Runs the tests in `folder`. A run cut short has no report, whatever its status."""
        token = secrets.token_hex()  # It marks the report among whatever else is printed.
        request = {
            "token": token,
            "tests": repository.tests,
            "added": added,
            "variables": self._variables,
        }
        result = await self._sandbox.run(
            _COMMAND, folder=folder, stdin=json.dumps(request), timeout=self._timeout
        )
        if pytest_script.STARTED not in result.stderr:
            if "No module named 'pytest'" in result.stderr:
                raise UserError(
                    "the miniswe agent needs pytest in the sandbox's Python: "
                    "pip install 'tinsmith[miniswe]'"
                )
            raise SandboxError(f"Python stopped before it came to the tests: {result.complaint()}")
        report_line = result.stdout.partition(token)[2].partition("\n")[0]
        try:
            return result, _REPORT_ADAPTER.validate_json(report_line)
        except ValidationError:
            return result, None


def _cannot_run_message(cause: str) -> str:
    remedy = _MISSING_MODULE_REMEDY if "No module named" in cause else ""
    return f"its tests cannot run: {cause.rstrip()}{remedy}"
