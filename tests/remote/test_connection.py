"""Reaching a server, losing it, and what stays on it."""

import asyncio
import contextlib
import http.server
import json
import logging
import socket
import threading

import pytest

from tests import tiny
from tests.engine.journal.restarting import RestartableServer
from tests.remote import quirks
from tests.remote.service_calls import (
    SPEC,
    TOKENS,
    assert_close,
    current_scores,
    run_on_server,
    scores,
    tokenizer_of,
    train,
)
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import SamplingParams
from tinsmith.core.weights import ModelSpec
from tinsmith.remote import session
from tinsmith.remote.base_model import describe_base_model, hub_name_or_folder
from tinsmith.remote.service import connect
from tinsmith.store.keys import KeyStore


def connection_error(url, model="m", load_tokenizer=tokenizer_of):
    async def run():
        async with connect(url, model, load_tokenizer):
            pass

    with pytest.raises(UserError) as caught:
        asyncio.run(run())
    return str(caught.value)


@contextlib.contextmanager
def fixed_response_server(status, headers, body=b""):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            for header in {**headers, "Content-Length": len(body)}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as other:
        threading.Thread(target=other.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{other.server_port}"
        other.shutdown()


@pytest.mark.parametrize(
    "url", ["", " ", "127.0.0.1:8000", "tinker://run/weights/a", "http://", "http://h:x"]
)
def test_what_is_no_address_is_refused_before_any_request(url):
    with pytest.raises(UserError, match="server should be an address such as"):
        session._parse_host(url)


def test_another_machine_needs_a_key(monkeypatch):
    monkeypatch.delenv("TINKER_API_KEY")
    with pytest.raises(UserError, match=r"set TINKER_API_KEY to your key for gpu\.invalid"):
        session.api_key_for("http://gpu.invalid")


def test_a_wrong_address_or_model_fails_with_its_cause(server, monkeypatch):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert connection_error(url).startswith(f"cannot reach {url}")
        silent.listen()
        with monkeypatch.context() as patch:
            patch.setattr(session, "_PROBE_TIMEOUT_SECONDS", 0.05)
            assert "no answer in" in connection_error(url)
    with fixed_response_server(200, {"Content-Type": "text/html"}) as url:
        assert "does not answer as a Tinker server" in connection_error(url)
    with fixed_response_server(307, {"Location": server.url}) as url:
        assert f"redirects to {server.url}" in connection_error(url)
    assert "ends before /api/v1" in connection_error(f"{server.url}/api/v1")
    assert f"unknown model 'org/other'. Known: {server.model}" in connection_error(
        server.url, "org/other"
    )
    assert "needs the tokenizer" in connection_error(server.url, server.model, lambda name: None)


def test_no_message_holds_a_secret(server, monkeypatch):
    assert "hunter2" not in connection_error(server.url.replace("//", "//me:hunter2@"))
    for key in ("hunter2", "tml-hunter2\nx", "tml-hunter2é"):
        monkeypatch.setenv("TINKER_API_KEY", key)
        assert (
            connection_error(server.url)
            == "TINKER_API_KEY does not hold a key, which starts with tml- and has no spaces"
        )
    monkeypatch.setenv("TINKER_API_KEY", "tml-hunter2")
    with fixed_response_server(401, {}, b'{"detail": "who is tml-hunter2?"}') as url:
        assert (
            connection_error(url)
            == f"{url} does not take the key in TINKER_API_KEY: who is <hidden>?"
        )


def test_a_keyed_server_that_restarts_is_waited_for(
    model_folder, tmp_path, local, monkeypatch, caplog
):
    async def work(service, interrupt=lambda: None):
        training_client = await service.create_training_client(SPEC)
        sampling_client = await training_client.publish(in_flight=True)
        await train(training_client)
        interrupt()
        await asyncio.gather(train(training_client), scores(sampling_client))
        return await current_scores(training_client)

    def restart():
        server.kill()
        server.start(wait=False)

    async def across_a_restart(service):
        actual = await work(service, restart)
        async with asyncio.timeout(120):
            while f"{server.url} answers again" not in caplog.text:
                await asyncio.sleep(0.01)
        return actual

    monkeypatch.setattr(session, "_HEALTH_CHECK_INTERVAL_SECONDS", 0.05)
    (tmp_path / "data").mkdir()
    _, key = KeyStore(tmp_path / "data").create("ada")
    caplog.set_level(logging.DEBUG)
    with RestartableServer(model_folder, tmp_path) as server:
        assert "does not take the key in TINKER_API_KEY" in connection_error(server.url)
        monkeypatch.setenv("TINKER_API_KEY", f"{key}\n")
        assert_close(run_on_server(server, across_a_restart), asyncio.run(work(local)))
    assert (caplog.text.count("The run waits for it"), caplog.text.count("answers again")) == (1, 1)
    assert key not in caplog.text


def test_a_session_needs_no_key_on_loopback_sends_no_telemetry_and_says_how_it_ended(
    server, monkeypatch
):
    async def work(service):
        assert service._session.client.get_telemetry() is None
        ids.append(service._session.client.holder.get_session_id())
        if len(ids) == 2:
            raise ZeroDivisionError

    ids = []
    monkeypatch.delenv("TINKER_API_KEY")
    monkeypatch.setenv("TINKER_TELEMETRY", "1")
    run_on_server(server, work)
    with pytest.raises(ZeroDivisionError):
        run_on_server(server, work)
    with server.http() as client:
        actual = client.post("/sessions/search", json={}).raise_for_status().json()["sessions"]
    reasons = {each["session_id"]: each["status"]["reason"]["type"] for each in actual}
    assert [reasons[each] for each in ids] == ["success", "errored"]


@pytest.mark.parametrize(
    ("server_quirks", "warnings"), [((), 0), (("ignores_kind",), 1), (("refuses_kind",), 1)]
)
def test_a_lack_of_in_flight_samplers_is_said_once(server, caplog, server_quirks, warnings):
    async def work(service):
        training_client = await service.create_training_client(SPEC)
        sampling_client = await training_client.publish(in_flight=True)
        for _ in range(2):
            await train(training_client)
            await training_client.publish(in_flight=True)
        assert_close(await scores(sampling_client), await current_scores(training_client))

    quirks.set_quirks(server.folder, *server_quirks)
    run_on_server(server, work)
    assert caplog.text.count("has no in-flight samplers") == warnings


def test_a_cancelled_call_holds_up_no_other(server):
    async def work(service):
        training_client = await service.create_training_client(SPEC)
        sampling_client = await service.create_sampling_client()
        for call in (
            training_client.publish(in_flight=False),
            sampling_client.sample(TOKENS, SamplingParams(stop_at_eos=False)),
        ):
            task = asyncio.create_task(call)
            await asyncio.sleep(0)
            task.cancel()
        assert_close(await current_scores(training_client), await scores(sampling_client))

    run_on_server(server, work)


def test_a_folder_points_to_a_lasting_checkpoint_until_it_is_deleted(server, local, tmp_path):
    folder = tmp_path / "step"

    async def work(service):
        training_client = await service.create_training_client(SPEC)
        await train(training_client)
        await training_client.save(folder)
        pointer = json.loads((folder / "tinker.json").read_text())
        path = pointer["path"]
        assert (pointer["format_version"], pointer["server"]) == (2, server.url)
        with server.http() as client:
            (listed,) = client.get(f"/training_runs/{path.split('/')[2]}/checkpoints").json()[
                "checkpoints"
            ]
        assert (listed["tinker_path"], listed["expires_at"]) == (path, None)
        assert_close(
            await scores(await service.create_sampling_client(path)),
            await current_scores(training_client),
        )
        assert_close(
            await current_scores(await service.create_training_client(SPEC, path, optimizer=True)),
            await current_scores(training_client),
        )
        with pytest.raises(UserError, match="it has train_unembed = false"):
            await service.create_training_client(ModelSpec(rank=4), path)
        for name in (path, str(folder)):
            with pytest.raises(
                UserError, match=r'on a Tinker server\. Name that server with server="URL"'
            ):
                await local.create_sampling_client(name)

        await service.delete_external_state(folder)
        with pytest.raises(UserError, match=f"checkpoint {folder}: .*{path}"):
            await service.create_sampling_client(str(folder))
        for change, words in [
            ({"server": "http://old"}, "saved on http://old"),
            ({"format_version": 3}, "version 3"),
        ]:
            (folder / "tinker.json").write_text(json.dumps(pointer | change))
            with pytest.raises(UserError, match=words):
                await service.create_sampling_client(str(folder))

        await (await local.create_training_client(SPEC)).save(tmp_path / "here")
        with pytest.raises(UserError, match=r"its optimizer is on this machine.* Leave server out"):
            await service.create_training_client(SPEC, str(tmp_path / "here"), optimizer=True)

    run_on_server(server, work)


def test_a_context_that_the_server_does_not_tell_comes_from_the_config(
    model_folder, tmp_path, caplog
):
    assert describe_base_model(str(model_folder), None).context_length == tiny.CONTEXT
    assert describe_base_model(str(model_folder), 100).context_length == 100
    assert describe_base_model(str(tmp_path), None).context_length == 32768
    assert "taken to be 32768" in caplog.text
    assert (
        hub_name_or_folder("org/model:peft:131072")
        == hub_name_or_folder("org/model/variant")
        == "org/model"
    )
