"""What a restart keeps, one case at a time."""

import contextlib
import os
import shutil
import signal
import threading

import httpx
import pytest
import tinker

from tests import tiny
from tests.engine.journal.faults import FAILS, KILLS, STALLS, inject_faults
from tests.engine.journal.raw_client import ADAM_JSON, RawClient
from tests.engine.journal.restarting import RestartableServer, until
from tests.server import sdk
from tinsmith.engine.sampler_weights import MAX_SAMPLERS_PER_MODEL
from tinsmith.store.journal.in_flight_log import InFlightLog


@pytest.fixture
def server(model_folder, tmp_path):
    with RestartableServer(model_folder, tmp_path, setup=inject_faults) as running:
        yield running


def journalled_commands(server):
    return sum(
        file.read_bytes().count(b'"type":"command"') for file in server.data.glob("journal/*/*/log")
    )


@pytest.mark.parametrize("trimmed", [False, True], ids=["replayed", "from a snapshot"])
def test_weights_optimizer_gradient_replies_and_samplers_all_come_back(server, trimmed):
    client = RawClient(server)
    client.call("forward_backward")
    client.step()
    samplers = [client.publish(), client.publish(kind="inflight")]
    unread = client.send("forward_backward")
    stepped = client.send("optim_step", adam_params=ADAM_JSON)
    path = client.call("save_weights", path="one").json()["path"]
    samplers += [client.publish(), client.publish(kind="inflight")]
    opened = client.post(
        "create_sampling_session",
        session_id=client.session,
        sampling_session_seq_id=99,
        model_path=path,
    )
    samplers.append(opened.json()["sampling_session_id"])
    pending = client.call("forward_backward").content
    before = [client.scores(each) for each in samplers], client.result(unread).content
    copy = client.post("join_sampling_session", sampling_session_id=samplers[0]).json()[
        "client_counter"
    ]

    if trimmed:
        server.stop()
    else:
        server.kill()
    assert journalled_commands(server) == (0 if trimmed else 11)
    server.start()
    assert client.post("session_heartbeat", session_id=client.session).is_success
    assert ([client.scores(each) for each in samplers], client.result(unread).content) == before
    assert len(set(before[0][:3])) == 2
    assert (
        client.post("join_sampling_session", sampling_session_id=samplers[0]).json()[
            "client_counter"
        ]
        > copy
    )
    # a repeat, which must not run
    assert client.send("optim_step", number=6, adam_params=ADAM_JSON) == stepped
    client.step()

    with server.connect() as service:
        resumed = service.create_training_client_from_state_with_optimizer(path).result()
        sdk.train(resumed)
        ours = service.create_training_client_from_state(
            client.call("save_weights", path="two").json()["path"]
        )
        sdk.assert_same(sdk.trainer_logprobs(ours.result()), sdk.trainer_logprobs(resumed))
    assert client.call("forward_backward").content != pending


def test_unfinished_training_resolves_and_an_unfinished_sample_is_to_be_sent_again(
    server, tmp_path
):
    client = RawClient(server)
    sampler = client.publish()
    (tmp_path / "stall").touch()
    waiting = [
        client.send("forward_backward", tokens=[1, STALLS, 2]),
        client.send("optim_step", adam_params=ADAM_JSON),
    ]
    waiting += [client.send("save_weights", path="late"), client.sample(sampler)]
    until((tmp_path / "stalled").exists)
    server.kill()
    (tmp_path / "stall").unlink()
    server.start()
    replies = [client.result(each) for each in waiting]
    assert [reply.status_code for reply in replies] == [200, 200, 200, 410]
    assert replies[1].json()["metrics"]["unclipped_grad_l2:mean"] > 0
    assert replies[2].json()["path"].endswith("/weights/late")


def test_a_replay_neither_redeems_a_failed_pass_nor_brings_back_a_deleted_checkpoint(
    server, tmp_path
):
    client = RawClient(server)
    rest = tinker.RestClient(base_url=server.url)
    rest.delete_checkpoint_from_tinker_path(
        client.call("save_weights", path="gone").json()["path"]
    ).result()
    (tmp_path / "fail").touch()
    assert client.call("forward_backward", tokens=[1, FAILS, 2]).json()["category"] == "server"
    (tmp_path / "fail").unlink()
    server.restart()
    metrics = client.step()
    assert metrics["skipped_no_gradient:sum"] == 1
    assert metrics["failed_passes:sum"] == 1
    assert not list(server.data.glob("checkpoints/*"))


