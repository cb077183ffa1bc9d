"""The store keeps the database and the checkpoints' files consistent, whatever fails."""

import asyncio
import contextlib
import errno
import json
import threading

import pytest

from tests.store.helpers import NAME, PATH, SPEC, load, loaded_value, save, state, store_with_run
from tinsmith.core.checkpoints import CheckpointPath, SaveOptions
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.store.checkpoints import files
from tinsmith.store.store import Store


@pytest.fixture
def clock():
    return [1000.0]


@pytest.fixture
def store(tmp_path, clock, database_url):
    with store_with_run(tmp_path, lambda: clock[0], database_url=database_url) as store:
        yield store


# For the tests of files, in which the database's dialect plays no part.
sqlite_only = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def folders(tmp_path):
    return list((tmp_path / "checkpoints").iterdir())


def test_a_checkpoint_opens_after_a_restart(store, tmp_path, database_url):
    save(store, 10)
    store.close()
    (tmp_path / "checkpoints" / "cut-short.partial").mkdir()
    with contextlib.closing(Store(tmp_path, database_url=database_url)) as again:
        loaded = load(again)
    parts = loaded.weights.tensors, loaded.optimizer.exp_avg, loaded.optimizer.exp_avg_sq
    assert [part[NAME].tolist() for part in parts] == [[[value] * 3] * 2 for value in (10, 11, 12)]
    assert (loaded.weights.spec, loaded.optimizer.steps, len(folders(tmp_path))) == (SPEC, 7, 1)


def test_a_checkpoint_is_replaced_only_on_request_and_only_by_a_complete_one(
    store, tmp_path, monkeypatch
):
    def full_disk(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    save(store, 10)
    with pytest.raises(UserError, match="already exists"):
        save(store, 20)
    with monkeypatch.context() as patch:
        patch.setattr("tinsmith.system.files.fsync_path", full_disk)
        with pytest.raises(UserError, match="No space left"):
            save(store, 30, overwrite=True)
    assert (loaded_value(store), len(folders(tmp_path))) == (10, 1)
    save(store, 40, overwrite=True)
    assert (loaded_value(store), len(folders(tmp_path))) == (40, 1)


def test_a_save_that_is_repeated_with_its_id_is_made_once(store, tmp_path):
    # These are the files of an attempt that crashed before it added its row.
    files.write_checkpoint(tmp_path / "checkpoints" / ("a" * 32), "base", state(5))
    for value in (10, 20):
        save(store, value, id="a" * 32)
    assert loaded_value(store) == 10
    assert [folder.name for folder in folders(tmp_path)] == ["a" * 32]


def test_a_sampler_is_recorded_once_until_it_is_forgotten(store):
    for sampler_id in ("kept", "kept", "gone", "gone"):
        store.records.buffer_sampler(sampler_id, "session", "base", None)
        asyncio.run(store.records.flush())
    store.records.buffer_sampler("brief", "session", "base", None)
    store.records.buffer_sampler_deletions(["gone", "brief", "unknown"])
    assert asyncio.run(store.records.run_and_sampler_ids("session")) == (["run"], ["kept"])


def test_a_checkpoint_expires_and_the_next_save_frees_its_space(store, tmp_path, clock):
    save(store, 10, ttl_seconds=3600)
    clock[0] += 3599
    load(store)
    clock[0] += 1
    with pytest.raises(NotFoundError, match="expired"):
        load(store)
    save(store, 20, CheckpointPath("run", "weights", "other"))
    assert len(folders(tmp_path)) == 1


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tinsmith.json", json.dumps({"format_version": 99}), "format version 99"),
        ("tinsmith.json", "{", "tinsmith.json is damaged"),
        ("adapter_model.safetensors", "", "adapter_model.safetensors cannot be read"),
        ("optimizer.safetensors", "cut short", "optimizer.safetensors cannot be read"),
    ],
)
@sqlite_only
def test_a_damaged_or_newer_checkpoint_is_refused_by_name(store, tmp_path, file, content, message):
    save(store, 10)
    (folders(tmp_path)[0] / file).write_text(content)
    with pytest.raises(UserError, match=f"{PATH}.*{message}"):
        load(store)


@sqlite_only
def test_a_missing_file_is_named_without_its_folder(store, tmp_path):
    save(store, 10)
    (folders(tmp_path)[0] / files.OPTIMIZER).unlink()
    with pytest.raises(
        UserError, match=r"optimizer\.safetensors cannot be read: No such file or directory$"
    ):
        load(store)


@sqlite_only
def test_a_data_folder_has_one_owner(store, tmp_path):
    with pytest.raises(UserError, match="another server"):
        Store(tmp_path)


def test_a_checkpoints_base_has_one_owner_who_removes_only_its_own_leftovers(tmp_path):
    theirs = tmp_path / "base" / "notes.partial"
    ours = tmp_path / "base" / f"{'a' * 32}.partial"
    for folder in (theirs, ours):
        folder.mkdir(parents=True)
    with contextlib.closing(Store(tmp_path / "first", checkpoints_base=f"{tmp_path}/base")):
        assert (theirs.exists(), ours.exists()) == (True, False)
        with pytest.raises(UserError, match=r"another server.*--checkpoints-base"):
            Store(tmp_path / "second", checkpoints_base=f"{tmp_path}/base")


def test_buffered_writes_are_flushed_when_the_store_closes(store, tmp_path, clock, database_url):
    clock[0] = 2000.0
    store.records.buffer_request_time("run")
    store.records.buffer_sampler("sampler", "session", "base", None)
    store.close()
    with contextlib.closing(Store(tmp_path, database_url=database_url)) as again:
        assert asyncio.run(again.records.run("run")).last_request_at == 2000
        assert asyncio.run(again.records.run_and_sampler_ids("session")) == (["run"], ["sampler"])


def test_a_deleted_checkpoints_files_stay_until_their_last_reader_is_done(store, tmp_path):
    async def run():
        async with store.hold(PATH) as checkpoint:
            async with store.hold(PATH):
                await store.delete(PATH)
            return await store.read(checkpoint, optimizer=True)

    save(store, 10)
    assert asyncio.run(run()).weights.tensors[NAME][0, 0] == 10
    store.close()
    assert folders(tmp_path) == []


def test_many_stalled_saves_hold_up_no_other_checkpoint(store, monkeypatch):
    write = files.write_checkpoint
    released = threading.Event()

    def stalling(folder, base_model, state, path):
        released.wait(60 if "big" in path else 0)
        write(folder, base_model, state, path)

    async def run():
        paths = [CheckpointPath("run", "weights", f"big{number}") for number in range(20)]
        big = [
            asyncio.create_task(store.save(path, "base", state(0), SaveOptions())) for path in paths
        ]
        await store.save(PATH, "base", state(10), SaveOptions())
        async with store.hold(PATH) as checkpoint:
            await store.read(checkpoint, optimizer=True)
        await store.delete(PATH)
        assert not any(task.done() for task in big)
        released.set()
        await asyncio.gather(*big)

    monkeypatch.setattr(files, "write_checkpoint", stalling)
    asyncio.run(run())


@sqlite_only
def test_a_copy_to_another_file_system_has_files_of_its_own(store, tmp_path, monkeypatch):
    def no_link(source, target):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    save(store, 10, CheckpointPath("run", "weights", "source"))
    (source,) = folders(tmp_path)
    monkeypatch.setattr("os.link", no_link)
    asyncio.run(store.save_folder(PATH, source, SaveOptions()))
    assert load(store).optimizer.exp_avg[NAME][0, 0] == 11
    assert (source / files.OPTIMIZER).stat().st_nlink == 1
