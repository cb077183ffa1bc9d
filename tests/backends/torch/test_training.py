"""What must not change a model's training results, and how much memory training takes."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests import tiny
from tests.backends.torch import torch_helpers
from tests.backends.torch.torch_helpers import (
    CROSS_ENTROPY,
    assert_same_tensors,
    finish,
    pass_and_gradient,
    random_weights,
)
from tinsmith.backends.torch import memory_pool
from tinsmith.backends.torch.loading import wrap_model
from tinsmith.backends.torch.lora.adapter import Adapter, Routing
from tinsmith.core.errors import UserError
from tinsmith.core.sampling import SampleRequest, SamplingParams
from tinsmith.core.training import AdamParams, LossSpec
from tinsmith.core.weights import ModelSpec, ModelState

LOSSES = ["cross_entropy", "importance_sampling", "ppo", "cispo", "dro", "gspo", "stable_reinforce"]


@pytest.fixture
def model(device):
    return torch_helpers.base("llama", device)


def batch(seed, count=6):
    rng = np.random.default_rng(seed)
    return tiny.supervised(rng, tiny.forest(rng, count))


def tensors(trainer, name):
    return trainer.export(name, optimizer=False).weights.tensors


@pytest.mark.parametrize("seed", range(len(LOSSES)))
def test_results_do_not_depend_on_neighbours_order_budget_sharing_or_recomputation(model, seed):
    rng = np.random.default_rng(seed)
    loss = LossSpec(LOSSES[seed % len(LOSSES)])
    weights = random_weights(model, seed)
    data = tiny.supervised(rng, tiny.forest(rng, 8, longest=80))
    if loss.name != "cross_entropy":
        for datum in data:
            datum.inputs["advantages"] = datum.inputs.pop("weights")
            datum.inputs["logprobs"] = rng.normal(-6, 0.5, len(datum.tokens)).astype(np.float32)
    alone = [pass_and_gradient(model, weights, [datum], loss=loss)[0] for datum in data]
    summed = pass_and_gradient(model, weights, *([datum] for datum in data), loss=loss)[1]

    for budget, recompute in [(1, False), (int(rng.integers(40, 200)), True), (10_000, False)]:
        order = rng.permutation(len(data))
        settings = {"micro_batch_tokens": budget, "gradient_checkpointing": recompute}
        result, gradient = pass_and_gradient(
            model, weights, [data[i] for i in order], loss=loss, **settings
        )
        for index, logprobs in zip(order, result.logprobs, strict=True):
            np.testing.assert_allclose(logprobs, alone[index].logprobs[0], rtol=0, atol=1e-5)
        assert result.metrics["loss:sum"] == pytest.approx(
            sum(one.metrics["loss:sum"] for one in alone), abs=1e-3
        )
        assert_same_tensors(gradient, summed)


@pytest.mark.parametrize("rank", [4, 0])
@pytest.mark.parametrize("loss", ["cross_entropy", "ppo"])
def test_training_ignores_the_default_dtype_which_a_model_loading_on_another_thread_sets(
    model, rank, loss
):
    def train(default):
        trainer = torch_helpers.backend(model)
        data = batch(0)
        for datum in data if loss == "ppo" else ():
            datum.inputs["advantages"] = datum.inputs.pop("weights")
            datum.inputs["logprobs"] = np.full(len(datum.tokens), -6, np.float32)
        torch.set_default_dtype(default)
        try:
            trainer.create("", ModelSpec(rank))
            for _ in range(2):
                finish(trainer.forward_backward("", data, LossSpec(loss), backward=True))
                trainer.step("", AdamParams(1e-3))
            return tensors(trainer, "")
        finally:
            torch.set_default_dtype(torch.float32)

    assert_same_tensors(train(torch.bfloat16), train(torch.float32))


def test_a_model_is_untouched_by_an_interleaved_one_that_diverges_and_decays(model):
    def train(with_neighbour):
        trainer = torch_helpers.backend(model, micro_batch_tokens=16)
        trainer.create("a", ModelSpec(rank=4))
        broken = random_weights(model, rank=9, train_attn=False)
        next(iter(broken.tensors.values()))[:] = np.nan
        trainer.restore("b", ModelState(broken))
        trainer.create("c", ModelSpec(rank=2))
        for step in range(2):
            for _ in trainer.forward_backward("a", batch(step), CROSS_ENTROPY, backward=True):
                for other in "bc" if with_neighbour else "":
                    finish(
                        trainer.forward_backward(other, batch(9, 1), CROSS_ENTROPY, backward=True)
                    )
                    trainer.step(other, AdamParams(0.1, weight_decay=5.0))
            trainer.step("a", AdamParams(1e-2, eps=1e-3))
        return tensors(trainer, "a")

    assert_same_tensors(train(with_neighbour=True), train(with_neighbour=False))


@pytest.mark.parametrize("recompute", [False, True])
def test_the_sampler_can_run_between_layers_and_neither_notices(model, recompute):
    weights = random_weights(model)
    trainer = torch_helpers.backend(model, gradient_checkpointing=recompute)
    request = random_weights(model, 1), SampleRequest(np.arange(9), SamplingParams(3, seed=0))
    sampler = torch_helpers.sampler(model)
    results = []
    trainer.restore("a", ModelState(weights))

    def pause():
        results.extend(torch_helpers.sample_all(sampler, request))

    finish(trainer.forward_backward("a", batch(0), CROSS_ENTROPY, backward=True, pause=pause))
    gradient = trainer.snapshot("a", copy=True).gradient
    assert_same_tensors(gradient, pass_and_gradient(model, weights, batch(0))[1])
    (alone,) = torch_helpers.sample_all(torch_helpers.sampler(model), request)
    assert len(results) == 3  # It runs before each of the two layers, and between them in backward.
    for result in results:
        np.testing.assert_allclose(result.samples[0].logprobs, alone.samples[0].logprobs, atol=1e-5)


def test_memory_that_one_model_will_need_is_not_given_to_another(monkeypatch):
    trainer = torch_helpers.backend(torch_helpers.base())
    trainer.create("a", ModelSpec())
    size = sum(array.nbytes for array in tensors(trainer, "a").values())
    monkeypatch.setattr(memory_pool, "free_memory", lambda device: 10 * size)
    with pytest.raises(UserError, match="to spare"):
        trainer.create("b", ModelSpec())
    trainer.remove("a")
    trainer.create("b", ModelSpec())


def test_the_initial_adapter_depends_on_the_seed_and_the_module_alone(model):
    trainer = torch_helpers.backend(model)
    name = "model.layers.1.mlp.up_proj.lora_A.weight"
    trainer.create("all", ModelSpec(seed=0))
    trainer.create("mlp", ModelSpec(seed=0, train_attn=False, train_unembed=False))
    trainer.create("other", ModelSpec(seed=1))
    all_layers = tensors(trainer, "all")
    mlp = tensors(trainer, "mlp")

    assert set(mlp) == {key for key in all_layers if ".mlp." in key}
    assert (all_layers[name] == mlp[name]).all()
    assert (all_layers[name] != tensors(trainer, "other")[name]).all()
    assert (all_layers[name] != all_layers[name.replace("up_proj", "gate_proj")]).all()
    assert 0.12 < np.abs(all_layers[name]).max() <= 1 / 8
    assert not any(array.any() for key, array in all_layers.items() if "lora_B" in key)


class LiveBytes(TorchDispatchMode):
    """Measures the peak bytes of the tensors made inside it, and the largest single one."""

    def __init__(self):
        super().__init__()
        self.live = {}
        self.peak = 0
        self.largest = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        output = operation(*args, **kwargs or {})
        if (
            isinstance(output, torch.Tensor)
            and not operation.is_view
            and not operation._schema.is_mutable
        ):
            storage = output.untyped_storage()
            self.live = {ref: size for ref, size in self.live.items() if not ref.expired()}
            self.live[torch.multiprocessing.reductions.StorageWeakRef(storage)] = storage.nbytes()
            self.peak = max(self.peak, sum(self.live.values()))
            self.largest = max(self.largest, storage.nbytes())
        return output


def memory_of_pass(model, count, length, **settings):
    trainer = torch_helpers.backend(model, **settings)
    rng = np.random.default_rng(0)
    trainer.create("a", ModelSpec(rank=2))
    data = tiny.supervised(rng, [tiny.tokens(rng, length) for _ in range(count)])
    with LiveBytes() as memory:
        finish(trainer.forward_backward("a", data, CROSS_ENTROPY, backward=True))
    return memory


def peak_bytes(*args, **settings):
    return memory_of_pass(*args, **settings).peak


def test_peak_memory_does_not_grow_with_the_number_of_sequences():
    model = torch_helpers.base()
    assert peak_bytes(model, 40, 50, micro_batch_tokens=200) < 1.1 * peak_bytes(
        model, 4, 50, micro_batch_tokens=200
    )


def test_a_pack_never_holds_all_its_logits():
    model = wrap_model(tiny.model(vocab_size=50_000), "wide vocabulary")
    assert peak_bytes(model, 2, 500) < 1000 * 50_000 * 4 / 5


def test_a_long_sequence_makes_neither_all_its_logits_nor_a_square_mask():
    """One layer has a window, and one has none."""
    shape = {
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
    }
    model = wrap_model(
        tiny.model("gemma3", vocab_size=8192, max_position_embeddings=8192, **shape), "long"
    )
    memory = memory_of_pass(model, 1, 8192)
    assert memory.largest <= 8192**2 * 4 / 32
    assert memory.peak < 8192**2 * 4 / 4


def test_layers_are_recomputed_when_memory_is_short(monkeypatch):
    model = wrap_model(tiny.model(num_hidden_layers=8), "deep")
    plenty = peak_bytes(model, 1, 500)
    monkeypatch.setattr(memory_pool, "free_memory", lambda device: plenty // 2)
    assert peak_bytes(model, 1, 500) < plenty // 2
    assert peak_bytes(model, 1, 500, gradient_checkpointing=False) == plenty


def test_recomputing_changes_no_bit_so_a_replay_does_not_depend_on_free_memory():
    model = wrap_model(tiny.model(num_hidden_layers=4), "deep")
    assert model.logit_budget(1) >= 4 * model.info.vocab_size  # So the head keeps its tiles.
    weights = random_weights(model)
    kept, again = (
        pass_and_gradient(model, weights, batch(0), gradient_checkpointing=on)[1]
        for on in (False, True)
    )
    assert_same_tensors(again, kept, 0)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_pass_that_runs_out_of_memory_is_split_until_it_fits_or_fails_alone(
    family, device, monkeypatch
):
    model = torch_helpers.base(family, device)
    rng = np.random.default_rng(9)
    weights = random_weights(model)
    data = tiny.supervised(rng, [tiny.tokens(rng, 30) for _ in range(10)])
    expected = pass_and_gradient(model, weights, data)[1]
    logprobs = model.head.logprobs
    refused = []

    def failing_if_large(hidden, *others):
        """The backward pass fails after the head's gradient has been added."""
        if len(hidden) > 90:
            refused.append(len(hidden))
            hidden.register_hook(lambda _: torch.empty(2**50, device=device))
        return logprobs(hidden, *others)

    monkeypatch.setattr(model.head, "logprobs", failing_if_large)
    trainer = torch_helpers.backend(model)
    trainer.restore("a", ModelState(weights))
    finish(trainer.forward_backward("a", data, CROSS_ENTROPY, backward=True))
    assert refused
    with pytest.raises(UserError, match="datum 10: the server ran out of memory on its 91 tokens"):
        finish(
            trainer.forward_backward(
                "a",
                data + tiny.supervised(rng, [tiny.tokens(rng, 91)]),
                CROSS_ENTROPY,
                backward=True,
            )
        )
    assert_same_tensors(trainer.snapshot("a", copy=False).gradient, expected, 1e-4)


