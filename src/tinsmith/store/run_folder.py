"""A training run's folder. What a crash can leave in it is always a checkpoint, and logs that reach at least as far."""

import contextlib
import itertools
import json
import logging
import math
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from pydantic import Field

from tinsmith.core.errors import UserError, error_prefix
from tinsmith.formats.checksums import DamagedError
from tinsmith.store import python_rows
from tinsmith.store.files import whole_folder
from tinsmith.store.flushing import PARTIAL_SUFFIX, replace_file
from tinsmith.store.folders import contents, share
from tinsmith.store.json_files import Versioned, json_bytes, read_versioned
from tinsmith.store.locks import owning
from tinsmith.store.named_folder import verify_saved
from tinsmith.store.run_state import STATE, LogMark, Place, State, read_state, write_state
from tinsmith.store.run_state import RewardRecord as RewardRecord

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1

Log: TypeAlias = Literal["metrics", "eval"]

_MANIFEST = "run.json"
CONFIG = "config.toml"
_CHECKPOINTS = "checkpoints"
_FROZEN = "frozen"
_TRAJECTORIES = "trajectories"
LOGS: tuple[Log, ...] = ("metrics", "eval")
_KINDS = {"metrics": "step", "eval": "eval"}  # how each log's trajectory files begin
_NUMBERED = re.compile(r"(?:step|eval)-(\d+)(?:\.jsonl)?")


class Manifest(Versioned):
    id: str
    inputs: dict[str, str] = Field(default={})  # digests of what the config only names, by its key
    steps: int | None = None  # the run's length, which the config may give only in epochs
    # Runs of earlier releases lack these two, which are by the config's key too.
    code: dict[str, str] = Field(default={})  # digests of the user's own code
    models: dict[str, str] = Field(default={})  # fingerprints of the base models


@dataclass(frozen=True)
class Saved:
    """Where a run stands: after `step` updates, which used up `drawn` rows. There is no folder before the first."""

    step: int = 0
    drawn: int = 0
    folder: Path | None = None
    rewards: RewardRecord = field(default_factory=RewardRecord)


class _LostRowsError(DamagedError):
    """A log lacks rows that it had when a checkpoint was saved."""


