"""The journal's files: what a crash leaves, damage, and each released format.

Never regenerate a stored journal.
"""

import asyncio
import base64
import contextlib
import json
import os
from pathlib import Path

import pytest
import tinker

from tests.engine.journal.restarting import RestartableServer
from tests.server import sdk
from tinsmith.core.errors import UserError
from tinsmith.store.journal import record_file
from tinsmith.store.journal.in_flight_log import InFlightLog
from tinsmith.store.journal.logs import JournalFolder, LogBase, PublishedSampler
from tinsmith.store.journal.record_file import JournalRecord
from tinsmith.store.store import Store

RECORDS = [
    JournalRecord({"n": 0}, b"first"),
    JournalRecord({"n": 1}),
    JournalRecord({"n": 2}, b"\0last\0"),
]
SESSION = "5e551011-0000-4000-8000-000000000001"


@pytest.fixture
def file(tmp_path):
    record_file.replace(tmp_path / "log", RECORDS)
    return tmp_path / "log"


@pytest.mark.parametrize("padding", [b"", bytes(4096)], ids=["cut", "zeros"])
def test_an_unfinished_last_record_is_dropped_wherever_it_ends_and_the_next_follows_on(
    file, padding
):
    whole = file.read_bytes()
    record_file.append(file, JournalRecord({"n": 3}, b"torn"), flush=False)
    longer = file.read_bytes()
    for length in range(len(whole), len(longer)):
        file.write_bytes(longer[:length] + padding)
        assert list(record_file.read(file)) == RECORDS
        assert file.read_bytes() == whole


def test_a_changed_byte_before_the_last_record_is_an_error_and_nothing_is_cut(file):
    whole = file.read_bytes()
    for position in range(whole.index(b"first") + 5):
        damaged = whole[:position] + bytes([whole[position] ^ 0x40]) + whole[position + 1 :]
        file.write_bytes(damaged)
        with pytest.raises(UserError, match="log is damaged at byte 0"):
            list(record_file.read(file))
        assert file.read_bytes() == damaged


def test_an_append_that_fails_leaves_the_file_as_it_was(file, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    whole = file.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        record_file.append(file, RECORDS[0], flush=True)
    assert file.read_bytes() == whole


def test_the_in_flight_log_stays_small_and_keeps_what_is_running(tmp_path):
    with contextlib.closing(InFlightLog(tmp_path / "running")) as log:
        log.set("long", 2)
        for index in range(30_000):
            log.set(f"{index}", 1)
            log.set(f"{index}", 0)
        assert len((tmp_path / "running").read_text().splitlines()) < 21_000
        assert InFlightLog(tmp_path / "running").counts == {"long": 2}


def test_a_newer_journal_is_refused_by_name(tmp_path):
    record_file.replace(tmp_path / "format", [JournalRecord({"format_version": 99})])
    with pytest.raises(UserError, match="has format version 99, and this release reads up to"):
        JournalFolder(tmp_path)


def test_format_1_opens_and_replays(model_folder, tmp_path):
    journal = tmp_path / "data" / "journal"
    for name, lines in json.loads(Path(__file__).with_name("journal-1.json").read_text()).items():
        (journal / name).parent.mkdir(parents=True, exist_ok=True)
        (journal / name).write_bytes(base64.b64decode("".join(lines)))
    published = (
        PublishedSampler(f"{SESSION}:sample:1", False, "b" * 32),
        PublishedSampler(f"{SESSION}:sample:2", True, None),
    )
    trimmed = LogBase(
        5,
        "a" * 32,
        failed_passes=1,
        last_number=4,
        published=published,
        newest=f"{SESSION}:sample:1",
    )
    assert JournalFolder(journal).session(SESSION).model("1").read().base == trimmed

    with contextlib.closing(Store(tmp_path / "data")) as store:
        asyncio.run(store.records.open_session(SESSION, {}, "local"))
    (tmp_path / "model").symlink_to(model_folder)  # the name that the journal has for it
    with RestartableServer(model_folder, tmp_path, setup=os.chdir) as server, server.http() as http:
        replies = [
            http.post("retrieve_future", json={"request_id": f"{SESSION}:train:0:{n}"})
            for n in (1, 3)
        ]
        joined = http.post(
            "join_sampling_session", json={"sampling_session_id": f"{SESSION}:sample:0"}
        )
        assert replies[0].content == b"reply"
        assert joined.json()["client_counter"] == 2
        with server.connect() as service:
            replayed = service.create_training_client_from_state(replies[1].json()["path"]).result()
            fresh = service.create_lora_training_client(server.model, rank=2, seed=7).result()
            fresh.forward_backward([sdk.datum()], "cross_entropy")
            fresh.optim_step(tinker.AdamParams(learning_rate=0.01))
            sdk.assert_same(sdk.trainer_logprobs(replayed), sdk.trainer_logprobs(fresh))
