"""The journal on disk. Its methods block, so call them off the event loop.

format                      the format's version
running                     see `InFlightLog`
SESSION/log                 the session's events
SESSION/N/log               model N's base, then its commands and their outcomes
SESSION/N/ID/               a checkpoint folder that the base names: the model's state, or published weights
kept/SESSION/               a finished session with a model that could not be rebuilt
"""

import contextlib
import dataclasses
import itertools
import json
import re
import shutil
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tinsmith.core.commands import Command, EncodedReply, RequestKey
from tinsmith.core.errors import UserError, check_format_version
from tinsmith.store.journal import record_file
from tinsmith.store.journal.in_flight_log import InFlightLog
from tinsmith.store.journal.record_file import JournalRecord
from tinsmith.system.files import PARTIAL_SUFFIX, fsync_path
from tinsmith.system.permissions import PRIVATE_FOLDER

FORMAT_VERSION = 2

_LOG = "log"


@dataclass(frozen=True)
class PublishedSampler:
    """A sampling client that a model made. `folder` is None once its weights have expired."""

    sampler_id: str
    in_flight: bool
    folder: str | None


@dataclass(frozen=True)
class LogBase:
    """A model as it was after command `index`. Without a `state`, nothing has been trimmed yet."""

    index: int = 0
    state: str | None = None
    failed_passes: int = 0
    last_number: int | None = None  # the highest of the client's numbers that has been trimmed
    published: tuple[PublishedSampler, ...] = ()  # the least recently used first
    newest: str | None = None  # the frozen sampler that was made last
    last_step: int | None = (
        None  # the index of the last optimizer step, or 0. Format 1 does not say.
    )
    last_save: int = 0  # the index of the last command that left the state in a checkpoint


@dataclass
class ModelLogContents:
    base: LogBase
    commands: dict[int, Command] = field(default_factory=dict)
    outcomes: dict[int, tuple[RequestKey, EncodedReply]] = field(default_factory=dict)


