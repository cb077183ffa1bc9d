"""Other accounts cannot call a managed server, impersonate it, or read its weights."""

import asyncio
import contextlib
import os
import socket
import stat
import sys

import pytest

from tests import needs

needs.modules("httpx", "ml_dtypes", "starlette", "psutil")

from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from tinsmith.backends.vllm.client import VllmClient, VllmUnreachableError
from tinsmith.backends.vllm.extensions.tinsmith_auth import RequireKey
from tinsmith.backends.vllm.managed.port import ReservedPort
from tinsmith.backends.vllm.storage import WeightStorage
from tinsmith.system.processes import process_group


@pytest.mark.parametrize(
    "path", ["/collective_rpc", "/health", "/metrics", "/v1/models", "/a/route/of/tomorrow"]
)
@pytest.mark.parametrize("method", ["GET", "POST", "OPTIONS"])
def test_every_route_needs_the_key(monkeypatch, method, path):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    client = TestClient(RequireKey(PlainTextResponse("served")))
    for headers in ({}, {"Authorization": "Bearer "}, {"Authorization": "Bearer secret2"}):
        assert client.request(method, path, headers=headers).status_code == 401
    assert client.request(method, path, headers={"Authorization": "Bearer secret"}).text == "served"


def test_the_middleware_does_not_start_without_a_key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "")
    with pytest.raises(ValueError, match="VLLM_API_KEY"):
        RequireKey(PlainTextResponse("served"))


@pytest.mark.skipif(
    sys.platform != "linux", reason="only Linux shares a port with a socket that never listens"
)
def test_a_port_knows_its_own_listener_and_stays_reserved_after_its_server_ends(stack):
    port = stack.enter_context(contextlib.closing(ReservedPort("127.0.0.1")))
    unrelated = stack.enter_context(process_group(["sleep", "100"]))
    assert not port.is_served_by(os.getpid())
    with socket.create_server(("127.0.0.1", port.number)):
        assert port.is_served_by(os.getpid())
        assert not port.is_served_by(unrelated.pid)
        port.stop_sharing()
    with pytest.raises(OSError, match="in use"):
        socket.create_server(("127.0.0.1", port.number))


def test_nothing_is_sent_to_the_port_of_a_server_that_has_ended(server):
    async def relabel():
        connection = VllmClient(lambda: server.url, "secret", is_running=lambda: False)
        try:
            await connection.post("/update_weight_version", {"new_version": "sent"})
        finally:
            await connection.close()

    with pytest.raises(VllmUnreachableError, match="being started again"):
        asyncio.run(relabel())
    assert server.label == "default"


@pytest.mark.parametrize(
    ("base_mode", "expected"), [(0o755, 0o700), (0o1777, 0o700), (0o2775, 0o750)]
)
def test_weights_are_private_unless_lora_base_is_shared_with_a_group(
    tmp_path, stack, base_mode, expected
):
    stack.callback(os.umask, os.umask(0o022))
    tmp_path.chmod(base_mode)
    stack.enter_context(contextlib.closing(WeightStorage(str(tmp_path), "model")))
    (folder,) = (each for each in tmp_path.iterdir() if each.is_dir())
    assert stat.S_IMODE(folder.stat().st_mode) & 0o777 == expected
