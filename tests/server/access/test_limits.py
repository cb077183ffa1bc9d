"""The operator's limits, and many users at once."""

import asyncio
import contextlib

import httpx
import openai
import psutil
import pytest
import tinker
import zstandard

from benchmarks import load
from tests import tiny
from tests.engine.journal.raw_client import forward_backward_body
from tests.engine.journal.restarting import until
from tests.server.access.conftest import LIMITS
from tests.server.sdk import EXAMPLE_TOKENS, assert_same, datum, sample, train, trainer_logprobs
from tinsmith.core.errors import HttpError
from tinsmith.server.backlog import Backlog
from tinsmith.server.middleware.admission import AdmissionMiddleware

ZSTD = {"Content-Encoding": "zstd"}


def metric(user, name):
    lines = user.http.get("/metrics").text.splitlines()
    return next((float(line.split()[-1]) for line in lines if line.startswith(name)), 0)


@contextlib.contextmanager
def stalled(server, trainer):
    """Stops the device in one of the trainer's steps."""
    (server.data / "gate").touch()
    try:
        trainer.optim_step(tinker.AdamParams())
        until((server.data / "gate.reached").exists)
        yield
    finally:
        (server.data / "gate").unlink()
    trainer_logprobs(trainer)
    (server.data / "gate.reached").unlink()


def test_a_body_past_its_limit_is_refused_whether_declared_streamed_or_compressed(server, new_user):
    user = new_user()
    upload = user.rest.external_weights_upload_start(
        server.model, tinker.LoraConfig(rank=1)
    ).result()
    for method, url, name in [
        ("POST", "/api/v1/forward_backward", "pass_bytes"),
        ("POST", "/api/v1/asample", "prompt_bytes"),
        ("POST", "/v1/completions", "prompt_bytes"),
        ("PUT", upload.urls["adapter_config.json"].url, "upload_bytes"),
    ]:
        body = bytes(LIMITS[name] + 1)
        ways = [{"content": body}, {"content": iter([body[:100], body[100:]])}]
        for way in (
            ways
            if method == "PUT"
            else [*ways, {"content": zstandard.compress(body), "headers": ZSTD}]
        ):
            response = user.http.request(method, url, **way)
            assert response.status_code == 413
            assert name in response.text
    assert metric(user, "tinsmith_queued_bytes") == 0


def test_a_huge_body_costs_no_memory(server, new_user):
    user = new_user()
    process = psutil.Process(server.process.pid)
    megabyte = bytes(2**20)
    compressor = zstandard.ZstdCompressor(level=1).compressobj()
    bomb = b"".join(compressor.compress(megabyte) for _ in range(1000)) + compressor.flush()
    before = process.memory_info().rss
    for way in [{"content": bomb, "headers": ZSTD}, {"content": (megabyte for _ in range(200))}]:
        assert user.http.post("/api/v1/forward_backward", **way).status_code == 413
    assert process.memory_info().rss - before < 50 * 2**20


def test_a_compressed_pass_trains_as_a_plain_one_does(new_user):
    user = new_user()
    plain = user.trainer()
    compressed = user.trainer()
    body = zstandard.compress(forward_backward_body(compressed.model_id, 100))
    for content, encoding, status in [
        (body[:-1], "zstd", 400),
        (b"junk", "zstd", 400),
        (body, "br", 415),
    ]:
        response = user.http.post(
            "/api/v1/forward_backward", content=content, headers={"Content-Encoding": encoding}
        )
        assert response.status_code == status
    user.http.post("/api/v1/forward_backward", content=body, headers=ZSTD).raise_for_status()
    compressed.optim_step(tinker.AdamParams(learning_rate=1e-2))
    train(plain)
    assert_same(trainer_logprobs(compressed), trainer_logprobs(plain))


