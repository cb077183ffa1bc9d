"""Sessions, runs and checkpoints, as the REST client and the `tinker` command find them."""

import urllib.parse
import uuid

import pytest
import tinker
from tinker import types

from tests.server.sdk import commands, train

pytestmark = pytest.mark.filterwarnings("ignore:.*is experimental")


@pytest.fixture
def project():
    return uuid.uuid4().hex


def pages(search, request, field):
    found = []
    cursor = None
    while True:
        response = search(request.model_copy(update={"cursor": cursor})).result()
        found.append(getattr(response, field))
        cursor = response.next_cursor
        if cursor is None:
            return found


def test_runs_are_listed_newest_first_in_pages_with_their_last_checkpoints(server, rest, project):
    with server.connect(project_id=project) as service:
        first, second, third = (
            service.create_lora_training_client(
                server.model, rank, user_metadata={"n": rank}
            ).result()
            for rank in (1, 2, 3)
        )
        saved = [first.save_state(name).result().path for name in ("a", "b")]
        light = first.save_weights_for_sampler("c").result().path
        before = rest.get_training_run(first.model_id).result()
        train(first)

    listed = [rest.list_training_runs(2, offset, project_id=project).result() for offset in (0, 2)]
    assert [[run.training_run_id for run in page.training_runs] for page in listed] == [
        [third.model_id, second.model_id],
        [first.model_id],
    ]
    run = rest.get_training_run_by_tinker_path(light).result()
    assert run == listed[1].training_runs[0]
    assert listed[0].cursor.total_count == 3
    assert run.last_checkpoint.tinker_path == saved[1]
    assert run.last_sampler_checkpoint.tinker_path == light
    assert run.base_model == server.model
    assert run.lora_rank == 1
    assert run.user_metadata == {"n": "1"}
    assert run.last_request_time > before.last_request_time


def test_a_session_and_its_samplers_stay_on_record_when_it_has_finished(server, rest):
    with server.connect(user_metadata={"team": "a"}, display_name="Night run") as service:
        trainer = service.create_lora_training_client(server.model).result()
        path = trainer.save_weights_for_sampler("named").result().path
        trainer.save_weights_and_get_sampling_client().result()
        service.create_sampling_client(model_path=path).result()

    (session_id,) = rest.list_sessions(limit=1).result().sessions
    assert session_id not in rest.list_sessions(offset=1).result().sessions
    session = rest.get_session(session_id).result()
    assert session.training_run_ids == [trainer.model_id]
    assert session.display_name == "Night run"
    samplers = [rest.get_sampler(sampler_id).result() for sampler_id in session.sampler_ids]
    assert [(each.base_model, each.model_path) for each in samplers] == [
        (server.model, None),
        (server.model, path),
    ]
    for get in (rest.get_session, rest.get_sampler, rest.get_training_run):
        with pytest.raises(tinker.NotFoundError, match="'missing' does not exist"):
            get("missing").result()


def test_sessions_are_searched_by_every_filter_and_in_pages(server, rest, project):
    def found(**filters):
        request = types.SessionSearchRequest(**{"project_ids": [project]} | filters)
        return [each.display_name for each in rest.search_sessions(request).result().sessions]

    with server.connect(
        project_id=project, display_name="Großer Lauf", user_metadata={'a"b': "1"}
    ) as running:
        trainer = running.create_lora_training_client(server.model).result()
        trainer.save_state("one").result()
        for name, reason in [("small run", "success"), ("run, failed", "errored")]:
            ended = server.connect(project_id=project, display_name=name)
            ended.create_sampling_client(base_model=server.model).result()
            ended.close(reason, detail=f"why: {reason}").result()

        assert found(display_name="RUN sma") == ["small run"]
        assert found(display_name="small", session_id=trainer.model_id.split(":")[0]) == [
            "small run",
            "Großer Lauf",
        ]
        assert (
            found(user_metadata={'a"b': "1"})
            == found(statuses=[{"type": "active"}])
            == ["Großer Lauf"]
        )
        assert found(statuses=[{"type": "client_finished", "reasons": ["errored"]}]) == [
            "run, failed"
        ]
        assert (
            found(statuses=[{"type": "failed"}])
            == found(owner={"type": "user", "owner_urns": ["other"]})
            == []
        )
        assert (
            len(found(owner={"type": "user", "owner_urns": [rest.whoami().result().user_urn]})) == 3
        )

        request = types.SessionSearchRequest(project_ids=[project], limit=2)
        (failed, _), (active,) = pages(rest.search_sessions, request, "sessions")
        size = rest.list_checkpoints(trainer.model_id).result().checkpoints[0].size_bytes
    assert failed.status.reason.type == "errored"
    assert failed.status.detail == "why: errored"
    assert active.status.type == "active"
    assert active.checkpoints_count == 1
    assert active.checkpoint_storage_bytes == size


