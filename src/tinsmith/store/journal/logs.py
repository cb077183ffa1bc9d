"""The journal's folder, with a log for each session and for each of its models.

    format            the version of the journal's format
    running           the `InFlightLog`
    SESSION/log       the session's events
    SESSION/N/log     model N's `LogBase`, and then its commands and their outcomes
    SESSION/N/ID/     a checkpoint that the base names: the model's state, or published weights
    kept/SESSION/     a finished session that has a model which could not be rebuilt

Every method here blocks, so call it off the event loop.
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
from typing import Any, NamedTuple

from tinsmith.core.commands import Command, EncodedReply, RequestKey
from tinsmith.core.errors import UserError, check_format_version, translate_os_errors
from tinsmith.store.journal import record_file
from tinsmith.store.journal.in_flight_log import InFlightLog
from tinsmith.store.journal.record_file import JournalRecord
from tinsmith.system.files import PARTIAL_SUFFIX, fsync_path
from tinsmith.system.permissions import PRIVATE_FOLDER

# Version 2 added whether a model has unsaved steps. Version 3 added a new model's LoRA options, and
# the quantization of a session's base models.
FORMAT_VERSION = 3

_LOG = "log"


@dataclass(frozen=True)
class PublishedSampler:
    """A sampling client that a model created. The field names are stored in the journal."""

    sampler_id: str
    in_flight: bool
    folder: str | None  # The folder of its weights, or None once they have expired.


@dataclass(frozen=True)
class LogBase:
    """The first record of a model's log: the model as it was after command `index`.

    A replay starts from here. The field names are stored in the journal.
    """

    index: int = 0
    # The folder of the model's snapshot. It is None if the log still has every command.
    state: str | None = None
    # The number of `forward_backward` requests that have failed since the last optimizer step.
    failed_passes: int = 0
    # The highest of the client's sequence numbers among the commands that have been trimmed.
    last_number: int | None = None
    # The model's sampling clients, least recently used first.
    published: tuple[PublishedSampler, ...] = ()
    # The id of the sampling client with fixed weights that was created last.
    newest: str | None = None
    # The index of the last optimizer step, or 0 if there was none. Format 1 does not record it.
    last_step: int | None = None
    # The index of the last command that left the model's state in a checkpoint.
    last_save: int = 0


@dataclass
class ModelLogContents:
    """All that a model's log holds. Commands and outcomes are keyed by the command's index."""

    base: LogBase
    commands: dict[int, Command] = field(default_factory=dict)
    outcomes: dict[int, tuple[RequestKey, EncodedReply]] = field(default_factory=dict)


class _PendingRecord(NamedTuple):
    record: JournalRecord
    flush: bool


class ModelLog:
    """One model's log, and the checkpoint folders beside it. Calls must not overlap."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file = folder / _LOG
        self._pending: list[_PendingRecord] = []

    def add_command(self, index: int, command: Command) -> None:
        """Appends a command, and flushes it to disk."""
        self.write_pending()
        if not self._file.exists():
            _create_log(self.folder, [JournalRecord({"type": "base"})])
        head = _record_head("command", index, command.key)
        head |= {"model_id": command.model_id, "kind": command.kind, "effect": command.effect}
        record_file.append(self._file, JournalRecord(head, command.body), flush=True)

    def add_outcome(self, index: int, key: RequestKey, reply: EncodedReply, *, flush: bool) -> None:
        """Appends a command's outcome.

        If the write fails, the outcome stays pending, and no later record is written before it.
        """
        head = _record_head("outcome", index, key) | {"json": not isinstance(reply, bytes)}
        body = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self._pending.append(_PendingRecord(JournalRecord(head, body), flush))
        self.write_pending()

    def write_pending(self) -> None:
        """Appends the outcomes that could not be written earlier."""
        while self._pending:
            pending = self._pending[0]
            record_file.append(self._file, pending.record, flush=pending.flush)
            del self._pending[0]

    def read(self) -> ModelLogContents:
        """Reads the whole log, or raises `UserError` if it is damaged."""
        records = record_file.read(self._file)
        first = next(records, None)
        if first is None:
            raise UserError(f"{_LOG} is empty")
        contents = ModelLogContents(_parse_base(first.head))
        for head, body in records:
            index = head["index"]
            key = _request_key(head)
            if head["type"] == "command":
                command = Command(key, head["model_id"], head["kind"], head["effect"], body)
                contents.commands[index] = command
            else:
                reply = json.loads(body) if head["json"] else body
                contents.outcomes[index] = (key, reply)
        return contents

    def trim(self, base: LogBase, is_wanted: Callable[[str], bool]) -> None:
        """Rewrites the log to start from `base`, without the commands that it includes.

        The outcomes of those commands go too, unless `is_wanted(request_id)` says that a client
        may still ask for one.
        """

        def should_keep(record: JournalRecord) -> bool:
            head = record.head
            if head["index"] > base.index:
                return True
            return head["type"] == "outcome" and is_wanted(_request_key(head).request_id)

        base_record = JournalRecord({"type": "base", **dataclasses.asdict(base)})
        after_old_base = itertools.islice(record_file.read(self._file), 1, None)
        remaining = filter(should_keep, after_old_base)
        record_file.replace(self._file, itertools.chain([base_record], remaining))

    def delete_unused_folders(self, base: LogBase) -> None:
        """Deletes the checkpoint folders that `base` does not name."""
        in_use = {_LOG, base.state, *(sampler.folder for sampler in base.published)}
        for entry in self.folder.iterdir():
            if entry.name not in in_use:
                shutil.rmtree(entry, ignore_errors=True)

    def checkpoint_folders(self) -> list[Path]:
        """Returns the complete checkpoint folders beside the log."""
        return [
            entry
            for entry in self.folder.iterdir()
            if entry.is_dir() and entry.suffix != PARTIAL_SUFFIX
        ]

    def new_folder(self) -> Path:
        """Returns an unused path for a checkpoint beside the log."""
        return self.folder / uuid.uuid4().hex


