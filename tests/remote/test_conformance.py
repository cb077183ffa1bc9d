"""What every `Service` does: in process, on our server, and on one with only Tinker's features."""

import asyncio
import dataclasses

import numpy as np
import pytest
import torch

from tests import tiny
from tests.remote import quirks
from tests.remote.service_calls import (
    CRITIC,
    CROSS_ENTROPY,
    SPEC,
    TOKENS,
    assert_close,
    current_scores,
    data_for,
    differ,
    run_on_server,
    scores,
    train,
)
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import SamplingParams
from tinsmith.core.training import AdamParams, Datum, LossSpec
from tinsmith.core.weights import BaseModelInfo, ModelSpec

ours_only = pytest.mark.parametrize("run", ["local", "served"], indirect=True)


@pytest.fixture(params=["local", "served", "hosted"])
def run(request, local, server):
    quirks.set_quirks(server.folder, *(quirks.HOSTED if request.param == "hosted" else ()))
    return lambda work: (
        asyncio.run(work(local)) if request.param == "local" else run_on_server(server, work)
    )


def logprobs_of(tokens):
    with torch.no_grad():
        logits = tiny.model()(torch.tensor(tokens)[None]).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, torch.tensor(tokens)[1:, None])[:, 0].numpy()


def test_the_base_model_samples_and_scores_as_transformers_does(run, model_folder):
    async def work(service):
        assert service.info == BaseModelInfo(
            str(model_folder), "llama", tiny.VOCABULARY, tiny.CONTEXT
        )
        sampling_client = await service.create_sampling_client()
        params = SamplingParams(6, 0.8, 50, 0.9, seed=2**62, stop_at_eos=False)
        sample, again = await asyncio.gather(
            *(sampling_client.sample(TOKENS, params) for _ in range(2))
        )
        assert (sample.tokens.tolist(), sample.stop_reason, len(sample.versions)) == (
            again.tokens.tolist(),
            "length",
            6,
        )
        whole = np.concatenate([TOKENS, sample.tokens])
        assert_close(sample.logprobs, logprobs_of(whole)[-6:])
        for last_n in (1, 6, len(whole) - 1):
            assert_close(await sampling_client.score(whole, last_n), logprobs_of(whole)[-last_n:])

    run(work)


@ours_only
def test_a_sample_ends_at_the_first_of_its_stops(run):
    async def work(service):
        sampling_client = await service.create_sampling_client()
        free = SamplingParams(30, seed=0)
        tokens = (await sampling_client.sample(TOKENS, free)).tokens.tolist()
        texts = [service.tokenizer.decode([token], special=False) for token in tokens]
        first, second = [index for index, text in enumerate(texts) if text.isalnum()][:2]
        for strings, stops in [
            ([first], []),
            ([], [first]),
            ([first], [second]),
            ([second], [first]),
        ]:
            asked = {
                "stop_strings": tuple(texts[i] for i in strings),
                "stop_tokens": tuple(tokens[i] for i in stops),
            }
            sample = await sampling_client.sample(TOKENS, dataclasses.replace(free, **asked))
            assert (sample.tokens.tolist(), sample.stop_reason) == (tokens[: first + 1], "stop")
            assert len(sample.logprobs) == first + 1

    run(work)


def test_only_what_was_published_in_flight_moves_on(run):
    async def work(service):
        training_client = await service.create_training_client(SPEC)
        fixed = await training_client.publish(in_flight=False)
        in_flight_client = await training_client.publish(in_flight=True)
        for _ in range(2):
            before = await scores(in_flight_client)
            await train(training_client)
            now = await current_scores(training_client)
            assert differ(now, before)
            assert_close(await scores(in_flight_client), before)
            await training_client.publish(in_flight=True)
            assert_close(await scores(in_flight_client), now)
        assert_close(await scores(fixed), logprobs_of(TOKENS))

    run(work)


