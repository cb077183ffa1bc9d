"""What the SDK does only on a bad day: repeats, lost futures and broken bodies."""

import asyncio
import json
from types import SimpleNamespace

import numpy as np
import pytest
from tinker.proto import tinker_public_pb2 as pb

from tests.engine.journal.raw_client import forward_backward_body
from tests.server.sdk import EXAMPLE_TOKENS, assert_same, train, trainer_logprobs
from tinsmith.core.commands import Command, RequestKey
from tinsmith.core.errors import NotFoundError
from tinsmith.core.training import ForwardBackwardResult
from tinsmith.server.commands import CommandDispatcher
from tinsmith.server.futures import FutureRegistry
from tinsmith.system.futures import resolved


def sparse(shape, starts, columns):
    tensor = pb.Tensor(dtype=pb.DTYPE_FLOAT32, shape=shape)
    tensor.sparse_csr.values = np.ones(len(columns), np.float32).tobytes()
    tensor.sparse_csr.crow_indices = np.int64(starts).tobytes()
    tensor.sparse_csr.col_indices = np.int64(columns).tobytes()
    return tensor


def test_a_pass_that_was_parsed_on_arrival_is_not_parsed_again_or_kept():
    seen = []

    async def forward_backward(model_id, data, loss, *, backward):
        seen.extend(datum.tokens.tolist() for datum in data)
        return ForwardBackwardResult([], {})

    async def start(command):
        engine = SimpleNamespace(forward_backward=forward_backward)
        sessions = SimpleNamespace(use_model=lambda _: engine)
        await CommandDispatcher(sessions, None).start(command)

    parsed = [pb.ForwardBackwardRequest.FromString(forward_backward_body("a", 1))]
    asyncio.run(
        start(
            Command(
                RequestKey("a", 1), "a", "forward_backward", "gradient", b"not protobuf", parsed
            )
        )
    )
    assert seen == [list(EXAMPLE_TOKENS[:-1])]
    assert not parsed


def result(http, accepted):
    return http.post("retrieve_future", json={"request_id": accepted.json()["request_id"]}).json()


def test_a_repeated_request_gets_the_first_reply_and_is_applied_once(http, new_trainer):
    expected = new_trainer()
    repeated = new_trainer()
    norm = train(expected)["unclipped_grad_l2:mean"]
    step = {"model_id": repeated.model_id, "seq_id": 102, "adam_params": {"learning_rate": 1e-2}}
    passes = [
        http.post("forward_backward", content=forward_backward_body(repeated.model_id, 100))
        for _ in range(2)
    ]
    steps = [http.post("optim_step", json=step)]
    http.post("forward_backward", content=forward_backward_body(repeated.model_id, 103))
    steps.append(http.post("optim_step", json=step))

    assert passes[0].json() == passes[1].json()
    assert steps[0].json() == steps[1].json()
    assert [
        result(http, each)["metrics"]["unclipped_grad_l2:mean"] for each in steps
    ] == pytest.approx([norm, norm])
    assert_same(trainer_logprobs(repeated), trainer_logprobs(expected))


def test_a_repeat_is_not_applied_even_after_its_reply_is_forgotten():
    async def run():
        futures = FutureRegistry(keep_fetched_seconds=0)
        key = RequestKey("model", 1)
        futures.add(key, resolved({"done": True}), "update")
        assert await futures.poll(key.request_id, 60) == {"done": True}
        await asyncio.sleep(0.01)
        assert [futures.is_new(RequestKey("model", number)) for number in (1, 2)] == [False, True]
        with pytest.raises(NotFoundError):
            await futures.poll(key.request_id, 60)

    asyncio.run(run())


def test_a_repeated_create_session_makes_one_session(http):
    ids = [
        http.post("create_session", json={}, headers={"X-Idempotency-Key": key}).json()
        for key in "aab"
    ]
    assert ids[0] == ids[1] != ids[2]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (pb.Tensor(dtype=pb.DTYPE_FLOAT32, dense=b"12345"), "5 bytes"),
        (pb.Tensor(dense=b"1234"), "unknown dtype"),
        (
            pb.Tensor(dtype=pb.DTYPE_FLOAT32, dense=b"1234", shape=[7]),
            "1 entries and the shape [7]",
        ),
        (sparse([7, 10**12], [0] * 8, []), "at most"),
        (sparse([2, 2], [0, 2, 1], [0]), "row indices"),
        (sparse([1, 2], [0, 1], [2]), "column indices"),
        (sparse([1, 2], [0, 2], [1, 1]), "a cell twice"),
    ],
)
def test_a_broken_tensor_is_a_user_error(http, trainer, weights, message):
    reply = result(
        http,
        http.post(
            "forward_backward", content=forward_backward_body(trainer.model_id, 1, weights=weights)
        ),
    )
    assert reply["category"] == "user"
    assert all(part in reply["error"] for part in ("datum 0", "weights", message))


