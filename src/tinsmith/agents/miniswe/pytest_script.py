"""A script that runs a repository's tests inside the sandbox, and reports how each one ended.

Python starts it with neither the working folder nor the home folder on its path, so pytest is the installed one.
"""

import importlib.machinery
import importlib.util
import json
import os
import shutil
import sys
from typing import Any

STARTED = "the tests start here\n"


class Outcomes:
    """A pytest plugin. A test has passed only if its set-up, its body, every subtest and its tear-down have."""

    def __init__(self) -> None:
        self.tests: dict[str, str] = {}
        self.errors: list[str] = []  # of tests that cannot run at all
        self.canary = ""

    def pytest_configure(self, config: Any) -> None:
        config.option.dist = "no"  # the workers of pytest-xdist would not have this plugin

    def pytest_collection_finish(self, session: Any) -> None:
        """Adds a last test that must fail. It does not if the code under test has made every test pass."""
        import pytest

        if session.items:
            name = f"test_{os.urandom(8).hex()}"
            session.items.append(pytest.Function.from_parent(session, name=name, callobj=fail))
            self.canary = session.items[-1].nodeid

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.errors.append(
                f"{report.nodeid}: "
                f"{report.longreprtext.strip().splitlines()[-1].removeprefix('E   ')}"
            )

    def pytest_runtest_logreport(self, report: Any) -> None:
        if (fixture := getattr(report.longrepr, "argname", None)) is not None:
            self.errors.append(f"{report.nodeid}: the fixture {fixture!r} cannot be used")
        if self.tests.get(report.nodeid) != "failed" and (
            report.when == "call" or not report.passed
        ):
            was_skipped = self.tests.get(report.nodeid) == "skipped" and report.passed
            self.tests[report.nodeid] = "skipped" if was_skipped else report.outcome


def fail() -> None:
    raise AssertionError


def remove_if_it_hides_a_module(path: str) -> None:
    name, dot, suffix = os.path.basename(path).partition(".")
    importable = (
        not dot if os.path.isdir(path) else dot + suffix in importlib.machinery.all_suffixes()
    )
    if importable and name and (name in sys.modules or importlib.util.find_spec(name)):
        (shutil.rmtree if os.path.isdir(path) else os.remove)(path)


def main() -> None:
    import pytest

    request, outcomes = json.load(sys.stdin), Outcomes()
    for path in request["added"]:
        remove_if_it_hides_a_module(path)
    os.environ.update(request["variables"])
    more = filter(None, request["variables"].get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:0] = map(os.path.abspath, [".", *more])  # as `python -m pytest` has it
    report = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.write(2, STARTED.encode())
    options = [
        "-q",
        "--tb=line",
        "--maxfail=0",
        "--rootdir=.",
        "--confcutdir=.",
        "-o",
        "cache_dir=.pytest_cache",
    ]
    status = pytest.main([*options, "--", *request["tests"]], plugins=[outcomes])
    canary_failed = outcomes.tests.pop(outcomes.canary, None) == "failed"
    found = json.dumps([int(status), outcomes.tests, outcomes.errors, canary_failed])
    print(f"\n{request['token']}{found}", file=report, flush=True)
    sys.stdout.flush()
    os._exit(0)  # a thread that a test left running does not hold up the result


if __name__ == "__main__":
    main()
