"""One server without keys, which the tests of this folder share, and clients of it."""

import httpx
import pytest
import tinker

from tests import serving


@pytest.fixture(scope="package")
def server(model_folder, tmp_path_factory):
    with serving.serve(model_folder, tmp_path_factory.mktemp("data")) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture
def service(server):
    with server.connect() as client:
        yield client


@pytest.fixture
def rest(server):
    return tinker.RestClient(base_url=server.url)


@pytest.fixture
def new_trainer(server, service):
    return lambda **options: service.create_lora_training_client(
        server.model, **{"rank": 8, "seed": 0} | options
    ).result()


@pytest.fixture
def trainer(new_trainer):
    return new_trainer()


@pytest.fixture
def base(server, service):
    """A sampling client of the base model."""
    return service.create_sampling_client(base_model=server.model).result()


@pytest.fixture
def http(server):
    with httpx.Client(
        base_url=f"{server.url}/api/v1", headers={"X-API-Key": "tml-test"}, timeout=60
    ) as client:
        yield client