def test_a_checkpoint_brings_back_the_weights_and_the_optimizer(run, tmp_path):
    folder, adam = tmp_path / "step 1#?", AdamParams(0.01)

    async def first(service):
        training_client = await service.create_training_client(SPEC)
        await train(training_client, adam=adam)
        await training_client.save(folder)
        saved = await current_scores(training_client)
        await train(training_client, adam=adam)
        return saved, await current_scores(training_client)

    async def second(service):
        assert_close(await scores(await service.create_sampling_client(str(folder))), saved)
        for optimizer in (True, False):
            training_client = await service.create_training_client(
                SPEC, str(folder), optimizer=optimizer
            )
            await train(training_client, adam=adam)
            assert differ(await current_scores(training_client), later) != optimizer
        for change, words in [
            ({"rank": 8}, "rank = 4, but rank = 8"),
            ({"train_mlp": False}, "train_mlp = true"),
        ]:
            with pytest.raises(UserError, match=f"checkpoint .*step 1.*: it has {words}"):
                await service.create_training_client(
                    dataclasses.replace(SPEC, **change), str(folder)
                )
        with pytest.raises(UserError, match="absent: there is no such folder"):
            await service.create_sampling_client(str(tmp_path / "absent"))
        await service.delete_external_state(folder)
        await service.delete_external_state(folder)

    saved, later = run(first)
    run(second)


@ours_only
def test_a_critic_learns_values_and_comes_back(run, tmp_path):
    loss = LossSpec("ppo_critic", {"value_clip": 100.0})
    data = data_for(loss)

    async def work(service):
        critic = await service.create_training_client(CRITIC)
        policy = await service.create_training_client(SPEC)
        await critic.prepare(loss)
        first, _ = await train(critic, loss)
        # A new head gives zeros.
        expected = sum(
            0.5 * (each.inputs["returns"] ** 2 * each.inputs["weights"]).sum() for each in data
        )
        assert first.metrics["loss:sum"] == pytest.approx(expected)
        await critic.save(tmp_path / "critic")
        again = await service.create_training_client(
            CRITIC, str(tmp_path / "critic"), optimizer=True
        )
        one, other = [
            await each.forward_backward(data, loss, backward=False) for each in (critic, again)
        ]
        assert one.metrics["loss:sum"] < expected
        assert_close(np.concatenate(one.values), np.concatenate(other.values))
        with pytest.raises(UserError, match="no value head"):
            await policy.prepare(loss)
        with pytest.raises(UserError, match="it is a critic's"):
            await service.create_training_client(SPEC, str(tmp_path / "critic"))

    run(work)


@ours_only
def test_rank_0_trains_the_whole_model(run, tmp_path):
    async def work(service):
        training_client = await service.create_training_client(ModelSpec(rank=0))
        await train(training_client)
        await training_client.save(tmp_path / "full")
        again = await service.create_training_client(
            ModelSpec(rank=0), str(tmp_path / "full"), optimizer=True
        )
        assert_close(await current_scores(again), await current_scores(training_client))
        assert differ(await current_scores(again), logprobs_of(TOKENS))

    run(work)


@ours_only
def test_preparing_leaves_no_gradient_and_bad_input_changes_nothing(run):
    async def work(service):
        training_client = await service.create_training_client(SPEC)
        for loss in (
            CROSS_ENTROPY,
            LossSpec("ppo"),
            LossSpec("mine", formula=lambda ops, p, inputs, config: -p),
        ):
            await training_client.prepare(loss)
        assert not (await training_client.optim_step(AdamParams())).had_gradient
        with pytest.raises(UserError, match="unknown loss_fn 'ppi'"):
            await training_client.prepare(LossSpec("ppi"))
        outside = Datum(
            TOKENS, {"target_tokens": TOKENS + tiny.VOCABULARY, "weights": np.ones(len(TOKENS))}
        )
        with pytest.raises(UserError, match=r"datum 0: target_tokens\[0\] .* of 300 tokens$"):
            await training_client.forward_backward([outside], CROSS_ENTROPY, backward=True)
        with pytest.raises(UserError, match="datum 0: loss_fn_inputs lacks logprobs"):
            await training_client.forward_backward([outside], LossSpec("ppo"), backward=False)
        with pytest.raises(UserError, match="at least one of"):
            await service.create_training_client(
                ModelSpec(train_attn=False, train_mlp=False, train_unembed=False)
            )
        assert_close(await current_scores(training_client), logprobs_of(TOKENS))

    run(work)


@ours_only
def test_a_gradient_that_is_not_finite_is_reported(run):
    async def work(service):
        huge = Datum(TOKENS, {"target_tokens": TOKENS, "weights": np.full(len(TOKENS), 3e38)})
        _, step = await train(await service.create_training_client(SPEC), data=[huge])
        assert not np.isfinite(step.grad_norm)

    run(work)
