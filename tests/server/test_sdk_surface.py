"""Every public method of the installed SDK's clients either works here, or says at once that it is
not offered.
"""

import asyncio
import inspect
import pickle
import urllib.request

import pytest
import tinker
from tinker import types

from tests import tiny
from tests.server.sdk import EXAMPLE_TOKENS, assert_same, datum, sampler_logprobs, trainer_logprobs

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*is experimental")

CLIENTS = [getattr(tinker, name) for name in tinker.__all__ if name.endswith("Client")]
# The methods that the server does not offer, with arguments to call them with.
NOT_OFFERED = {
    "assign_session_project": ("session", "project"),
    "export_session_trace": ("session",),
    "get_audit_log": (),
    "get_billing_usage": ("2026-01-01T00:00:00Z", "2026-01-02T00:00:00Z"),
    "get_current_checkpoint_storage_usage": (),
}


def methods(client):
    return {
        name for name in dir(client) if not name.startswith("_") and callable(getattr(client, name))
    }


class MethodCaller:
    """Calls a method or its `_async` twin, waits for the result, and keeps a record of what it
    called.
    """

    def __init__(self):
        self.suffix = ""
        self.called = set()

    def __call__(self, client, name, *arguments, **options):
        async def settled(result):
            while inspect.isawaitable(result):
                result = await result
            return result

        name += self.suffix if hasattr(client, name + self.suffix) else ""
        self.called.add(f"{type(client).__name__}.{name}")
        return asyncio.run(settled(getattr(client, name)(*arguments, **options)))


def likelihood(logprobs, weights):
    loss = -(logprobs * weights).sum()
    return loss, {"custom/loss:sum": loss}


def use_training(call, service, model):
    trainer = call(service, "create_lora_training_client", model, rank=2)
    assert call(trainer, "get_info").lora_rank == 2
    assert call(trainer, "get_tokenizer").eos_token_id == tiny.EOS
    loss = call(trainer, "forward", [datum()], "cross_entropy").metrics["loss:sum"]
    custom = call(service, "create_custom_loss", likelihood, {"logprobs": 1, "weights": 1})
    for name, loss_fn in [
        ("forward_backward", "cross_entropy"),
        ("forward_backward_custom", custom),
    ]:
        assert call(trainer, name, [datum()], loss_fn).metrics["loss:sum"] == pytest.approx(loss)
    call(trainer, "optim_step", tinker.AdamParams(learning_rate=1e-2))
    assert -trainer_logprobs(trainer).sum() < loss

    saves = ("save_state", "save_weights_for_sampler", "save_weights_external")
    paths = [call(trainer, save, "saved").path for save in saves]
    assert_same(
        trainer_logprobs(
            call(service, "create_training_client_from_state_with_optimizer", paths[0])
        ),
        trainer_logprobs(trainer),
    )
    for path in [*paths, call(service, "copy_weights", paths[0])]:
        assert_same(
            trainer_logprobs(call(service, "create_training_client_from_state", path)),
            trainer_logprobs(trainer),
        )
    return trainer, paths


def use_sampling(call, service, trainer, path):
    sampler = call(trainer, "save_weights_and_get_sampling_client")
    prompt = tinker.ModelInput.from_ints(EXAMPLE_TOKENS)
    assert_same(call(sampler, "compute_logprobs", prompt)[1:], trainer_logprobs(trainer))
    assert (
        len(call(sampler, "sample", prompt, 3, tinker.SamplingParams(max_tokens=2)).sequences) == 3
    )
    assert call(sampler, "get_base_model") == call(sampler, "get_tokenizer").name_or_path
    for other in (
        call(service, "create_sampling_client", path),
        call(trainer, "create_sampling_client", path),
        call(sampler, "create", sampler.holder, model_path=path),
        call(sampler, "from_sampler_handle", call(sampler, "get_sampler_handle")),
        pickle.loads(pickle.dumps(sampler)),
    ):
        assert_same(sampler_logprobs(other), trainer_logprobs(trainer))
    return sampler


