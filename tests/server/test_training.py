"""Losses, gradients and optimizer steps, through the SDK."""

import math

import numpy as np
import pytest
import tinker
import torch

from tests import reference, tiny
from tests.server.sdk import EXAMPLE_TOKENS, assert_same, datum, train, trainer_logprobs

NO_STEP = tinker.AdamParams(learning_rate=0)


def gradient_norm(trainer):
    return trainer.optim_step(NO_STEP).result().metrics["unclipped_grad_l2:mean"]


def test_the_client_learns_what_is_served(server, rest, trainer):
    (model,) = rest.get_server_capabilities().result().supported_models
    assert model.model_name == server.model
    assert model.max_context_length == tiny.CONTEXT
    assert trainer.get_info().model_data.model_name == server.model
    assert trainer.get_tokenizer().eos_token_id == tiny.EOS


def test_a_new_adapter_is_the_base_model_and_training_moves_it(trainer):
    assert_same(
        trainer_logprobs(trainer),
        reference.continuation_logprobs(tiny.model(), EXAMPLE_TOKENS[:1], EXAMPLE_TOKENS[1:]),
    )
    train(trainer, 20)
    assert trainer_logprobs(trainer).mean() > -0.1


def test_losses_and_gradients_are_sums(trainer):
    once = trainer.forward_backward([datum()], "cross_entropy").result().metrics["loss:sum"]
    assert once == pytest.approx(-trainer_logprobs(trainer).sum())
    norm = gradient_norm(trainer)
    twice = trainer.forward_backward([datum(), datum()], "cross_entropy")
    trainer.forward_backward([datum()], "cross_entropy")
    assert (twice.result().metrics["loss:sum"], gradient_norm(trainer)) == pytest.approx(
        (2 * once, 3 * norm)
    )


@pytest.mark.parametrize(
    "loss", ["importance_sampling", "ppo", "cispo", "dro", "gspo", "stable_reinforce"]
)
def test_on_policy_every_rl_loss_has_the_gradient_of_weighted_cross_entropy(trainer, loss):
    advantages = [0.0, 0.0, 1.0, -2.0, 0.5, 1.0, 1.0]
    logprobs = trainer_logprobs(trainer)
    trainer.forward_backward([datum(weights=advantages)], "cross_entropy")
    expected = gradient_norm(trainer)
    result = trainer.forward_backward(
        [datum(weights=None, advantages=advantages, logprobs=logprobs)], loss
    ).result()
    assert_same(result.loss_fn_outputs[0]["logprobs"].data, logprobs)
    assert gradient_norm(trainer) == pytest.approx(expected, rel=1e-5)


def test_loss_settings_reach_the_loss(trainer):
    data = [datum(weights=None, advantages=[1.0] * 7, logprobs=trainer_logprobs(trainer) - 1)]
    result = trainer.forward(data, "ppo", {"clip_high_threshold": 1.5}).result()
    assert result.metrics["loss:sum"] == pytest.approx(-1.5 * 7)


def test_stable_reinforce_says_what_it_is_in_every_reply_and_once_in_the_log(server, trainer):
    data = [datum(weights=None, advantages=[1.0] * 7, logprobs=[-1.0] * 7)]
    for _ in range(2):
        metrics = trainer.forward_backward(data, "stable_reinforce").result().metrics
        assert metrics["stable_reinforce_is_truncated_importance_sampling:max"] == 1
    assert server.log.read_text().count("stable_reinforce has no published formula") == 1


def test_dense_and_sparse_matrices_of_targets_beside_a_plain_datum(trainer):
    targets = torch.zeros(7, 40, dtype=torch.int64)
    weights = torch.zeros(7, 40)
    targets[range(7), range(7)] = torch.tensor(EXAMPLE_TOKENS[1:])
    weights[range(7), range(7)] = 2.0
    data = [
        datum(target_tokens=convert(targets), weights=convert(weights))
        for convert in (tinker.TensorData.from_torch, tinker.TensorData.from_torch_sparse)
    ]
    assert data[1].loss_fn_inputs["target_tokens"].sparse_crow_indices
    result = trainer.forward([data[0], datum(), data[1]], "cross_entropy").result()

    expected = reference.target_logprobs(tiny.model(), EXAMPLE_TOKENS[:-1], targets).detach()
    dense, plain, sparse = (output["logprobs"].to_numpy() for output in result.loss_fn_outputs)
    assert_same(dense, expected)
    assert_same(sparse, expected)
    assert result.metrics["loss:sum"] == pytest.approx(-5 * plain.sum())


def test_a_custom_loss_gets_its_own_gradient(trainer):
    def squares(data, logprobs):
        loss = (logprobs[0] ** 2).sum()
        return loss, {"squares": loss.item()}

    logprobs = trainer_logprobs(trainer)
    trainer.forward_backward([datum(weights=-2 * logprobs)], "cross_entropy")
    expected = gradient_norm(trainer)
    result = trainer.forward_backward_custom([datum(weights=None)], squares).result()
    assert result.metrics["squares"] == pytest.approx((logprobs**2).sum())
    assert gradient_norm(trainer) == pytest.approx(expected, rel=1e-5)


def test_a_step_says_when_it_changed_nothing(trainer):
    before = trainer_logprobs(trainer)
    step = tinker.AdamParams(learning_rate=1.0)
    assert trainer.optim_step(step).result().metrics["skipped_no_gradient:sum"] == 1
    trainer.forward_backward(
        [datum(weights=None, advantages=[1.0] * 7, logprobs=[-900.0] * 7)], "importance_sampling"
    )
    metrics = trainer.optim_step(step).result().metrics
    assert metrics["skipped_non_finite_gradient:sum"] == 1
    assert not math.isfinite(metrics["unclipped_grad_l2:mean"])
    assert_same(trainer_logprobs(trainer), before)


def test_a_large_call_is_one_request_so_a_bad_last_datum_adds_no_gradient(trainer):
    data = [
        datum(np.random.default_rng(index).integers(300, size=3).tolist()) for index in range(1500)
    ]
    with pytest.raises(tinker.RequestFailedError, match="datum 1500: weights"):
        trainer.forward_backward([*data, datum(weights=[1.0])], "cross_entropy").result()
    metrics = trainer.optim_step(NO_STEP).result().metrics
    assert metrics["skipped_no_gradient:sum"] == 1
    assert metrics["failed_passes:sum"] == 1
