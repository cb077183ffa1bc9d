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
from tinsmith.sandbox.supervisor_script import BLOCK

# A history may hold the fix, and compiled files may stand in for their sources.
_NEVER_COPIED = (".git", "__pycache__", "*.pyc")
# Tests, and whatever pytest or Python would run or obey unasked. Each matches a file or a folder, at any depth.
_PROTECTED = (
    *("test", "tests", "test_*.py", "*_test.py", "conftest.py"),
    *(
        "pytest.ini",
        ".pytest.ini",
        "pytest.toml",
        ".pytest.toml",
        "pyproject.toml",
        "tox.ini",
        "setup.cfg",
    ),
    *("sitecustomize*", "usercustomize*", "*.dist-info", "*.egg-info"),
)
_DEEPEST = 32


@dataclass(frozen=True)
class Repository:
    """The user's `folder` is only ever read. `tests` are arguments for pytest: paths, perhaps with `::name`."""

    folder: Path
    tests: tuple[str, ...]

    @classmethod
    def of(cls, row: Row, root: str | None) -> "Repository":
        name, tests = row.extras.get("repo"), row.extras.get("tests") or "tests"
        if not (isinstance(name, str) and name):
            raise row_error(row, f"its `repo` column should name a folder, and is {name!r:.80}")
        folder = Path(
            root or os.path.abspath(os.path.dirname(row.file or "")), os.path.expanduser(name)
        )
        if not os.path.isdir(folder):
            raise row_error(
                row,
                f"its repo, {folder}, is not a folder. "
                "agent.repos_path says where relative ones are",
            )
        tests = tests.split() if isinstance(tests, str) else tests
        if not (isinstance(tests, list) and tests and all(isinstance(test, str) for test in tests)):
            raise row_error(row, f"its `tests` column should be a list of paths, not {tests!r:.80}")
        repository = cls(folder.resolve(), tuple(tests))
        for path in repository._test_paths():
            inside = not os.path.isabs(path) and ".." not in path.parts
            if not (inside and os.path.exists(folder / path) and repository._holds(path)):
                raise row_error(
                    row,
                    f"{folder} has no {str(path)!r}. "
                    "The `tests` column gives paths within the repo",
                )
            if (folder / path).resolve() == repository.folder:
                raise row_error(
                    row, "its tests cannot be the whole repo, since nothing could then be changed"
                )
        return repository

    def size(self) -> int:
        """Of a copy, as the sandbox counts it."""
        return sum(max(BLOCK, os.lstat(self.folder / path).st_size) for path in _walk(self.folder))

    def copy(self, target: Path) -> None:
        for path in _walk(self.folder):
            _copy(self.folder / path, target / path)

    def copy_changed(self, work: Path, target: Path) -> list[str]:
        """Takes the tests, their settings and all links from the original, and the other files from `work`.

        Nothing may be running in `work`. Gives the new names outside packages, which might hide an installed module.
        """
        protected, original = self._protection(), set(_walk(self.folder))
        for path in sorted(original):
            if protected(path) or (self.folder / path).is_symlink():
                (target / path).parent.mkdir(parents=True, exist_ok=True)
                _copy(self.folder / path, target / path)
        folders, added = (
            {PurePosixPath()},
            [],
        )  # real folders on both sides, so no link is ever followed
        for path in _walk(work, trusted=False):
            source, copy = work / path, target / path
            if (
                path.parent not in folders
                or protected(path)
                or os.path.islink(source)
                or os.path.islink(copy)
            ):
                continue
            if os.path.isdir(source):
                folders.add(path)
            elif not _is_readable_file(source) or copy.exists():
                continue
            _copy(source, copy)
            in_package = path.parent in original and path.parent / "__init__.py" in original
            if (
                path not in original
                and (len(path.parts) == 1 or path.parent in original)
                and not in_package
            ):
                added.append(str(path))
        return added

    def count_reverted(self, work: Path) -> int:
        """The files that were changed or added in `work`, and that `copy_changed` does not take."""
        written = filter(self._protection(), _walk(work, trusted=False))
        pairs = (
            (work / path, self.folder / path) for path in written if _is_readable_file(work / path)
        )
        return sum(
            not (os.path.isfile(old) and filecmp.cmp(new, old, shallow=False)) for new, old in pairs
        )

    def _protection(self) -> Callable[[PurePosixPath], bool]:
        tests = self._test_paths()
        tests += [
            PurePosixPath((self.folder / path).resolve().relative_to(self.folder)) for path in tests
        ]
        return lambda path: (
            any(map(path.is_relative_to, tests)) or any(_matches(p, _PROTECTED) for p in path.parts)
        )

    def _test_paths(self) -> list[PurePosixPath]:
        return [PurePosixPath(test.partition("::")[0]) for test in self.tests]

    def _holds(self, path: PurePosixPath) -> bool:
        return (self.folder / path).resolve().is_relative_to(self.folder)


def _is_readable_file(path: Path) -> bool:
    return not os.path.islink(path) and os.path.isfile(path) and os.access(path, os.R_OK)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name.lower(), pattern) for pattern in patterns)


def _walk(top: Path, *, trusted: bool = True) -> Iterator[PurePosixPath]:
    """A folder comes before what it holds. In a tree that is not `trusted`, what cannot be reached is not there."""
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
            if entry.is_dir(follow_symlinks=False) and (trusted or len(folder.parts) < _DEEPEST):
                pending.append(folder / entry.name)


def _copy(source: Path, target: Path) -> None:
    """The copy can be written to even if the source cannot. Pipes, sockets and devices are left out."""
    if source.is_symlink():
        target.symlink_to(os.readlink(source))
    elif source.is_dir():
        target.mkdir(exist_ok=True)
    elif source.is_file():
        shutil.copyfile(source, target)
        target.chmod(0o755 if source.stat().st_mode & 0o100 else 0o644)