def use_listings(call, rest, run, path):
    session = call(rest, "get_session", run.split(":")[0])
    assert run in session.training_run_ids
    assert run.split(":")[0] in call(rest, "list_sessions").sessions
    assert call(rest, "get_sampler", session.sampler_ids[0]).sampler_id == session.sampler_ids[0]
    described = call(rest, "get_training_run", run)
    assert described == call(rest, "get_training_run_by_tinker_path", path)
    assert described in call(rest, "list_training_runs").training_runs
    assert described.model_owner == call(rest, "whoami").user_urn
    assert described.last_checkpoint in call(rest, "list_user_checkpoints").checkpoints
    assert (
        described.last_checkpoint
        in call(rest, "search_checkpoints", types.CheckpointSearchRequest()).checkpoints
    )
    request = types.SessionSearchRequest(session_id=run.split(":")[0])
    assert call(rest, "search_sessions", request).sessions[0].checkpoints_count == 3
    assert call(rest, "get_weights_info_by_tinker_path", path).lora_rank == 2


def use_checkpoints(call, rest, model, run, paths, folder):
    def listed():
        return {each.tinker_path: each for each in call(rest, "list_checkpoints", run).checkpoints}

    state, light, external = paths
    call(rest, "publish_checkpoint_from_tinker_path", state)
    call(rest, "set_checkpoint_ttl_from_tinker_path", state, 3600)
    assert listed()[state].public
    assert bool(listed()[state].expires_at)
    call(rest, "unpublish_checkpoint_from_tinker_path", state)
    assert not listed()[state].public

    started = call(rest, "external_weights_upload_start", model, tinker.LoraConfig(rank=2))
    urls = call(
        rest, "get_external_weights_urls", call(rest, "copy_weights", external, "tour")
    ).urls
    for name, target in started.urls.items():
        target.upload(urllib.request.urlretrieve(urls[name], folder / name)[0])
    uploaded = call(rest, "external_weights_upload_finish", started.upload_id).tinker_path

    call(rest, "delete_checkpoint", run, "weights/saved")
    call(rest, "delete_checkpoint_from_tinker_path", light)
    assert list(listed()) == [external]
    return uploaded


def test_every_public_method_works_or_is_listed_as_not_offered(server, tmp_path):
    call = MethodCaller()
    admin = tinker.AdminClient(base_url=server.url)
    for call.suffix in ("", "_async"):
        service = server.connect(project_id="tour")
        rest = call(service, "create_rest_client")
        for client in (service, rest):
            assert (
                call(client, "get_server_capabilities").supported_models[0].model_name
                == server.model
            )
        trainer, paths = use_training(call, service, server.model)
        sampler = use_sampling(call, service, trainer, paths[1])
        use_listings(call, rest, trainer.model_id, paths[0])
        uploaded = use_checkpoints(call, rest, server.model, trainer.model_id, paths, tmp_path)
        assert_same(
            sampler_logprobs(service.create_sampling_client(uploaded).result()),
            trainer_logprobs(trainer),
        )

        # These make no request.
        assert all(
            trainer.model_id.split(":")[0] in call(each, "get_console_url")
            for each in (service, trainer)
        )
        assert not any(
            call(each, "get_telemetry") for each in (service, trainer, sampler, rest, admin)
        )
        call(sampler, "on_queue_state_change", tinker.lib.api_future_impl.QueueState.ACTIVE, None)

        for client in (rest, admin):
            for name in methods(client) & NOT_OFFERED.keys():
                with pytest.raises(
                    tinker.NotFoundError, match="not offered"
                ):  # a 404 is never retried
                    call(client, name, *NOT_OFFERED[name])
        call(service, "close", "success")

    assert call.called == {
        f"{client.__name__}.{name}" for client in CLIENTS for name in methods(client)
    }
