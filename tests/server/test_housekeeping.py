"""A server with two base models, its files in other places, and a short session timeout."""

import contextlib
import sqlite3

import httpx
import pytest
import tinker

from tests import reference, serving, tiny
from tests.engine.journal.restarting import until
from tests.server.sdk import (
    EXAMPLE_TOKENS,
    assert_same,
    datum,
    sampler_logprobs,
    train,
    trainer_logprobs,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*is experimental")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("housekeeping").resolve()
    tiny.model("qwen2").save_pretrained(folder / "teacher")
    tiny.tokenizer().save_pretrained(folder / "teacher")
    (folder / "template.jinja").write_text(
        "{{ messages[0].content }}{% generation %}abc{% endgeneration %}"
    )
    return folder


@pytest.fixture(scope="module")
def impatient(model_folder, folder):
    flags = {
        "--base-model": folder / "teacher",
        "--backend": "torch",
        "--chat-template": folder / "template.jinja",
        "--checkpoints-base": folder / "elsewhere",
        "--database-url": f"sqlite:///{folder}/other.db",
        # the SDK's heartbeats are further apart, so a client that pauses is silent
        "--session-timeout-sec": 0.5,
        "--session-cleanup-interval-sec": 0.1,
    }
    with serving.serve(
        model_folder, folder / "data", *(f"{flag}={value}" for flag, value in flags.items())
    ) as server:
        yield server
        assert "Traceback" not in server.log.read_text()


def test_a_silent_session_is_offloaded_carries_on_and_leaves_nothing_when_it_finishes(
    impatient, trainer
):
    def offloaded(pattern):
        return [
            file
            for file in impatient.data.glob(f"scratch.partial/{pattern}")
            if file.parent.suffix != ".partial"
        ]

    with impatient.connect() as service:
        sleeper = service.create_lora_training_client(impatient.model, rank=8, seed=0).result()
        for each in (trainer, sleeper):
            train(each, 2)
            each.forward_backward([datum(EXAMPLE_TOKENS[::-1])], "cross_entropy")
        sampler = sleeper.save_weights_and_get_sampling_client().result()
        until(
            lambda: len(offloaded("*/tinsmith.json")) == 2 and offloaded("*/optimizer.safetensors")
        )
        search = tinker.types.SessionSearchRequest(statuses=[{"type": "active"}])
        assert (
            tinker.RestClient(base_url=impatient.url).search_sessions(search).result().sessions
            == []
        )

        assert_same(sampler_logprobs(sampler), trainer_logprobs(trainer))
        for each in (trainer, sleeper):
            train(each)
        assert_same(trainer_logprobs(sleeper), trainer_logprobs(trainer))
    until(lambda: not list(impatient.data.glob("scratch.partial/*")))


def test_an_expired_checkpoint_is_swept_away_and_cannot_be_sampled_or_downloaded(impatient, folder):
    with impatient.connect() as service:
        trainer = service.create_lora_training_client(impatient.model).result()
        rest = tinker.RestClient(base_url=impatient.url)
        path = trainer.save_weights_external("mortal", ttl_seconds=3600).result().path
        sampler = service.create_sampling_client(path).result()
        url = rest.get_external_weights_urls(path).result().urls["adapter_config.json"]
        assert len(sampler_logprobs(sampler)) == 7
        assert httpx.get(url).status_code == 200

        with contextlib.closing(sqlite3.connect(folder / "other.db")) as connection, connection:
            ((name,),) = connection.execute("SELECT id FROM checkpoints WHERE name = 'mortal'")
            assert (folder / "elsewhere" / name).is_dir()
            connection.execute("UPDATE checkpoints SET expires_at = expires_at - 3600")
        until(lambda: not (folder / "elsewhere" / name).exists())
        with pytest.raises(tinker.RequestFailedError, match="has expired"):
            sampler_logprobs(sampler)
        assert httpx.get(url).status_code == 404
        assert rest.list_checkpoints(trainer.model_id).result().checkpoints == []
    assert not {"checkpoints", "tinsmith.db"} & {entry.name for entry in impatient.data.iterdir()}


def test_a_teacher_is_served_beside_its_student_and_their_checkpoints_do_not_mix(impatient, folder):
    models = {impatient.model: tiny.model(), str(folder / "teacher"): tiny.model("qwen2")}
    with impatient.connect() as service:
        served = (
            tinker.RestClient(base_url=impatient.url)
            .get_server_capabilities()
            .result()
            .supported_models
        )
        assert [each.model_name for each in served] == list(models)
        for name, model in models.items():
            expected = reference.continuation_logprobs(
                model, EXAMPLE_TOKENS[:1], EXAMPLE_TOKENS[1:]
            )
            assert_same(
                sampler_logprobs(service.create_sampling_client(base_model=name).result()), expected
            )
            trainer = service.create_lora_training_client(name).result()
            assert_same(trainer_logprobs(trainer), expected)

        train(trainer)
        path = trainer.save_state("teacher").result().path
        assert_same(
            sampler_logprobs(service.create_sampling_client(path).result()),
            trainer_logprobs(trainer),
        )
        with pytest.raises(tinker.RequestFailedError, match=r"belongs to .*teacher"):
            service.create_training_client_from_state(path, impatient.model).result()


def test_a_given_chat_template_replaces_the_models_own(impatient):
    body = {
        "model": impatient.model,
        "messages": [{"role": "user", "content": "a longer message"}],
        "max_tokens": 1,
    }
    reply = httpx.post(
        f"{impatient.url}/v1/chat/completions", json=body, headers={"X-API-Key": "tml-"}, timeout=60
    )
    assert reply.json()["usage"]["prompt_tokens"] == len(
        tiny.tokenizer().encode("a longer messageabc")
    )
