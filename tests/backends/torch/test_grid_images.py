"""Images in the Qwen vision models, whose patches have positions in three dimensions."""

import dataclasses
import io

import numpy as np
import pytest
import torch
import transformers

from tests import reference, tiny
from tests.backends.torch import torch_helpers
from tinsmith.backends.torch.loading import load_model
from tinsmith.core.images import Image
from tinsmith.core.sampling import SampleRequest, SamplingParams
from tinsmith.core.training import Datum
from tinsmith.engine.validation import checked_sample

PIL = pytest.importorskip("PIL.Image")

IMAGE_TOKEN = tiny.VOCABULARY - 1


def own_logprobs(plain, processor, tokens, images):
    ids = torch.tensor(np.minimum(tokens, IMAGE_TOKEN), device=plain.device)[None]
    pictures = [PIL.open(io.BytesIO(image.data)) for image in images]
    pixels = processor(images=pictures, return_tensors="pt").to(plain.device) if images else {}
    return (
        plain(input_ids=ids, mm_token_type_ids=(ids == IMAGE_TOKEN).int(), **pixels)
        .logits[0]
        .log_softmax(1)
        .cpu()
    )


@pytest.mark.parametrize("family", tiny.GRID_FAMILIES)
def test_training_and_sampling_give_the_models_own_results(family, tmp_path, device):
    processor = tiny.save_grid_vision_model(family, tmp_path)
    rng = np.random.default_rng(0)
    model = load_model(str(tmp_path), device, "float32")
    weights = torch_helpers.random_weights(model)
    wide = tiny.picture(0, (96, 32))
    tall = tiny.picture(1, (48, 64))
    plain = reference.with_adapter(
        transformers.AutoModelForImageTextToText.from_pretrained(tmp_path).to(device), weights
    )
    asked = SampleRequest(np.arange(1, 20), SamplingParams(4, top_k=1), num_samples=2)
    layouts = [[Image(3, wide)], [Image(3, wide), Image(9, tall)], [Image(0, tall)], []]
    requests = [
        checked_sample(dataclasses.replace(asked, images=each), torch_helpers.backend(model), 512)
        for each in layouts
    ]

    data = tiny.supervised(rng, [request.prompt for request in requests])
    data = [
        Datum(datum.tokens, datum.inputs, images)
        for datum, images in zip(data, layouts, strict=True)
    ]
    result, gradient = torch_helpers.pass_and_gradient(
        model, weights, data, gradient_checkpointing=True
    )
    for datum, logprobs in zip(data, result.logprobs, strict=True):
        expected = own_logprobs(plain, processor, datum.tokens, datum.images)
        expected = expected[range(len(expected)), datum.inputs["target_tokens"]]
        np.testing.assert_allclose(logprobs, expected.detach(), rtol=0, atol=1e-4)
        (-expected * torch.tensor(datum.inputs["weights"])).sum().backward()
    expected = {
        name: each.grad.cpu().numpy() for name, each in reference.lora_parameters(plain).items()
    }
    torch_helpers.assert_same_tensors(gradient, expected, 1e-4)

    results = torch_helpers.sample_all(
        torch_helpers.sampler(model, prefill_tokens=7), *((weights, each) for each in requests)
    )
    for request, result in zip(requests, results, strict=True):
        tokens = result.samples[1].tokens
        logprobs = result.samples[1].logprobs
        expected = own_logprobs(plain, processor, [*request.prompt, *tokens[:-1]], request.images)[
            -len(tokens) :
        ]
        np.testing.assert_allclose(
            logprobs, expected.detach()[range(len(tokens)), tokens], rtol=0, atol=1e-4
        )
