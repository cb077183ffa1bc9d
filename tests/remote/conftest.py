"""One real server for all of these tests, and a service in this process on the same model."""

import pytest

from tests.engine.journal.restarting import RestartableServer
from tests.local import local_service
from tests.remote import quirks


@pytest.fixture(scope="package")
def _process(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("remote")
    quirks.set_quirks(folder)
    with RestartableServer(model_folder, folder, setup=quirks.take_features_away) as server:
        server.folder = folder
        yield server


@pytest.fixture
def server(_process):
    """The shared server, with all its features until a test sets quirks."""
    quirks.set_quirks(_process.folder)
    return _process


@pytest.fixture(scope="package")
def local(model_folder):
    with local_service(model_folder) as service:
        yield service
