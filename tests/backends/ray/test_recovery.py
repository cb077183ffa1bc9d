"""The driver recovers when real workers die, raise or run out of memory."""

import dataclasses
import functools
import itertools
import pickle
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from tests import tiny
from tests.backends.ray import faulty_rank, forked
from tests.backends.torch import torch_helpers
from tests.backends.torch.torch_helpers import CROSS_ENTROPY, assert_same_tensors, finish
from tinsmith.backends.fsdp.factory import open_backend
from tinsmith.backends.ray import factory, recovery, state_transfer, worker_group
from tinsmith.backends.ray.launcher import WorkerLostError
from tinsmith.backends.ray.worker import WorkerConfig
from tinsmith.core.errors import MemoryBudgetError, UserError
from tinsmith.core.options import ModelOptions
from tinsmith.core.training import AdamParams, Datum, LossSpec
from tinsmith.core.weights import ModelSpec, ModelState, Weights

RNG = np.random.default_rng(0)
DATA = tiny.supervised(
    RNG, [RNG.integers(1, faulty_rank.LETHAL, length) for length in (20, 18, 16, 14, 5)]
)
ADAM = AdamParams(learning_rate=1e-2, eps=1e-3)
LORA = ModelSpec(rank=4)
FULL = ModelSpec(rank=0, value_head=True)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster") / "model"
    tiny.model().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def shared_backend(folder, device):
    def faulty_config(make_rank, *rest):
        return WorkerConfig(functools.partial(faulty_rank.FaultyRank, make_rank), *rest)

    workers = min(torch.cuda.device_count(), 2) if device == "cuda" else 2
    config = {"workers": workers, "micro_batch_tokens": 24}
    options = ModelOptions(str(folder), device, "float32", config, backend="fsdp")
    with (
        forked.instead_of_ray(),
        mock.patch.object(factory, "WorkerConfig", faulty_config),
        open_backend(options) as loaded,
    ):
        yield loaded.backend


@pytest.fixture
def backend(shared_backend):
    yield shared_backend
    for model_id in "ab":
        shared_backend.remove(model_id)


@dataclasses.dataclass
class RpcSpy:
    calls: list[str]  # the methods that the last worker has been sent
    kills: list[str]  # The last worker is killed as it is sent each of these methods, in order.


@pytest.fixture
def rpc_spy(monkeypatch):
    spy = RpcSpy(calls=[], kills=[])
    send = forked.ForkedProcesses.send

    def spying_send(group, rank, message):
        if rank == len(group.processes) - 1:
            method, _ = pickle.loads(message)
            spy.calls.append(method)
            if spy.kills and spy.kills[0] == method:
                del spy.kills[0]
                group.processes[rank].kill()
        return send(group, rank, message)

    monkeypatch.setattr(forked.ForkedProcesses, "send", spying_send)
    return spy


def kill_last_worker():
    forked.running_groups[-1].processes[-1].kill()


def train(backend, model_id="a", data=DATA, loss=CROSS_ENTROPY):
    return finish(backend.forward_backward(model_id, data, loss, backward=True))


def starting_with(token):
    return [*DATA, *tiny.supervised(RNG, [np.array([token] + [7] * 29)])]


def arrays_of(state):
    return {
        (section, name): array
        for section, tensors in state_transfer.state_sections(state).items()
        for name, array in tensors.items()
    }


def make_every_call(backend, spec):
    """Makes every kind of call, and returns the results and the two models' final states."""
    backend.create("a", spec)
    results = [train(backend), backend.step("a", ADAM), train(backend, data=DATA[:1])]
    backend.restore("b", backend.export("a", optimizer=True))
    backend.restore("a", backend.snapshot("a", copy=False))
    results += [train(backend, "b"), backend.step("b", ADAM), backend.step("a", ADAM)]
    exports = [backend.export(model_id, optimizer=True) for model_id in "ab"]
    return list(map(dataclasses.asdict, results)), list(map(arrays_of, exports))


