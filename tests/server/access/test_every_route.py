"""Walks every route of the real app with no key, a wrong key and another user's key."""

import dataclasses
import uuid
from unittest import mock

import httpx
import pytest
import tinker
from fastapi.routing import iter_route_contexts
from starlette.routing import Mount

from tests.engine.journal.raw_client import forward_backward_body
from tinsmith.server.app import create_app
from tinsmith.store.keys import KeyStore

API = "/api/v1"
CHECKPOINT = f"{API}/training_runs/{{run}}/checkpoints/{{kind}}/{{name}}"
OPENAI = ("/v1", "/oai/api/v1")
OPEN = {f"GET {API}/healthz", "GET /dashboard/files/{name:path}"}
FOR_BROWSERS = {"GET /"}  # to any other client, it is a path that is not offered
SIGNED = {f"GET {API}/downloads/{{token}}/{{name}}", f"PUT {API}/uploads/{{upload_id}}/{{name}}"}
SAMPLE = {"prompt": {"chunks": [{"tokens": [1]}]}, "sampling_params": {"max_tokens": 1}}


@dataclasses.dataclass
class Ids:
    session_id: str
    upload_id: str
    sessionless_request: str

    def __post_init__(self):
        self.run = f"{self.session_id}:train:0"
        self.sampler_id = f"{self.session_id}:sample:0"
        self.kind = "weights"
        self.name = "kept"
        self.path = f"tinker://{self.run}/weights/kept"


def bodies_without_ids(model):
    """Returns a valid body for each route that takes no id."""
    bare = ("client/config", "client/dynamic_config", "auth/token", "create_session")
    lists = (
        "get_server_capabilities",
        "auth/apikey/me",
        "sessions",
        "training_runs",
        "checkpoints",
    )
    return {
        **{f"POST {API}/{name}": {} for name in bare},
        **{f"GET {API}/{name}": None for name in lists},
        **{
            f"POST {API}/{name}/search": {"owner": {"type": "accessible"}}
            for name in ("sessions", "checkpoints")
        },
        f"POST {API}/external_weights_upload_start": {
            "base_model": model,
            "lora_config": {"rank": 1},
        },
        f"POST {API}/telemetry": {"session_id": "of the SDK's own making"},
        "GET /metrics": None,
        **{f"GET /dashboard/data/{name}": None for name in ("about", "runs", "server")},
        **{f"GET {prefix}/models": None for prefix in OPENAI},
    }


def bodies_with_ids(ids, own, model):
    """Returns, by route, each way to name something in `ids`, from a caller who has `own`.

    What destroys comes last.
    """
    on_model = {"model_id": ids.run}
    new_model = {"session_id": ids.session_id, "model_seq_id": 7}
    load = {"optimizer": False}
    new_sampler = {"sampling_session_seq_id": 7}
    futures = [{"request_id": f"{ids.sampler_id}:0"}, {"request_id": ids.sessionless_request}]
    chat = {"model": ids.path, "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    return {
        **{
            f"GET {API}/{name}": [None]
            for name in ("sessions/{session_id}", "samplers/{sampler_id}")
        },
        **{f"GET {API}/training_runs/{{run}}{end}": [None] for end in ("", "/checkpoints")},
        "GET /dashboard/data/runs/{run}": [None],
        **{f"GET {CHECKPOINT}/{end}": [None] for end in ("archive", "external_weights_urls")},
        **{f"GET {prefix}/models/{{name:path}}": [None] for prefix in OPENAI},
        **{f"POST {prefix}/chat/completions": [chat] for prefix in OPENAI},
        **{
            f"POST {prefix}/completions": [{"model": ids.path, "prompt": "a", "max_tokens": 1}]
            for prefix in OPENAI
        },
        f"POST {API}/session_heartbeat": [{"session_id": ids.session_id}],
        f"POST {API}/retrieve_future": [*futures, {"request_id": f"{ids.run}:1"}],
        f"POST {API}/cancel_future": futures,
        f"POST {API}/create_model": [
            {**new_model, "base_model": model, "lora_config": {"rank": 1}}
        ],
        f"POST {API}/get_info": [on_model],
        f"POST {API}/forward_backward": [forward_backward_body(ids.run, 50)],
        f"POST {API}/optim_step": [{**on_model, "adam_params": {}}],
        **{
            f"POST {API}/save_weights{end}": [on_model] for end in ("", "_external", "_for_sampler")
        },
        f"POST {API}/load_weights": [
            {**load, **on_model, "path": own.path},
            {**load, **new_model, "path": own.path},
            {**load, "model_id": own.run, "path": ids.path},
            {**load, "session_id": own.session_id, "model_seq_id": 8, "path": ids.path},
        ],
        f"POST {API}/create_sampling_session": [
            {**new_sampler, "session_id": ids.session_id, "base_model": model},
            {**new_sampler, "session_id": own.session_id, "model_path": ids.path},
        ],
        f"POST {API}/join_sampling_session": [{"sampling_session_id": ids.sampler_id}],
        f"POST {API}/asample": [
            {**SAMPLE, "sampling_session_id": ids.sampler_id},
            {**SAMPLE, "model_path": ids.path},
        ],
        f"POST {API}/weights_info": [{"tinker_path": ids.path}],
        f"POST {API}/copy_weights": [{"source_path": ids.path}],
        f"POST {API}/external_weights_upload_finish": [{"upload_id": ids.upload_id}],
        f"PUT {CHECKPOINT}/ttl": [{"ttl_seconds": 3600}],
        f"POST {CHECKPOINT}/publish": [None],
        f"DELETE {CHECKPOINT}/publish": [None],
        f"DELETE {CHECKPOINT}": [None],
        f"POST {API}/sessions/{{session_id}}/finish": [{}],
    }


