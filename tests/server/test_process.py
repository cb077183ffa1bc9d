"""The server as a process: under load, with faults, killed and started again."""

import re
import time

import httpx
import psutil
import pytest
import tinker

from tests import serving
from tests.engine.journal.restarting import RestartableServer, until
from tests.server.sdk import assert_same, datum, sample, sampler_logprobs, train, trainer_logprobs


def inject_faults(folder):
    """Stalls checkpoints' writes while the file "gate" exists, and fails on the target 299."""
    from tinsmith.backends.torch.head import LMHead
    from tinsmith.system import files

    gate = folder / "data" / "gate"
    fsync_path = files.fsync_path
    logprobs = LMHead.logprobs

    def stalling_fsync(path):
        while gate.exists() and "checkpoints" in path.parts:
            time.sleep(0.05)
        fsync_path(path)

    def failing_logprobs(self, hidden, adapter, rows, targets, *others):
        if (targets == 299).any():
            raise RuntimeError("private detail")
        return logprobs(self, hidden, adapter, rows, targets, *others)

    files.fsync_path = stalling_fsync
    LMHead.logprobs = failing_logprobs


@pytest.fixture(scope="module")
def faulty(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    flags = ["--backend-config", '{"micro_batch_tokens": 8}']
    with RestartableServer(model_folder, folder, *flags, setup=inject_faults) as server:
        yield server


def test_a_fault_gives_the_client_an_id_and_the_log_its_traceback(faulty):
    with faulty.connect() as service:
        trainer = service.create_lora_training_client(faulty.model).result()
        with pytest.raises(tinker.RequestFailedError) as caught:
            trainer.forward_backward(
                [datum(), datum([200, 201, 202, 299])], "cross_entropy"
            ).result()
        assert (
            trainer.optim_step(tinker.AdamParams()).result().metrics["skipped_no_gradient:sum"] == 1
        )
        assert train(trainer)["unclipped_grad_l2:mean"] > 0

    assert caught.value.category == "server"
    assert "private detail" not in str(caught.value)
    fault_id = re.search(r"internal error (\w+)", str(caught.value))[1]
    assert re.search(rf"{fault_id}.*Traceback.*private detail", faulty.log.read_text(), re.DOTALL)


def test_a_thousand_samples_heartbeats_and_new_clients_all_get_through_during_a_stalled_save(
    faulty,
):
    with faulty.connect() as service:
        trainer = service.create_lora_training_client(faulty.model).result()
        (faulty.data / "gate").touch()
        saving = trainer.save_state("slow")
        until(lambda: list(faulty.data.glob("checkpoints/*.partial")))
        sampler = trainer.save_weights_and_get_sampling_client().result()
        futures = [sample(sampler, [1 + index % 290, 2], max_tokens=1) for index in range(1000)]
        beat = {"session_id": trainer.model_id.split(":")[0]}
        httpx.post(
            f"{faulty.url}/api/v1/session_heartbeat", json=beat, headers={"X-API-Key": "tml-"}
        ).raise_for_status()
        with faulty.connect() as newcomer:
            train(newcomer.create_lora_training_client(faulty.model).result())
        assert all(len(future.result().sequences[0].tokens) == 1 for future in futures)

        assert list(faulty.data.glob("checkpoints/*.partial"))
        (faulty.data / "gate").unlink()
        assert saving.result().path.endswith("/weights/slow")


def test_what_was_saved_survives_sigkill(model_folder, tmp_path):
    with serving.serve(model_folder, tmp_path) as first, first.connect() as service:
        trainer = service.create_lora_training_client(first.model, seed=0).result()
        train(trainer, 2)
        saved = trainer_logprobs(trainer)
        path = trainer.save_state("kept").result().path
        train(trainer)
        next_step = trainer_logprobs(trainer)
        assert psutil.Process(first.process.pid).children() == []  # so nothing can outlive it

    with serving.serve(model_folder, tmp_path) as second, second.connect() as service:
        assert_same(
            sampler_logprobs(service.create_sampling_client(model_path=path).result()), saved
        )
        resumed = service.create_training_client_from_state_with_optimizer(path).result()
        train(resumed)
        assert_same(trainer_logprobs(resumed), next_step)