def test_only_the_micro_batch_that_ran_out_of_memory_runs_again(model, monkeypatch):
    rng = np.random.default_rng(9)
    logprobs = model.head.logprobs
    calls = []
    weights = random_weights(model)
    data = tiny.supervised(rng, tiny.tokens(rng, (4, 30)))
    expected = pass_and_gradient(model, weights, data, micro_batch_tokens=30)[1]

    def failing_once(hidden, *others):
        calls.append(len(hidden))
        if len(calls) == 3:
            hidden.register_hook(lambda _: torch.empty(2**50, device=hidden.device))
        return logprobs(hidden, *others)

    monkeypatch.setattr(model.head, "logprobs", failing_once)
    result, gradient = pass_and_gradient(model, weights, data, micro_batch_tokens=30)
    assert (len(calls), result.computed_tokens) == (5, 120)
    assert_same_tensors(gradient, expected, 0)


def test_turns_that_branch_off_a_history_longer_than_a_micro_batch_share_it():
    model = wrap_model(tiny.model(max_position_embeddings=4096), "")
    rng = np.random.default_rng(0)
    history = tiny.tokens(rng, 2400)
    weights = random_weights(model)
    data = tiny.supervised(
        rng, [np.r_[history[:end], tiny.tokens(rng, 200)] for end in range(400, 2401, 400)]
    )
    result, gradient = pass_and_gradient(model, weights, data)
    assert result.computed_tokens <= 1.1 * (2400 + 6 * 200)
    assert_same_tensors(
        gradient, pass_and_gradient(model, weights, data, micro_batch_tokens=1)[1], 1e-4
    )


def test_logits_and_gradient_sums_are_not_rounded_to_bfloat16(device):
    model = wrap_model(tiny.model().to(device, torch.bfloat16), "")
    hidden = torch.randn(5, 64).to(device, torch.bfloat16)
    exact = hidden.double() @ model.head.weight.double().T
    torch.testing.assert_close(
        model.head.logits(hidden, Routing()).double(), exact, rtol=0, atol=1e-5
    )
    logprobs, _ = model.head.logprobs(hidden, Adapter(), np.arange(5), np.arange(5))
    torch.testing.assert_close(
        logprobs.double(), exact.log_softmax(1).diagonal(), rtol=0, atol=1e-5
    )
    for name, array in pass_and_gradient(model, random_weights(model), batch(0))[1].items():
        assert (array.view(np.uint32) << 16).any(), name
