"""What passes between two users, and what does not."""

import httpx
import openai
import pytest
import tinker
from prometheus_client.parser import text_string_to_metric_families

from tests.server.sdk import assert_same, sample, sampler_logprobs, train, trainer_logprobs
from tinsmith.store.keys import KeyStore


def found(user, **owner):
    reply = user.http.post("/api/v1/checkpoints/search", json={"owner": owner}).json()
    return [each["tinker_path"] for each in reply["checkpoints"]]


def test_a_published_checkpoint_can_be_read_but_not_changed_by_others(new_user):
    owner = new_user()
    other = new_user()
    trainer = owner.trainer()
    train(trainer, 2)
    path, private = (trainer.save_state(name).result().path for name in ("shared", "private"))
    owner.rest.publish_checkpoint_from_tinker_path(path).result()

    assert_same(
        sampler_logprobs(other.service.create_sampling_client(model_path=path).result()),
        trainer_logprobs(trainer),
    )
    assert_same(
        trainer_logprobs(
            other.service.create_training_client_from_state_with_optimizer(path).result()
        ),
        trainer_logprobs(trainer),
    )
    copy = other.rest.copy_weights(path, destination_project_id="mine").result()
    route = f"/api/v1/training_runs/{trainer.model_id}/checkpoints/weights/shared"
    link = other.http.get(f"{route}/archive").json()["url"]
    assert httpx.get(link).status_code == 200
    assert found(other, type="own") == [copy]
    assert found(other, type="accessible") == [copy, path]
    assert found(other, type="user", owner_urns=[f"tml:user:{owner.name}"]) == [path]
    assert found(owner, type="accessible") == [private, path]

    for refused in (
        other.rest.delete_checkpoint_from_tinker_path(path),
        other.rest.unpublish_checkpoint_from_tinker_path(path),
        other.rest.set_checkpoint_ttl_from_tinker_path(path, 3600),
        other.rest.get_weights_info_by_tinker_path(private),
        other.rest.get_training_run(trainer.model_id),
    ):
        with pytest.raises(tinker.NotFoundError):
            refused.result()
    owner.rest.unpublish_checkpoint_from_tinker_path(path).result()
    assert other.http.get(f"{route}/archive").status_code == 404
    assert httpx.get(link).status_code == 404


def test_a_key_belongs_to_its_user_and_its_links_end_with_it(server, new_user):
    user = new_user()
    trainer = user.trainer()
    trainer.save_state("kept").result()
    second, text = KeyStore(server.data).create(user.name)
    with httpx.Client(
        base_url=f"{server.url}/api/v1", headers={"Authorization": f"Bearer {text}"}
    ) as http:
        link = http.get(
            f"training_runs/{trainer.model_id}/checkpoints/weights/kept/archive"
        ).json()["url"]
        assert http.get("auth/apikey/me").json()["key_id"] == second.id
    assert httpx.get(link).status_code == 200
    KeyStore(server.data).revoke(second.id)
    assert httpx.get(link).status_code == 404
    owner = user.rest.get_training_run(trainer.model_id).result().model_owner
    assert owner == user.rest.whoami().result().user_urn == f"tml:user:{user.name}"


def test_a_weights_access_token_lends_one_checkpoint_and_is_never_stored(server, new_user):
    lender = new_user()
    borrower = new_user()
    theirs = lender.trainer()
    mine = borrower.trainer()
    train(theirs)
    body = {
        "path": theirs.save_state("lent").result().path,
        "optimizer": False,
        "model_id": mine.model_id,
    }

    def load(**more):
        return borrower.http.post("/api/v1/load_weights", json=body | more)

    assert load(weights_access_token="tml-wrong").status_code == 400
    assert load(weights_access_token=borrower.key).status_code == 404
    assert load(weights_access_token=lender.key, model_id=theirs.model_id).status_code == 404
    load(weights_access_token=lender.key).raise_for_status()
    assert_same(trainer_logprobs(mine), trainer_logprobs(theirs))
    assert [
        file
        for file in server.data.rglob("*")
        if file.is_file() and lender.key.encode() in file.read_bytes()
    ] == []


def test_one_idempotency_key_gives_two_users_different_things(new_user):
    users = [new_user(), new_user()]
    headers = {"X-Idempotency-Key": "same"}
    path = users[0].trainer().save_state("shared").result().path
    users[0].rest.publish_checkpoint_from_tinker_path(path).result()
    for route, body in [("create_session", {}), ("copy_weights", {"source_path": path})]:
        first, other, repeat = (
            user.http.post(f"/api/v1/{route}", json=body, headers=headers).raise_for_status().json()
            for user in (*users, users[0])
        )
        assert first == repeat != other
    users[0].rest.delete_checkpoint_from_tinker_path(path).result()


def test_a_prompt_is_found_in_the_cache_only_by_the_user_who_sent_it(server, new_user):
    first = new_user()
    second = new_user()
    prompt = list(range(10, 50))

    def through_tinker(user):
        sampler = user.service.create_sampling_client(base_model=server.model).result()
        return sample(sampler, prompt).result().prompt_cache_hit_tokens

    def through_openai(user):
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key=user.key) as client:
            reply = client.completions.create(model=server.model, prompt=prompt, max_tokens=1)
        return reply.usage.prompt_tokens_details.cached_tokens

    hits = [
        through_tinker(first),
        through_openai(second),
        through_openai(first),
        through_tinker(new_user()),
    ]
    assert hits == [0, 0, 39, 0]


def test_metrics_count_the_work_and_name_no_user_or_id(server, new_user):
    user = new_user()

    def read():
        text = user.http.get("/metrics").text
        samples = (
            sample for family in text_string_to_metric_families(text) for sample in family.samples
        )
        return text, {(each.name, *each.labels.values()): each.value for each in samples}

    trainer = user.trainer()
    _, before = read()
    train(trainer, 2)
    trainer_logprobs(trainer)
    sample(
        trainer.save_weights_and_get_sampling_client().result(), count=3, max_tokens=5, stop=[]
    ).result()
    user.rest.get_training_run(trainer.model_id).result()
    user.http.get(f"/api/v1/{trainer.model_id}")
    user.http.get(f"/v1/models/{trainer.model_id}")
    text, after = read()

    grown = {key: value - before.get(key, 0) for key, value in after.items()}
    uses = {
        use: grown["tinsmith_tokens_total", server.model, use]
        for use in ("trained", "scored", "prompt", "sampled")
    }
    assert uses == {"trained": 14, "scored": 7, "prompt": 8, "sampled": 15}
    assert grown["tinsmith_sampler_generated_tokens_total", server.model] == 15
    assert grown["tinsmith_sampler_seconds_total", server.model] > 0
    assert grown["tinsmith_sampler_preemptions_total", server.model] == 0
    assert 0 < after["tinsmith_prefix_cache_hit_rate", server.model] < 1
    assert (
        after["tinsmith_peak_memory_bytes", server.model]
        >= after["process_resident_memory_bytes",] / 2
    )
    assert grown["tinsmith_requests_total", "/optim_step", "200"] == 2
    assert grown["tinsmith_requests_total", "/training_runs/{run}", "200"] == 1
    assert grown["tinsmith_requests_total", "/v1/models/{name:path}", "404"] == 1
    assert min(after["tinsmith_sessions", "active"], after["process_resident_memory_bytes",]) > 0
    assert [word for word in (user.name, trainer.model_id.partition(":")[0]) if word in text] == []