class RunFolder:
    """Holds the folder's lock until it is closed, and changes nothing else before `begin`."""

    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        """A `read_only` folder takes no lock, and need not exist, but a run must be able to write it."""
        self.path = path
        self.config_file = path / CONFIG
        self.pins: dict[
            str, str
        ] = {}  # the checkpoints that a new run is to keep copies of, by role
        self._damaged: dict[
            Path, DamagedError
        ] = {}  # checkpoints that are newer than `saved`, the newest first
        self._marks: dict[str, LogMark] = {}
        ours = (
            CONFIG,
            _CHECKPOINTS,
            _FROZEN,
            python_rows.FOLDER,
            _TRAJECTORIES,
            *map(log_file, LOGS),
        )
        if not is_run_folder(path) and (
            taken := [name for name in ours if os.path.exists(path / name)]
        ):
            raise UserError(
                f"{path} is not a run's folder, and its {taken[0]} is in the way. "
                "Choose another run_dir"
            )
        with contextlib.ExitStack() as stack:
            if read_only:
                _refuse_unwritable(path)
            else:
                stack.enter_context(owning(path / ".lock", path, "run_dir", "run_dir", rival="run"))
            self.manifest = self._read_manifest()
            self.saved = self._newest(lambda checkpoint, state: None)
            self.close = stack.pop_all().close

    def rows(self, log: Log) -> list[dict[str, Any]]:
        """A last line that was cut short is left out."""
        file, rows = self.path / log_file(log), []
        for number, line in enumerate(
            file.read_bytes().split(b"\n")[:-1] if file.exists() else (), 1
        ):
            try:
                if line.strip():
                    rows.append(json.loads(line))
                    math.floor(rows[-1]["step"])  # raises unless it is a finite number
            except (ValueError, KeyError, TypeError, OverflowError):
                raise UserError(
                    f"{file}, line {number}: this is not a step's row. Mend or delete it"
                ) from None
        return rows

    def fall_back_to_whole(self, roles: Sequence[str], *, accept_lost_rows: bool) -> None:
        """Makes `saved` the newest checkpoint whose models are as they were saved, and whose rows the logs still have.

        Raises `UserError` if there are checkpoints, and none is whole.
        """

        def verify(checkpoint: Path, state: State) -> None:
            for log in () if accept_lost_rows else LOGS:
                self._verify_log(log, state)
            for role in roles:
                try:
                    verify_saved(checkpoint / role, optimizer=True)
                except DamagedError as error:
                    raise DamagedError(f"{role}: {error}") from error

        self.saved = self._newest(verify)
        for checkpoint, error in self._damaged.items():
            logger.warning(
                "Cannot resume from %s: %s. Step %d is whole.", checkpoint, error, self.saved.step
            )

    def frozen(self, role: str) -> Path:
        """Returns the place for a copy of weights that must stay the same for the whole run."""
        return self.path / _FROZEN / role

    def has_frozen(self, role: str) -> bool:
        return bool(self.saved.step) and self.frozen(role).exists()

    def pinned(self, role: str, checkpoint: str | None) -> str | None:
        """Returns where to read the weights of a role. `begin` takes a copy of those that it has none of."""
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
        """Records the config, and sets aside what was logged after `saved`, since that is done again."""
        recorded = {
            "inputs": dict(inputs),
            "steps": steps,
            "code": dict(code or {}),
            "models": dict(models or {}),
        }
        self.manifest = self.manifest.model_copy(update=recorded)
        with self._writing():
            replace_file(self.path / _MANIFEST, [json_bytes(self.manifest)])
            self._place = Place.of(self.path)
            self._rewind()
            self._accept_logs()
            python_rows.write_rows(self.path, rows or {})
            replace_file(self.config_file, [config.encode()])
            for partial in self.path.glob(f"{_CHECKPOINTS}/*{PARTIAL_SUFFIX}"):
                shutil.rmtree(partial)
            if not self.saved.step:  # an earlier start may have named other checkpoints
                shutil.rmtree(self.path / _FROZEN, ignore_errors=True)
            for role, source in self.pins.items():
                if os.path.isdir(source):
                    with whole_folder(self.frozen(role)) as copy:
                        for file in contents(Path(source), optimizer=False):
                            share(file, copy / file.name)

    def log(
        self, log: Log, row: Mapping[str, Any], trajectories: Iterable[Mapping[str, Any]] = ()
    ) -> None:
        with self._writing():
            if text := json_lines(trajectories):
                (self.path / _TRAJECTORIES).mkdir(exist_ok=True)
                replace_file(self.path / trajectory_file(log, row["step"]), [text])
            line = json_lines([row])
            with (self.path / log_file(log)).open("ab") as file:
                file.write(line)
                file.flush()
                os.fsync(file.fileno())
        self._marks[log] = self._marks[log].after(
            json_lines([json.loads(line)])
        )  # as it will be read back

    @contextlib.contextmanager
    def saving(self, step: int, drawn: int, rewards: RewardRecord) -> Iterator[Path]:
        """Gives a folder to put the models in, which becomes the newest checkpoint whole or not at all."""
        folder = self.path / _CHECKPOINTS / f"step-{step:06}"
        with self._writing(), whole_folder(folder) as partial:
            state = State(
                step=step, drawn=drawn, rewards=rewards, logs=self._marks, saved_in=self._place
            )
            write_state(partial, state)
            yield partial
        self.saved = Saved(step, drawn, folder, rewards)

    def checkpoints(self) -> list[Path]:
        """The oldest first."""
        return [folder for _, folder in _numbered(self.path / _CHECKPOINTS)]

    def has_saved(self, checkpoint: Path) -> bool:
        """Says whether this very folder is known to have saved the checkpoint, and not one that it is a copy of."""
        try:
            saved_in = read_state(checkpoint).saved_in
        except DamagedError:
            return False
        return saved_in is not None and saved_in.is_now(self._place)

    def delete(self, checkpoint: Path) -> None:
        with self._writing():
            shutil.rmtree(
                checkpoint.rename(checkpoint.with_name(uuid.uuid4().hex + PARTIAL_SUFFIX))
            )

    def _rewind(self) -> None:
        last = self.saved.step or -1  # a run with no checkpoint is evaluated again too
        logs = {log: self.rows(log) for log in LOGS}
        later = [file for step, file in _numbered(self.path / _TRAJECTORIES) if step > last]
        lost = [row["step"] for row in logs["metrics"] if row["step"] > last]
        if lost or self._damaged:
            folders = (self.path / "discarded" / str(number) for number in itertools.count(1))
            aside = next(each for each in folders if not each.exists())
            aside.mkdir(parents=True)
            for file in (*self._damaged, *later):
                file.rename(aside / file.name)
            for log, rows in logs.items():
                (aside / log_file(log)).write_bytes(
                    json_lines(row for row in rows if row["step"] > last)
                )
            logger.warning(
                "The steps after %d have no whole checkpoint, so are done again. See %s",
                self.saved.step,
                aside,
            )
        for file in later:
            file.unlink(missing_ok=True)
        for log, rows in logs.items():
            kept = json_lines(row for row in rows if row["step"] <= last)
            self._marks[log] = LogMark().after(kept)
            if log == "metrics" or (self.path / log_file(log)).exists():
                replace_file(self.path / log_file(log), [kept])

    def _accept_logs(self) -> None:
        """Makes the newest checkpoint expect the logs as they are now, if they have lost rows."""
        if self.saved.folder is None:
            return
        state = read_state(self.saved.folder)
        try:
            for log in LOGS:
                self._verify_log(log, state)
        except _LostRowsError:
            write_state(self.saved.folder, state.model_copy(update={"logs": self._marks}))

    def _verify_log(self, log: Log, state: State) -> None:
        rows = self.rows(log)
        if state.logs is None:  # an earlier release's, which logged each step too
            expected = state.step if log == "metrics" else 0
            found = len({row["step"] for row in rows if row["step"] <= expected})
        else:
            expected = state.logs[log].rows
            found = len(rows)
        if found < expected:
            raise _LostRowsError(
                f"{log_file(log)} has only {found} of the {expected} rows that it had then"
            )
        if state.logs and LogMark().after(json_lines(rows[:expected])) != state.logs[log]:
            raise _LostRowsError(f"{log_file(log)} does not have the rows that it had then")

    def _read_manifest(self) -> Manifest:
        if not is_run_folder(self.path):
            return Manifest(format_version=FORMAT_VERSION, id=uuid.uuid4().hex)
        with error_prefix(f"cannot resume from {self.path}"):
            return read_manifest(self.path)

    def _newest(self, verify: Callable[[Path, State], None]) -> Saved:
        self._damaged = {}
        for checkpoint in reversed(self.checkpoints()):
            try:
                state = read_state(checkpoint)
                verify(checkpoint, state)
            except DamagedError as error:
                self._damaged[checkpoint] = error
            else:
                return Saved(state.step, state.drawn, checkpoint, state.rewards)
        if not self._damaged:
            return Saved()
        checkpoint, cause = next(iter(self._damaged.items()))
        remedy = "Restore the file, or give a new run_dir"
        if any(isinstance(each, _LostRowsError) for each in self._damaged.values()):
            remedy = (
                "Restore the file, or add accept_changes=true to go on with the logs as they are"
            )
        raise UserError(
            f"cannot resume from {checkpoint}: {cause}. No older checkpoint is whole. {remedy}"
        )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Turns a failure to write into a `UserError`."""
        try:
            yield
        except OSError as error:
            raise UserError(f"cannot write to {self.path}: {error.strerror or error}") from error


def is_run_folder(folder: Path) -> bool:
    return os.path.exists(folder / _MANIFEST)


def read_manifest(folder: Path) -> Manifest:
    return read_versioned(folder / _MANIFEST, Manifest, FORMAT_VERSION)


def log_file(log: Log) -> str:
    return f"{log}.jsonl"


def trajectory_file(log: Log, step: int) -> str:
    """Its path within a run's folder."""
    return f"{_TRAJECTORIES}/{_KINDS[log]}-{step:06}.jsonl"


