"""A server without keys gives the machine's other accounts nothing, by its port or its files."""

import asyncio
import contextlib
import json
import os
import pwd
import shutil
import socket
import stat
import subprocess

import httpx
import pytest
import tinker

from tests import needs
from tests.dashboard.run_folders import dashboard
from tests.engine.journal.restarting import RestartableServer
from tests.server.sdk import train
from tinsmith.store.keys import KeyStore
from tinsmith.system import peer_accounts
from tinsmith.system.peer_accounts import Connection


@pytest.fixture
def as_nobody():
    """Gives a function that makes a request from the account `nobody`, and returns its status and
    body.
    """
    if os.geteuid() != 0 or not shutil.which("curl"):
        needs.lacking("needs root and curl, to make a request as another account")

    def request(url, *options, key="tml-any"):
        command = [
            "curl",
            "-q",
            "-s",
            "--noproxy",
            "*",
            "-w",
            "%{http_code}",
            "-H",
            f"X-API-Key: {key}",
            *options,
            url,
        ]
        output = subprocess.check_output(
            command, user=pwd.getpwnam("nobody").pw_uid, text=True, errors="replace"
        )
        return int(output[-3:]), output[:-3]

    return request


@contextlib.contextmanager
def connected(host="127.0.0.1", through=None):
    """Gives a client's socket, and the connection as the server sees it."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with (
        socket.create_server((host, 0), family=family) as listener,
        socket.create_connection((through or host, listener.getsockname()[1])) as client,
        listener.accept()[0] as accepted,
    ):
        yield client, Connection.between(accepted.getpeername(), accepted.getsockname())


def uids_from_sock_diag(wanted):
    uids = {connection: peer_accounts.uid_from_sock_diag(connection) for connection in wanted}
    return {connection: uid for connection, uid in uids.items() if uid is not None}


@pytest.mark.parametrize(
    "find",
    [uids_from_sock_diag, peer_accounts.uids_from_proc, peer_accounts.uids_from_own_processes],
)
@pytest.mark.parametrize("route", [("127.0.0.1",), ("::1",), ("127.0.0.1", "::ffff:127.0.0.1")])
def test_a_client_is_traced_to_its_account_until_it_closes(find, route):
    if find is not peer_accounts.uids_from_own_processes and not os.path.exists("/proc/net/tcp"):
        needs.lacking("needs Linux")
    with connected(*route) as (client, connection):
        to_another_port = connection._replace(server_port=1)
        assert find({connection, to_another_port}) == {connection: os.geteuid()}
        client.close()
        assert find({connection}) == {}


def test_a_listener_on_a_clients_port_is_not_taken_for_the_client():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert (
            peer_accounts.uid_from_sock_diag(
                Connection.between(listener.getsockname(), ("127.0.0.1", 1))
            )
            is None
        )


def test_connections_that_arrive_together_share_one_listing(monkeypatch):
    listings = []

    def find(wanted):
        listings.append(wanted)
        return {connection: connection.client_port for connection in wanted}

    async def run():
        lookup = peer_accounts._BatchedLookup()
        connections = [
            Connection.between(("127.0.0.1", port), ("127.0.0.1", 1)) for port in range(500)
        ]
        return await asyncio.gather(*map(lookup.uid_of, connections))

    monkeypatch.setattr(peer_accounts, "_find_uids", find)
    assert asyncio.run(run()) == list(range(500))
    assert len(listings) == 1


def test_a_server_without_keys_serves_only_its_own_account(model_folder, tmp_path, as_nobody):
    with RestartableServer(model_folder, tmp_path) as server, server.http() as http:
        with server.connect() as service:
            trainer = service.create_lora_training_client(server.model, rank=1).result()
            trainer.save_state("mine").result()
        checkpoint = f"/api/v1/training_runs/{trainer.model_id}/checkpoints/weights/mine"
        link = http.get(f"{server.url}{checkpoint}/archive")
        token = http.post("auth/token").json()["jwt"]
        own_port = link.extensions["network_stream"].get_extra_info("client_addr")[1]

        routes = [
            "/api/v1/checkpoints",
            "/v1/models",
            "/metrics",
            "/dashboard/data/runs",
            "/dashboard/files/main.js",
        ]
        responses = [as_nobody(server.url + route) for route in routes]
        responses.append(as_nobody(server.url + checkpoint, "-X", "DELETE"))
        responses.append(as_nobody(link.json()["url"]))
        responses.append(as_nobody(server.url + routes[0], key=token))
        responses.append(
            as_nobody(server.url + routes[0], "-H", f"X-Forwarded-For: 127.0.0.1:{own_port}")
        )
        for status, body in responses:
            assert status == 403
            assert "tinsmith keys create" in body
        assert as_nobody(f"{server.url}/api/v1/healthz")[0] == 200
        assert [http.get(server.url + route).status_code for route in routes] == [200] * len(routes)

        status, body = as_nobody(
            server.url + routes[0], key=KeyStore(server.data).create("local")[1]
        )
        assert status == 200
        assert len(json.loads(body)["checkpoints"]) == 1


def hide_sockets(_):
    peer_accounts.uid_from_sock_diag = lambda connection: None
    peer_accounts._find_uids = lambda wanted: {}


def test_a_client_that_cannot_be_traced_is_told_to_make_a_key(model_folder, tmp_path):
    with RestartableServer(model_folder, tmp_path, setup=hide_sockets) as server:
        with pytest.raises(
            tinker.PermissionDeniedError, match=r"could not be traced.*tinsmith keys create"
        ):
            server.connect().create_lora_training_client(server.model).result()
        server.key = KeyStore(server.data).create("me")[1]
        with server.http() as http:
            assert http.get("checkpoints").status_code == 200


def test_the_dashboard_serves_only_its_own_account_unless_it_has_a_key(tmp_path, as_nobody):
    with dashboard(tmp_path) as url:
        status, body = as_nobody(f"{url}/dashboard/data/runs")
        assert status == 403
        assert "--key" in body
        assert httpx.get(f"{url}/dashboard/data/runs").status_code == 200
    with dashboard(tmp_path, "--key") as link:
        url, key = link.split("/#key=")
        assert [
            as_nobody(f"{url}/dashboard/data/runs", key=each)[0] for each in (key, "tml-any")
        ] == [200, 401]


def readable_by_others(folder):
    """Lists the files with contents that another account could reach from `folder` and read."""
    found = []
    if folder.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH):
        for entry in folder.iterdir():
            if entry.is_dir():
                found += readable_by_others(entry)
            elif entry.stat().st_size and entry.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
                found.append(entry.name)
    return found


@pytest.mark.parametrize(
    "elsewhere", [False, True], ids=["in the data folder", "beside other files"]
)
def test_new_files_and_those_of_an_earlier_release_are_private_in_open_folders(
    model_folder, tmp_path, elsewhere
):
    root = tmp_path / "data"
    root.mkdir()
    root.chmod(0o755)
    flags = []
    if elsewhere:
        (root / "notes.txt").write_text("not the server's")
        (root / "notes.txt").chmod(0o644)
        flags = [f"--checkpoints-base={root}", f"--database-url=sqlite:///{root}/other.db"]
    theirs = ["notes.txt"] if elsewhere else []
    with RestartableServer(model_folder, tmp_path, *flags) as server, server.connect() as service:
        trainer = service.create_lora_training_client(server.model, rank=1).result()
        train(trainer)
        path = trainer.save_state("mine").result().path
        # which waits in the scratch folder
        service.create_training_client_from_state(path).result()
        assert readable_by_others(root) == theirs

        server.kill()
        for entry in [root, *root.rglob("*")]:
            entry.chmod(0o755 if entry.is_dir() else 0o644)
        server.start()
        assert readable_by_others(root) == theirs
