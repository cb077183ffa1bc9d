"""A loss gives the gradient that it gives in this process, wherever it has to run."""

import asyncio

import numpy as np
import pytest

from tests.remote import quirks
from tests.remote.service_calls import (
    CRITIC,
    SPEC,
    assert_close,
    current_scores,
    data_for,
    differ,
    run_on_server,
    train,
)
from tinsmith.core.errors import UserError
from tinsmith.core.training import AdamParams, Datum, LossSpec
from tinsmith.core.weights import ModelSpec
from tinsmith.rollout.trajectory import Segment
from tinsmith.trainer.methods import sft

CLIP = {"clip_low_threshold": 0.8, "clip_high_threshold": 1.28}
CLIENT = "cross_entropy"  # which carries the gradient of a loss that runs in the client


def custom_loss(ops, p, inputs, config):
    ratio = ops.exp(p - inputs["logprobs"])
    return (
        -ops.where(inputs["advantages"] > 0, 2.0, ops.clip(ratio, 0.5, None))
        * p.tanh()
        * p
        * inputs["advantages"]
    )


# Each of our losses, with the name of the loss that is sent to a server that has only Tinker's.
LOSSES = {
    "cross_entropy": (LossSpec("cross_entropy"), "cross_entropy"),
    "reinforce": (LossSpec("reinforce"), "cross_entropy"),
    "importance_sampling": (LossSpec("importance_sampling"), "importance_sampling"),
    "ppo": (LossSpec("ppo", CLIP), "ppo"),
    "cispo": (LossSpec("cispo", CLIP), "cispo"),
    "gspo": (LossSpec("gspo", CLIP), "gspo"),
    "dual_clip": (LossSpec("dual_clip"), CLIENT),
    "sapo": (LossSpec("sapo"), CLIENT),
    "dppo": (LossSpec("dppo", {"delta_low": 0.001, "delta_high": 0.001}), CLIENT),
    "kl": (LossSpec("ppo", {"kl_loss_coef": 0.5, "kl_estimator_type": "k2"}), CLIENT),
    "custom_loss": (LossSpec("custom_loss", formula=custom_loss), CLIENT),
}
ENTROPY = LossSpec("ppo", {"entropy_loss_coef": 0.01})


def check_against_local(local, server, loss, data=None, *, has_norm=True):
    """Returns the step that the server reported."""
    data = data or data_for(loss)

    async def work(service):
        training_client = await service.create_training_client(SPEC)
        before = await current_scores(training_client)
        await training_client.prepare(loss)
        read = await training_client.forward_backward(data, loss, backward=False)
        result, step = await train(training_client, loss, data=data)
        after = await current_scores(training_client)
        assert differ(after, before)
        return (read, result), step, after

    (expected, _), local_step, local_scores = asyncio.run(work(local))
    results, step, scores = run_on_server(server, work)
    assert_close(scores, local_scores)
    for result in results:
        assert_close(np.concatenate(result.logprobs), np.concatenate(expected.logprobs))
        assert result.metrics == pytest.approx(expected.metrics, rel=1e-5)
    assert step.grad_norm == (pytest.approx(local_step.grad_norm, rel=1e-5) if has_norm else 0)
    return step


@pytest.mark.parametrize(("loss", "sent"), LOSSES.values(), ids=LOSSES)
def test_on_a_server_with_only_tinkers_losses(local, server, loss, sent):
    quirks.set_quirks(server.folder, "tinker_losses")
    assert check_against_local(local, server, loss).grad_norm
    assert quirks.backward_losses(server.folder) == [sent]


@pytest.mark.parametrize(
    "loss", [LOSSES["sapo"][0], LOSSES["kl"][0], ENTROPY], ids=["sapo", "kl", "entropy"]
)
def test_our_server_runs_our_losses_itself(local, server, loss):
    check_against_local(local, server, loss)
    assert quirks.backward_losses(server.folder) == [loss.name]


@pytest.mark.parametrize(
    "loss",
    [
        LossSpec("ppo", {"clip_high_threshold": 1.21}),
        LossSpec("gspo", {"clip_low_threshold": 0.999}),
        LossSpec("ppo", {"kl_loss_coef": 1e-6}),
    ],
    ids=["ppo", "gspo", "kl"],
)
def test_a_loss_that_only_has_our_name_is_not_used(local, server, loss):
    quirks.set_quirks(server.folder, "ignores_settings")
    check_against_local(local, server, loss)
    assert quirks.backward_losses(server.folder) == [CLIENT]


def test_a_negative_weight_is_not_folded_into_an_advantage(local, server):
    loss = LossSpec("ppo")
    data = [
        Datum(each.tokens, {**each.inputs, "weights": -each.inputs["weights"]})
        for each in data_for(loss)
    ]
    check_against_local(local, server, loss, data)


@pytest.mark.parametrize("name", ["ppo", "reinforce"])
def test_a_server_need_report_neither_loss_nor_norm(local, server, name):
    quirks.set_quirks(server.folder, "no_loss", "no_norm")
    step = check_against_local(local, server, LossSpec(name), has_norm=False)
    assert step.had_gradient


def test_the_loss_and_the_norm_are_found_under_skyrls_names(local, server):
    quirks.set_quirks(server.folder, "other_norm", "no_loss", "loss_by_token")
    assert check_against_local(local, server, LossSpec("ppo")).grad_norm
    assert quirks.backward_losses(server.folder) == ["ppo"]


@pytest.mark.parametrize(
    ("quirk", "spec", "loss", "words"),
    [
        ("adapters_only", CRITIC, None, "does not offer a critic's value head"),
        ("adapters_only", ModelSpec(rank=0), None, "does not offer full fine-tuning"),
        (
            "tinker_losses",
            SPEC,
            ENTROPY,
            "ppo with an entropy bonus needs a server .* unknown setting",
        ),
        (
            "ignores_settings",
            SPEC,
            ENTROPY,
            "ppo with an entropy bonus needs a server .* reports no entropy",
        ),
        (
            "tinker_losses",
            CRITIC,
            LossSpec("ppo_critic"),
            "ppo_critic needs a server that computes it",
        ),
        ("averages", SPEC, LossSpec("reinforce"), "its cross_entropy gives .* where ours gives"),
    ],
)
def test_what_a_server_cannot_do_is_refused_at_the_start(server, quirk, spec, loss, words):
    async def work(service):
        await (await service.create_training_client(spec)).prepare(loss)

    quirks.set_quirks(server.folder, quirk)
    with pytest.raises(UserError, match=words):
        run_on_server(server, work)


def test_a_users_broken_loss_fails_at_the_start_and_leaves_the_model_usable(server):
    async def work(service):
        training_client = await service.create_training_client(SPEC)
        with pytest.raises(UserError, match="the loss mine raised KeyError"):
            await training_client.prepare(
                LossSpec("mine", formula=lambda ops, p, inputs, config: inputs["rewards"])
            )
        assert (await train(training_client))[1].grad_norm > 0

    run_on_server(server, work)


def test_a_norm_that_the_server_does_not_report_is_left_out_of_the_metrics(server):
    async def work(service):
        example = [Segment(np.array([5, 6, 7]), np.array([False, True, True]))]
        return await sft.train_step(
            await service.create_training_client(SPEC), [example], AdamParams(1e-3)
        )

    quirks.set_quirks(server.folder, "no_norm")
    assert run_on_server(server, work).keys() == {"loss", "tokens"}