class SessionLog:
    """One session's log of events, and the logs of its models."""

    def __init__(self, folder: Path) -> None:
        self.id = folder.name
        self._folder = folder
        self._file = folder / _LOG

    def create(self) -> None:
        """Creates an empty log, unless there is one."""
        if not self._file.exists():
            _create_log(self._folder, [])

    def add(self, event: Mapping[str, Any]) -> None:
        """Appends an event, and flushes it to disk."""
        record_file.append(self._file, JournalRecord(dict(event)), flush=True)

    def events(self) -> list[dict[str, Any]]:
        """Reads all events, or raises `UserError` if the log is damaged."""
        return [record.head for record in record_file.read(self._file)]

    def repair(self) -> None:
        """Rewrites a damaged log with the events that can still be read."""
        records, lost_bytes = record_file.salvage(self._file)
        # Any of the lost events may have been a join, whose number must not be given out again.
        max_lost_events = lost_bytes // record_file.FRAME_BYTES
        joins = [JournalRecord({"type": "join"})] * max_lost_events
        record_file.replace(self._file, [*records, *joins])

    def touch(self) -> None:
        """Records that the session was active just now."""
        self._file.touch()

    def touched_at(self) -> float:
        """Returns when the session was last active, in seconds since the epoch."""
        return self._file.stat().st_mtime

    def model(self, number: str) -> ModelLog:
        return ModelLog(self._folder / number)

    def models(self) -> dict[int, ModelLog]:
        """Returns the logs of the session's models, by their numbers."""
        folders = [file.parent for file in self._folder.glob(f"*/{_LOG}")]
        return {
            int(folder.name): ModelLog(folder)
            for folder in folders
            if re.fullmatch("-?[0-9]+", folder.name)
        }

    def set_aside(self) -> Path:
        """Moves the session's folder under `kept`, where it is not replayed, and returns where."""
        kept_folder = self._folder.parent / "kept"
        kept_folder.mkdir(exist_ok=True)
        return self._folder.rename(kept_folder / self.id)

    def delete(self) -> None:
        """Deletes the session's folder. It is renamed first, so a crash leaves no part in use."""
        partial = self._folder.rename(self._folder.with_suffix(PARTIAL_SUFFIX))
        shutil.rmtree(partial)


class JournalFolder:
    """The journal's folder. Opening it creates it, or checks its format and clears leftovers."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._format_file = folder / "format"
        with translate_os_errors(f"cannot use the journal in {folder}"):
            if not self._format_file.exists():
                folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
                self._write_format_version()
                fsync_path(folder.parent)
            version = self._read_format_version()
        check_format_version(folder, version, FORMAT_VERSION)
        if version < FORMAT_VERSION:
            with contextlib.suppress(OSError):  # On a full disk, the next start does it.
                self._write_format_version()
        for leftover in folder.glob(f"*{PARTIAL_SUFFIX}/"):
            shutil.rmtree(leftover)
        self.in_flight_log = InFlightLog(folder / "running")

    def session(self, session_id: str) -> SessionLog:
        return SessionLog(self._folder / session_id)

    def sessions(self) -> list[SessionLog]:
        """Returns the logs of all sessions that have not finished."""
        return [SessionLog(file.parent) for file in sorted(self._folder.glob(f"*/{_LOG}"))]

    def _write_format_version(self) -> None:
        record_file.replace(self._format_file, [JournalRecord({"format_version": FORMAT_VERSION})])

    def _read_format_version(self) -> int:
        try:
            record = next(record_file.read(self._format_file), None)
        except UserError:
            record = None
        version = record.head.get("format_version") if record else None
        if not isinstance(version, int):
            raise UserError(
                f"{self._format_file} is damaged. "
                "If the journal is from this release, delete that file"
            )
        return version


def _record_head(record_type: str, index: int, key: RequestKey) -> dict[str, Any]:
    # The format's name for a `RequestKey` is "ticket".
    return {"type": record_type, "index": index, "ticket": dataclasses.asdict(key)}


def _request_key(head: Mapping[str, Any]) -> RequestKey:
    return RequestKey(**head["ticket"])


def _parse_base(head: Mapping[str, Any]) -> LogBase:
    fields = {name: value for name, value in head.items() if name != "type"}
    published = tuple(PublishedSampler(**sampler) for sampler in fields.pop("published", ()))
    return LogBase(**fields, published=published)


def _create_log(folder: Path, records: list[JournalRecord]) -> None:
    folder.mkdir(exist_ok=True)
    record_file.replace(folder / _LOG, records)
    fsync_path(folder.parent)