def test_a_damaged_log_is_kept_when_its_session_ends(server):
    client = RawClient(server)
    client.call("forward_backward")
    server.kill()
    (log,) = server.data.glob("journal/**/0/log")
    damaged = log.read_bytes().replace(b"base", b"bass", 1)
    log.write_bytes(damaged)
    server.start()
    assert client.post(f"sessions/{client.session}/finish", reason={"type": "success"}).is_success
    until(
        lambda: (
            [each.read_bytes() for each in server.data.glob("journal/kept/**/0/log")] == [damaged]
        )
    )


def test_a_model_that_cannot_be_rebuilt_says_so_and_its_journal_is_kept_for_the_next_start(
    server, tmp_path
):
    client = RawClient(server)
    client.call("forward_backward", tokens=[1, FAILS, 2])
    client.step()
    before = client.scores(client.publish())
    (tmp_path / "fail").touch()
    server.restart()
    assert "could not be rebuilt" in client.call("save_weights", path="wrong").json()["error"]
    server.stop()

    tiny.model().save_pretrained(tmp_path / "other")
    original_model = server.model
    server.model = str(tmp_path / "other")
    server.start()
    assert "is not served here" in client.call("save_weights", path="wrong").json()["error"]
    server.stop()

    (tmp_path / "fail").unlink()
    server.model = original_model
    server.start()
    assert client.scores(client.publish()) == before


def test_a_base_model_may_move_between_starts_but_not_be_swapped(model_folder, tmp_path):
    base = shutil.copytree(model_folder, tmp_path / "base")
    with RestartableServer(base, tmp_path) as server:
        snapshotted = RawClient(server)
        snapshotted.call("forward_backward")
        snapshotted.step()
        path = snapshotted.call("save_weights_for_sampler", path="kept").json()["path"]
        before = snapshotted.scores(snapshotted.publish())
        server.stop()
        server.start()
        replayed = RawClient(server)

        def open_sampler():
            session = replayed.post("create_session").json()["session_id"]
            body = {"session_id": session, "sampling_session_seq_id": 0, "model_path": path}
            return replayed.post("create_sampling_session", **body)

        server.kill()
        tiny.model(initializer_range=0.2).save_pretrained(base)
        server.start()
        for client in (snapshotted, replayed):
            assert "has had its weights replaced" in client.call("forward_backward").json()["error"]
        assert "has had its weights replaced" in open_sampler().text

        server.model = str(shutil.copytree(model_folder, tmp_path / "moved"))
        server.restart()
        assert snapshotted.scores(snapshotted.publish()) == before
        assert replayed.scores(open_sampler().json()["sampling_session_id"]) == before


def supervise(server):
    """Starts the server again whenever it dies, until the function that this returns is called."""

    def watch():
        while not over.wait(0.02):
            if not server.process.is_alive():
                server.start(wait=False)

    over = threading.Event()
    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    return lambda: (over.set(), thread.join())


@pytest.mark.parametrize("killer", ["pass", "sample"])
def test_a_request_that_keeps_killing_the_server_fails_and_those_beside_it_do_not(
    server, tmp_path, killer
):
    with server.connect() as service:
        guilty, innocent = (
            service.create_lora_training_client(server.model, rank=4).result() for _ in range(2)
        )
        sampler = service.create_sampling_client(base_model=server.model).result()
        for switch in ("kill", "stall"):
            (tmp_path / switch).touch()
        # Its first micro-batch holds the device until all have arrived, and it has many more.
        long = [sdk.datum([1, STALLS, 2])] + [sdk.datum([index + 2] * 400) for index in range(8)]
        beside = [
            innocent.forward_backward(long, "cross_entropy"),
            innocent.optim_step(tinker.AdamParams()),
        ]
        until((tmp_path / "stalled").exists)
        if killer == "pass":
            fatal = guilty.forward_backward([sdk.datum([1, KILLS, 2])], "cross_entropy")
        else:
            fatal = sdk.sample(sampler, [1, KILLS, 2])
        until(lambda: (server.data / "journal" / "running").read_text().count(" 1\n") >= 5)
        end_supervision = supervise(server)
        (tmp_path / "stall").unlink()
        try:
            with pytest.raises(
                tinker.RequestFailedError, match="the server died each of the 4 times"
            ):
                fatal.result()
            assert beside[1].result().metrics["unclipped_grad_l2:mean"] > 0
            assert sdk.train(guilty)["failed_passes:sum"] == (killer == "pass")
        finally:
            end_supervision()
    assert server.starts == 5


