"""The JAX sampler beside its trainer: under the common suite, and behind a real server."""

import contextlib

import numpy as np
import pytest

from tests import needs, serving
from tests.conformance.sampler import SamplerSuite
from tinsmith.backends.common.tokenizer import load_tokenizer
from tinsmith.core.options import ModelOptions
from tinsmith.engine.engine import Engine

needs.modules("jax", "flax", "optax")

from tinsmith.backends.jax.factory import open_backend


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def engine(request, model_folder):
    config = {"kv_cache_tokens": 4096, "sample_max_num_sequences": 32, "prefill_tokens": 64}
    options = ModelOptions(str(model_folder), request.param, "float32", config, backend="jax")
    tokenizer = load_tokenizer(options.base_model)
    with (
        open_backend(options) as opened,
        contextlib.closing(
            Engine(opened.backend, opened.create_sampler(tokenizer), tokenizer=tokenizer)
        ) as engine,
    ):
        yield engine


class TestSampler(SamplerSuite):
    pass


def test_a_server_samples_what_the_sdk_has_trained_with_the_trainers_logprobs(
    model_folder, tmp_path, monkeypatch
):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "0")  # so it compiles as a user's does
    needs.modules("tinker")
    from tests.server import sdk

    config = '{"sample_max_num_sequences": 4, "prefill_tokens": 4}'
    with serving.serve(
        model_folder, tmp_path, "--backend", "jax", "--backend-config", config
    ) as server:
        trainer = server.connect().create_lora_training_client(server.model, rank=4).result()
        sdk.train(trainer, 20)
        sampler = trainer.save_weights_and_get_sampling_client().result()
        (greedy,) = (
            sdk.sample(sampler, sdk.EXAMPLE_TOKENS[:2], max_tokens=6, temperature=0)
            .result()
            .sequences
        )
        assert greedy.tokens == sdk.EXAMPLE_TOKENS[2:]
        for sampled in (
            sdk.sample(sampler, count=3, temperature=2, top_k=50, seed=0).result().sequences
        ):
            trained = sdk.trainer_logprobs(trainer, sdk.EXAMPLE_TOKENS + sampled.tokens)[
                len(sdk.EXAMPLE_TOKENS) - 1 :
            ]
            np.testing.assert_allclose(sampled.logprobs, trained, rtol=0, atol=1e-4)
        np.testing.assert_allclose(
            sdk.sampler_logprobs(sampler), sdk.trainer_logprobs(trainer), rtol=0, atol=1e-4
        )
