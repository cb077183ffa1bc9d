"""The script that runs a repository's tests inside the sandbox, and reports how each one ended.

Python starts it with neither the working folder nor the home folder on its path, so the pytest that
it imports is the installed one.
"""

import importlib.machinery
import importlib.util
import json
import os
import shutil
import sys
from typing import Any

STARTED = "the tests start here\n"
PYTEST_OPTIONS = [
    "-q",
    "--tb=line",
    "--maxfail=0",
    "--rootdir=.",
    "--confcutdir=.",
    "-o",
    "cache_dir=.pytest_cache",
]


class OutcomePlugin:
    """A pytest plugin that records each test's outcome.

    A test has passed only if its set-up, its body, every subtest and its tear-down have.
    """

    def __init__(self) -> None:
        self.tests: dict[str, str] = {}  # outcomes by node id
        self.errors: list[str] = []  # why some tests cannot run at all
        self.canary_id = ""

    def pytest_configure(self, config: Any) -> None:
        config.option.dist = "no"  # The workers of pytest-xdist would not have this plugin.

    def pytest_collection_finish(self, session: Any) -> None:
        """Adds a last test that must fail, to catch code that makes every test pass."""
        import pytest

        if session.items:
            name = f"test_{os.urandom(8).hex()}"
            session.items.append(pytest.Function.from_parent(session, name=name, callobj=fail))
            self.canary_id = session.items[-1].nodeid

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            last_line = report.longreprtext.strip().splitlines()[-1]
            self.errors.append(f"{report.nodeid}: {last_line.removeprefix('E   ')}")

    def pytest_runtest_logreport(self, report: Any) -> None:
        fixture = getattr(report.longrepr, "argname", None)
        if fixture is not None:
            self.errors.append(f"{report.nodeid}: the fixture {fixture!r} cannot be used")
        previous = self.tests.get(report.nodeid)
        # A failure is final, and a pass counts only for the body of a test that was not skipped.
        if previous == "failed":
            return
        if report.passed and (report.when != "call" or previous == "skipped"):
            return
        self.tests[report.nodeid] = report.outcome


def fail() -> None:
    raise AssertionError


def remove_if_it_hides_a_module(path: str) -> None:
    """Removes a new file or folder that has the name of an installed module."""
    name, dot, suffix = os.path.basename(path).partition(".")
    is_folder = os.path.isdir(path)
    is_importable = not dot if is_folder else dot + suffix in importlib.machinery.all_suffixes()
    if is_importable and name and (name in sys.modules or importlib.util.find_spec(name)):
        remove = shutil.rmtree if is_folder else os.remove
        remove(path)


def main() -> None:
    """Runs the request on standard input, and prints its token and the report on one line."""
    import pytest

    request = json.load(sys.stdin)
    for path in request["added"]:
        remove_if_it_hides_a_module(path)
    os.environ.update(request["variables"])
    python_path = request["variables"].get("PYTHONPATH", "").split(os.pathsep)
    # The path is then as `python -m pytest` would have it.
    sys.path[:0] = map(os.path.abspath, [".", *filter(None, python_path)])
    report_file = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.write(2, STARTED.encode())
    plugin = OutcomePlugin()
    status = pytest.main([*PYTEST_OPTIONS, "--", *request["tests"]], plugins=[plugin])
    canary_failed = plugin.tests.pop(plugin.canary_id, None) == "failed"
    report = json.dumps([int(status), plugin.tests, plugin.errors, canary_failed])
    print(f"\n{request['token']}{report}", file=report_file, flush=True)
    sys.stdout.flush()
    os._exit(0)  # A thread that a test left running must not hold up the result.


if __name__ == "__main__":
    main()