def test_a_full_disk_refuses_a_request_and_loses_nothing_that_was_accepted(server, tmp_path):
    client = RawClient(server)
    client.call("forward_backward")
    (tmp_path / "full").write_text("'command'")  # A short reply still fits.
    refused = client.call("optim_step", adam_params=ADAM_JSON).json()["error"]
    assert refused == "the server could not record this request: No space left on device"
    (tmp_path / "full").unlink()
    server.restart()
    assert client.step()["skipped_no_gradient:sum"] == 0
    server.restart()
    assert client.step()["skipped_no_gradient:sum"] == 1


def test_a_save_that_failed_on_a_full_disk_does_not_come_back_over_a_later_one(server, tmp_path):
    client = RawClient(server)
    (tmp_path / "fill").touch()
    assert (
        "No space left"
        in client.call("save_weights", path="latest", overwrite=True).json()["error"]
    )
    (tmp_path / "full").unlink()
    client.call("forward_backward")
    client.step()
    client.call("save_weights", path="latest", overwrite=True)
    saved = list(server.data.glob("checkpoints/*"))
    server.restart()
    client.call("save_weights_for_sampler", path="after")
    assert saved[0].exists()


def test_a_load_counts_only_once_it_is_written_down_and_then_outlives_its_checkpoint(
    server, tmp_path
):
    client = RawClient(server)
    rest = tinker.RestClient(base_url=server.url)
    path = client.call("save_weights", path="start").json()["path"]
    fresh = client.scores(client.publish())
    client.call("forward_backward")
    client.step()
    trained = client.scores(client.publish())
    (tmp_path / "full").write_text("atomic_folder")
    assert (
        "could not write down"
        in client.call("load_weights", path=path, optimizer=True).json()["error"]
    )
    (tmp_path / "full").unlink()
    server.restart()
    assert client.scores(client.publish()) == trained

    assert client.call("load_weights", path=path, optimizer=True).json()["path"] == path
    rest.delete_checkpoint_from_tinker_path(path).result()
    server.restart()
    assert client.scores(client.publish()) == fresh != trained


def test_a_start_on_a_full_disk_waits_for_space(server, tmp_path):
    client = RawClient(server)
    client.call("forward_backward")
    server.stop()
    (tmp_path / "full").write_text("scratch.partial")
    server.start()
    stepped = client.send("optim_step", adam_params=ADAM_JSON)
    until(lambda: "waits for space" in server.log.read_text())
    (tmp_path / "full").unlink()
    assert client.result(stepped).json()["metrics"]["unclipped_grad_l2:mean"] > 0


def test_a_save_that_keeps_killing_the_server_fails(server):
    client = RawClient(server)
    end_supervision = supervise(server)
    try:
        with contextlib.suppress(httpx.TransportError):
            client.send("save_weights", path="fatal")
        until(lambda: "Refused work" in server.log.read_text())
    finally:
        end_supervision()
    assert "the server died" in client.result(f"{client.model}:1").json()["error"]


def test_a_hasty_stop_counts_against_nothing(server, tmp_path):
    client = RawClient(server)
    (tmp_path / "stall").touch()
    client.send("forward_backward", tokens=[1, STALLS, 2])
    client.send("optim_step", adam_params=ADAM_JSON)
    os.kill(server.process.pid, signal.SIGINT)
    until(lambda: "Finishing the work" in server.log.read_text())
    os.kill(server.process.pid, signal.SIGINT)
    until(lambda: not InFlightLog(server.data / "journal" / "running").counts)
    (tmp_path / "stall").unlink()
    server.process.join(60)
    server.start()
    assert client.result(f"{client.model}:2").json()["metrics"]["unclipped_grad_l2:mean"] > 0


def test_a_pass_past_a_limit_counts_as_failed_through_a_restart(model_folder, tmp_path):
    with RestartableServer(model_folder, tmp_path, "--limit", "request_tokens=3") as server:
        client = RawClient(server)
        refused = client.send("forward_backward")
        server.restart()
        assert "request_tokens" in client.result(refused).json()["error"]
        assert client.step()["failed_passes:sum"] == 1
        assert server.data.stat().st_mode & 0o077 == 0