def call(http, route, ids, body):
    method, pattern = route.split()
    url = (
        pattern.replace("files/{name:path}", "files/main.js")
        .replace("{name:path}", "{path}")
        .format(token="token", **vars(ids))
    )
    return http.request(method, url, **{"content" if isinstance(body, bytes) else "json": body})


def create_resources(user):
    trainer = user.trainer()
    trainer.save_state("kept").result()
    sampler = trainer.save_weights_and_get_sampling_client().result()
    sampler.compute_logprobs(tinker.ModelInput.from_ints([1, 2])).result()
    upload = user.rest.external_weights_upload_start(user.model, tinker.LoraConfig(rank=1)).result()
    sessionless = user.http.post(f"{API}/asample", json={**SAMPLE, "base_model": user.model}).json()
    return Ids(trainer.model_id.partition(":")[0], upload.upload_id, sessionless["request_id"])


@pytest.fixture
def routes():
    def walk(app, prefix=""):
        for each in iter_route_contexts(app.routes):
            if isinstance(each.original_route, Mount):
                yield from walk(each.original_route.app, prefix + each.path)
            else:
                yield from (f"{method} {prefix}{each.path}" for method in each.methods)

    return set(walk(create_app(mock.MagicMock())))


def test_every_route_has_its_case_here(routes):
    ids = Ids("", "", "")
    assert routes == {
        *OPEN,
        *FOR_BROWSERS,
        *SIGNED,
        *bodies_without_ids(""),
        *bodies_with_ids(ids, ids, ""),
    }


def test_without_a_good_key_only_health_and_the_pages_files_answer(server, routes, new_user):
    owner = new_user()
    leaver = KeyStore(server.data).create("leaver")
    ids = create_resources(owner)
    token = httpx.post(f"{server.url}{API}/auth/token", headers={"X-API-Key": leaver[1]}).json()[
        "jwt"
    ]
    KeyStore(server.data).revoke(leaver[0].id)
    good_token = owner.http.post(f"{API}/auth/token").json()["jwt"]
    wrong = [
        "tml-local",
        owner.key[:-1],
        leaver[1],
        token,
        good_token.rpartition(".")[0] + ".",
        ids.upload_id,
    ]
    ids.upload_id = good_token  # which is signed, but is no link
    for headers in [
        {},
        {"Authorization": "Bearer tml-local"},
        *({"X-API-Key": each} for each in wrong),
    ]:
        with httpx.Client(base_url=server.url, headers=headers) as http:
            statuses = {route: call(http, route, ids, {}).status_code for route in routes}
        assert statuses == dict.fromkeys(routes, 401) | dict.fromkeys(OPEN, 200) | dict.fromkeys(
            SIGNED, 404
        )


def test_what_another_user_has_is_answered_exactly_as_what_does_not_exist(server, new_user):
    owner = new_user()
    other = new_user()
    theirs = create_resources(owner)
    own = create_resources(other)
    made_up = Ids(
        str(uuid.uuid4()), "upload", theirs.sessionless_request.replace(owner.name, "nobody")
    )

    def answers(user, ids, own):
        for route, bodies in bodies_with_ids(ids, own, server.model).items():
            for number, body in enumerate(bodies):
                response = call(user.http, route, ids, body)
                text = response.text.replace(ids.session_id, "SESSION").replace(
                    ids.sessionless_request, "REQUEST"
                )
                yield (route, number), (response.status_code, text)

    refused = dict(answers(other, theirs, own))
    assert {case: status for case, (status, _) in refused.items()} == dict.fromkeys(refused, 404)
    assert refused == dict(answers(other, made_up, own))
    for route, body in bodies_without_ids(server.model).items():
        response = call(other.http, route, own, body)
        assert (route, response.status_code, theirs.session_id in response.text) == (
            route,
            200,
            False,
        )
        assert owner.name not in response.text

    # The same requests from their owner show that the 404s were not for some other reason, and did
    # no harm.
    failed = {
        route: text
        for (route, _), (status, text) in answers(owner, theirs, theirs)
        if status != 200
    }
    assert "has not been uploaded" in failed.pop(f"POST {API}/external_weights_upload_finish")
    assert failed == {}
