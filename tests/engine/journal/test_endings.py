"""However a script ends, its calls are run, and the steps that it did not save are kept."""

import re
import threading
import time

import pytest
import tinker

from tests.engine.journal.faults import STALLS, inject_faults
from tests.engine.journal.raw_client import RawClient
from tests.engine.journal.restarting import RestartableServer, until
from tests.server import sdk

ADAM = tinker.AdamParams(learning_rate=1e-2)
IMPATIENT = ["--session-timeout-sec", "0.2", "--session-cleanup-interval-sec", "0.05"]


@pytest.fixture(scope="module")
def server(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("endings")
    with RestartableServer(
        model_folder, folder, "--limit", "queued_requests=4", setup=inject_faults
    ) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture(scope="module")
def after_three_steps(server):
    with server.connect() as service:
        trainer = new_trainer(server, service)
        sdk.train(trainer, 3)
        return sdk.trainer_logprobs(trainer)


def new_trainer(server, service):
    return service.create_lora_training_client(server.model, rank=4, seed=0).result()


def listed(server, model_id):
    found = (
        tinker.RestClient(base_url=server.url, api_key=server.key)
        .list_checkpoints(model_id)
        .result()
    )
    return {each.tinker_path.rpartition("/")[2]: each for each in found.checkpoints}


def scores(server, checkpoint):
    with server.connect() as service:
        resumed = service.create_training_client_from_state_with_optimizer(
            checkpoint.tinker_path
        ).result()
        return sdk.trainer_logprobs(resumed)


def send_three_steps_and_a_save(trainer):
    for _ in range(3):
        trainer.forward_backward([sdk.datum()], "cross_entropy")
        trainer.optim_step(ADAM)
    trainer.save_state("last")


def send_custom_steps_and_a_save(trainer):
    def slow_likelihood(_, logprobs):
        time.sleep(0.2)
        return -logprobs[0].sum(), {}

    for _ in range(3):
        trainer.forward_backward_custom([sdk.datum()], slow_likelihood)
        trainer.optim_step(ADAM)
    trainer.save_state("last")


@pytest.mark.parametrize("send", [send_three_steps_and_a_save, send_custom_steps_and_a_save])
def test_saves_that_were_not_awaited_are_listed_when_the_block_is_left(
    server, after_three_steps, send
):
    with server.connect() as service:
        trainers = [new_trainer(server, service) for _ in range(2)]
        for trainer in trainers:
            send(trainer)
    for trainer in trainers:
        found = listed(server, trainer.model_id)
        assert list(found) == ["last"]
        assert found["last"].expires_at is None
    sdk.assert_same(scores(server, found["last"]), after_three_steps)


def test_a_block_that_raises_keeps_its_unsaved_steps_for_a_week(server, after_three_steps):
    with pytest.raises(ZeroDivisionError), server.connect() as service:  # noqa: PT012
        trainer, saved, untrained = (new_trainer(server, service) for _ in range(3))
        sdk.train(trainer)
        trainer.save_state("early")
        sdk.train(trainer, 2)
        trainer.save_weights_for_sampler("without-optimizer")
        sdk.train(saved)
        saved.save_state("last").result()
        raise ZeroDivisionError
    assert list(listed(server, saved.model_id)) == ["last"]
    assert not listed(server, untrained.model_id)
    (kept,) = (
        each
        for name, each in listed(server, trainer.model_id).items()
        if name.startswith("autosave-")
    )
    assert (kept.expires_at - kept.time).total_seconds() == pytest.approx(7 * 24 * 3600, abs=1)
    run = tinker.RestClient(base_url=server.url).get_training_run(trainer.model_id).result()
    assert run.last_checkpoint.checkpoint_id == "weights/early"
    # a script that takes the first gets its own
    assert list(listed(server, trainer.model_id).values())[-1] == kept
    assert kept.tinker_path in server.log.read_text()
    sdk.assert_same(scores(server, kept), after_three_steps)


def test_a_script_that_completes_gets_an_autosave_only_if_no_checkpoint_has_its_last_weights(
    server,
):
    with server.connect() as service:
        exported, unsaved = (new_trainer(server, service) for _ in range(2))
        for trainer in (exported, unsaved):
            sdk.train(trainer)
        exported.save_weights_for_sampler("final").result()
        unsaved.save_weights_and_get_sampling_client().result()
    assert list(listed(server, exported.model_id)) == ["final"]
    assert [name.partition("-")[0] for name in listed(server, unsaved.model_id)] == ["autosave"]


def test_a_kill_while_the_block_is_being_left_loses_no_call(server, after_three_steps):
    stall = server.log.with_name("stall")

    def restart_when_stalled():
        until(server.log.with_name("stalled").exists)
        server.kill()
        stall.unlink()
        server.start()

    restarting = threading.Thread(target=restart_when_stalled)
    with server.connect() as service:
        trainer = new_trainer(server, service)
        stall.touch()
        trainer.forward([sdk.datum([1, STALLS, 2])], "cross_entropy")
        send_three_steps_and_a_save(trainer)  # most of which the full queue leaves with the client
        restarting.start()
    restarting.join()
    found = listed(server, trainer.model_id)
    assert list(found) == ["last"]
    sdk.assert_same(scores(server, found["last"]), after_three_steps)


def test_a_script_that_vanishes_has_its_steps_saved_once_and_again_when_its_session_expires(
    model_folder, tmp_path
):
    with RestartableServer(model_folder, tmp_path) as server:
        vanished = RawClient(server)
        saved = RawClient(server)
        for client in (vanished, saved):
            client.call("forward_backward")
            client.step()
        path = saved.call("save_weights", path="last").json()["path"]
        server.stop()  # so the next start knows of the steps and the save only from snapshots

        server.flags = IMPATIENT
        server.start()
        until(lambda: "unsaved steps" in server.log.read_text())
        (kept,) = listed(server, vanished.model).values()
        tinker.RestClient(base_url=server.url).delete_checkpoint_from_tinker_path(
            kept.tinker_path
        ).result()

        server.flags = [*IMPATIENT, "--session-retention-sec", "0.2"]
        server.restart()
        until(lambda: not list(server.data.glob("journal/*/")))
        assert [each.tinker_path for each in listed(server, vanished.model).values()] == [
            kept.tinker_path
        ]
        assert [each.tinker_path for each in listed(server, saved.model).values()] == [path]
        assert len(list(server.data.glob("checkpoints/*/optimizer.safetensors"))) == 2


def test_a_damaged_journal_leaves_a_checkpoint_of_its_last_snapshot_and_costs_no_other_model(
    model_folder, tmp_path
):
    with RestartableServer(model_folder, tmp_path) as server:
        hurt = RawClient(server)
        beside = RawClient(server)
        for client in (hurt, beside):
            client.call("forward_backward")
            client.step()
        before = [client.scores(client.publish()) for client in (hurt, beside)]
        opened = [
            beside.post(
                "create_sampling_session",
                session_id=beside.session,
                sampling_session_seq_id=number,
                base_model=server.model,
            ).json()["sampling_session_id"]
            for number in (98, 99)
        ]
        server.stop()
        for log in (
            server.data / "journal" / hurt.session / "0/log",
            server.data / "journal" / beside.session / "log",
        ):
            log.write_bytes(log.read_bytes().replace(b"type", b"typo", 1))
        server.start()

        assert beside.scores(beside.publish()) == before[1]
        assert beside.scores(opened[1])
        error = hurt.call("forward_backward").json()["error"]
        path = re.search(r"tinker://[^,]+", error)[0]
        rescued = hurt.post(
            "create_sampling_session",
            session_id=hurt.session,
            sampling_session_seq_id=99,
            model_path=path,
        )
        assert hurt.scores(rescued.json()["sampling_session_id"]) == before[0]
