"""The tiled head's entropy and its gradient, against autograd through the whole of the logits."""

import numpy as np
import pytest
import torch

from tests import reference, tiny
from tests.backends.torch import torch_helpers
from tinsmith.backends.torch import head
from tinsmith.core.training import LossSpec
from tinsmith.core.weights import ModelSpec

BONUS = LossSpec("reinforce", {"entropy_loss_coef": 0.7})


def batch(strength):
    rng = np.random.default_rng(0)
    data = tiny.supervised(rng, tiny.forest(rng, 5))
    for datum in data:
        datum.inputs["advantages"] = strength * rng.normal(size=len(datum.tokens)).astype(
            np.float32
        )
    return data


def backward(plain, data):
    """Returns the loss and the weighted sum of the entropies."""
    loss = entropy = 0
    for datum in data:
        inputs = {
            name: torch.tensor(array, device=plain.device) for name, array in datum.inputs.items()
        }
        logprobs = reference.distribution(plain, datum.tokens)
        chosen = logprobs.gather(1, inputs["target_tokens"][:, None])[:, 0]
        entropy = (
            entropy
            + (torch.distributions.Categorical(logits=logprobs).entropy() * inputs["weights"]).sum()
        )
        loss = loss - (chosen * inputs["advantages"] * inputs["weights"]).sum()
    loss = loss - 0.7 * entropy
    loss.backward()
    return {"loss:sum": loss.item(), "entropy:sum": entropy.item()}


@pytest.fixture(autouse=True)
def _narrow_tiles(device, monkeypatch):
    monkeypatch.setitem(head._TILE_LOGITS, device, 1)


# granite scales its logits, and gemma2 caps them and takes the padded path.
@pytest.mark.parametrize(
    ("family", "strength"), [("llama", 0), ("llama", 1), ("granite", 1), ("gemma2", 1)]
)
def test_with_lora(family, strength, device):
    model = torch_helpers.base(family, device)
    data = batch(strength)
    weights = torch_helpers.random_weights(model)
    result, gradient = torch_helpers.pass_and_gradient(
        model, weights, data, loss=BONUS, micro_batch_tokens=50
    )
    plain = reference.with_adapter(tiny.model(family).to(device), weights)
    assert result.metrics == pytest.approx(backward(plain, data), abs=1e-3)
    expected = {
        name: parameter.grad.cpu().numpy()
        for name, parameter in reference.lora_parameters(plain).items()
    }
    torch_helpers.assert_same_tensors(gradient, expected, 1e-4)


def test_with_every_weight_trained(device):
    model = torch_helpers.base("llama", device)
    data = batch(1)
    plain = tiny.model().to(device)
    trainer = torch_helpers.backend(model)
    trainer.create("", ModelSpec(rank=0))
    result, gradient = torch_helpers.pass_and_gradient(
        model, trainer.export("", optimizer=False).weights, data, loss=BONUS
    )
    assert result.metrics == pytest.approx(backward(plain, data), abs=1e-3)
    torch_helpers.assert_same_tensors(
        gradient,
        {n: parameter.grad.cpu().numpy() for n, parameter in plain.named_parameters()},
        1e-4,
    )


def test_a_loss_that_does_not_read_it_does_not_compute_it(device, monkeypatch):
    monkeypatch.delattr(torch.special, "entr")
    model = torch_helpers.base("llama", device)
    result, _ = torch_helpers.pass_and_gradient(
        model, torch_helpers.random_weights(model), batch(1), loss=LossSpec("reinforce")
    )
    assert result.metrics.keys() == {"loss:sum"}
