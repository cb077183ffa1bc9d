"""What every sampler must do.

Subclass `SamplerSuite` with a class-scoped `engine` fixture, on the folder of a tiny model with
`tiny.tokenizer()`. For each feature that the sampler lacks, `refuses` has a pattern for its error.
"""

import asyncio
import contextlib
from typing import ClassVar

import numpy as np
import pytest
import torch

from tests import reference, tiny
from tests.conformance.models import Models
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import PromptScoring, SampleRequest, SamplingParams
from tinsmith.core.weights import BASE_VERSION, InFlightWeights

PROMPT = np.arange(1, 41)


def request(prompt=PROMPT, count=1, max_tokens=8, **params):
    return SampleRequest(
        prompt, SamplingParams(max_tokens, **{"seed": 0, "stop_at_eos": False} | params), count
    )


def tokens_of(result):
    return [sample.tokens.tolist() for sample in result.samples]


class SamplerSuite:
    tolerance = 1e-4
    refuses: ClassVar[dict[str, str]] = {}

    @pytest.fixture(scope="class")
    @staticmethod
    def models(engine):
        return Models(engine.info.name)

    @pytest.fixture(scope="class")
    @staticmethod
    def run():
        with asyncio.Runner() as runner:
            yield runner.run

    @pytest.fixture
    def sample(self, engine, run):
        """Takes (policy, request) pairs, starts them together, and returns their results."""

        async def together(pairs):
            return await asyncio.gather(*(engine.sample(*pair) for pair in pairs))

        return lambda *pairs: run(together(pairs))

    def offering(self, feature):
        """Returns a context that expects the error for `feature`, if this sampler lacks it."""
        refusal = self.refuses.get(feature)
        return pytest.raises(UserError, match=refusal) if refusal else contextlib.nullcontext()

    def assert_own_logprobs(self, plain, requested, result):
        for output in result.samples:
            expected = reference.continuation_logprobs(plain, requested.prompt, output.tokens)
            np.testing.assert_allclose(output.logprobs, expected, rtol=0, atol=self.tolerance)

    def test_logprobs_are_the_models_own_for_adapters_that_sample_together(self, sample, models):
        versions = [
            None,
            models.weights(1),
            models.weights(2, rank=7, train_mlp=False, train_unembed=False),
        ]
        prompts = tiny.forest(np.random.default_rng(0), 6)
        requested = [
            (versions[i % 3], request(prompt, 2, temperature=0.6, top_p=0.9))
            for i, prompt in enumerate(prompts)
        ]
        for (weights, sample_request), result in zip(requested, sample(*requested), strict=True):
            self.assert_own_logprobs(models.plain(weights), sample_request, result)
            for output in result.samples:
                assert output.stop_reason == "length"
                assert (
                    output.versions.tolist() == [weights.version if weights else BASE_VERSION] * 8
                )

    def test_adapters_of_different_alpha_rank_and_targets_sample_together(self, sample, models):
        versions = [
            models.weights(1, rank=4, alpha=150, target_modules=("q_proj", "v_proj")),
            models.weights(2, rank=4, alpha=40.5, target_modules=("q_proj", "v_proj")),
            models.weights(
                3, rank=6, alpha=20, use_rslora=True, target_modules=r".*1\..*(k|up)_proj"
            ),
        ]
        requested = [(weights, request(PROMPT[:12], 2)) for weights in versions]
        results = [*sample(*requested), *sample(requested[0])]
        for weights, result in zip([*versions, versions[0]], results, strict=True):
            self.assert_own_logprobs(models.plain(weights), request(PROMPT[:12]), result)

    def test_no_cache_carries_over_between_adapters_full_weights_and_the_base_model(
        self, sample, models
    ):
        lora, newer, full, newer_full = (
            models.weights(seed, rank) for seed, rank in enumerate([4, 4, 0, 0])
        )
        requested = request(np.arange(200) % 250 + 1)
        for together in (
            [None],
            [lora],
            [newer],
            [full],
            [newer_full],
            [lora],
            [full, None, newer_full, newer],
        ):
            for weights, result in zip(
                together, sample(*((weights, requested) for weights in together)), strict=True
            ):
                self.assert_own_logprobs(models.plain(weights), requested, result)

    def test_a_critics_weights_sample_as_its_language_model(self, sample, models):
        weights = models.weights(value_head=True)
        self.assert_own_logprobs(models.plain(weights), request(), *sample((weights, request())))

    @pytest.mark.parametrize(
        "greedy", [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-6}, {"temperature": 1e-6}]
    )
    def test_greedy_settings_give_greedy_generation(self, sample, models, greedy):
        expected = models.plain().generate(
            torch.tensor(PROMPT)[None], max_new_tokens=8, eos_token_id=None
        )
        (result,) = sample((None, request(count=2, **greedy)))
        assert tokens_of(result) == 2 * expected[:, len(PROMPT) :].tolist()

    def test_samples_follow_the_temperature_and_top_k(self, sample, models):
        with torch.no_grad():
            best = reference.distribution(models.plain(), PROMPT[:4])[-1].topk(3)
        (result,) = sample((None, request(PROMPT[:4], 200, 1, temperature=0.2, top_k=3)))
        counts = np.array(
            [np.ravel(tokens_of(result)).tolist().count(token) for token in best.indices.tolist()]
        )
        probabilities = (best.values / 0.2).softmax(0).numpy()
        assert counts.sum() == 200
        assert (
            np.abs(counts - 200 * probabilities)
            <= 4 * np.sqrt(200 * probabilities * (1 - probabilities))
        ).all()

    @pytest.mark.parametrize("seed", [0, -3, 2**63 - 1])
    def test_a_seed_gives_each_sample_its_own_stream_whatever_runs_beside_it(self, sample, seed):
        (alone,) = sample((None, request(count=4, seed=seed)))
        other, again = sample(
            (None, request(count=4, seed=seed - 1)), (None, request(count=4, seed=seed))
        )
        assert tokens_of(again) == tokens_of(alone)
        assert len({tuple(tokens) for tokens in tokens_of(alone) + tokens_of(other)}) == 8

    def test_the_token_that_stops_a_sample_is_kept(self, sample):
        shape = {"count": 12, "max_tokens": 60, "temperature": 2}
        stops = tuple(range(5, 8))
        free, stopped, at_eos = sample(
            (None, request(**shape)),
            (None, request(**shape, stop_tokens=stops)),
            (None, request(**shape, stop_at_eos=True)),
        )
        for result, ends in ((stopped, stops), (at_eos, [tiny.EOS])):
            for output, whole in zip(result.samples, tokens_of(free), strict=True):
                end = next((index + 1 for index, token in enumerate(whole) if token in ends), None)
                assert (output.tokens.tolist(), output.stop_reason) == (
                    whole[:end],
                    "stop" if end else "length",
                )
                assert len(output.logprobs) == len(output.tokens)
            assert {output.stop_reason for output in result.samples} == {"stop", "length"}

    def test_a_stop_string_may_span_tokens(self, sample, engine):
        (whole,) = tokens_of(*sample((None, request(max_tokens=60, temperature=2))))
        texts = [engine.tokenizer.token_bytes(token) for token in whole]
        end = next(
            i for i in range(2, 60) if all(text and text.isascii() for text in texts[i - 2 : i])
        )
        stop = b"".join(texts[end - 2 : end]).decode()
        (result,) = sample((None, request(max_tokens=60, temperature=2, stop_strings=(stop,))))
        assert (tokens_of(result), result.samples[0].stop_reason) == ([whole[:end]], "stop")
        assert len(result.samples[0].logprobs) == end

    def test_a_sample_runs_to_the_end_of_the_context(self, sample, engine):
        (result,) = sample((None, request(np.ones(engine.capacity - 3, np.int64), max_tokens=None)))
        assert (len(result.samples[0].tokens), result.samples[0].stop_reason) == (3, "length")

    @pytest.mark.parametrize("last_n", [None, 7])
    def test_a_cached_prompt_is_scored_with_the_likeliest_tokens(self, sample, models, last_n):
        weights = models.weights()
        prompt = tiny.tokens(np.random.default_rng(0), 150)
        sample((weights, request(prompt, max_tokens=1)))
        (result,) = sample(
            (
                weights,
                SampleRequest(prompt, SamplingParams(1), 2, 4, PromptScoring(True, 3, last_n)),
            )
        )
        with torch.no_grad():
            exact = reference.distribution(models.plain(weights), prompt)
        start = 150 - (last_n or 149)
        best = exact.topk(4)
        scores = result.prompt
        assert np.isnan(scores.logprobs[:start]).all()
        assert np.isnan(scores.top.logprobs[:start]).all()
        close = {"rtol": 0, "atol": self.tolerance}
        np.testing.assert_allclose(
            scores.logprobs[start:], exact[range(start - 1, 149), prompt[start:]], **close
        )
        np.testing.assert_allclose(
            scores.top.logprobs[start:], best.values[start - 1 : -1, :3], **close
        )
        np.testing.assert_array_equal(scores.top.tokens[start:], best.indices[start - 1 : -1, :3])
        np.testing.assert_array_equal(result.samples[1].top.tokens, best.indices[-1:])
        np.testing.assert_allclose(result.samples[1].top.logprobs, best.values[-1:], **close)

    @pytest.mark.parametrize("feature", ["targets", "draws"])
    def test_chosen_and_sampled_tokens_are_scored_at_each_position(self, sample, models, feature):
        targets = np.random.default_rng(0).integers(-1, 4, (len(PROMPT) - 1, 2))
        scoring = (
            PromptScoring(targets=targets)
            if feature == "targets"
            else PromptScoring(num_alternatives=5)
        )
        with torch.no_grad():
            exact = reference.distribution(models.plain(), PROMPT)[:-1].numpy()
        with self.offering(feature):
            scores = sample(
                (None, SampleRequest(PROMPT, SamplingParams(1, seed=0), scoring=scoring))
            )[0].prompt
            ids, actual = (
                (scores.alternatives.tokens, scores.alternatives.logprobs)
                if scores.alternatives
                else (targets, scores.targets)
            )
            expected = np.where(ids < 0, 0, np.take_along_axis(exact, ids, 1))
            np.testing.assert_allclose(actual, expected, rtol=0, atol=self.tolerance)

    def test_a_callback_sees_every_token_before_the_result(self, sample):
        seen = []
        (result,) = sample((None, request(count=2), seen.append))
        for index, output in enumerate(result.samples):
            watched = [
                (event.token, event.stop_reason) for event in seen if event.sample_index == index
            ]
            assert watched == list(zip(output.tokens, [None] * 7 + ["length"], strict=True))
            np.testing.assert_allclose(
                [event.logprob for event in seen if event.sample_index == index], output.logprobs
            )

    def test_an_in_flight_sample_takes_up_new_weights_and_says_which_made_each_token(
        self, sample, models
    ):
        old = models.weights(1)
        new = models.weights(2)
        policy = InFlightWeights(old)
        (result,) = sample(
            (policy, request(max_tokens=400), lambda event: setattr(policy, "latest", new))
        )
        (output,) = result.samples
        switch = output.versions.tolist().count(old.version)
        assert 0 < switch < 400
        assert output.versions.tolist() == [old.version] * switch + [new.version] * (400 - switch)
        before, after = (
            reference.continuation_logprobs(models.plain(w), PROMPT, output.tokens)
            for w in (old, new)
        )
        np.testing.assert_allclose(
            output.logprobs, [*before[:switch], *after[switch:]], rtol=0, atol=self.tolerance
        )

    def test_diverged_weights_and_a_cancelled_sample_leave_the_others_alone(
        self, sample, engine, models, run
    ):
        broken = models.weights()
        next(iter(broken.tensors.values()))[:] = np.nan
        (expected,) = sample((None, request(count=2)))

        async def together():
            cancelled = engine.sample(
                None, request(max_tokens=400), lambda event: cancelled.cancel()
            )
            others = (
                engine.sample(broken, request(count=2, top_p=0.5)),
                engine.sample(None, request(count=2)),
            )
            return await asyncio.gather(cancelled, *others, return_exceptions=True)

        cancelled, failed, result = run(together())
        assert isinstance(cancelled, asyncio.CancelledError)
        assert isinstance(failed, UserError)
        assert "diverged" in str(failed)
        assert tokens_of(result) == tokens_of(expected)

    def test_users_never_share_a_cached_prefix(self, sample):
        prompt = tiny.tokens(np.random.default_rng(1), 300)
        requested = (
            SampleRequest(prompt, SamplingParams(1), user=user) for user in ("one", "another")
        )
        assert [sample((None, one))[0].cached_tokens for one in requested] == [0, 0]