def test_sigterm_finishes_what_was_accepted_and_puts_off_what_is_new(server, tmp_path):
    client = RawClient(server)
    (tmp_path / "stall").touch()
    client.send("forward_backward", tokens=[1, STALLS, 2])
    client.send("optim_step", adam_params=ADAM_JSON)
    saved = client.send("save_weights", path="last")
    server.process.terminate()
    until(lambda: "Finishing the work" in server.log.read_text())
    assert (
        client.post(
            "optim_step", model_id=client.model, seq_id=4, adam_params=ADAM_JSON
        ).status_code
        == 503
    )
    (tmp_path / "stall").unlink()
    server.process.join(60)
    assert server.process.exitcode == 0
    assert journalled_commands(server) == 0
    assert len(list(server.data.glob("checkpoints/*/optimizer.safetensors"))) == 1
    server.start()
    assert client.result(saved).json()["path"].endswith("/weights/last")
    assert "Traceback" not in server.log.read_text()


def test_the_journal_is_trimmed_keeps_only_live_samplers_and_goes_with_its_session(
    model_folder, tmp_path
):
    flags = ["--snapshot-interval-sec", "0.1", "--session-cleanup-interval-sec", "0.1"]
    with RestartableServer(model_folder, tmp_path, *flags) as server:
        with server.connect() as service:
            trainer = service.create_lora_training_client(server.model, rank=1).result()
            used, unused = (
                trainer.save_weights_and_get_sampling_client().result() for _ in range(2)
            )
            for index in range(MAX_SAMPLERS_PER_MODEL + 10):
                trainer.save_weights_and_get_sampling_client().result()
                if index % 100 == 0:
                    sdk.sampler_logprobs(used)
            until(lambda: not journalled_commands(server))
            until(
                lambda: len(list(server.data.glob("journal/*/0/*/"))) == MAX_SAMPLERS_PER_MODEL + 1
            )
            sdk.assert_same(sdk.sampler_logprobs(used), sdk.trainer_logprobs(trainer))
            with pytest.raises(tinker.RequestFailedError, match="this sampling client has expired"):
                sdk.sampler_logprobs(unused)
        until(lambda: not list(server.data.glob("journal/*/")))

        abandoned = RawClient(server)
        server.flags = [*flags, "--session-timeout-sec", "0.1", "--session-retention-sec", "0.3"]
        server.restart()
        until(lambda: not list(server.data.glob("journal/*/")))
        assert abandoned.post("session_heartbeat", session_id=abandoned.session).status_code == 410


def make_snapshots_seem_slow(_):
    from tinsmith.engine.journal import snapshots

    snapshots._INTERVAL_PER_COST = 10**9  # as if each took hours


def test_a_model_whose_snapshots_are_costly_takes_them_less_often(model_folder, tmp_path):
    with RestartableServer(
        model_folder, tmp_path, "--snapshot-interval-sec", "0.01", setup=make_snapshots_seem_slow
    ) as server:
        costly = RawClient(server)
        until(lambda: not journalled_commands(server))  # its first, which shows the cost
        costly.call("forward_backward")
        RawClient(server)
        until(lambda: len(list(server.data.glob("journal/*/0/*/tinsmith.json"))) == 2)
        until(lambda: journalled_commands(server) < 2)
        assert journalled_commands(server) == 1


def test_a_replay_and_a_snapshot_keep_the_scale_and_the_targets(server):
    options = {"lora_alpha": 5, "use_rslora": True, "target_modules": ".*(q|up)_proj"}
    client = RawClient(server, user_metadata=options)
    for stop in (server.kill, server.stop):
        client.call("forward_backward")
        client.step()
        before = client.scores(client.publish())
        stop()
        server.start()
        assert client.scores(client.publish()) == before
        assert client.post("get_info", model_id=client.model).json().items() >= options.items()


def _journal_as_an_earlier_release(_folder):
    from tinsmith.server.routes import training

    training.journal_body = lambda body: body.model_dump_json(exclude_unset=True).encode()


def test_in_an_earlier_releases_journal_loras_keys_stay_labels(model_folder, tmp_path):
    with RestartableServer(model_folder, tmp_path, setup=_journal_as_an_earlier_release) as server:
        client = RawClient(server, user_metadata={"lora_alpha": "5", "lora_dropout": "0.1"})
        server.restart()
        assert client.post("get_info", model_id=client.model).json()["lora_alpha"] == 32
