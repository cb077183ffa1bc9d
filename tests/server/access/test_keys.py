"""Keys, from a server that has none to one whose last is revoked."""

import json
import stat
import subprocess
import sys

import httpx
import pytest
import tinker

from tests import serving
from tests.server.sdk import assert_same, sample, train, trainer_logprobs
from tinsmith import cli
from tinsmith.core.errors import UserError
from tinsmith.server import serve
from tinsmith.server.auth.access import Access
from tinsmith.server.auth.signing import Signer
from tinsmith.store.keys import KeyStore

PUBLIC_URL = "https://tinsmith.example/lab"


@pytest.fixture
def keys_command(monkeypatch, capsys, tmp_path):
    """What the command prints, or its error."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["tinsmith", "keys", *words, "--data-dir", str(tmp_path)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code or capsys.readouterr().out.strip()

    return run


def test_a_key_is_shown_once_and_stored_hashed(keys_command, tmp_path):
    assert "no keys" in keys_command("list")
    first = keys_command("create", "team-a")
    second = keys_command("create", "team-b")
    assert "Key 1 of team-a is revoked" in keys_command("revoke", "1")
    rows = [line.split() for line in keys_command("list").splitlines()[1:]]
    assert [(row[0], row[1], row[-1] == "-") for row in rows] == [
        ("1", "team-a", False),
        ("2", "team-b", True),
    ]
    assert KeyStore(tmp_path).find(first) is None
    assert KeyStore(tmp_path).find(second).user == "team-b"
    assert (
        second.removeprefix("tml-")
        not in keys_command("list") + (tmp_path / "keys.json").read_text()
    )
    assert stat.S_IMODE((tmp_path / "keys.json").stat().st_mode) == 0o600
    assert "there is no key 3" in keys_command("revoke", "3")
    assert "a user's name is" in keys_command("create", "team:a")


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, None), ("{", "is damaged"), (json.dumps({"format_version": 2}), "newer release")],
)
def test_a_running_server_that_loses_its_keys_lets_nobody_in(tmp_path, content, message):
    _, text = KeyStore(tmp_path).create("team-a")
    access = Access(KeyStore(tmp_path), Signer(b"secret"))
    file = tmp_path / "keys.json"
    assert access.authenticate(text).user == "team-a"
    file.write_text(content) if content else file.unlink()
    assert access.authenticate(text) is None
    if content:
        with pytest.raises(UserError, match=message):
            KeyStore(tmp_path)


def test_a_signature_holds_only_for_its_claims_purpose_secret_and_lifetime():
    signer = Signer(b"secret")
    signed, other = (signer.sign("download", {"id": each}, 60) for each in "ab")
    assert signer.verify("download", signed)["id"] == "a"
    spliced = f"{other.rpartition('.')[0]}.{signed.rpartition('.')[2]}"
    for text in (
        spliced,
        signer.sign("upload", {}, 60),
        Signer(b"other").sign("download", {}, 60),
        "",
        "é.é",
        "\ud800",
    ):
        assert signer.verify("download", text) is None
    assert signer.verify("download", signer.sign("download", {}, 0)) is None


def test_a_token_and_an_id_from_an_earlier_release_still_hold():
    signer = Signer(b"secret")
    token = (
        "eyJhbGciOiJIUzI1NiIsInR5cCI6IkpXVCJ9."
        "eyJpZCI6ImEiLCJpYXQiOjE3MDAwMDAwMDAsImV4cCI6MTE3MDAwMDAwMDB9."
        "5ze3vixfsJuX3u2qsenh8e5RYPDqci_PMT_Ys9qwnm8"
    )
    assert signer.verify("upload", token)["id"] == "a"
    assert signer.id_for("ada", "key") == "cdec0d61-6f44-4604-ab1b-e229ac543419"


def test_only_a_server_with_keys_may_listen_beyond_loopback():
    with pytest.raises(UserError, match="tinsmith keys create"):
        serve.address_of("0.0.0.0", keyed=False)
    assert str(serve.address_of("0.0.0.0", keyed=True)) == "0.0.0.0"


def test_keys_take_over_from_a_keyless_server_and_outlive_a_crash(
    model_folder, tmp_path, keys_command
):
    def status(key, **headers):
        return httpx.get(
            f"{first.url}/api/v1/sessions", headers={"X-API-Key": key, **headers}
        ).status_code

    def token(key):
        return httpx.post(f"{first.url}/api/v1/auth/token", headers={"X-API-Key": key}).json()[
            "jwt"
        ]

    with serving.serve(model_folder, tmp_path) as first:
        assert [
            status("tml-a", Origin=first.url),
            status("tml-a", Host="localhost:9"),
            status("a"),
        ] == [200, 200, 401]
        for origin in ("https://page.example", "http://127.0.0.1:1", "null"):
            assert status("tml-a", Origin=origin) == 403
        for host in ("page.example", "127.0.0.1.page.example:80", "page.example:80@127.0.0.1"):
            assert status("tml-a", Host=host, Origin=f"http://{host}") == 403
        with first.connect() as service:
            early = (
                service.create_lora_training_client(first.model, rank=1)
                .result()
                .save_state("early")
                .result()
                .path
            )
        keyless = token("tml-a")

        key = keys_command("create", "team-a")
        local = keys_command("create", "local")
        assert [status("tml-a"), status(keyless), status(key, Host="tinsmith.example")] == [
            401,
            401,
            200,
        ]
        service = tinker.ServiceClient(base_url=first.url, api_key=key)
        held = token(key)
        trainer, expected = (
            service.create_lora_training_client(first.model, rank=1, seed=0).result() for _ in "ab"
        )
        train(expected, 2)
        train(trainer)
        sampler = trainer.save_weights_and_get_sampling_client().result()
        route = "/api/v1/training_runs/{}/checkpoints/{}/{}/archive".format(*early.split("/")[2:])
        link = httpx.get(first.url + route, headers={"X-API-Key": local}).json()["url"]

    flags = ("--port", first.url.rpartition(":")[2], "--public-url", f"{PUBLIC_URL}/")
    with serving.serve(model_folder, tmp_path, *flags):
        with service:
            train(trainer)
            assert_same(trainer_logprobs(trainer), trainer_logprobs(expected))
            assert len(sample(sampler).result().sequences) == 1
        assert status(held) == 200
        assert httpx.get(link).status_code == 200
        assert httpx.get(first.url + route, headers={"X-API-Key": key}).status_code == 404
        link = httpx.get(first.url + route, headers={"X-API-Key": local}).json()["url"]
        assert link.startswith(f"{PUBLIC_URL}/api/v1/downloads/")
        assert httpx.get(link.replace(PUBLIC_URL, first.url)).status_code == 200

        for number in "12":
            keys_command("revoke", number)
        assert [status(each) for each in (key, held, local, "tml-a", keyless)] == [401] * 5
        assert KeyStore(tmp_path).required


def test_the_log_holds_no_key_password_or_path(tmp_path):
    key = KeyStore(tmp_path / "other").create("a")[1]
    token = Signer(b"").sign("token", {}, 1)
    script = f"""
import logging
from tinsmith.cli import log
from tinsmith.store.keys import KeyStore
import pathlib

log.configure()
log.hide_path({str(tmp_path)!r}, "data-dir")
try:
    KeyStore(pathlib.Path({str(tmp_path)!r})).revoke(1)
except Exception:
    logging.exception("{key} {token}")
    logging.error("postgresql://team:hunter@2@127.0.0.1/db?password=hunter2")
"""
    text = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stderr
    secrets = ("tml-", "eyJ", "hunter", "2@", str(tmp_path), 'File "/')
    assert [word for word in secrets if word in text] == []
    assert all(
        part in text
        for part in ("no key 1 in <data-dir>", 'File "tinsmith/store/keys.py"', "127.0.0.1/db")
    )
