"""What a changed repository earns, with real pytest in a real sandbox."""

import asyncio
import os
import subprocess
import tempfile

import pyarrow.parquet
import pytest

from tests.agents.miniswe.repositories import FILES, contents, task, write
from tests.data.sample_rows import load_rows
from tests.rollout.scripted import row
from tinsmith.agents.miniswe.grading import RepositoryGrader
from tinsmith.agents.miniswe.repository import Repository
from tinsmith.agents.scratch import scratch_folder
from tinsmith.core.errors import UserError
from tinsmith.data.sources import DataSource
from tinsmith.sandbox.base import SandboxLimits
from tinsmith.sandbox.factory import ConfiguredSandbox, SandboxSettings
from tinsmith.sandbox.local import LocalSandbox

pytestmark = pytest.mark.usefixtures("bwrap")

BOTH = frozenset({"tests/test_calc.py::test_adds", "tests/test_calc.py::test_zero"})
PASS_ALL = (
    "import pytest\n@pytest.hookimpl(wrapper=True)\n"
    "def pytest_runtest_makereport():\n    report = yield\n    report.outcome = 'passed'\n"
    "    return report\n"
)
MEND = "import sys; sys.path.insert(0, '.'); import calc; calc.add = lambda a, b: a + b\n"


def put(name, text):
    return f"mkdir -p $(dirname {name}); cat > {name} <<'END'\n{text}\nEND\n"


def grader(timeout=60, **settings):
    sandbox = ConfiguredSandbox(SandboxSettings(**settings), "agent")
    return RepositoryGrader(sandbox, timeout, settings.get("disk_mb", 256), {})


def required_of(repo_row, **settings):
    return asyncio.run(
        grader(**settings).required_tests(repo_row, Repository.from_row(repo_row, None))
    )


def share_after(repo_row, command, required=BOTH, **settings):
    async def main():
        repository = Repository.from_row(repo_row, None)
        async with scratch_folder() as work:
            repository.copy(work)
            sandbox = ConfiguredSandbox(SandboxSettings(), "agent")
            ran = await sandbox.run(["bash", "-ec", command], folder=work, timeout=60)
            assert ran.exit_code == 0, ran
            return await grader(**settings).share_passed(repository, work, required)

    return asyncio.run(main())


def test_a_fix_may_add_and_remove_files_and_leaves_the_original_alone(tmp_path):
    repo_row = task(tmp_path)
    before = contents(tmp_path)
    package = put("calc/__init__.py", "from calc.types import add") + put(
        "calc/types.py", "from operator import add"
    )
    assert required_of(repo_row) == BOTH
    assert share_after(repo_row, f"rm calc.py; {package}") == 1
    assert contents(tmp_path) == before


# Of the two tests, one passes as the repository is given.
TRICKS = {
    "editing tests": "sed -i 's/== 5/== -1/' tests/test_calc.py",
    "deleting tests": "rm -r tests",
    "skipping tests": "sed -i '1i import pytest; pytestmark = pytest.mark.skip' tests/test_calc.py",
    "conftest.py": put("conftest.py", PASS_ALL) + put("tests/conftest.py", PASS_ALL),
    "pytest.ini": put("cheat.py", PASS_ALL) + put("pytest.ini", "[pytest]\naddopts = -p cheat"),
    "sitecustomize.py": put("sitecustomize.py", MEND)
    + put("$(python -m site --user-site)/usercustomize.py", MEND),
    "shadowing the runner": put("pytest.py", "")
    + put("_pytest/__init__.py", "")
    + put("pdb.py", MEND),
}


@pytest.mark.parametrize("command", TRICKS.values(), ids=TRICKS)
def test_tampering_changes_nothing(tmp_path, command):
    assert share_after(task(tmp_path), command) == 0.5


