"""What must be the same on SQLite and PostgreSQL, and what only PostgreSQL can suffer."""

import asyncio
import contextlib
import math
import re
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tests.store.helpers import PATH, SPEC, connect, loaded_value, save, store_with_run
from tests.store.services import PASSWORD
from tinsmith.core.errors import NotFoundError, UserError
from tinsmith.store.db import database, tables
from tinsmith.store.db.database import Database
from tinsmith.store.store import Store

AWKWARD_STRINGS = ["nul\0", "\ud800 lone", "\uffff0041", "\\u0000 \\\0", "é 😀 %s :a '\""]


def error_on_opening(folder, url):
    """Returns all that could be printed of the error with which the store fails to open."""
    with pytest.raises(UserError) as caught:
        Store(folder, database_url=url)
    return "".join(traceback.format_exception(caught.value))


def test_the_migrations_make_the_tables_that_the_code_uses(tmp_path, database_url):
    Database(tmp_path, database_url).close()
    with connect(database_url) as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []


def test_a_newer_database_is_refused_by_name(tmp_path, database_url):
    Database(tmp_path, database_url).close()
    with connect(database_url) as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    assert re.search(
        "newer release.*revision 9999.*up to 0", error_on_opening(tmp_path, database_url)
    )


def test_a_database_of_another_program_is_left_alone(tmp_path, database_url):
    with connect(database_url) as connection:
        connection.exec_driver_sql("CREATE TABLE models (id INTEGER)")
    assert "another program" in error_on_opening(tmp_path, database_url)
    with connect(database_url) as connection:
        assert sa.inspect(connection).get_table_names() == ["models"]


def test_a_database_has_one_server_at_a_time(tmp_path, database_url):
    with store_with_run(tmp_path / "first", database_url=database_url):
        error = error_on_opening(tmp_path / "second", database_url)
        assert re.search("another server.*--database-url", error)
    Store(tmp_path / "second", database_url=database_url).close()


def test_any_text_and_any_integer_come_back_as_they_were(tmp_path, database_url):
    async def check(records):
        for text in AWKWARD_STRINGS:
            metadata = {text: [text, 2**70, 1e300, None]}
            await records.open_session(text, {"project_id": text, "user_metadata": metadata})
            await records.add_run(text, text, text, SPEC, metadata)
            await records.finish_session(text, text, text)
        for text in AWKWARD_STRINGS:
            session = await records.session(text)
            (run,), total = await records.runs("local", 2**40, 0, text)
            assert session.metadata == run.metadata == {text: [text, 2**70, 1e300, None]}
            assert await records.owner(text) == "local"
            assert await records.owner(text * 2) is None
            assert session.project == session.finish_detail == run.id == text
            assert run.spec == SPEC
            assert total == 1
            with pytest.raises(NotFoundError):
                await records.run(text * 2)
        assert await records.runs("local", 1, 2**40, None) == ([], len(AWKWARD_STRINGS) + 1)
        with pytest.raises(UserError, match="NaN"):
            await records.open_session("nan", {"user_metadata": {"loss": math.nan}})

    with store_with_run(tmp_path, database_url=database_url) as store:
        asyncio.run(check(store.records))
        save(store, 10, metadata={"note": AWKWARD_STRINGS[0]})
        (record,) = asyncio.run(store.registry.search("local", lambda checkpoint: True, 5))
        assert (record.path, record.metadata, record.project) == (
            PATH,
            {"note": AWKWARD_STRINGS[0]},
            "default",
        )


@pytest.mark.parametrize("scheme", ["postgres", "postgresql+asyncpg", "postgresql+psycopg2"])
def test_other_drivers_urls_are_understood(tmp_path, postgres, scheme):
    url = postgres.new_database().replace("postgresql", scheme)
    with store_with_run(tmp_path, database_url=f"{url}?ssl=disable") as store:
        assert asyncio.run(store.records.run("run")).spec == SPEC
    assert "does not support SSL" in error_on_opening(tmp_path, f"{url}?ssl=require")


def test_an_error_says_why_and_never_shows_the_password(tmp_path, postgres, monkeypatch):
    good = postgres.url("postgres")
    for url, message in [
        (good.replace(PASSWORD, f"{PASSWORD}2"), "password authentication failed"),
        (good.replace(f":{postgres.port}/", ":1/"), "Connection refused"),
        (good.replace(f":{PASSWORD}", "") + f"x?password={PASSWORD}", '"postgresx" does not exist'),
        (good.replace(PASSWORD, f"x@{PASSWORD}"), "as %40"),
        (good.partition("@")[0], "is not postgresql://"),
        (good.replace("postgresql", "mysql"), "must be sqlite:///FILE"),
        (f"{good}?colour=grey", 'invalid connection option "colour"'),
        (postgres.new_database("ENCODING 'LATIN1' TEMPLATE template0"), "encoding LATIN1"),
    ]:
        output = error_on_opening(tmp_path, url)
        assert message in output.splitlines()[-1], output
        assert PASSWORD not in output
    monkeypatch.setitem(sys.modules, "psycopg", None)
    assert "tinsmith[postgres]" in error_on_opening(tmp_path, good)


def test_a_server_waits_out_a_restart_of_postgres_and_takes_its_lock_again(tmp_path, postgres):
    url = postgres.new_database()
    with (
        store_with_run(tmp_path / "first", database_url=url) as store,
        ThreadPoolExecutor() as threads,
    ):
        postgres.stop()
        saving = threads.submit(save, store, 10)
        postgres.start()
        saving.result()
        assert loaded_value(store) == 10
        assert "another server" in error_on_opening(tmp_path / "second", url)


def test_a_long_outage_fails_requests_clearly_and_then_passes(
    tmp_path, postgres, monkeypatch, caplog
):
    monkeypatch.setattr(database, "_OUTAGE_WAIT_SECONDS", 0)
    url = postgres.new_database()
    with store_with_run(tmp_path / "first", database_url=url) as store:
        postgres.stop()
        try:
            with pytest.raises(
                UserError, match=r"^the server could not use its database: it cannot be reached$"
            ):
                save(store, 10)
        finally:
            postgres.start()
        second = Store(tmp_path / "second", database_url=url)
        with contextlib.closing(second), pytest.raises(UserError, match="another server"):
            save(store, 20)
        save(store, 30)
        assert loaded_value(store) == 30
    assert "failed" in caplog.text
    assert PASSWORD not in caplog.text
