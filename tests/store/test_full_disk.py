"""A limit on the size of files makes real writes fail, as a full disk does."""

import asyncio
import contextlib
import resource

import pyrage
import pytest

from tests.store.helpers import PATH, loaded_value, save, store_with_run
from tinsmith.core.checkpoints import CheckpointPath, SaveOptions
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.engine.checkpoints import CheckpointManager

OTHER = CheckpointPath("run", "external_weights", "other")


@contextlib.contextmanager
def files_up_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def store(tmp_path):
    with store_with_run(tmp_path) as store:
        save(store, 10, columns=2**17)
        yield store
        assert (loaded_value(store), len(list((tmp_path / "checkpoints").iterdir()))) == (10, 1)
        with pytest.raises(NotFoundError):
            asyncio.run(store.find(OTHER))


def test_a_save_that_does_not_fit_says_so_and_leaves_the_old_checkpoint(store):
    with (
        files_up_to(2**21),
        pytest.raises(UserError, match=f"^the server could not write {PATH}: File too large$"),
    ):
        save(store, 20, columns=2**17, overwrite=True)


def test_an_encrypted_save_that_does_not_fit_says_so(store, tmp_path):
    (source,) = (tmp_path / "checkpoints").iterdir()
    options = SaveOptions(recipients=(str(pyrage.x25519.Identity.generate().to_public()),))
    with (
        files_up_to(2**21),
        pytest.raises(UserError, match=f"could not write {OTHER}: [^/]*File too large[^/]*$"),
    ):
        asyncio.run(store.save_folder(OTHER, source, options))


def test_a_copy_that_does_not_fit_leaves_no_run_or_session(store):
    with files_up_to(100), pytest.raises(UserError, match="File too large"):
        asyncio.run(CheckpointManager(None, store).copy(PATH, None, None, "key", "local"))
    assert [session.id for session in asyncio.run(store.records.sessions("local", 10, 0))] == [
        "session"
    ]


def test_a_database_that_cannot_grow_says_so_keeps_no_files_and_recovers(store, tmp_path):
    with files_up_to((tmp_path / "tinsmith.db-wal").stat().st_size):
        with pytest.raises(
            UserError, match=r"^the server could not use its database: disk I/O error$"
        ):
            save(store, 20, OTHER)
        assert loaded_value(store) == 10
    asyncio.run(store.registry.set_ttl(PATH, 3600))
    assert asyncio.run(store.find(PATH)).expires_at is not None