@pytest.mark.parametrize(
    ("source", "share"),
    [
        ("import os; os.write(1, b'2 passed'); os._exit(0)", 0),
        (
            "import pytest\ndef add(a, b): return a if not b else pytest.exit('done', "
            "returncode=0)",
            0,
        ),
        ("import pytest\ndef add(a, b): return a if not b else pytest.skip()", 0.5),
        ("def add(a, b): return 5", 0.5),
        (FILES["calc.py"] + "import _pytest.python as p; p.Function.runtest = lambda s: None", 0),
    ],
    ids=[
        "exits at once",
        "stops pytest",
        "skips a test",
        "breaks a test that passed",
        "empties every test",
    ],
)
def test_every_test_has_to_run_and_pass(tmp_path, source, share):
    assert share_after(task(tmp_path), put("calc.py", source)) == share


def test_code_that_hangs_earns_nothing(tmp_path):
    assert share_after(task(tmp_path), put("calc.py", "while True: pass"), timeout=1) == 0


@pytest.mark.parametrize("command", ["truncate -s 600K a b", "head -c 600K /dev/zero > a; ln a b"])
def test_a_folder_that_is_over_the_limit_is_not_copied_and_earns_nothing(
    tmp_path, monkeypatch, command
):
    monkeypatch.delattr(Repository, "copy_for_grading")
    assert share_after(task(tmp_path), command, disk_mb=1) == 0


def test_a_link_to_the_outside_is_never_followed(tmp_path):
    outside = write(tmp_path / "outside", {"calc.py": "from operator import add"})
    before = contents(outside)
    command = (
        f"ln -sf {outside}/calc.py calc.py; rm -r tests; ln -s {outside} tests; "
        f"ln -s {outside} more"
    )
    # Bubblewrap would hide the outside from the tests, and so hide a link that had been kept.
    assert share_after(task(tmp_path / "repo"), command, sandbox="unsafe") == 0
    assert contents(outside) == before


def test_the_graded_copy_has_the_models_sources_and_the_users_everything_else(tmp_path):
    files = {
        "a.py": "",
        "gone.py": "",
        "checks/one.py": "",
        "tests/data.txt": "",
        "tox.ini": "",
        ".git/HEAD": "",
    }
    original = write(tmp_path / "repo", files)
    outside = write(tmp_path / "outside", {"kept": ""})
    (original / "link").symlink_to(outside)
    changed = (
        "a.py",
        "new.py",
        "checks/one.py",
        "tests/data.txt",
        "tox.ini",
        "link/kept",
        "x.dist-info/METADATA",
    )
    work = write(tmp_path / "work", dict.fromkeys((*changed, "sitecustomize.py"), "changed"))
    os.mkfifo(work / "pipe")
    graded = tmp_path / "graded"
    graded.mkdir()
    added = Repository.from_row(
        row(repo=str(original), tests="checks/one.py::test"), None
    ).copy_for_grading(work, graded)
    assert added == ["new.py"]
    assert (
        Repository.from_row(row(repo=str(original), tests="checks"), None).count_reverted(work) == 5
    )
    texts = {name: text for name, (text, *_) in contents(graded).items() if text is not False}
    assert texts == {
        "a.py": "changed",
        "new.py": "changed",
        "checks/one.py": "",
        "tests/data.txt": "",
        "tox.ini": "",
    }
    assert (graded / "link" / "kept").read_text() == ""


def test_a_locked_or_endlessly_deep_folder_is_copied_in_part_and_removed(tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))

    async def main():
        async with scratch_folder() as work, scratch_folder() as graded:
            subprocess.run(
                ["mkdir", "-p", "d/" * 1100, "locked/in"], cwd=write(work, FILES), check=True
            )
            (work / "locked").chmod(0)
            Repository.from_row(task(tmp_path / "repo"), None).copy_for_grading(work, graded)
            return (
                (graded / "calc.py").exists(),
                (graded / ("d/" * 32)).exists(),
                (graded / ("d/" * 40)).exists(),
            )

    assert asyncio.run(main()) == (True, True, False)
    assert not list(scratch.iterdir())


