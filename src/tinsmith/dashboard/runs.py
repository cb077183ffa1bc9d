"""Finds run folders, and says how each stands. What is wrong with one becomes a sentence beside what could be read."""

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
from tinsmith.dashboard.metrics_log import FollowedLog, last_row
from tinsmith.store.run_folder.layout import CONFIG, LOGS, is_run_folder, log_file, read_manifest

_DEPTH = 2  # of the folders in which runs are looked for
_FIRST_SHOWN = 3  # as in the page's runs.js
_QUIET_SECONDS, _QUIET_STEPS = 60, 3  # a run is live until it has been quiet for both

_parse_toml = functools.lru_cache(maxsize=1024)(tomllib.loads)  # every poll asks for every run's


class Run:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        self.id = hashlib.sha256(os.fsencode(folder.absolute())).hexdigest()[:8]
        self._reading = threading.RLock()
        self._forget()

    def summary(self) -> dict[str, Any]:
        config, last, age = self._config()[0], last_row(self.folder / log_file("metrics")), None
        with contextlib.suppress(OSError):
            age = time.time() - (self.folder / log_file("metrics")).stat().st_mtime
        step, steps = int(last.get("step", 0)), self._steps(config)
        patience = max(_QUIET_SECONDS, _QUIET_STEPS * last.get("time/step", 0))
        is_live = age is not None and age < patience and step != steps
        about = {"id": self.id, "name": self.name, "model": str(config.get("model", ""))}
        return about | {"step": step, "steps": steps, "age": age, "live": is_live}

    def curves(self, cursor: str, only: Collection[str]) -> dict[str, Any]:
        """The rows that follow the cursor of an earlier reply. They are `whole` if it no longer holds."""
        config, problems = self._config()
        try:
            read_manifest(self.folder)
        except UserError as error:
            problems.append(f"{error}.")
        is_live = self.summary()["live"]
        with self._reading:
            self.catch_up()
            version, *counts = cursor.split("-")
            whole = (
                version != self._version
                or len(counts) != len(LOGS)
                or not all(map(str.isdecimal, counts))
            )
            starts = (
                dict.fromkeys(LOGS, 0) if whole else dict(zip(LOGS, map(int, counts), strict=True))
            )
            return {
                "cursor": "-".join(
                    [self._version, *(str(log.count) for log in self._logs.values())]
                ),
                "whole": whole,
                "tables": {
                    name: log.columns(starts[name], only) for name, log in self._logs.items()
                },
                "names": [name for log in self._logs.values() for name in log.names],
                "settings": config,
                "warnings": [
                    each.as_json()
                    for each in (self._watch.findings.values() if self._watch else ())
                ],
                "problems": problems
                + [each for log in self._logs.values() for each in log.problems(is_live=is_live)],
            }

    def catch_up(self) -> None:
        with self._reading:
            while not self._read(self._config()[0]):
                self._forget()

    def _forget(self) -> None:
        self._version = uuid.uuid4().hex
        self._logs = {log: FollowedLog(self.folder / log_file(log)) for log in LOGS}
        self._watch: DiagnosticsMonitor | None = None

    def _read(self, config: dict[str, Any]) -> bool:
        """False if what was read before no longer holds."""
        rows = self._logs["metrics"].read()
        for row in rows or ():
            self._watch = self._watch or DiagnosticsMonitor(self._steps(config))
            self._watch.observe(int(row["step"]), row)
        return rows is not None and self._logs["eval"].read() is not None

    def _steps(self, config: dict[str, Any]) -> int | None:
        steps = config.get("steps")
        with contextlib.suppress(UserError):  # which `curves` reports
            steps = steps or read_manifest(self.folder).steps
        return steps if type(steps) is int and steps > 0 else None

    def _config(self) -> tuple[dict[str, Any], list[str]]:
        try:
            return _parse_toml((self.folder / CONFIG).read_text(encoding="utf-8-sig")), []
        except FileNotFoundError:
            return {}, []
        except (OSError, ValueError, RecursionError) as error:
            return {}, [f"{CONFIG} cannot be read: {getattr(error, 'strerror', error)}."]


class RunIndex:
    """Each root is a run's folder, or one in which runs are or will be."""

    def __init__(self, roots: Sequence[Path]) -> None:
        for root in roots:
            if not os.path.isdir(root):
                raise UserError(
                    f"{root} is not a folder. Give a run's folder, or one that holds runs"
                )
        self._roots = roots
        self._runs: dict[Path, Run] = {}

    def scan(self) -> list[Run]:
        found: dict[Path, Run] = {}
        for root in self._roots:
            for folder in _find(root, _DEPTH):
                if (place := folder.resolve()) not in found:
                    found[place] = self._runs.get(place) or Run(folder, self._name(folder))
        self._runs = found
        return list(found.values())

    def read_ahead(self) -> None:
        """Reads the runs that the page opens with, so that they are ready by the time that someone opens it."""
        for run in sorted(self.scan(), key=lambda run: run.summary()["age"] or 0)[:_FIRST_SHOWN]:
            run.catch_up()

    def __getitem__(self, run_id: str) -> Run:
        for known in (self._runs.values, self.scan):
            for run in known():
                if run.id == run_id:
                    return run
        raise NotFoundError("this run is no longer in the folders that are being shown")

    def _name(self, folder: Path) -> str:
        """Its path, less what all the roots share."""
        shared = Path(os.path.commonpath([os.path.abspath(root) for root in self._roots]))
        name = os.path.relpath(folder, shared.parent if _is_run(shared) else shared)
        return os.fsencode(shared.name if name == "run" else name.removesuffix("/run")).decode(
            errors="replace"
        )


def _is_run(folder: Path) -> bool:
    return is_run_folder(folder) or os.path.exists(folder / log_file("metrics"))


def _find(folder: Path, depth: int) -> Iterator[Path]:
    if _is_run(folder):
        yield folder
    elif depth:
        with contextlib.suppress(OSError):
            for inner in sorted(
                each.path for each in os.scandir(folder) if each.is_dir() and each.name[0] != "."
            ):
                yield from _find(Path(inner), depth - 1)
