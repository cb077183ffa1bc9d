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
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from pydantic import BaseModel, Field

from tinsmith.core.errors import UserError, prefixed
from tinsmith.store.files import whole_folder
from tinsmith.store.flushing import PARTIAL_SUFFIX, replace_file
from tinsmith.store.folders import contents, share
from tinsmith.store.json_files import Versioned, json_bytes, read_json, read_versioned
from tinsmith.store.locks import owning

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1

Log: TypeAlias = Literal["metrics", "eval"]

_MANIFEST = "run.json"
CONFIG = "config.toml"
_STATE = "state.json"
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


class RewardRecord(BaseModel, frozen=True):
    """What a run has seen of its rewards, by which it scores later attempts."""

    lowest: float = Field(default=0.0, le=0, allow_inf_nan=False)
    non_binary: tuple[str, ...] = ()  # the user's environments that gave other than 0 or 1, by `env_class`


class _State(BaseModel):
    step: int = Field(ge=1)
    drawn: int = Field(ge=0)
    rewards: RewardRecord = RewardRecord()


@dataclass(frozen=True)
class Saved:
    """Where a run stands: after `step` updates, which used up `drawn` rows. There is no folder before the first."""

    step: int = 0
    drawn: int = 0
    folder: Path | None = None
    rewards: RewardRecord = field(default_factory=RewardRecord)


