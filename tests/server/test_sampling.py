"""Sampling and scoring prompts, through the SDK."""

import pickle

import numpy as np
import pytest
import tinker
import torch

from tests import reference, tiny
from tests.server.sdk import (
    EXAMPLE_TOKENS,
    assert_same,
    datum,
    sample,
    sampler_logprobs,
    train,
    trainer_logprobs,
)


def tokens_of(future):
    return [sequence.tokens for sequence in future.result().sequences]


def test_a_seed_gives_distinct_samples_and_the_same_list_again(base):
    first, again, other, unseeded, unseeded_too = (
        tokens_of(sample(base, count=32, max_tokens=32, seed=seed, stop=[]))
        for seed in (42, 42, 0, None, None)
    )
    assert len(set(map(tuple, first))) == 32
    assert first == again != other
    assert unseeded != unseeded_too


def test_before_an_update_the_ratio_to_the_sampler_is_one(trainer):
    train(trainer, 2)
    sampler = trainer.save_weights_and_get_sampling_client().result()
    for sequence in (
        sample(sampler, count=4, temperature=0.6, top_p=0.9, top_k=50).result().sequences
    ):
        assert_same(
            trainer_logprobs(trainer, EXAMPLE_TOKENS + sequence.tokens)[len(EXAMPLE_TOKENS) - 1 :],
            sequence.logprobs,
        )


def test_an_adapter_is_applied_however_its_sampler_was_made(service, trainer, base):
    train(trainer, 20)
    path = trainer.save_weights_for_sampler("learned").result().path
    samplers = [
        trainer.save_weights_and_get_sampling_client().result(),
        trainer.create_sampling_client(path).result(),
        service.create_sampling_client(model_path=path).result(),
    ]
    samplers.append(pickle.loads(pickle.dumps(samplers[0])))
    replies = [
        tokens_of(sample(each, EXAMPLE_TOKENS[:1], max_tokens=7, temperature=0))
        for each in [*samplers, base]
    ]
    assert replies[:4] == [[EXAMPLE_TOKENS[1:]]] * 4
    assert replies[4] != [EXAMPLE_TOKENS[1:]]


def test_a_snapshot_is_frozen_and_sampling_it_leaves_the_trainer_alone(trainer):
    train(trainer)
    early = trainer_logprobs(trainer)
    snapshot = trainer.save_weights_and_get_sampling_client().result()
    train(trainer, 3)
    late = trainer_logprobs(trainer)
    assert_same(sampler_logprobs(snapshot), early)
    assert_same(trainer_logprobs(trainer), late)
    assert np.abs(late - early).min() > 0.1


def test_every_form_of_stop(trainer):
    encode = tiny.tokenizer().encode
    reply = [*encode("Hm... 4</answer>"), tiny.EOS, *encode("XY")]
    train(trainer, 60, [9, *reply], learning_rate=3e-3)
    sampler = trainer.save_weights_and_get_sampling_client().result()
    cases = [
        ("..", encode("Hm..."), "stop"),
        (["never", "</answer>"], encode("Hm... 4</answer>"), "stop"),
        (encode("4"), encode("Hm... 4"), "stop"),
        (None, reply[:-2], "stop"),
        (["never"], reply[:-2], "stop"),
        ([], reply, "length"),
    ]
    for stop, kept, reason in cases:
        (sequence,) = (
            sample(sampler, [9], max_tokens=len(reply), temperature=0, stop=stop).result().sequences
        )
        assert sequence.tokens == kept
        assert sequence.stop_reason == reason
        assert len(sequence.logprobs) == len(kept)


def test_without_max_tokens_a_sample_runs_to_the_end_of_the_context(base):
    assert len(tokens_of(sample(base, [7] * (tiny.CONTEXT - 5), max_tokens=None, stop=[]))[0]) == 5
    assert (
        len(base.compute_logprobs(tinker.ModelInput.from_ints([7] * tiny.CONTEXT)).result())
        == tiny.CONTEXT
    )