@pytest.mark.parametrize(
    ("spec", "kills"),
    [
        (LORA, ["create", "run_micro_batch", "step", "begin_send", "begin_receive", "remove"]),
        (FULL, ["start_forward_backward", "send_bucket", "receive_bucket", "restore"]),
        # The second kill comes while the workers restart, and the third during the replay.
        (LORA, ["begin_send", "init_rank", "step"]),
    ],
)
def test_kills_change_no_result(backend, rpc_spy, monkeypatch, device, spec, kills):
    monkeypatch.setattr(state_transfer, "_BUCKET_BYTES", 2**16)
    monkeypatch.setattr(state_transfer, "_MAX_MEMORY_FRACTION", 0)
    undisturbed = make_every_call(backend, spec)
    rpc_spy.kills += kills
    disturbed = make_every_call(backend, spec)
    assert not rpc_spy.kills
    if device == "cpu":
        np.testing.assert_equal(disturbed, undisturbed)
    assert_same_tensors(disturbed[1][0], undisturbed[1][0], 1e-4)  # a GPU adds in no fixed order
    assert_same_tensors(
        disturbed[1][1],
        make_every_call(torch_helpers.backend(torch_helpers.base()), spec)[1][1],
        1e-3,
    )


def test_two_interleaved_requests_both_survive_a_kill(backend):
    for model_id in "ab":
        backend.create(model_id, LORA)
    train(backend)
    expected = backend.step("a", AdamParams(learning_rate=0)).grad_norm
    requests = [
        backend.forward_backward(model_id, DATA, CROSS_ENTROPY, backward=True) for model_id in "ab"
    ]
    for request in requests:
        next(request)
    kill_last_worker()
    for _ in itertools.zip_longest(*requests):
        pass
    assert [backend.step(model_id, ADAM).grad_norm for model_id in "ab"] == pytest.approx(
        [expected] * 2, rel=1e-5
    )


def raising_loss(ops, p, inputs, config):
    if len(p) == 5:
        raise ValueError("too short")
    return -p * inputs["advantages"]


def with_advantages(data):
    return [
        Datum(datum.tokens, {**datum.inputs, "advantages": np.ones(len(datum.tokens), np.float32)})
        for datum in data
    ]


@pytest.mark.parametrize(
    ("data", "loss", "error", "message"),
    [
        (
            starting_with(faulty_rank.LETHAL),
            CROSS_ENTROPY,
            UserError,
            "failed 4 times on this request",
        ),
        (
            starting_with(faulty_rank.FAULTY),
            CROSS_ENTROPY,
            RuntimeError,
            "ZeroDivisionError: a fault of ours",
        ),
        (
            starting_with(faulty_rank.TOO_LARGE),
            CROSS_ENTROPY,
            UserError,
            "datum 5: .* out of memory on its 30 tokens",
        ),
        (
            with_advantages(DATA),
            LossSpec("mine", formula=raising_loss),
            UserError,
            "mine raised ValueError: too short",
        ),
    ],
    ids=["lethal", "faulty", "too large", "a user's loss"],
)
def test_a_request_that_cannot_succeed_fails_alone(
    backend, monkeypatch, data, loss, error, message
):
    monkeypatch.setattr(
        worker_group, "_DEATH_REPORT_SECONDS", 60 if "failed 4 times" in message else 0
    )
    for model_id in "ab":
        backend.create(model_id, LORA)
        train(backend, model_id, DATA[:1])
    before = backend.step("b", AdamParams(learning_rate=0)).grad_norm
    train(backend, "b", DATA[:1])
    with pytest.raises(error, match=message):
        train(backend, "a", data, loss)
    assert [backend.step(model_id, ADAM).grad_norm for model_id in "ab"] == pytest.approx(
        [before] * 2, rel=1e-5
    )


