"""What one user leaves on the server is bounded, and costs other users nothing."""

import asyncio

import psutil
import pytest
import tinker

from tests.engine.journal.raw_client import RawClient
from tests.engine.journal.restarting import RestartableServer, until
from tests.server import sdk
from tinsmith.core.commands import RequestKey
from tinsmith.core.errors import HttpError, NotFoundError
from tinsmith.server import futures as futures_module
from tinsmith.server.backlog import Backlog
from tinsmith.server.futures import FutureRegistry
from tinsmith.store.keys import KeyStore
from tinsmith.store.scratch import ScratchSpace
from tinsmith.system.futures import resolved

QUEUED_BYTES = 4_000_000


def little_space_for_snapshots(_):
    from tinsmith.launch import server

    server._SAMPLER_WEIGHTS_MEMORY_BYTES = server._SAMPLER_WEIGHTS_DISK_BYTES = 100_000


@pytest.fixture(scope="module")
def small(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    KeyStore(folder / "data").create("operator")
    flags = ["--limit", f"queued_bytes={QUEUED_BYTES}", "--limit", "queued_requests=8"]
    with RestartableServer(
        model_folder, folder, *flags, setup=little_space_for_snapshots
    ) as server:
        yield server


def log_in(server, user):
    _, server.key = KeyStore(server.data).create(user)


def test_one_users_snapshots_never_expire_anothers(small):
    log_in(small, "quiet")
    with small.connect() as quiet:
        trainer = quiet.create_lora_training_client(small.model, rank=4).result()
        older = trainer.save_weights_and_get_sampling_client().result()
        expected = sdk.sampler_logprobs(older)
        sdk.train(trainer)
        trainer.save_weights_and_get_sampling_client().result()

        log_in(small, "busy")
        with small.connect() as busy:
            trainer = busy.create_lora_training_client(small.model, rank=4).result()
            first, *_ = (trainer.save_weights_and_get_sampling_client().result() for _ in range(12))
            with pytest.raises(tinker.RequestFailedError, match="has expired"):
                sdk.sampler_logprobs(first)
        sdk.assert_same(sdk.sampler_logprobs(older), expected)


def test_samples_that_are_not_fetched_count_until_they_are_and_memory_stays_flat(small):
    log_in(small, "hoarder")
    client = RawClient(small)
    process = psutil.Process(small.process.pid)
    body = {
        "base_model": small.model,
        "prompt": {"chunks": [{"tokens": [5] * 400}]},
        "sampling_params": {"max_tokens": 1},
        "prompt_logprobs": True,
        "topk_prompt_logprobs": 250,
    }
    reply_bytes = len(client.result(client.post("asample", **body).json()["request_id"]).content)
    before = process.memory_info().rss
    with small.http() as http:
        replies = [http.post("asample", json=body) for _ in range(100)]
        until(lambda: 'tinsmith_queued{kind="sampling"} 0' in http.get(f"{small.url}/metrics").text)
        accepted = [each.json()["request_id"] for each in replies if each.is_success]
        assert len(accepted) == QUEUED_BYTES // reply_bytes == 4
        refused = http.post("asample", json=body)
        assert refused.status_code == 429
        assert "replies that have not been fetched" in refused.text
    assert process.memory_info().rss - before < 40 * reply_bytes

    assert len(client.result(accepted[0]).content) == reply_bytes
    assert client.post("asample", **body).is_success


def test_training_replies_that_are_not_fetched_count_until_they_are(small):
    log_in(small, "forgetful")
    client = RawClient(small)
    unread = [client.send("forward_backward") for _ in range(8)]
    step = {"model_id": client.model, "seq_id": 9, "adam_params": {}}
    assert client.post("optim_step", **step).status_code == 429
    assert client.result(unread[0]).is_success
    assert client.post("optim_step", **step).is_success


def test_abandoned_and_fetched_replies_make_way_for_new_ones_but_an_unread_training_reply_is_kept(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(futures_module, "_ABANDONED_SECONDS", 0)
    reply = bytes(range(256)) * 400

    async def run():
        futures = FutureRegistry(scratch=ScratchSpace(tmp_path / "scratch"))
        backlog = Backlog(
            "requests", max_count=100, max_bytes=250_000, max_wait_seconds=0, retry_after=1
        )
        for kind in ("update", "sample"):
            for number in range(20):
                while True:
                    try:
                        place = await backlog.reserve("user", len(reply))
                        break
                    except HttpError:
                        await asyncio.sleep(0.001)
                futures.add(RequestKey(kind, number), resolved(reply), kind, place)
        await asyncio.sleep(0.05)
        assert sum(len(entry.future.result()) for entry in futures._entries.values()) <= 250_000
        with pytest.raises(NotFoundError):  # on which the SDK sends a sample again
            await futures.poll("sample:0", 1)
        assert [await futures.poll(f"update:{number}", 1) for number in range(20)] == [reply] * 20

    asyncio.run(asyncio.wait_for(run(), 60))
