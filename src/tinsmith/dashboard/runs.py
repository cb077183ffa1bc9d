"""Finds run folders, and reads each one's status and metrics for the page.

A damaged file never raises. It becomes a sentence in `problems`, beside whatever could be read.
"""

import contextlib
import functools
import hashlib
import os
import threading
import time
import tomllib
import uuid
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from tinsmith.core.diagnostics import DiagnosticsMonitor
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.dashboard.metrics_log import MetricsLog, read_last_row
from tinsmith.store.run_folder.layout import CONFIG, LOGS, is_run_folder, log_file, read_manifest

_SEARCH_DEPTH = 2  # how many levels below a root runs are looked for
_NUM_PRELOADED_RUNS = 3  # as many as the page's runs.js selects at first
# A run is live until it has logged nothing for both so many seconds and so many steps' time.
_LIVE_SECONDS = 60
_LIVE_STEPS = 3

# Every poll asks for the config of every run.
_parse_toml = functools.lru_cache(maxsize=1024)(tomllib.loads)


class RunReader:
    """Reads one run folder, and keeps its metrics in memory. It is thread-safe."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        self.name = name
        self.id = hashlib.sha256(os.fsencode(folder.absolute())).hexdigest()[:8]
        self._lock = threading.RLock()
        self._reset()

    def summary(self) -> dict[str, Any]:
        """Returns the run's entry in the list of runs.

        `age` is the seconds since it last logged.
        """
        config, _ = self._read_config()
        metrics_file = self.folder / log_file("metrics")
        last_row = read_last_row(metrics_file)
        age = None
        with contextlib.suppress(OSError):
            age = time.time() - metrics_file.stat().st_mtime
        step = int(last_row.get("step", 0))
        total_steps = self._total_steps(config)
        max_live_age = max(_LIVE_SECONDS, _LIVE_STEPS * last_row.get("time/step", 0))
        return {
            "id": self.id,
            "name": self.name,
            "model": str(config.get("model", "")),
            "step": step,
            "steps": total_steps,
            "age": age,
            "live": age is not None and age < max_live_age and step != total_steps,
        }

    def curves(self, cursor: str, only: Collection[str]) -> dict[str, Any]:
        """Returns the rows that follow the `cursor` of an earlier response, and the run's warnings.

        If the cursor is not valid, or the logs have been rewritten since, all the rows are returned
        and `whole` is true. `only` selects metrics, unless it is empty.
        """
        config, problems = self._read_config()
        try:
            read_manifest(self.folder)
        except UserError as error:
            problems.append(f"{error}.")
        is_live = self.summary()["live"]
        with self._lock:
            self.refresh()
            starts = self._parse_cursor(cursor)
            tables = {}
            names = []
            for log_name, log in self._logs.items():
                tables[log_name] = log.columns(starts[log_name] if starts else 0, only)
                names += log.names
                problems += log.problems(is_live=is_live)
            findings = self._monitor.findings.values() if self._monitor else ()
            return {
                "cursor": self._make_cursor(),
                "whole": starts is None,
                "tables": tables,
                "names": names,
                "settings": config,
                "warnings": [finding.as_json() for finding in findings],
                "problems": problems,
            }

    def refresh(self) -> None:
        """Reads what has been logged since the last call, or everything if a log was rewritten."""
        with self._lock:
            while not self._read_new_rows():
                self._reset()

    def _reset(self) -> None:
        self._version = uuid.uuid4().hex  # This makes all earlier cursors invalid.
        self._logs = {name: MetricsLog(self.folder / log_file(name)) for name in LOGS}
        self._monitor: DiagnosticsMonitor | None = None

    def _make_cursor(self) -> str:
        """Returns the version and the number of rows in each log, joined by hyphens."""
        row_counts = [str(log.num_rows) for log in self._logs.values()]
        return "-".join([self._version, *row_counts])

    def _parse_cursor(self, cursor: str) -> dict[str, int] | None:
        """Returns how many rows of each log the page has, or None if its cursor is not valid."""
        version, *row_counts = cursor.split("-")
        if version != self._version or len(row_counts) != len(LOGS):
            return None
        if not all(map(str.isdecimal, row_counts)):
            return None
        return dict(zip(LOGS, map(int, row_counts), strict=True))

    def _read_new_rows(self) -> bool:
        """Reads both logs, and returns False if either has been rewritten."""
        rows = self._logs["metrics"].read_new_rows()
        if rows is None:
            return False
        for row in rows:
            if self._monitor is None:
                config, _ = self._read_config()
                self._monitor = DiagnosticsMonitor(self._total_steps(config))
            self._monitor.observe(int(row["step"]), row)
        return self._logs["eval"].read_new_rows() is not None

    def _total_steps(self, config: dict[str, Any]) -> int | None:
        steps = config.get("steps")
        with contextlib.suppress(UserError):  # `curves` reports a damaged manifest.
            steps = steps or read_manifest(self.folder).steps
        return steps if type(steps) is int and steps > 0 else None

    def _read_config(self) -> tuple[dict[str, Any], list[str]]:
        """Returns the run's config, or {} if it cannot be read, and a list of any problem."""
        try:
            return _parse_toml((self.folder / CONFIG).read_text(encoding="utf-8-sig")), []
        except FileNotFoundError:
            return {}, []
        except (OSError, ValueError, RecursionError) as error:
            return {}, [f"{CONFIG} cannot be read: {getattr(error, 'strerror', error)}."]