def test_a_request_that_runs_out_of_memory_shrinks_and_the_next_starts_small(backend, rpc_spy):
    data = starting_with(faulty_rank.NEEDS_SHRINKING)
    single_process = torch_helpers.backend(torch_helpers.base())
    for trainer in (backend, single_process):
        trainer.create("a", LORA)
        train(trainer, data=data)
        train(trainer, data=data)
    assert backend.step("a", ADAM).grad_norm == pytest.approx(
        single_process.step("a", ADAM).grad_norm, rel=1e-5
    )
    assert rpc_spy.calls.count("run_micro_batch") > 2
    assert rpc_spy.calls[rpc_spy.calls.index("start_forward_backward") :].count("init_rank") == 1


def test_a_model_that_one_worker_cannot_take_is_on_none(backend, rpc_spy):
    backend.create("a", LORA)
    train(backend)
    before = backend.snapshot("a", copy=True)
    rpc_spy.calls.clear()

    class Unread(dict):
        def __iter__(self):
            pytest.fail("the state was read before the memory budget was checked")

    with pytest.raises(MemoryBudgetError) as raised:
        backend.restore("a", ModelState(Weights(ModelSpec(4, faulty_rank.OVER_BUDGET), Unread())))
    assert raised.value.shortfall == faulty_rank.SHORTFALL
    with pytest.raises(MemoryBudgetError):
        backend.restore(
            "a", ModelState(Weights(ModelSpec(4, faulty_rank.FAILS_LATE), before.weights.tensors))
        )
    assert rpc_spy.calls[-2:] == ["restore", "remove"]
    expected = np.sqrt(
        sum(np.square(array, dtype=float).sum() for array in before.gradient.values())
    )
    assert backend.step("a", ADAM).grad_norm == pytest.approx(expected, rel=1e-5)
    assert "init_rank" not in rpc_spy.calls


def test_models_that_were_admitted_come_back_though_less_memory_is_free(backend, folder):
    backend.create("a", LORA)
    train(backend, data=DATA[:1])
    backend.restore("b", backend.export("a", optimizer=True))
    train(backend, "b", DATA[:1])
    (folder / faulty_rank.CROWDED).touch()
    try:
        kill_last_worker()
        assert backend.step("a", ADAM).grad_norm == pytest.approx(
            backend.step("b", ADAM).grad_norm, rel=1e-5
        )
        with pytest.raises(MemoryBudgetError):
            backend.create("c", LORA)
    finally:
        (folder / faulty_rank.CROWDED).unlink()
        backend._supervisor.workers.close()


@pytest.mark.parametrize("limit", ["_MAX_REPLAY_BYTES", "_MAX_REPLAY_SECONDS"])
def test_a_replay_is_short_however_long_the_model_has_trained(backend, rpc_spy, monkeypatch, limit):
    monkeypatch.setattr(recovery, limit, 0)
    monkeypatch.setattr(recovery, "_MIN_WORK_PER_SNAPSHOT", 0)
    for model_id in "ab":
        backend.create(model_id, LORA)
        for _ in range(3):
            train(backend, model_id, DATA[:1])
            backend.step(model_id, ADAM)
    expected = backend.export("b", optimizer=True)
    kill_last_worker()
    rpc_spy.calls.clear()
    assert_same_tensors(arrays_of(backend.export("a", optimizer=True)), arrays_of(expected), 1e-4)
    assert (rpc_spy.calls.count("start_forward_backward"), rpc_spy.calls.count("step")) == (1, 1)


def test_a_snapshot_that_fails_is_not_tried_again_at_the_next_request(
    backend, rpc_spy, monkeypatch
):
    backend.create("a", LORA)
    train(backend)
    monkeypatch.setattr(
        recovery, "_MAX_REPLAY_BYTES", backend._replay_logs["a"].calls[0].nbytes - 1
    )
    monkeypatch.setattr(
        state_transfer, "_allocate", mock.Mock(side_effect=UserError("the disk is full"))
    )
    for _ in range(2):
        train(backend, data=DATA[:1])
    assert rpc_spy.calls.count("begin_send") == 1


