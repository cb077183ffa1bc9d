"""Writes a training run's folder, and finds the point from which the run resumes.

A step is logged before it is saved. A crash therefore always leaves a complete checkpoint, and
logs that reach at least as far as it does.
"""

import contextlib
import itertools
import json
import logging
import math
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tinsmith.core.errors import UserError, error_prefix, translate_os_errors
from tinsmith.formats.checksums import DamagedError
from tinsmith.formats.json_files import json_bytes, json_lines
from tinsmith.store.checkpoints.copying import checkpoint_files
from tinsmith.store.checkpoints.user_folder import verify_saved
from tinsmith.store.run_folder import python_rows
from tinsmith.store.run_folder.layout import (
    CHECKPOINTS,
    CONFIG,
    FORMAT_VERSION,
    FROZEN,
    LOGS,
    MANIFEST,
    TRAJECTORIES,
    LogName,
    RunManifest,
    entries_by_step,
    find_policy,
    is_run_folder,
    list_checkpoints,
    log_file,
    read_manifest,
    trajectory_file,
)
from tinsmith.store.run_folder.state import (
    FolderIdentity,
    LogChecksum,
    RewardRecord,
    RunState,
    read_state,
    write_state,
)
from tinsmith.system.files import (
    PARTIAL_SUFFIX,
    atomic_folder,
    link_or_copy,
    lock_exclusively,
    replace_file,
)

logger = logging.getLogger(__name__)

# The entries that a run would overwrite in a folder that is not a run's.
_RUN_ENTRIES = (CONFIG, CHECKPOINTS, FROZEN, python_rows.FOLDER, TRAJECTORIES, *map(log_file, LOGS))

_LogRows = list[dict[str, Any]]


@dataclass(frozen=True)
class ResumePoint:
    """A run's progress at its newest checkpoint. The defaults are those of a run that has none."""

    step: int = 0  # The number of updates that are done.
    rows_consumed: int = 0  # The number of data rows that those updates used.
    folder: Path | None = None
    rewards: RewardRecord = field(default_factory=RewardRecord)


class _LostRowsError(DamagedError):
    """A log lacks rows that it had when a checkpoint was saved."""


