import numpy as np
import pytest
import torch

from tinsmith.backends.torch.draw import draw, draw_many
from tinsmith.core.sampling import SamplingParams

DRAWS = 8000
IDS, PROBABILITIES = [3, 4, 300, 699], [0.1, 0.4, 0.3, 0.2]  # in three blocks of the race


def logprobs(device, rows=DRAWS):
    probabilities = torch.zeros(rows, 700, device=device)
    probabilities[:, IDS] = torch.tensor(PROBABILITIES, device=device)
    return probabilities.log()


def assert_frequencies(tokens, weights):
    counts, expected = (
        torch.bincount(tokens.flatten(), minlength=700)[IDS].cpu().numpy(),
        np.array(weights) / sum(weights),
    )
    assert counts.sum() == DRAWS
    assert (np.abs(counts / DRAWS - expected) <= 4 * np.sqrt(expected * (1 - expected) / DRAWS)).all()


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
    streams = [np.random.default_rng(0)] * DRAWS
    assert_frequencies(draw(logprobs(device), [SamplingParams(**params)] * DRAWS, streams), weights)


def test_a_nucleus_wider_than_the_first_guess(device):
    slope = torch.linspace(0, -0.01, 6000, device=device).log_softmax(0).expand(500, -1)
    tokens = draw(slope, [SamplingParams(top_p=0.8)] * 500, [np.random.default_rng(0)] * 500)
    assert 4700 < tokens.max() < 4800


def test_many_draws_follow_the_temperature(device):
    points = 1 - np.random.default_rng(0).random((1, DRAWS))
    assert_frequencies(draw_many(logprobs(device, 1), points, 0.5), [1, 16, 9, 4])
