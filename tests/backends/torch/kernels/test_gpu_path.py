"""The default GPU path as a whole, against `transformers` and PEFT on the CPU."""

import contextlib
import warnings

import numpy as np
import pytest
import torch

from tests import reference, tiny
from tests.backends.torch import torch_helpers
from tests.backends.torch.test_parity import peft_gradient
from tests.backends.torch.test_sampler import PROMPT, assert_own_logprobs, request
from tests.backends.torch.torch_helpers import (
    CROSS_ENTROPY,
    assert_same_tensors,
    finish,
    pass_and_gradient,
    random_weights,
)
from tests.conftest import SIMULATES_CUDA
from tinsmith.backends.torch.inference import paged_runner
from tinsmith.backends.torch.loading import wrap_model
from tinsmith.backends.torch.training.checkpointing import Checkpointing
from tinsmith.backends.torch.training.memory import DeviceMemory
from tinsmith.core.weights import ModelSpec, ModelState, Weights

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("unchecked_kernels")]
FAMILIES = ["qwen3", "qwen3_moe", "gpt_oss", "deepseek_v3", "gemma3", "gpt2"]


@pytest.fixture
def replays(monkeypatch):
    """A list that gets the number of rows of each step that a graph runs."""
    rows = []
    replay = paged_runner.PagedRunner.replay

    def counting(runner, chunks, *others):
        outputs = replay(runner, chunks, *others)
        rows.extend([len(chunks)] * bool(outputs))
        return outputs

    monkeypatch.setattr(paged_runner.PagedRunner, "replay", counting)
    return rows


