import asyncio
import contextlib
import errno
import json
import sqlite3

import numpy as np
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tinsmith.core.checkpoints import CheckpointPath, SaveOptions
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.core.weights import ModelSpec, ModelState, OptimizerState, Weights
from tinsmith.store import Store, database, files

PATH = CheckpointPath("run", "weights", "best")
SPEC = ModelSpec(rank=2, seed=2**70, train_mlp=False)
NAME = "layer.lora_A.weight"


def state(value):
    weights, first, second = ({NAME: np.full((2, 3), value + offset, np.float32)} for offset in range(3))
    return ModelState(Weights(SPEC, weights), OptimizerState(7, first, second))


@pytest.fixture
def clock():
    return [1000.0]


@pytest.fixture
def store(tmp_path, clock):
    with contextlib.closing(Store(tmp_path, lambda: clock[0])) as store:
        asyncio.run(store.records.open_session("session", {}))
        asyncio.run(store.records.add_run("run", "session", "base", SPEC, {}))
        yield store


def save(store, value, path=PATH, **options):
    asyncio.run(store.save(path, "base", state(value), SaveOptions(**options)))


def load(store):
    return asyncio.run(store.load(PATH, optimizer=True))


def folders(tmp_path):
    return list((tmp_path / "checkpoints").iterdir())


def test_a_checkpoint_opens_whole_after_a_restart(store, tmp_path):
    save(store, 10)
    store.close()
    (tmp_path / "checkpoints" / "cut-short.partial").mkdir()
    with contextlib.closing(Store(tmp_path)) as again:
        loaded = load(again)
    parts = loaded.weights.tensors, loaded.optimizer.exp_avg, loaded.optimizer.exp_avg_sq
    assert [part[NAME].tolist() for part in parts] == [[[value] * 3] * 2 for value in (10, 11, 12)]
    assert (loaded.weights.spec, loaded.optimizer.steps, len(folders(tmp_path))) == (SPEC, 7, 1)


def test_a_checkpoint_is_replaced_only_on_request_and_only_by_a_whole_one(store, tmp_path, monkeypatch):
    def full_disk(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    save(store, 10)
    with pytest.raises(UserError, match="already exists"):
        save(store, 20)
    with monkeypatch.context() as patch:
        patch.setattr(files, "_flush", full_disk)
        with pytest.raises(UserError, match="No space left"):
            save(store, 30, overwrite=True)
    assert (load(store).weights.tensors[NAME][0, 0], len(folders(tmp_path))) == (10, 1)
    save(store, 40, overwrite=True)
    assert (load(store).weights.tensors[NAME][0, 0], len(folders(tmp_path))) == (40, 1)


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
def test_a_damaged_or_newer_checkpoint_is_refused_by_name(store, tmp_path, file, content, message):
    save(store, 10)
    (folders(tmp_path)[0] / file).write_text(content)
    with pytest.raises(UserError, match=f"{PATH}.*{message}"):
        load(store)


def test_a_data_folder_has_one_owner(store, tmp_path):
    with pytest.raises(UserError, match="another server"):
        Store(tmp_path)


def test_a_newer_database_is_refused(tmp_path):
    Store(tmp_path).close()
    with contextlib.closing(sqlite3.connect(tmp_path / "tinsmith.db")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(UserError, match="newer release"):
        Store(tmp_path)


def test_the_migrations_make_the_tables_that_the_code_uses(tmp_path):
    engine = database.open_database(tmp_path / "fresh.db")
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), database.metadata) == []
    engine.dispose()
