"""`tinsmith copy-database`, between real SQLite and PostgreSQL databases."""

import asyncio
import contextlib
import sys

import pytest
import sqlalchemy as sa

from tests.store.helpers import (
    PATH,
    connect,
    load_released_database,
    loaded_value,
    save,
    store_with_run,
)
from tests.store.services import PASSWORD
from tinsmith import cli
from tinsmith.store.db import copy
from tinsmith.store.store import Store

METADATA = {"note": "nul\0 and \ud800"}


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def run_command(data, monkeypatch):
    """Returns a function that runs the command, and returns its exit status or error message."""

    def run_command(*arguments):
        command = ["tinsmith", "copy-database", *arguments, "--data-dir", str(data)]
        monkeypatch.setattr(sys, "argv", command)
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        assert PASSWORD not in str(stopped.value.code)
        return stopped.value.code

    return run_command


def dump(url):
    """Returns every row of every table, as the driver reads it."""
    with connect(url) as connection:
        tables = sa.inspect(connection).get_table_names()
        return {name: connection.exec_driver_sql(f"SELECT * FROM {name}").all() for name in tables}


def test_a_copy_to_postgres_and_back_has_every_row(
    run_command, data, postgres, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(copy, "_BATCH_ROWS", 2)
    with store_with_run(data) as store:
        save(store, 10, metadata=METADATA, ttl_seconds=3600)
        for number in range(5):
            store.records.buffer_sampler(f"sampler-{number}", "session", "base", None)
    url = postgres.new_database()
    assert run_command(url) == 0
    output = capsys.readouterr().out
    assert "sessions: 1, runs: 1, samplers: 5, checkpoints: 1" in output
    assert PASSWORD not in output
    with contextlib.closing(Store(data, database_url=url)) as moved:
        assert loaded_value(moved) == 10
        assert asyncio.run(moved.find(PATH)).metadata == METADATA

    assert run_command(f"sqlite:///{tmp_path}/back.db", "--from", url) == 0
    assert dump(f"sqlite:///{tmp_path}/back.db") == dump(f"sqlite:///{data}/tinsmith.db")


def test_an_old_source_is_left_as_it_was_and_its_copy_is_upgraded(
    run_command, database_url, tmp_path
):
    load_released_database(database_url, revision=1)
    before = dump(database_url)
    target = f"sqlite:///{tmp_path}/copy.db"
    assert run_command(target, "--from", database_url) == 0
    assert dump(database_url) == before
    assert [session.owner for session in dump(target)["sessions"]] == ["local"]


def test_a_target_with_rows_is_never_overwritten(run_command, data, database_url):
    with store_with_run(data):
        pass
    load_released_database(database_url, revision=1)
    before = dump(database_url)
    assert "already has sessions, and is never overwritten" in run_command(database_url)
    assert dump(database_url) == before


def test_a_database_that_a_server_uses_is_neither_source_nor_target(
    run_command, data, database_url, tmp_path
):
    Store(data).close()
    with store_with_run(tmp_path / "server", database_url=database_url):
        error = run_command(f"sqlite:///{tmp_path}/copy.db", "--from", database_url)
        assert error.startswith("error: a server is using")
        assert error.endswith("Stop it first")
        assert not (tmp_path / "copy.db").exists()
        assert "a server is using it" in run_command(database_url)


def test_a_link_to_a_database_shares_its_lock(run_command, data, tmp_path):
    (tmp_path / "link.db").symlink_to(data / "tinsmith.db")
    link = f"sqlite:///{tmp_path}/link.db"
    with store_with_run(data):
        error = run_command(f"sqlite:///{tmp_path}/copy.db", "--from", link)
        assert str(error).startswith("error: a server is using")
    assert "is the source itself" in run_command(link)


def test_a_copy_that_fails_midway_leaves_the_target_empty(run_command, data, postgres):
    with store_with_run(data) as store:
        save(store, 10)
    # SQLite enforces foreign keys only on request, so another program can leave an orphan.
    with connect(f"sqlite:///{data}/tinsmith.db") as connection:
        connection.exec_driver_sql("UPDATE checkpoints SET run_id = 'gone'")
    url = postgres.new_database()
    assert "violates foreign key constraint" in run_command(url)
    assert dump(url) == {}


def test_another_programs_database_is_left_exactly_as_it_was(run_command, data, tmp_path):
    Store(data).close()
    file = tmp_path / "foreign.db"
    with connect(f"sqlite:///{file}") as connection:
        connection.exec_driver_sql("CREATE TABLE models (id INTEGER)")
    file.chmod(0o664)
    before = file.read_bytes(), file.stat().st_mode
    assert "belongs to another program" in run_command(f"sqlite:///{file}")
    assert (file.read_bytes(), file.stat().st_mode) == before
    assert list(tmp_path.glob("foreign.db*")) == [file]


def test_bad_arguments_get_one_clear_line(run_command, data, postgres, tmp_path):
    empty = postgres.new_database()
    assert "there is no Tinsmith database at" in run_command(empty)
    assert not data.exists()
    Store(data).close()
    foreign = f"sqlite:///{tmp_path}/foreign.db"
    with connect(foreign) as connection:
        connection.exec_driver_sql("CREATE TABLE models (id INTEGER)")
    for arguments, message in [
        ([foreign], "belongs to another program"),
        ([f"sqlite:///{data}/tinsmith.db"], "is the source itself"),
        ([empty.replace(PASSWORD, f"{PASSWORD}2")], "password authentication failed"),
        (["copy.db"], "the target URL must be sqlite:///FILE"),
        ([empty, "--from", "old.db"], "--from must be sqlite:///FILE"),
        ([foreign, "--from", empty], "there is no Tinsmith database at postgresql://"),
    ]:
        error = run_command(*arguments)
        assert message in error, error
        assert "\n" not in error, error
    assert dump(empty) == {}