@pytest.fixture(autouse=True)
def _graphs_are_not_checked(monkeypatch):
    monkeypatch.setattr(
        "tinsmith.backends.torch.self_check.cuda_graphs._run_requests", lambda *_: None
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_training_matches_peft(family):
    model = torch_helpers.base(family, "cuda")
    rng = np.random.default_rng(0)
    weights = random_weights(model)
    data = tiny.supervised(rng, tiny.forest(rng, 3, longest=20))
    assert bool(model.fused) == (family != "gpt2")
    result, gradient = pass_and_gradient(model, weights, data, flex_attention=True)
    loss, expected = peft_gradient(reference.with_adapter(tiny.model(family), weights), data)
    assert result.metrics["loss:sum"] == pytest.approx(loss, abs=1e-3)
    assert_same_tensors(
        {name: reference.as_peft(name, array) for name, array in gradient.items()}, expected, 1e-4
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_sample_from_the_base_model_and_adapters_in_one_batch(family, replays):
    model = torch_helpers.base(family, "cuda")
    versions = [None, random_weights(model, 1), random_weights(model, 2, rank=7, train_mlp=False)]
    requested = [
        (weights, request(PROMPT[: 2 + index], 1, 3)) for index, weights in enumerate(versions)
    ]
    # The kernel's search for the nucleus is slow under the interpreter, so only one row has it.
    requested[0] = (None, request(PROMPT[:2], 1, 3, top_p=0.9))
    results = torch_helpers.sample_all(torch_helpers.sampler(model, cuda_graphs=True), *requested)
    assert replays == [3, 3]
    for (weights, sample_request), result in zip(requested, results, strict=True):
        plain = (
            reference.with_adapter(tiny.model(family), weights) if weights else tiny.model(family)
        )
        assert_own_logprobs(plain, [sample_request], [result])


@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
def test_full_fine_tunes_train_and_each_version_has_graphs_of_its_own(family, replays):
    model = torch_helpers.base(family, "cuda")
    rng = np.random.default_rng(0)
    sampler = torch_helpers.sampler(model)
    data = tiny.supervised(rng, tiny.forest(rng, 2, longest=12))
    for _ in range(2):
        plain = tiny.model(family)
        for parameter in plain.parameters():
            parameter.data += torch.tensor(
                rng.normal(0, 0.01, parameter.shape), dtype=torch.float32
            )
        weights = Weights(
            ModelSpec(0), {name: array.detach().numpy() for name, array in plain.named_parameters()}
        )
        requested = request(PROMPT[:3], 1, 3)
        assert_own_logprobs(
            plain, [requested], torch_helpers.sample_all(sampler, (weights, requested))
        )
    assert replays == [1] * 4
    reference.cross_entropy(plain, data).backward()
    expected = {name: array.grad.numpy() for name, array in plain.named_parameters()}
    assert_same_tensors(pass_and_gradient(model, weights, data)[1], expected, 1e-4)


def test_a_pass_borrows_the_caches_memory_while_samples_carry_on(replays, monkeypatch):
    model = wrap_model(tiny.model(num_hidden_layers=1).to("cuda"), "")
    rng = np.random.default_rng(0)
    weights = random_weights(model)
    sampler = torch_helpers.sampler(model)
    trainer = torch_helpers.backend(model)
    trainer.restore("", ModelState(weights))
    # An earlier request takes the first slots, so that shrinking has to move the later ones.
    torch_helpers.sample_all(sampler, (weights, request(PROMPT[10:], 1, 1)))
    sampler.add(0, weights, requested := request(PROMPT[:4], 2, 8))
    for _ in range(3):
        sampler.step()
    share = sampler.paged.working_bytes + 24 * sampler.paged.token_bytes
    monkeypatch.setattr(
        model.memory_pool,
        "bytes_per_cache",
        lambda: share if model.memory_pool.is_lending else 1e12,
    )
    data = tiny.supervised(rng, [tiny.tokens(rng, 9)])
    finish(trainer.forward_backward("", data, CROSS_ENTROPY, backward=True, pause=sampler.step))
    assert (sampler.paged.cache.slots.capacity, sampler.paged.cache.slots.limit) == (24, 4096)
    while not (outcomes := sampler.step()):
        pass
    assert (len(replays), sampler.stats.preemptions) == (7, 0)
    assert_own_logprobs(
        reference.with_adapter(tiny.model(num_hidden_layers=1), weights), [requested], [outcomes[0]]
    )


def test_a_step_that_cannot_be_recorded_runs_without_a_graph(replays, caplog):
    model = wrap_model(tiny.model(num_hidden_layers=1).to("cuda"), "")
    requested = request(PROMPT[:3], 1, 4)
    sampler = torch_helpers.sampler(model)
    model.decoder.norm.register_forward_hook(
        lambda _, __, output: output * output.sum().cpu().isfinite()
    )
    assert_own_logprobs(
        tiny.model(num_hidden_layers=1),
        [requested],
        torch_helpers.sample_all(sampler, (None, requested)),
    )
    assert (replays, caplog.text.count("WITHOUT CUDA GRAPHS")) == ([], 1)


def test_moving_activations_to_the_host_changes_no_bit(monkeypatch):
    # These make a short pack take the way of a long one.
    monkeypatch.setattr("tinsmith.backends.torch.training.chunks.CHUNK_TOKENS", 16)
    monkeypatch.setattr("tinsmith.backends.torch.training.checkpointing._PIECE_BYTES", 1000)
    model = wrap_model(tiny.model().to("cuda", torch.bfloat16), "")
    rng = np.random.default_rng(0)
    weights = random_weights(model)
    data = tiny.supervised(rng, tiny.forest(rng, 3, longest=20))
    gradients = []
    for choice in (Checkpointing(), Checkpointing(0.5), Checkpointing(1, offload=True)):
        monkeypatch.setattr(DeviceMemory, "choices", lambda *_, choice=choice: [choice])
        gradients.append(pass_and_gradient(model, weights, data)[1])
        assert_same_tensors(gradients[-1], gradients[0], 0)


@contextlib.contextmanager
def counting_waits():
    """Yields a function that returns how often the host waited, other than for an event."""
    if SIMULATES_CUDA:
        from benchmarks.simulated.device import SimulatedDevice

        counts = SimulatedDevice.current.reset()
        yield lambda: counts.waits
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: sum("called a synchronizing" in str(array.message) for array in caught)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_host_waits_only_for_a_decoding_steps_tokens_and_for_training_results(
    family, monkeypatch
):
    model = wrap_model(tiny.model(family, num_hidden_layers=1).to("cuda", torch.bfloat16), "")
    rng = np.random.default_rng(0)
    weights = random_weights(model)
    sampler = torch_helpers.sampler(model)
    trainer = torch_helpers.backend(model, micro_batch_tokens=9)
    sampler.add(0, weights, request(PROMPT[:3], top_p=0.9))
    sampler.add(1, None, request(PROMPT[:3], temperature=0))
    trainer.restore("", ModelState(weights))
    micro_batches = trainer.forward_backward(
        "", tiny.supervised(rng, tiny.tokens(rng, (3, 9))), CROSS_ENTROPY, backward=True
    )
    next(micro_batches)
    for _ in range(4):
        sampler.step()
    events = []
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: events.append(event))
    with counting_waits() as waits:
        next(micro_batches)
        sampler.step()
    assert (waits(), len(events)) == (0, 1)
