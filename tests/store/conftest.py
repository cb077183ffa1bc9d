"""Fixtures for the real PostgreSQL and S3 servers that the store's tests use."""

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
    """The URL of an empty database, on each dialect in turn."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/tinsmith.db"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def bucket(s3, monkeypatch):
    """The URL of an empty prefix in the test bucket, for `--checkpoints-base`."""
    s3.point_at(monkeypatch)
    return f"s3://runs/team/{uuid.uuid4().hex}"
