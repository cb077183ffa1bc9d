import contextlib
import uuid

import pytest

from tests.store import services


@pytest.fixture(scope="package")
def postgres():
    with contextlib.closing(services.Postgres()) as running:
        yield running


@pytest.fixture(scope="package")
def s3(tmp_path_factory):
    with contextlib.closing(services.S3(tmp_path_factory.mktemp("s3"))) as running:
        yield running


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request, tmp_path):
    """Of an empty database."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/tinsmith.db"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def bucket(s3, monkeypatch):
    """An empty place for `--checkpoints-base`."""
    s3.point_at(monkeypatch)
    return f"s3://runs/team/{uuid.uuid4().hex}"