def test_a_request_past_a_limit_is_refused_by_the_limits_name(server, new_user):
    user = new_user()
    trainer = user.trainer(rank=16)
    sampler = user.service.create_sampling_client(base_model=server.model).result()
    image = tinker.types.ImageChunk(
        data=tiny.picture(0, (101, 100)), format="png", expected_tokens=7
    )
    pictured = tinker.ModelInput(chunks=[image])
    for name, refused in [
        ("rank", lambda: user.trainer(rank=17)),
        ("samples", sample(sampler, count=33).result),
        ("request_tokens", sample(sampler, count=32, max_tokens=125).result),
        (
            "request_tokens",
            trainer.forward_backward([datum([1] * 501)] * 9, "cross_entropy").result,
        ),
        ("image_pixels", sampler.sample(pictured, 1, tinker.SamplingParams(max_tokens=1)).result),
        (
            "image_pixels",
            trainer.forward(
                [tinker.Datum(pictured, datum().loss_fn_inputs)], "cross_entropy"
            ).result,
        ),
    ]:
        with pytest.raises(tinker.TinkerError, match=f"limit on {name} is {LIMITS[name]}"):
            refused()
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=user.key) as client:
        for name, options in [
            ("samples", {"n": 17}),
            ("request_tokens", {"n": 16, "max_tokens": 250}),
        ]:
            with pytest.raises(openai.BadRequestError, match=f"limit on {name}"):
                client.completions.create(
                    model=server.model, prompt=[EXAMPLE_TOKENS, EXAMPLE_TOKENS], **options
                )
    assert len(sample(sampler, count=32).result().sequences) == 32
    assert train(trainer)["unclipped_grad_l2:mean"] > 0


def test_the_sdk_rides_out_a_full_queue_which_holds_up_no_other_user(server, new_user):
    busy = new_user()
    other = new_user()
    trainer = busy.trainer()
    expected = other.trainer()
    samplers = [
        each.service.create_sampling_client(base_model=server.model).result()
        for each in (busy, other)
    ]
    rejections = 'tinsmith_requests_total{route="none",status="429"}'
    before = metric(other, rejections)
    with stalled(server, trainer):
        samples = [sample(samplers[0], count=16) for _ in range(7)]
        for _ in range(5):
            trainer.forward_backward([datum()], "cross_entropy")
            trainer.optim_step(tinker.AdamParams(learning_rate=1e-2))
        until(
            lambda: (
                metric(other, 'tinsmith_queued{kind="training"}') == 4
                and metric(other, rejections) > before
            )
        )
        assert metric(other, 'tinsmith_queued{kind="sampling"}') == 64
        refused = busy.http.post("/v1/completions", json={"model": server.model, "prompt": "a"})
        assert refused.status_code == 429
        assert refused.json()["error"]["code"] == "rate_limit_exceeded"

        samples.append(sample(samplers[1], count=16))
        expected.forward([datum()], "cross_entropy")
        until(lambda: metric(other, 'tinsmith_queued{kind="sampling"}') == 80)
        until(lambda: metric(other, 'tinsmith_queued{kind="training"}') == 5)
    assert [len(each.result().sequences) for each in samples] == [16] * 8
    train(expected, 5)
    assert_same(trainer_logprobs(trainer), trainer_logprobs(expected))
    until(
        lambda: (
            not any(
                metric(other, f'tinsmith_queued{{kind="{each}"}}')
                for each in ("training", "sampling")
            )
        )
    )


def test_bytes_are_limited_too_but_one_request_alone_always_fits():
    async def run():
        backlog = Backlog(
            "requests", max_count=10, max_bytes=100, max_wait_seconds=0.01, retry_after=7
        )
        large = await backlog.reserve("a", 500)
        with pytest.raises(HttpError, match="100 bytes") as caught:
            await backlog.reserve("a", 1)
        assert caught.value.status == 429
        assert caught.value.headers == {"Retry-After": "7"}
        await backlog.reserve("b", 60)
        growing = await backlog.reserve("b", 40)
        with pytest.raises(HttpError):
            growing.resize(num_bytes=41)
        large.release_unless_kept()
        assert (await backlog.reserve("a", 1)).queued_bytes == 1

    asyncio.run(run())


def test_users_who_sample_and_train_at_once_are_all_answered_without_a_fault(server, new_user):
    keys = [new_user().key for _ in range(4)]
    outcome = asyncio.run(
        load.apply(server.url, server.model, keys, load.Load(in_flight=200, rounds=1, max_tokens=8))
    )
    assert outcome.answered == 200
    assert outcome.faults == 0
    assert outcome.statuses[200] > 400
    assert httpx.get(f"{server.url}/api/v1/healthz").status_code == 200


def test_a_heartbeat_passes_a_burst_of_requests_which_keep_their_order():
    order = []

    async def app(scope, receive, send):
        order.append(scope.get("number", "heartbeat"))

    async def run():
        paced = AdmissionMiddleware(app)
        burst = [{"path": "/api/v1/asample", "number": number} for number in range(500)]
        await asyncio.gather(
            *(paced(scope, None, None) for scope in [*burst, {"path": "/api/v1/session_heartbeat"}])
        )

    asyncio.run(run())
    assert order.index("heartbeat") < 10
    assert [each for each in order if each != "heartbeat"] == list(range(500))