@pytest.mark.parametrize(
    ("route", "arguments", "status", "message"),
    [
        ("forward_backward", {"content": b"\xff\xff"}, 400, "not a protobuf"),
        ("optim_step", {"json": {"model_id": "SESSION:train:0"}}, 400, "adam_params"),
        (
            "save_weights",
            {"json": {"model_id": "SESSION:train:0", "compress": True}},
            400,
            "compress: this option is not offered",
        ),
        ("retrieve_future", {"json": {"request_id": "SESSION:sample:0:0"}}, 410, "not known"),
        ("retrieve_future", {"json": {"request_id": "never"}}, 404, "does not exist"),
        ("create_custom_loss", {"json": {}}, 404, "not offered"),
        ("create_session", {"json": {}, "headers": {"X-API-Key": "wrong"}}, 401, "tml-"),
    ],
)
def test_an_error_has_a_status_that_the_sdk_does_not_repeat(
    http, route, arguments, status, message
):
    if "json" in arguments:
        session = http.post("create_session", json={}).json()["session_id"]
        arguments = arguments | {
            "json": json.loads(json.dumps(arguments["json"]).replace("SESSION", session))
        }
    response = http.post(route, **arguments)
    assert response.status_code == status
    assert message in response.json()["detail"]


def test_a_sample_can_be_cancelled(http, server):
    prompt = {"chunks": [{"tokens": [1]}]}
    params = {"max_tokens": 500, "stop": []}
    body = {
        "base_model": server.model,
        "prompt": prompt,
        "sampling_params": params,
        "num_samples": 1000,
    }
    accepted = http.post("asample", json=body)
    http.post(
        "cancel_future", json={"request_id": accepted.json()["request_id"]}
    ).raise_for_status()
    assert "cancelled" in result(http, accepted)["error"]


def test_finishing_a_session_stops_its_samples(http, server):
    session = http.post("create_session", json={}).json()["session_id"]
    opening = {"session_id": session, "sampling_session_seq_id": 0, "base_model": server.model}
    sampler = http.post("create_sampling_session", json=opening).json()["sampling_session_id"]
    body = {
        "sampling_session_id": sampler,
        "prompt": {"chunks": [{"tokens": [1]}]},
        "sampling_params": {"stop": []},
    }
    accepted = http.post("asample", json=body | {"num_samples": 1000})
    http.post(f"sessions/{session}/finish")
    assert "not known" in result(http, accepted)["detail"]


def test_a_silent_session_loses_only_the_samples_that_nobody_waits_for():
    async def run():
        futures = FutureRegistry()
        works = [asyncio.Future() for _ in range(4)]
        scopes = [
            ("s:sample:0", "sample"),
            ("s:sample:1", "sample"),
            ("t:sample:0", "sample"),
            ("s:train:0", "update"),
        ]
        for (scope, kind), work in zip(scopes, works, strict=True):
            futures.add(RequestKey(scope, 1), work, kind)
        poll = asyncio.create_task(futures.poll("s:sample:1:1", 60))
        await asyncio.sleep(0.01)
        futures.drop_samples("s", even_if_polled=False)
        await asyncio.sleep(0.01)
        assert [work.cancelled() for work in works] == [True, False, False, False]
        assert not poll.done()

    asyncio.run(run())


def test_finishing_a_session_unloads_its_models_and_keeps_its_checkpoints(http, server, service):
    with server.connect() as short_lived:
        trainer = short_lived.create_lora_training_client(server.model).result()
        path = trainer.save_state("kept").result().path
    assert http.post("get_info", json={"model_id": trainer.model_id}).status_code == 404
    assert (
        http.post(
            "session_heartbeat", json={"session_id": trainer.model_id.split(":")[0]}
        ).status_code
        == 410
    )
    assert service.create_training_client_from_state(path).result().get_info().lora_rank == 32