def test_a_request_that_is_closed_or_stopped_leaves_no_gradient(backend, rpc_spy):
    backend.create("a", LORA)
    request = backend.forward_backward("a", DATA, CROSS_ENTROPY, backward=True)
    next(request)
    request.close()
    assert not backend.step("a", ADAM).had_gradient
    assert rpc_spy.calls[-2:] == ["cancel_forward_backward", "step"]

    def stopping():
        raise UserError("the server is stopping")

    with pytest.raises(UserError, match="stopping"):
        finish(
            backend.forward_backward("a", DATA[:1], CROSS_ENTROPY, backward=True, pause=stopping)
        )
    assert not backend.step("a", ADAM).had_gradient


def test_other_threads_get_answers_while_a_request_holds_the_workers(backend, folder):
    head = transformers.AutoModelForCausalLM.from_pretrained(folder).lm_head.weight.detach().numpy()
    other = head.copy()
    other[-1, -1] += 1
    answers = []
    unseen = ModelSpec(rank=3)

    def ask():
        with pytest.raises(UserError, match="takes no images"):
            backend.image_tokens(b"")
        layers = backend.layers
        checks = [("weight", head), ("weight", other), ("weight", head[1:]), ("bias", head[:, 0])]
        return [layers.head_matches(*check) for check in checks], backend.footprint(unseen)

    def pause():
        if not answers:
            answers.append(thread.submit(ask).result())

    backend.create("a", LORA)
    with ThreadPoolExecutor(1) as thread:
        finish(backend.forward_backward("a", DATA, CROSS_ENTROPY, backward=False, pause=pause))
    assert answers == [
        ([True, False, False, False], torch_helpers.backend(torch_helpers.base()).footprint(unseen))
    ]
    kill_last_worker()
    assert backend.layers.head_matches("weight", head)


def test_a_loss_that_cannot_be_sent_is_refused(backend):
    lock = threading.Lock()
    backend.create("a", LORA)
    with pytest.raises(UserError, match="the loss mine cannot be sent to the workers"):
        train(backend, loss=LossSpec("mine", formula=lambda *_: lock))


def test_new_workers_that_cannot_see_the_model_say_so_and_nothing_is_lost(backend, folder):
    backend.create("a", LORA)
    train(backend, data=DATA[:1])
    kill_last_worker()
    moved = folder.rename(folder.with_name("moved"))
    try:
        with pytest.raises(
            UserError, match=f"on 127.0.0.1, cannot see the model folder {folder.resolve()}"
        ):
            backend.step("a", ADAM)
    finally:
        moved.rename(folder)
    assert backend.step("a", ADAM).had_gradient


def test_a_death_is_the_cause_even_if_a_survivor_complains_first(backend, monkeypatch):
    """Ray is slower to report a death than gloo is to fail in the surviving workers.

    Here a worker dies while the restarted group loads the model.
    """
    if backend._supervisor.workers.world_size == 1:
        pytest.skip("needs two workers")
    backend.create("a", LORA)
    train(backend, data=DATA[:1])
    send = forked.ForkedProcesses.send
    replies = []

    def slow_to_report(group, rank, message):
        if pickle.loads(message)[0] != "init_rank" or len(replies) == len(group.processes):
            return send(group, rank, message)
        reply = Future()
        replies.append(reply)
        if rank == 0:
            complaint = UserError("the model is not supported: connection closed by peer")
            reply.set_result(pickle.dumps((complaint, [])))
        else:
            death = WorkerLostError(f"worker {rank} died")
            threading.Timer(0.05, reply.set_exception, [death]).start()
        return reply

    monkeypatch.setattr(worker_group, "_DEATH_REPORT_SECONDS", 60)
    monkeypatch.setattr(forked.ForkedProcesses, "send", slow_to_report)
    kill_last_worker()
    assert backend.step("a", ADAM).had_gradient
    assert len(replies) == 2


def test_workers_free_cached_memory_before_a_sampler_on_their_device_gets_new_weights(
    backend, rpc_spy
):
    backend.create("a", LORA)
    backend.export("a", optimizer=True)
    assert "release_memory" not in rpc_spy.calls
    backend.export("a", optimizer=False)
    assert (rpc_spy.calls[-1] == "release_memory") == (
        factory.spare_gpu(backend._supervisor.workers.placements) is None
    )