class ModelLog:
    """Calls must not overlap."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file = folder / _LOG
        self._owed: list[tuple[JournalRecord, bool]] = []

    def add_command(self, index: int, command: Command) -> None:
        self.write_pending()
        if not self._file.exists():
            _make_log(self.folder, [JournalRecord({"type": "base"})])
        head = {"model_id": command.model_id, "kind": command.kind, "effect": command.effect}
        record_file.append(
            self._file,
            JournalRecord(_head("command", index, command.key) | head, command.body),
            flush=True,
        )

    def add_outcome(
        self, index: int, ticket: RequestKey, reply: EncodedReply, *, flush: bool
    ) -> None:
        """If this fails, the outcome is still owed, and no later record is written before it."""
        head = _head("outcome", index, ticket) | {"json": not isinstance(reply, bytes)}
        body = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self._owed.append((JournalRecord(head, body), flush))
        self.write_pending()

    def write_pending(self) -> None:
        while self._owed:
            record, flush = self._owed[0]
            record_file.append(self._file, record, flush=flush)
            del self._owed[0]

    def read(self) -> ModelLogContents:
        records = record_file.read(self._file)
        if (first := next(records, None)) is None:
            raise UserError(f"{_LOG} is empty")
        fields = {name: value for name, value in first.head.items() if name != "type"}
        published = tuple(PublishedSampler(**each) for each in fields.pop("published", ()))
        contents = ModelLogContents(LogBase(**fields, published=published))
        for head, body in records:
            ticket = RequestKey(**head["ticket"])
            if head["type"] == "command":
                contents.commands[head["index"]] = Command(
                    ticket, head["model_id"], head["kind"], head["effect"], body
                )
            else:
                contents.outcomes[head["index"]] = (
                    ticket,
                    json.loads(body) if head["json"] else body,
                )
        return contents

    def trim(self, base: LogBase, is_wanted: Callable[[str], bool]) -> None:
        """Drops the commands that `base` includes, and their outcomes unless a client may still ask for them."""

        def keep(record: JournalRecord) -> bool:
            head = record.head
            if head["index"] > base.index:
                return True
            return head["type"] == "outcome" and is_wanted(RequestKey(**head["ticket"]).request_id)

        first = JournalRecord({"type": "base", **dataclasses.asdict(base)})
        after_base = itertools.islice(record_file.read(self._file), 1, None)
        record_file.replace(self._file, itertools.chain([first], filter(keep, after_base)))

    def delete_unused_folders(self, base: LogBase) -> None:
        """Deletes the folders that `base` does not name."""
        named = {_LOG, base.state, *(each.folder for each in base.published)}
        for entry in self.folder.iterdir():
            if entry.name not in named:
                shutil.rmtree(entry, ignore_errors=True)

    def checkpoint_folders(self) -> list[Path]:
        return [
            entry
            for entry in self.folder.iterdir()
            if entry.is_dir() and entry.suffix != PARTIAL_SUFFIX
        ]

    def new_folder(self) -> Path:
        return self.folder / uuid.uuid4().hex


class SessionLog:
    def __init__(self, folder: Path) -> None:
        self.id = folder.name
        self._folder = folder
        self._file = folder / _LOG

    def create(self) -> None:
        if not self._file.exists():
            _make_log(self._folder, [])

    def add(self, event: Mapping[str, Any]) -> None:
        record_file.append(self._file, JournalRecord(dict(event)), flush=True)

    def events(self) -> list[dict[str, Any]]:
        return [record.head for record in record_file.read(self._file)]

    def repair(self) -> None:
        """Rewrites a damaged log with the events that can still be read."""
        records, lost_bytes = record_file.salvage(self._file)
        # Any of the lost events may have been a join, whose number must not be given out again.
        joins = [JournalRecord({"type": "join"})] * (lost_bytes // record_file.FRAME_BYTES)
        record_file.replace(self._file, [*records, *joins])

    def touch(self) -> None:
        self._file.touch()

    def touched_at(self) -> float:
        return self._file.stat().st_mtime

    def model(self, number: str) -> ModelLog:
        return ModelLog(self._folder / number)

    def models(self) -> dict[int, ModelLog]:
        folders = [file.parent for file in self._folder.glob(f"*/{_LOG}")]
        return {
            int(folder.name): ModelLog(folder)
            for folder in folders
            if re.fullmatch("-?[0-9]+", folder.name)
        }

    def set_aside(self) -> Path:
        (kept := self._folder.parent / "kept").mkdir(exist_ok=True)
        return self._folder.rename(kept / self.id)

    def delete(self) -> None:
        shutil.rmtree(self._folder.rename(self._folder.with_suffix(PARTIAL_SUFFIX)))


class JournalFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        marker = folder / "format"
        try:
            if not marker.exists():
                folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
                record_file.replace(marker, [JournalRecord({"format_version": FORMAT_VERSION})])
                fsync_path(folder.parent)
            version = next(record_file.read(marker), JournalRecord({})).head.get("format_version")
        except OSError as error:
            raise UserError(f"cannot use the journal in {folder}: {error.strerror}") from error
        except UserError:
            version = None
        if not isinstance(version, int):
            raise UserError(
                f"{marker} is damaged. If the journal is from this release, delete that file"
            )
        check_format_version(folder, version, FORMAT_VERSION)
        if version < FORMAT_VERSION:
            with contextlib.suppress(OSError):  # on a full disk, the next start does it
                record_file.replace(marker, [JournalRecord({"format_version": FORMAT_VERSION})])
        for leftover in folder.glob(f"*{PARTIAL_SUFFIX}/"):
            shutil.rmtree(leftover)
        self.in_flight_log = InFlightLog(folder / "running")

    def session(self, session_id: str) -> SessionLog:
        return SessionLog(self._folder / session_id)

    def sessions(self) -> list[SessionLog]:
        return [SessionLog(file.parent) for file in sorted(self._folder.glob(f"*/{_LOG}"))]


def _head(kind: str, index: int, ticket: RequestKey) -> dict[str, Any]:
    return {"type": kind, "index": index, "ticket": dataclasses.asdict(ticket)}


def _make_log(folder: Path, records: list[JournalRecord]) -> None:
    folder.mkdir(exist_ok=True)
    record_file.replace(folder / _LOG, records)
    fsync_path(folder.parent)