class RunFolder:
    """A run's folder, which is locked until `close`. Nothing else in it changes before `begin`.

    `resume_point` is the point from which the run resumes, and `manifest` is the content of
    `run.json`.
    """

    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        """Opens the folder, or raises `UserError` if a run could not use it.

        With `read_only`, no lock is taken and the folder is not created.
        """
        self.path = path
        self.config_file = path / CONFIG
        # The checkpoints of which `begin` will make frozen copies, by role.
        self.pins: dict[str, str] = {}
        # The checkpoints that are newer than `resume_point` but damaged, newest first.
        self._damaged: dict[Path, DamagedError] = {}
        self._log_checksums: dict[str, LogChecksum] = {}
        _check_nothing_in_the_way(path)
        with contextlib.ExitStack() as stack:
            if read_only:
                _check_writable(path)
            else:
                lock = lock_exclusively(
                    path / ".lock", path, role="run_dir", option="run_dir", holder="run"
                )
                stack.enter_context(lock)
            self.manifest = self._read_manifest()
            self.resume_point = self._find_resume_point(verify=lambda checkpoint, state: None)
            self.close = stack.pop_all().close

    def rows(self, log: LogName) -> _LogRows:
        """Returns the rows of a log, without a last line that a crash cut short."""
        file = self.path / log_file(log)
        if not file.exists():
            return []
        complete_lines = file.read_bytes().split(b"\n")[:-1]
        rows = []
        for number, line in enumerate(complete_lines, 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
                math.floor(row["step"])  # This raises unless the step is a finite number.
            except (ValueError, KeyError, TypeError, OverflowError):
                raise UserError(
                    f"{file}, line {number}: this is not a step's row. Mend or delete it"
                ) from None
            rows.append(row)
        return rows

    def fall_back_to_intact(self, roles: Sequence[str], *, accept_lost_rows: bool) -> None:
        """Moves `resume_point` back to the newest checkpoint that passes verification.

        The models of all `roles` must have their checksums. Unless `accept_lost_rows` is set, the
        logs must also still have the rows that they had at that checkpoint. Raises `UserError` if
        there are checkpoints and none passes.
        """

        def verify(checkpoint: Path, state: RunState) -> None:
            if not accept_lost_rows:
                self._verify_logs(state)
            for role in roles:
                try:
                    verify_saved(checkpoint / role, optimizer=True)
                except DamagedError as error:
                    raise DamagedError(f"{role}: {error}") from error

        self.resume_point = self._find_resume_point(verify)
        for checkpoint, error in self._damaged.items():
            logger.warning(
                "Cannot resume from %s: %s. Step %d is whole.",
                checkpoint,
                error,
                self.resume_point.step,
            )

    def frozen(self, role: str) -> Path:
        """Returns the folder for a copy of weights that must stay the same for the whole run."""
        return self.path / FROZEN / role

    def has_frozen(self, role: str) -> bool:
        """Returns whether the run resumes with a frozen copy of the role's weights."""
        return bool(self.resume_point.step) and self.frozen(role).exists()

    def pinned(self, role: str, checkpoint: str | None) -> str | None:
        """Returns where to read the weights of a role that is not trained, such as the teacher.

        That is the frozen copy if there is one. Otherwise it is `checkpoint`, of which `begin`
        then makes the copy.
        """
        if self.has_frozen(role):
            return str(self.frozen(role))
        weights = find_policy(checkpoint)
        if weights:
            self.pins[role] = weights
        return weights

    def begin(
        self,
        config: str,
        inputs: Mapping[str, str],
        steps: int | None = None,
        *,
        code: Mapping[str, str] | None = None,
        models: Mapping[str, str] | None = None,
        rows: Mapping[str, Sequence[Mapping[str, Any]]] | None = None,
    ) -> None:
        """Records the config, and discards the steps after `resume_point`, which run again.

        `config` is TOML, and `rows` has the rows that were passed in from Python. The other
        arguments are the fields of `RunManifest`.
        """
        manifest_fields = {
            "format_version": FORMAT_VERSION,
            "inputs": dict(inputs),
            "steps": steps,
            "code": dict(code or {}),
            "models": dict(models or {}),
        }
        self.manifest = self.manifest.model_copy(update=manifest_fields)
        with self._writing():
            replace_file(self.path / MANIFEST, [json_bytes(self.manifest)])
            self._identity = FolderIdentity.of(self.path)
            self._rewind()
            self._accept_lost_rows()
            python_rows.write_rows(self.path, rows or {})
            replace_file(self.config_file, [config.encode()])
            for partial in self.path.glob(f"{CHECKPOINTS}/*{PARTIAL_SUFFIX}"):
                shutil.rmtree(partial)
            self._freeze_pins()

    def log(
        self, log: LogName, row: Mapping[str, Any], trajectories: Iterable[Mapping[str, Any]] = ()
    ) -> None:
        """Appends a row to a log, and writes the trajectories behind it. Both are flushed."""
        with self._writing():
            trajectory_lines = json_lines(trajectories)
            if trajectory_lines:
                (self.path / TRAJECTORIES).mkdir(exist_ok=True)
                replace_file(self.path / trajectory_file(log, row["step"]), [trajectory_lines])
            line = json_lines([row])
            with (self.path / log_file(log)).open("ab") as file:
                file.write(line)
                file.flush()
                os.fsync(file.fileno())
        # Verification parses the rows and serialises them again, so the checksum must too.
        normalised_line = json_lines([json.loads(line)])
        self._log_checksums[log] = self._log_checksums[log].extended(normalised_line)

    @contextlib.contextmanager
    def saving(self, step: int, rows_consumed: int, rewards: RewardRecord) -> Iterator[Path]:
        """Yields a folder to save the models in, which atomically becomes the newest checkpoint."""
        folder = self.path / CHECKPOINTS / f"step-{step:06}"
        with self._writing(), atomic_folder(folder) as partial:
            state = RunState(
                step=step,
                drawn=rows_consumed,
                rewards=rewards,
                logs=self._log_checksums,
                saved_in=self._identity,
            )
            write_state(partial, state)
            yield partial
        self.resume_point = ResumePoint(step, rows_consumed, folder, rewards)

    def checkpoints(self) -> list[Path]:
        """Returns the folders of the run's checkpoints, oldest first."""
        return list_checkpoints(self.path)

    def has_saved(self, checkpoint: Path) -> bool:
        """Returns whether the checkpoint is known to have been saved in this very folder.

        It is false for a checkpoint that came along when a run's folder was copied.
        """
        try:
            saved_in = read_state(checkpoint).saved_in
        except DamagedError:
            return False
        return saved_in is not None and saved_in.is_same_folder(self._identity)

    def delete(self, checkpoint: Path) -> None:
        """Deletes a checkpoint. It is renamed first, so a crash leaves no part of it in use."""
        with self._writing():
            partial = checkpoint.rename(checkpoint.with_name(uuid.uuid4().hex + PARTIAL_SUFFIX))
            shutil.rmtree(partial)

    def _freeze_pins(self) -> None:
        if not self.resume_point.step:  # An earlier start may have named other checkpoints.
            shutil.rmtree(self.path / FROZEN, ignore_errors=True)
        for role, source in self.pins.items():
            if os.path.isdir(source):
                with atomic_folder(self.frozen(role)) as copy:
                    for file in checkpoint_files(Path(source), optimizer=False):
                        link_or_copy(file, copy / file.name)

    def _rewind(self) -> None:
        """Cuts the logs and the trajectories back to `resume_point`."""
        # With no checkpoint, the evaluation at step 0 goes too.
        last_step = self.resume_point.step or -1
        rows_by_log = {log: self.rows(log) for log in LOGS}
        trajectory_files = entries_by_step(self.path / TRAJECTORIES)
        later_files = [file for step, file in trajectory_files if step > last_step]
        if self._damaged or any(row["step"] > last_step for row in rows_by_log["metrics"]):
            self._move_to_discarded([*self._damaged, *later_files], rows_by_log, last_step)
        for file in later_files:
            file.unlink(missing_ok=True)
        for log, rows in rows_by_log.items():
            lines = json_lines(row for row in rows if row["step"] <= last_step)
            self._log_checksums[log] = LogChecksum().extended(lines)
            if log == "metrics" or (self.path / log_file(log)).exists():
                replace_file(self.path / log_file(log), [lines])

    def _move_to_discarded(
        self, entries: Sequence[Path], rows_by_log: Mapping[LogName, _LogRows], last_step: int
    ) -> None:
        """Keeps the entries, and the rows after `last_step`, in a new folder under `discarded`."""
        candidates = (self.path / "discarded" / str(number) for number in itertools.count(1))
        discarded = next(folder for folder in candidates if not folder.exists())
        discarded.mkdir(parents=True)
        for entry in entries:
            entry.rename(discarded / entry.name)
        for log, rows in rows_by_log.items():
            lines = json_lines(row for row in rows if row["step"] > last_step)
            (discarded / log_file(log)).write_bytes(lines)
        logger.warning(
            "The steps after %d have no whole checkpoint, so are done again. See %s",
            self.resume_point.step,
            discarded,
        )

    def _accept_lost_rows(self) -> None:
        """Makes the newest checkpoint expect the logs as they are now, if they have lost rows."""
        if self.resume_point.folder is None:
            return
        state = read_state(self.resume_point.folder)
        try:
            self._verify_logs(state)
        except _LostRowsError:
            write_state(
                self.resume_point.folder, state.model_copy(update={"logs": self._log_checksums})
            )

    def _verify_logs(self, state: RunState) -> None:
        for log in LOGS:
            self._verify_log(log, state)

    def _verify_log(self, log: LogName, state: RunState) -> None:
        """Raises `_LostRowsError` unless the log begins with the rows that it had at `state`."""
        rows = self.rows(log)
        if state.logs is None:
            # An earlier release recorded no checksums, but it logged one row for each step.
            expected = state.step if log == "metrics" else 0
            actual = len({row["step"] for row in rows if row["step"] <= expected})
        else:
            expected = state.logs[log].rows
            actual = len(rows)
        if actual < expected:
            raise _LostRowsError(
                f"{log_file(log)} has only {actual} of the {expected} rows that it had then"
            )
        if state.logs and LogChecksum().extended(json_lines(rows[:expected])) != state.logs[log]:
            raise _LostRowsError(f"{log_file(log)} does not have the rows that it had then")

    def _read_manifest(self) -> RunManifest:
        if not is_run_folder(self.path):
            return RunManifest(format_version=FORMAT_VERSION, id=uuid.uuid4().hex)
        with error_prefix(f"cannot resume from {self.path}"):
            return read_manifest(self.path)

    def _find_resume_point(self, verify: Callable[[Path, RunState], None]) -> ResumePoint:
        """Returns the newest checkpoint for which `verify` raises no `DamagedError`."""
        self._damaged = {}
        for checkpoint in reversed(self.checkpoints()):
            try:
                state = read_state(checkpoint)
                verify(checkpoint, state)
            except DamagedError as error:
                self._damaged[checkpoint] = error
            else:
                return ResumePoint(state.step, state.drawn, checkpoint, state.rewards)
        if not self._damaged:
            return ResumePoint()
        newest, cause = next(iter(self._damaged.items()))
        if any(isinstance(error, _LostRowsError) for error in self._damaged.values()):
            alternative = "add accept_changes=true to go on with the logs as they are"
        else:
            alternative = "give a new run_dir"
        raise UserError(
            f"cannot resume from {newest}: {cause}. No older checkpoint is whole. "
            f"Restore the file, or {alternative}"
        )

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return translate_os_errors(f"cannot write to {self.path}")


def _check_nothing_in_the_way(path: Path) -> None:
    """Raises `UserError` if a new run would overwrite something in a folder that is not a run's."""
    if is_run_folder(path):
        return
    for name in _RUN_ENTRIES:
        if os.path.exists(path / name):
            raise UserError(
                f"{path} is not a run's folder, and its {name} is in the way. "
                "Choose another run_dir"
            )


def _check_writable(path: Path) -> None:
    """Raises `UserError` if a run could not create its folder or its lock. It writes nothing."""
    candidates = (path, *path.absolute().parents)
    nearest = next(candidate for candidate in candidates if os.path.exists(candidate))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UserError(
            f"cannot use {path} as run_dir: {nearest} is not a folder that you can write to"
        )