def steps_with_trajectories(folder: Path, log: Log) -> list[int]:
    try:
        names = os.listdir(folder / _TRAJECTORIES)
    except OSError:
        return []
    return sorted(
        int(match[1])
        for name in names
        if name.startswith(_KINDS[log]) and (match := _NUMBERED.fullmatch(name))
    )


def copy_logs(folder: Path, copy: Path) -> None:
    """All of a run but its weights."""
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns(_CHECKPOINTS, _FROZEN, ".*"))


def find_policy(checkpoint: str | None) -> str | None:
    """The weights that a run's folder or one of its checkpoints stands for. Anything else stands for itself."""
    if checkpoint is None or not os.path.isdir(folder := Path(checkpoint)):
        return checkpoint
    if is_run_folder(folder):
        if not (found := _numbered(folder / _CHECKPOINTS)):
            raise UserError(f"the run in {folder} has no checkpoint yet")
        return str(found[-1][1] / "policy")
    is_step = (folder / STATE).exists() or (
        _NUMBERED.fullmatch(folder.name) and (folder / "policy").is_dir()
    )
    return str(folder / "policy" if is_step else folder)


def checkpoints_beside(weights: Path) -> list[Path]:
    """Returns the same model's folder in each checkpoint of its run, the oldest first, or none if it is in no run."""
    checkpoints = weights.parent.parent
    if checkpoints.name != _CHECKPOINTS or not is_run_folder(checkpoints.parent):
        return []
    return [checkpoint / weights.name for _, checkpoint in _numbered(checkpoints)]


def _numbered(folder: Path) -> list[tuple[int, Path]]:
    return sorted(
        (int(match[1]), each)
        for each in folder.glob("*")
        if (match := _NUMBERED.fullmatch(each.name))
    )


def json_lines(rows: Iterable[Mapping[str, Any]]) -> bytes:
    lines = (json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
    return "".join(lines).encode(
        errors="backslashreplace"
    )  # which spells half a surrogate pair as JSON does


def _refuse_unwritable(path: Path) -> None:
    """Finds, without writing, what would keep a run from making its folder or its lock."""
    nearest = next(each for each in (path, *path.absolute().parents) if os.path.exists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UserError(
            f"cannot use {path} as run_dir: {nearest} is not a folder that you can write to"
        )
