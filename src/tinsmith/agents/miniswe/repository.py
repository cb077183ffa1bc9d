"""A row's repository, and the copies of it that are worked on and graded."""

import errno
import filecmp
import fnmatch
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tinsmith.core.rows import Row
from tinsmith.envs.base import row_error
from tinsmith.sandbox.supervisor_script import MIN_FILE_BYTES

# A history may hold the fix, and compiled files may stand in for their sources.
_NEVER_COPIED = (".git", "__pycache__", "*.pyc")
# Tests, and whatever pytest or Python would run or obey unasked. Grading takes these from the
# original. Each matches a file or a folder, at any depth.
_PROTECTED = (
    "test",
    "tests",
    "test_*.py",
    "*_test.py",
    "conftest.py",
    "pytest.ini",
    ".pytest.ini",
    "pytest.toml",
    ".pytest.toml",
    "pyproject.toml",
    "tox.ini",
    "setup.cfg",
    "sitecustomize*",
    "usercustomize*",
    "*.dist-info",
    "*.egg-info",
)
_MAX_DEPTH = 32  # of the folders that are read in a model's working folder


@dataclass(frozen=True)
class Repository:
    """The user's `folder`, which is only ever read, and the `tests` to run in it.

    The tests are arguments for pytest: paths, perhaps with `::name`.
    """

    folder: Path
    tests: tuple[str, ...]

    @classmethod
    def from_row(cls, row: Row, repos_path: str | None) -> "Repository":
        """Reads the `repo` and `tests` columns, and raises `UserError` if they cannot be used."""
        name = row.extras.get("repo")
        if not (isinstance(name, str) and name):
            raise row_error(row, f"its `repo` column should name a folder, and is {name!r:.80}")
        root = repos_path or os.path.abspath(os.path.dirname(row.file or ""))
        folder = Path(root, os.path.expanduser(name))
        if not os.path.isdir(folder):
            remedy = "agent.repos_path says where relative ones are"
            raise row_error(row, f"its repo, {folder}, is not a folder. {remedy}")
        tests = row.extras.get("tests") or "tests"
        if isinstance(tests, str):
            tests = tests.split()
        if not (isinstance(tests, list) and tests and all(isinstance(test, str) for test in tests)):
            raise row_error(row, f"its `tests` column should be a list of paths, not {tests!r:.80}")
        repository = cls(folder.resolve(), tuple(tests))
        for path in repository._test_paths():
            if not repository._contains(path):
                remedy = "The `tests` column gives paths within the repo"
                raise row_error(row, f"{folder} has no {str(path)!r}. {remedy}")
            if (folder / path).resolve() == repository.folder:
                cause = "its tests cannot be the whole repo, since nothing could then be changed"
                raise row_error(row, cause)
        return repository

    def size(self) -> int:
        """Returns the bytes of a copy, as the sandbox counts them."""
        sizes = (os.lstat(self.folder / path).st_size for path in _walk(self.folder))
        return sum(max(MIN_FILE_BYTES, size) for size in sizes)

    def copy(self, target: Path) -> None:
        for path in _walk(self.folder):
            _copy(self.folder / path, target / path)

    def copy_for_grading(self, work_folder: Path, target: Path) -> list[str]:
        """Copies the protected files and all links from the original, and the rest from the work.

        Nothing may be running in `work_folder`. Returns the new paths outside packages, which might
        hide an installed module.
        """
        is_protected = self._protection_test()
        original = set(_walk(self.folder))
        for path in sorted(original):
            if is_protected(path) or (self.folder / path).is_symlink():
                (target / path).parent.mkdir(parents=True, exist_ok=True)
                _copy(self.folder / path, target / path)
        # These are real folders on both sides, so no link is ever followed.
        real_folders = {PurePosixPath()}
        added = []
        for path in _walk(work_folder, trusted=False):
            source = work_folder / path
            destination = target / path
            if path.parent not in real_folders or is_protected(path):
                continue
            if os.path.islink(source) or os.path.islink(destination):
                continue
            if os.path.isdir(source):
                real_folders.add(path)
            elif not _is_readable_file(source) or destination.exists():
                continue
            _copy(source, destination)
            if _may_hide_module(path, original):
                added.append(str(path))
        return added

    def count_reverted(self, work_folder: Path) -> int:
        """Returns how many protected files an attempt changed or added, which grading ignores."""
        count = 0
        for path in filter(self._protection_test(), _walk(work_folder, trusted=False)):
            new = work_folder / path
            old = self.folder / path
            if not _is_readable_file(new):
                continue
            if not (os.path.isfile(old) and filecmp.cmp(new, old, shallow=False)):
                count += 1
        return count

    def _protection_test(self) -> Callable[[PurePosixPath], bool]:
        """Returns a function that says whether grading takes a path from the original."""
        test_paths = self._test_paths()
        for path in self._test_paths():  # A test's path may lead through a link.
            resolved = (self.folder / path).resolve()
            test_paths.append(PurePosixPath(resolved.relative_to(self.folder)))

        def is_protected(path: PurePosixPath) -> bool:
            if any(map(path.is_relative_to, test_paths)):
                return True
            return any(_matches(part, _PROTECTED) for part in path.parts)

        return is_protected

    def _test_paths(self) -> list[PurePosixPath]:
        return [PurePosixPath(test.partition("::")[0]) for test in self.tests]

    def _contains(self, path: PurePosixPath) -> bool:
        """Returns whether the path exists in the repository, and does not lead out of it."""
        if os.path.isabs(path) or ".." in path.parts or not os.path.exists(self.folder / path):
            return False
        return (self.folder / path).resolve().is_relative_to(self.folder)


def _may_hide_module(path: PurePosixPath, original: set[PurePosixPath]) -> bool:
    """Returns whether the path is new, and at the top or in an old folder that is no package."""
    if path in original:
        return False
    if len(path.parts) == 1:
        return True
    return path.parent in original and path.parent / "__init__.py" not in original


def _is_readable_file(path: Path) -> bool:
    return not os.path.islink(path) and os.path.isfile(path) and os.access(path, os.R_OK)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name.lower(), pattern) for pattern in patterns)


def _walk(top: Path, *, trusted: bool = True) -> Iterator[PurePosixPath]:
    """Yields every path under `top`, relative to it, with a folder before what it holds.

    In a tree that is not `trusted`, whatever cannot be reached is left out.
    """
    pending = [PurePosixPath()]
    while pending:
        folder = pending.pop()
        try:
            with os.scandir(top / folder) as scan:
                entries = [entry for entry in scan if not _matches(entry.name, _NEVER_COPIED)]
        except OSError as error:
            if trusted or error.errno not in (errno.EACCES, errno.ENAMETOOLONG):
                raise
            continue
        for entry in entries:
            yield folder / entry.name
            if entry.is_dir(follow_symlinks=False) and (trusted or len(folder.parts) < _MAX_DEPTH):
                pending.append(folder / entry.name)


def _copy(source: Path, target: Path) -> None:
    """Copies a link, a file or an empty folder, and leaves out pipes, sockets and devices.

    The copy can be written to even if the source cannot.
    """
    if source.is_symlink():
        target.symlink_to(os.readlink(source))
    elif source.is_dir():
        target.mkdir(exist_ok=True)
    elif source.is_file():
        shutil.copyfile(source, target)
        target.chmod(0o755 if source.stat().st_mode & 0o100 else 0o644)
