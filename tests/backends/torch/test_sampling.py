"""The distribution of sampled tokens, against probabilities worked out by hand."""

import numpy as np
import pytest
import torch

from tinsmith.backends.torch.inference.sampling import sample, sample_many
from tinsmith.core.sampling import SamplingParams
from tinsmith.inference.gumbel import exponential_noise
from tinsmith.inference.sampling_batch import SamplingBatch

NUM_SAMPLES = 8000
IDS, PROBABILITIES = (
    [3, 4, 300, 699],
    [0.1, 0.4, 0.3, 0.2],
)  # These lie in three blocks of the vocabulary.


def logprobs(device, rows=NUM_SAMPLES):
    probabilities = torch.zeros(rows, 700, device=device)
    probabilities[:, IDS] = torch.tensor(PROBABILITIES, device=device)
    return probabilities.log()


def sample_rows(logits, params):
    """Samples each row as another position of one sequence."""
    rows, vocab_size = logits.shape
    return sample(
        logits, SamplingBatch.from_params([params] * rows, [7] * rows, range(rows), vocab_size)
    )[0]


def assert_frequencies(tokens, weights):
    counts = torch.bincount(tokens.flatten(), minlength=700)[IDS].cpu().numpy()
    expected = np.array(weights) / sum(weights)
    assert counts.sum() == NUM_SAMPLES
    assert (
        np.abs(counts / NUM_SAMPLES - expected)
        <= 4 * np.sqrt(expected * (1 - expected) / NUM_SAMPLES)
    ).all()


@pytest.mark.parametrize(
    ("params", "weights"),
    [
        ({}, [1, 4, 3, 2]),
        ({"temperature": 0.5}, [1, 16, 9, 4]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-44}, [0, 1, 0, 0]),
        ({"top_k": 3}, [0, 4, 3, 2]),
        ({"top_k": 10**6}, [1, 4, 3, 2]),
        ({"top_p": 0.75}, [0, 4, 3, 2]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 3, 0]),
        ({"temperature": 0.5, "top_p": 0.75}, [0, 16, 9, 0]),
    ],
)
def test_frequencies_follow_temperature_then_top_k_then_top_p(params, weights, device):
    assert_frequencies(sample_rows(logprobs(device), SamplingParams(**params)), weights)


def test_a_nucleus_wider_than_the_first_guess(device):
    nearly_uniform = torch.linspace(0, -0.01, 6000, device=device).log_softmax(0).expand(500, -1)
    tokens = sample_rows(nearly_uniform, SamplingParams(top_p=0.8))
    assert 4700 < tokens.max() < 4800


def test_many_samples_follow_the_temperature(device):
    points = 1 - np.random.default_rng(0).random((1, NUM_SAMPLES))
    assert_frequencies(sample_many(logprobs(device, 1), points, 0.5), [1, 16, 9, 4])


def test_noise_is_exponential_independent_and_the_same_in_numpy_and_torch(device):
    keys = np.repeat([0, 1, 2**63 - 1], 400)
    positions = np.tile(np.arange(400), 3)
    noise = exponential_noise(keys, positions, 700)
    on_device = exponential_noise(
        torch.tensor(keys, device=device), torch.tensor(positions, device=device), 700, torch
    )
    np.testing.assert_allclose(on_device.cpu(), noise, rtol=1e-6)
    assert (noise.mean(), noise.std(), (noise > 5).mean()) == pytest.approx(
        (1, 1, np.exp(-5)), rel=0.05
    )
    for first, second in [
        (noise[:400], noise[400:800]),
        (noise[1:], noise[:-1]),
        (noise[:, 1:], noise[:, :-1]),
    ]:
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.01