class RunFolder:
    """Holds the folder's lock until it is closed, and changes nothing else before `begin`."""

    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        """A `read_only` folder takes no lock, and need not exist."""
        self.path = path
        self.config_file = path / CONFIG
        self._pins: dict[str, Path] = {}
        ours = (CONFIG, _CHECKPOINTS, _FROZEN, _TRAJECTORIES, *map(log_file, LOGS))
        if not is_run_folder(path) and (taken := [name for name in ours if os.path.exists(path / name)]):
            raise UserError(f"{path} is not a run's folder, and its {taken[0]} is in the way. Choose another run_dir")
        with contextlib.ExitStack() as stack:
            if not read_only:
                stack.enter_context(owning(path / ".lock", path, "run_dir", "run_dir", rival="run"))
            self.manifest = self._read_manifest()
            self.saved = self._newest()
            self.close = stack.pop_all().close

    def rows(self, log: Log) -> list[dict[str, Any]]:
        """A last line that was cut short is left out."""
        file, rows = self.path / log_file(log), []
        for number, line in enumerate(file.read_bytes().split(b"\n")[:-1] if file.exists() else (), 1):
            try:
                if line.strip():
                    rows.append(json.loads(line))
                    math.floor(rows[-1]["step"])  # raises unless it is a finite number
            except (ValueError, KeyError, TypeError, OverflowError):
                raise UserError(f"{file}, line {number}: this is not a step's row. Mend or delete it") from None
        return rows

    def pinned(self, role: str, checkpoint: str | None) -> str | None:
        """Where to read weights that must stay the same for the whole run. `begin` takes a copy of a new run's."""
        copy = self.path / _FROZEN / role
        if self.saved.step and copy.exists():
            return str(copy)
        if checkpoint and os.path.isdir(checkpoint):
            self._pins[role] = Path(checkpoint)
        return checkpoint

    def begin(self, config: str, inputs: Mapping[str, str], steps: int | None = None) -> None:
        """Records the config, and sets aside what was logged after the newest checkpoint, since that is done again."""
        self.manifest = self.manifest.model_copy(update={"inputs": dict(inputs), "steps": steps})
        with self._writing():
            replace_file(self.path / _MANIFEST, [json_bytes(self.manifest)])
            self._rewind()
            replace_file(self.config_file, [config.encode()])
            for partial in self.path.glob(f"{_CHECKPOINTS}/*{PARTIAL_SUFFIX}"):
                shutil.rmtree(partial)
            for role, source in self._pins.items():
                shutil.rmtree(self.path / _FROZEN / role, ignore_errors=True)
                with whole_folder(self.path / _FROZEN / role) as copy:
                    for file in contents(source, optimizer=False):
                        share(file, copy / file.name)

    def log(self, log: Log, row: Mapping[str, Any], trajectories: Iterable[Mapping[str, Any]] = ()) -> None:
        with self._writing():
            if text := json_lines(trajectories):
                (self.path / _TRAJECTORIES).mkdir(exist_ok=True)
                replace_file(self.path / trajectory_file(log, row["step"]), [text])
            with (self.path / log_file(log)).open("ab") as file:
                file.write(json_lines([row]))
                file.flush()
                os.fsync(file.fileno())

    @contextlib.contextmanager
    def saving(self, step: int, drawn: int, rewards: RewardRecord) -> Iterator[Path]:
        """Gives a folder to put the models in, which becomes the newest checkpoint whole or not at all."""
        folder = self.path / _CHECKPOINTS / f"step-{step:06}"
        with self._writing(), whole_folder(folder) as partial:
            state = _State(step=step, drawn=drawn, rewards=rewards)
            (partial / _STATE).write_text(state.model_dump_json() + "\n", encoding="utf-8")
            yield partial
        self.saved = Saved(step, drawn, folder, rewards)

    def checkpoints(self) -> list[Path]:
        """The oldest first."""
        return [folder for _, folder in _numbered(self.path / _CHECKPOINTS)]

    def delete(self, checkpoint: Path) -> None:
        shutil.rmtree(checkpoint.rename(checkpoint.with_name(uuid.uuid4().hex + PARTIAL_SUFFIX)))

    def _rewind(self) -> None:
        last = self.saved.step or -1  # a run with no checkpoint is evaluated again too
        logs = {log: self.rows(log) for log in LOGS}
        later = [file for step, file in _numbered(self.path / _TRAJECTORIES) if step > last]
        if lost := [row["step"] for row in logs["metrics"] if row["step"] > last]:
            folders = (self.path / "discarded" / str(number) for number in itertools.count(1))
            (aside := next(each for each in folders if not each.exists())).mkdir(parents=True)
            for file in later:
                file.rename(aside / file.name)
            for log, rows in logs.items():
                (aside / log_file(log)).write_bytes(json_lines(row for row in rows if row["step"] > last))
            logger.warning("Steps %d to %d have no checkpoint, so are done again. See %s", lost[0], lost[-1], aside)
        for file in later:
            file.unlink(missing_ok=True)
        for log, rows in logs.items():
            if log == "metrics" or (self.path / log_file(log)).exists():
                replace_file(self.path / log_file(log), [json_lines(row for row in rows if row["step"] <= last)])

    def _read_manifest(self) -> Manifest:
        if not is_run_folder(self.path):
            return Manifest(format_version=FORMAT_VERSION, id=uuid.uuid4().hex)
        with prefixed(f"cannot resume from {self.path}"):
            return read_manifest(self.path)

    def _newest(self) -> Saved:
        if not (folders := self.checkpoints()):
            return Saved()
        with prefixed(f"cannot resume from {folders[-1]}"):
            state = read_json(folders[-1] / _STATE, _State)
        return Saved(state.step, state.drawn, folders[-1], state.rewards)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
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
        int(match[1]) for name in names if name.startswith(_KINDS[log]) and (match := _NUMBERED.fullmatch(name))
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
        folder = found[-1][1]
    return str(folder / "policy" if (folder / _STATE).exists() else folder)


def _numbered(folder: Path) -> list[tuple[int, Path]]:
    return sorted((int(match[1]), each) for each in folder.glob("*") if (match := _NUMBERED.fullmatch(each.name)))


def json_lines(rows: Iterable[Mapping[str, Any]]) -> bytes:
    lines = (json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
    return "".join(lines).encode(errors="backslashreplace")  # which spells half a surrogate pair as JSON does