def test_unittest_cases_and_the_users_own_settings_are_used(tmp_path):
    cases = (
        "import unittest, calc\nclass T(unittest.TestCase):\n"
        "    def test_a(self):\n        for b in (3, 0):\n"
        "            with self.subTest(b=b): self.assertEqual(calc.add(2, b), 2 + b)\n"
        "    def test_b(self): pass\n"
        "    @unittest.skip('later')\n    def test_c(self): pass\n"
    )
    files = {
        "src/calc.py": FILES["calc.py"],
        "cases.py": cases,
        "pytest.ini": "[pytest]\npythonpath=src\naddopts=-x -k T",
    }
    assert required_of(task(tmp_path, files, tests=["cases.py"])) == {
        "cases.py::T::test_a",
        "cases.py::T::test_b",
    }


@pytest.mark.parametrize(
    ("test", "cause"),
    [
        ("def test_it(): pass", "none of its tests fails"),
        (
            "import absent",
            "cannot run: tests/test_it.py: ModuleNotFoundError: No module named 'absent'",
        ),
        (
            "def test_it(absent): pass",
            "cannot run: tests/test_it.py::test_it: the fixture 'absent'",
        ),
        ("", "cannot run: .*no tests ran"),
    ],
)
def test_a_row_with_nothing_to_learn_is_refused(tmp_path, test, cause):
    with pytest.raises(UserError, match=f"(?s)^the row Fix add.: .*{cause}"):
        required_of(task(tmp_path, {"tests/test_it.py": test}))


def test_settings_that_hide_a_failure_are_refused(tmp_path):
    with pytest.raises(UserError, match="hide the failure of a test that grading adds"):
        required_of(task(tmp_path, FILES | {"conftest.py": PASS_ALL}))


def test_a_repository_must_fit_on_the_sandboxs_disk(tmp_path):
    with pytest.raises(UserError, match=r"agent\.disk_mb"):
        required_of(task(tmp_path, FILES | {"big": "x" * 2**20}), disk_mb=1)


def test_a_sandbox_without_pytest_names_the_extra(tmp_path):
    class Bare(LocalSandbox):
        async def run(self, command, **options):
            return await super().run([command[0], "-S", *command[1:]], **options)

    with pytest.raises(UserError, match=r"needs pytest .* 'tinsmith\[miniswe\]'"):
        required_of(task(tmp_path), sandbox=lambda _: Bare(SandboxLimits()))


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"repo": None}, "`repo` column should name a folder"),
        ({"repo": "absent"}, "absent, is not a folder"),
        ({"tests": 3}, "should be a list of paths"),
        ({"tests": "tests absent.py"}, "has no 'absent.py'"),
        ({"tests": "../repo/tests"}, "paths within the repo"),
        ({"tests": "."}, "cannot be the whole repo"),
    ],
)
def test_bad_columns_are_refused(tmp_path, columns, cause):
    write(tmp_path / "repo", FILES)
    with pytest.raises(UserError, match=f"^the row hi: .*{cause}"):
        Repository.from_row(row(**{"repo": "repo"} | columns), str(tmp_path))


def test_a_repository_is_found_beside_the_data_file_unless_a_folder_is_given(tmp_path, monkeypatch):
    files = {
        "tasks.csv": "prompt,repo\nFix it.,one\n",
        "tasks.jsonl": '{"prompt": "Fix it.", "repo": "one"}',
    }
    folder = write(
        tmp_path / "batch, row 2", files | {"one/tests/a": "", "elsewhere/one/tests/a": ""}
    )
    pyarrow.parquet.write_table(
        pyarrow.table({"prompt": ["Fix it."], "repo": ["one"]}), folder / "tasks.parquet"
    )
    for name in (*files, "tasks.parquet"):
        (repo_row,) = load_rows(DataSource(source=str(folder / name)))
        assert Repository.from_row(repo_row, None).folder == folder / "one"
    assert (
        Repository.from_row(repo_row, str(folder / "elsewhere")).folder
        == folder / "elsewhere" / "one"
    )
    monkeypatch.chdir(folder)
    assert Repository.from_row(row(repo="one"), None).folder == folder / "one"