def test_checkpoints_are_searched_by_every_filter_and_in_pages(server, rest, project):
    def found(**filters):
        request = types.CheckpointSearchRequest(project_ids=[project], limit=2, **filters)
        listed = pages(rest.search_checkpoints, request, "checkpoints")
        return [[each.tinker_path.rpartition("/")[2] for each in page] for page in listed]

    with server.connect(project_id=project) as service:
        trainer = service.create_lora_training_client(server.model).result()
        trainer.save_state("a", user_metadata={"step": "1", "best": "no"}).result()
        trainer.save_weights_for_sampler("b", user_metadata={"step": "1"}).result()
        trainer.save_weights_external("c").result()
        trainer.save_state("d").result()

    assert (
        found()
        == found(base_models=["other/model", f"{server.model}/"])
        == [["d", "c"], ["b", "a"]]
    )
    assert found(checkpoint_type="training") == [["d", "a"]]
    assert found(checkpoint_type="external") == [["c"]]
    assert found(user_metadata={"step": "1"}) == [["b", "a"]]
    assert found(user_metadata={"step": "1", "best": "no"}) == [["a"]]
    assert found(base_models=[]) == [[]]


def test_the_sdks_command_shows_runs_and_changes_a_checkpoint(server, trainer):
    path = trainer.save_state("shown").result().path
    models, runs, run, user, changed, restored = commands(
        server,
        *("model list", "run list", f"run info {trainer.model_id}", "auth whoami"),
        *(f"checkpoint {each} {path}" for each in ("publish", "set-ttl --ttl 3600", "info")),
        *(f"checkpoint {each} {path}" for each in ("unpublish", "set-ttl --remove", "info")),
    )
    assert models["models"][0]["model_name"] == server.model
    assert runs["runs"][0]["training_run_id"] == trainer.model_id
    assert run["lora_rank"] == 8
    assert run["model_owner"] == user["user_urn"]
    assert [(each["public"], bool(each["expires_at"])) for each in (changed, restored)] == [
        (True, True),
        (False, False),
    ]


def test_a_question_mark_in_a_name_never_deletes_another_checkpoint(rest, trainer):
    _, asking = (trainer.save_state(name).result().path for name in ("best", "best?yes"))
    with pytest.raises(tinker.BadRequestError, match="%3F"):
        rest.delete_checkpoint_from_tinker_path(asking).result()
    rest.delete_checkpoint_from_tinker_path(asking.replace("?", "%3F")).result()
    assert [
        each.checkpoint_id for each in rest.list_checkpoints(trainer.model_id).result().checkpoints
    ] == ["weights/best"]


@pytest.mark.parametrize("name", ["best#2", "best?", "b%65st"])
def test_a_name_that_arrives_as_another_never_deletes_that_checkpoint(rest, trainer, name):
    plain, odd = (trainer.save_state(each).result().path for each in ("best", name))
    with pytest.raises(tinker.BadRequestError, match="Write the first as %62%65%73%74"):
        rest.delete_checkpoint_from_tinker_path(odd).result()
    rest.delete_checkpoint_from_tinker_path(plain.replace("best", "%62%65%73%74")).result()
    assert [
        each.tinker_path for each in rest.list_checkpoints(trainer.model_id).result().checkpoints
    ] == [odd]
    rest.delete_checkpoint_from_tinker_path(odd.replace(name, urllib.parse.quote(name))).result()
    assert not rest.list_checkpoints(trainer.model_id).result().checkpoints


def test_a_key_is_described_as_the_sdks_login_needs(server, http):
    from tinker.cli.auth_api import AuthApiError, TinkerAuthApi

    api = TinkerAuthApi(http, base_url=server.url)
    assert api.get_self_api_key("tml-any").details.org_details.name == "local"
    with pytest.raises(AuthApiError, match="401"):
        api.get_self_api_key("wrong")
    with pytest.raises(AuthApiError, match="not offered"):
        api.delete_self_api_key("tml-any")