class RunIndex:
    """The runs under some roots. A root is a run's folder, or one in which runs are or will be."""

    def __init__(self, roots: Sequence[Path]) -> None:
        for root in roots:
            if not os.path.isdir(root):
                raise UserError(
                    f"{root} is not a folder. Give a run's folder, or one that holds runs"
                )
        self._roots = roots
        self._runs: dict[Path, RunReader] = {}  # by their resolved folder

    def scan(self) -> list[RunReader]:
        """Searches the roots again, and returns the runs. Known runs keep what they have read."""
        runs: dict[Path, RunReader] = {}
        for root in self._roots:
            for folder in _find_run_folders(root, _SEARCH_DEPTH):
                resolved = folder.resolve()
                if resolved not in runs:
                    known = self._runs.get(resolved)
                    runs[resolved] = known or RunReader(folder, self._display_name(folder))
        self._runs = runs
        return list(runs.values())

    def preload(self) -> None:
        """Reads the runs that the page shows first, so that they are ready when it is opened."""
        newest_first = sorted(self.scan(), key=lambda run: run.summary()["age"] or 0)
        for run in newest_first[:_NUM_PRELOADED_RUNS]:
            run.refresh()

    def __getitem__(self, run_id: str) -> RunReader:
        """Returns a run by its id, and searches the roots again if it is not known."""
        for list_runs in (self._runs.values, self.scan):
            for run in list_runs():
                if run.id == run_id:
                    return run
        raise NotFoundError("this run is no longer in the folders that are being shown")

    def _display_name(self, folder: Path) -> str:
        """Returns a run's path without the start that all roots share, or a final `/run`."""
        common_root = Path(os.path.commonpath([os.path.abspath(root) for root in self._roots]))
        base = common_root.parent if _is_run(common_root) else common_root
        relative = os.path.relpath(folder, base)
        name = common_root.name if relative == "run" else relative.removesuffix("/run")
        return os.fsencode(name).decode(errors="replace")  # A path need not be valid UTF-8.


def _is_run(folder: Path) -> bool:
    return is_run_folder(folder) or os.path.exists(folder / log_file("metrics"))


def _find_run_folders(folder: Path, depth: int) -> Iterator[Path]:
    if _is_run(folder):
        yield folder
    elif depth:
        with contextlib.suppress(OSError):
            entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]
            for subfolder in sorted(entry.path for entry in entries if entry.is_dir()):
                yield from _find_run_folders(Path(subfolder), depth - 1)