def test_prompt_logprobs_and_top_k_line_up_with_forward(base, trainer):
    options = {
        "include_prompt_logprobs": True,
        "topk_prompt_logprobs": 3,
        "topk_sample_logprobs": 2,
    }
    response = sample(base, EXAMPLE_TOKENS[:5], options=options, max_tokens=1).result()
    values, ids = reference.distribution(tiny.model(), EXAMPLE_TOKENS[:5]).detach().topk(3)

    assert response.prompt_logprobs[0] is response.topk_prompt_logprobs[0] is None
    assert_same(response.prompt_logprobs[1:], trainer_logprobs(trainer, EXAMPLE_TOKENS[:5]))
    assert_same(response.topk_prompt_logprobs[1:], torch.stack([ids, values], -1)[:4])
    assert response.sequences[0].topk_logprobs_np.token_ids.tolist() == [ids[4, :2].tolist()]


def test_scoring_the_end_of_a_prompt_reuses_the_cache_for_its_start(base):
    whole = sampler_logprobs(base)
    response = sample(
        base, options={"include_prompt_logprobs": True, "prompt_logprobs_last_n": 2}
    ).result()
    assert response.prompt_logprobs[:6] == [None] * 6
    assert response.prompt_cache_hit_tokens == 5
    assert_same(response.prompt_logprobs[6:], whole[-2:])


@pytest.mark.parametrize("sparse", [False, True])
def test_chosen_targets_come_back_in_the_layout_they_were_asked_in(base, trainer, sparse):
    targets = torch.full((7, 30), -1)
    targets[range(7), range(7)] = torch.tensor(EXAMPLE_TOKENS[1:])
    asked = (
        tinker.TensorData.from_torch_sparse(targets, -1)
        if sparse
        else tinker.TensorData.from_torch(targets)
    )
    answer = sample(base, options={"target_prompt_logprobs": asked}).result().target_prompt_logprobs
    assert (answer.sparse_crow_indices is not None) == sparse
    assert_same(answer.to_numpy(), np.eye(7, 30) * trainer_logprobs(trainer)[:, None])


def test_alternative_tokens_come_with_their_logprobs(base, trainer):
    alternatives = sample(base, options={"prompt_alt_tokens_k": 4}).result().prompt_alt_tokens
    data = [
        datum(
            target_tokens=alternatives.tokens,
            weights=tinker.TensorData.from_numpy(np.zeros((7, 4), np.float32)),
        )
    ]
    expected = trainer.forward(data, "cross_entropy").result().loss_fn_outputs[0]["logprobs"]
    assert_same(alternatives.logprobs.to_numpy(), expected.to_numpy())


def test_in_flight_samplers_follow_their_models_later_in_flight_saves_only(new_trainer):
    trainer = new_trainer()
    other = new_trainer()
    moving = trainer.save_weights_and_get_sampling_client(kind="inflight").result()
    first = trainer_logprobs(trainer)
    train(trainer)
    train(other, 3)
    frozen = trainer.save_weights_and_get_sampling_client().result()
    second = trainer_logprobs(trainer)
    other.save_weights_and_get_sampling_client(kind="inflight").result()
    assert_same(sampler_logprobs(moving), first)

    train(trainer)
    newest = trainer.save_weights_and_get_sampling_client(kind="inflight").result()
    for sampler, expected in [
        (moving, trainer_logprobs(trainer)),
        (newest, trainer_logprobs(trainer)),
        (frozen, second),
    ]:
        assert_same(sampler_logprobs(sampler), expected)


def test_copies_of_a_sampling_client_never_get_each_others_replies(base):
    copies = [
        base,
        pickle.loads(pickle.dumps(base)),
        base.from_sampler_handle(base.get_sampler_handle()),
    ]
    futures = [sample(copy, max_tokens=length, stop=[]) for length, copy in enumerate(copies, 1)]
    assert [len(future.result().sequences[0].tokens) for future in futures] == [1, 2, 3]


def test_cancelling_the_sdks_future_cancels_the_sample(http, base):
    endless = sample(base, count=2000, max_tokens=500, stop=[])
    sampler_id = sample(base).result().sequences[0].sequence_id.rsplit(":", 2)[0]
    assert endless.future().cancel()
    assert (
        "cancelled"
        in http.post("retrieve_future", json={"request_id": f"{sampler_id}:0"}).json()["error"]
    )
