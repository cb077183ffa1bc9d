"""One server with keys and low limits. Each test has users of its own."""

import contextlib
import itertools
import time
from dataclasses import dataclass

import httpx
import pytest
import tinker

from tests.engine.journal.restarting import RestartableServer
from tinsmith.store.keys import KeyStore

LIMITS = {
    "pass_bytes": 200_000,
    "prompt_bytes": 100_000,
    "upload_bytes": 1_000_000,
    "request_tokens": 4000,
    "samples": 32,
    "rank": 16,
    "image_pixels": 10_000,
    "queued_requests": 4,
    "queued_samples": 64,
    "queued_bytes": 300_000,
}


def stall_optimizer_steps(folder):
    """Makes the server's optimizer steps wait while the file "gate" is in its data folder."""
    from tinsmith.backends.torch.backend import TorchBackend

    gate = folder / "data" / "gate"
    step = TorchBackend.step

    def stalling_step(*arguments):
        while gate.exists():
            gate.with_suffix(".reached").touch()
            time.sleep(0.02)
        return step(*arguments)

    TorchBackend.step = stalling_step


@dataclass
class User:
    name: str
    key_id: int
    key: str
    service: tinker.ServiceClient
    rest: tinker.RestClient
    http: httpx.Client
    model: str

    def trainer(self, rank=4):
        return self.service.create_lora_training_client(self.model, rank=rank, seed=0).result()


@pytest.fixture(scope="package")
def server(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keyed")
    KeyStore(folder / "data").create("operator")
    flags = [part for name, value in LIMITS.items() for part in ("--limit", f"{name}={value}")]
    with RestartableServer(model_folder, folder, *flags, setup=stall_optimizer_steps) as running:
        yield running
        log = running.log.read_text()
        assert [word for word in ("Traceback", "tml-", "eyJ") if word in log] == []


@pytest.fixture
def new_user(server, numbers=itertools.count()):  # noqa: B008
    def new(name=None):
        key, text = KeyStore(server.data).create(name or f"team-{next(numbers)}")
        service = stack.enter_context(tinker.ServiceClient(base_url=server.url, api_key=text))
        rest = tinker.RestClient(base_url=server.url, api_key=text)
        http = stack.enter_context(
            httpx.Client(base_url=server.url, headers={"X-API-Key": text}, timeout=60)
        )
        return User(key.user, key.id, text, service, rest, http, server.model)

    with contextlib.ExitStack() as stack:
        yield new
