"""What every `Backend` must do.

Subclass `BackendSuite` with a class-scoped `backend` fixture on a tiny model's folder. Give that
backend micro-batches of about 64 tokens, so that a request takes several.
"""

import math
import re

import numpy as np
import pytest
import torch

from tests import reference, tiny
from tests.backends.torch.torch_helpers import CROSS_ENTROPY, assert_same_tensors, finish
from tests.conformance.models import Models
from tinsmith.core.errors import UserError
from tinsmith.core.training import AdamParams, Datum, LossSpec
from tinsmith.core.weights import ModelSpec, ModelState, Weights

STEP = AdamParams(1e-2, beta1=0.5, beta2=0.7, eps=1e-2, weight_decay=0.3, grad_clip_norm=2.0)
KINDS = {"lora": {"rank": 4}, "full": {"rank": 0}}


def batch(seed, count=6):
    """Returns supervised data whose sequences share prefixes."""
    rng = np.random.default_rng(seed)
    return tiny.supervised(rng, tiny.forest(rng, count))


def train(backend, data, name="a", loss=CROSS_ENTROPY):
    return finish(backend.forward_backward(name, data, loss, backward=True))


def tensors(backend, name="a"):
    return backend.export(name, optimizer=False).weights.tensors


def assert_same_pass(backend, single, weights, data, loss=CROSS_ENTROPY):
    """Checks that two backends give the same outputs, metrics and gradient from `weights`."""
    for trainer in (backend, single):
        trainer.restore("a", ModelState(weights))
    result = train(backend, data, loss=loss)
    expected = train(single, data, loss=loss)
    assert result.metrics == pytest.approx(expected.metrics, rel=1e-5, abs=1e-4)
    assert (result.values is None) == (expected.values is None)
    outputs = ([*run.logprobs, *(run.values or ())] for run in (result, expected))
    for actual, same in zip(*outputs, strict=True):
        np.testing.assert_allclose(actual, same, rtol=0, atol=1e-5, strict=True)
    assert_same_tensors(
        backend.snapshot("a", copy=True).gradient, single.snapshot("a", copy=True).gradient
    )


def assert_same_state(backend, other, tolerance):
    """Checks that model `a` has the same weights and optimizer state on two backends."""
    actual = backend.export("a", optimizer=True)
    expected = other.export("a", optimizer=True)
    assert (actual.weights.spec, actual.optimizer.steps) == (
        expected.weights.spec,
        expected.optimizer.steps,
    )
    assert_same_tensors(actual.weights.tensors, expected.weights.tensors, tolerance)
    assert_same_tensors(actual.optimizer.exp_avg, expected.optimizer.exp_avg, tolerance)
    # Squaring doubles a relative error.
    assert_same_tensors(actual.optimizer.exp_avg_sq, expected.optimizer.exp_avg_sq, 2 * tolerance)


class BackendSuite:
    @pytest.fixture(scope="class")
    @staticmethod
    def models(backend):
        return Models(backend.info.name)

    @pytest.fixture(scope="class")
    @staticmethod
    def baseline(models):
        """The backend to compare with: by default, the single-process PyTorch backend."""
        return models.single

    @pytest.fixture(autouse=True)
    def _remove_models(self, backend):
        yield
        for name in "abc":
            backend.remove(name)

    def test_it_describes_the_model_as_one_process_does(self, backend, models):
        ours = backend.metadata
        expected = models.single.metadata
        assert backend.info == models.single.info
        assert (set(ours.targets), ours.parameters) == (set(expected.targets), expected.parameters)
        assert (ours.hidden_size, ours.eos_tokens) == (expected.hidden_size, expected.eos_tokens)
        assert backend.layers.groups == models.single.layers.groups
        plain = models.plain()
        assert ours.parameters == {name: tuple(p.shape) for name, p in plain.named_parameters()}
        assert ours.hidden_size == plain.config.hidden_size
        assert backend.info.vocab_size == plain.config.vocab_size
        head = plain.get_output_embeddings().weight.detach().numpy()
        assert backend.layers.head_matches("weight", head)
        assert not backend.layers.head_matches("weight", np.concatenate([head[:-1], head[-1:] + 1]))
        assert 0 < backend.footprint(ModelSpec(rank=1)) < backend.footprint(ModelSpec(rank=0))

    @pytest.mark.parametrize(
        "spec", [ModelSpec(3, 7), ModelSpec(5, train_mlp=False, value_head=True), ModelSpec(0)]
    )
    def test_a_new_model_is_the_same_on_every_backend_and_equals_the_base_model(
        self, backend, models, spec
    ):
        for trainer in (backend, models.single):
            trainer.create("a", spec)
        assert_same_state(backend, models.single, 0)
        [datum] = batch(0, 1)
        result = finish(backend.forward_backward("a", [datum], CROSS_ENTROPY, backward=False))
        targets = datum.inputs["target_tokens"]
        expected = reference.target_logprobs(models.plain(), datum.tokens, targets).detach()
        np.testing.assert_allclose(result.logprobs[0], expected, rtol=0, atol=1e-4)

    def test_logprobs_are_those_of_transformers_and_peft(self, backend, models):
        weights = models.weights()
        data = batch(0)
        backend.restore("a", ModelState(weights))
        result = finish(backend.forward_backward("a", data, CROSS_ENTROPY, backward=False))
        plain = models.plain(weights)
        for datum, logprobs in zip(data, result.logprobs, strict=True):
            expected = reference.target_logprobs(plain, datum.tokens, datum.inputs["target_tokens"])
            np.testing.assert_allclose(logprobs, expected.detach(), rtol=0, atol=1e-4, strict=True)

    @pytest.mark.parametrize("kind", KINDS)
    @pytest.mark.parametrize("count", [1, 9])
    def test_forward_backward_equals_the_baselines(self, backend, baseline, models, kind, count):
        assert_same_pass(backend, baseline, models.weights(**KINDS[kind]), batch(count, count))

    @pytest.mark.parametrize("only", ["train_attn", "train_mlp", "train_unembed"])
    def test_each_target_alone(self, backend, baseline, models, only):
        targets = {"train_attn": False, "train_mlp": False, "train_unembed": False, only: True}
        assert_same_pass(backend, baseline, models.weights(**targets), batch(1, 3))

    @pytest.mark.parametrize(
        ("lora", "layers"),
        [
            (
                {
                    "alpha": 5,
                    "use_rslora": True,
                    "target_modules": ("q_proj", "v_proj", "down_proj"),
                },
                r".*\.([qv]|down)_proj",
            ),
            # This leaves the first stage of a pipeline with nothing to train.
            (
                {"alpha": 96.5, "target_modules": r".*\.1\..*(k|gate|up)_proj"},
                r".*1.*(k|gate|up)_proj",
            ),
        ],
        ids=["rslora-list", "alpha-regex"],
    )
    def test_alpha_rslora_and_targets_train_as_in_peft_step_for_step(
        self, backend, models, lora, layers
    ):
        backend.create("a", ModelSpec(rank=3, **lora))
        start = backend.export("a", optimizer=False).weights
        names = [target.name for target in backend.metadata.targets]
        assert start.modules == {name for name in names if re.fullmatch(layers, name)}
        plain = models.plain(Weights(ModelSpec(rank=3, **lora), start.tensors))
        parameters = reference.lora_parameters(plain)
        optimizer = torch.optim.AdamW(parameters.values(), 1e-2, (0.5, 0.7), 1e-2, 0.3)
        for seed in range(3):
            loss = reference.cross_entropy(plain, batch(seed, 2))
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(parameters.values(), STEP.grad_clip_norm)
            optimizer.step()
            optimizer.zero_grad()
            result = train(backend, batch(seed, 2))
            assert result.metrics["loss:sum"] == pytest.approx(loss.item(), rel=1e-5, abs=1e-4)
            assert backend.step("a", STEP).grad_norm == pytest.approx(norm.item(), rel=1e-4)
        assert_same_tensors(
            {name: reference.as_peft(name, array) for name, array in tensors(backend).items()},
            {name: parameter.detach().numpy() for name, parameter in parameters.items()},
            1e-4,
        )

    def test_many_targets_for_each_position(self, backend, baseline, models):
        rng = np.random.default_rng(2)
        data = []
        for count, sequence in zip([3, 1, 8], tiny.forest(rng, 3), strict=True):
            shape = (len(sequence), count)
            inputs = {
                "target_tokens": tiny.tokens(rng, shape),
                "weights": rng.normal(size=shape).astype("f"),
            }
            data.append(Datum(sequence, inputs))
        assert_same_pass(backend, baseline, models.weights(), data)

    @pytest.mark.parametrize(
        "loss",
        [
            LossSpec("ppo", {"entropy_loss_coef": 0.3, "kl_loss_coef": 0.1}),
            LossSpec("gspo", {"clip_low_threshold": 0.5, "clip_high_threshold": 2.0}),
            LossSpec("stable_reinforce"),
        ],
        ids=lambda loss: loss.name,
    )
    def test_policy_losses(self, backend, baseline, models, loss):
        rng = np.random.default_rng(3)
        data = batch(3)
        for datum in data:
            old, advantages = rng.normal([[-6], [0]], 0.5, (2, len(datum.tokens))).astype("f")
            datum.inputs.update(
                logprobs=old, advantages=advantages, weights=np.abs(datum.inputs["weights"])
            )
            if "kl_loss_coef" in loss.config:
                datum.inputs["reference_logprobs"] = old + 0.1
        assert_same_pass(backend, baseline, models.weights(), data, loss)

    @pytest.mark.parametrize("kind", KINDS)
    def test_a_critic(self, backend, baseline, models, kind):
        rng = np.random.default_rng(4)
        data = []
        for tokens in tiny.forest(rng, 5):
            old, returns = rng.normal(size=(2, len(tokens))).astype("f")
            data.append(Datum(tokens, {"target_tokens": tokens, "values": old, "returns": returns}))
        weights = models.weights(value_head=True, **KINDS[kind])
        assert_same_pass(
            backend, baseline, weights, data, LossSpec("ppo_critic", {"value_clip": 100})
        )

    def test_a_request_in_which_only_one_sequence_has_a_gradient(self, backend, baseline, models):
        data = batch(5, 8)
        for datum in data[1:]:
            datum.inputs["weights"][:] = 0
        assert_same_pass(backend, baseline, models.weights(), data)

    @pytest.mark.parametrize("kind", KINDS)
    def test_gradients_add_up_and_a_step_equals_the_baselines(
        self, backend, baseline, models, kind
    ):
        weights = models.weights(**KINDS[kind])
        norms = []
        for trainer in (backend, baseline):
            trainer.restore("a", ModelState(weights))
            train(trainer, batch(6))
            train(trainer, batch(7, 2))
            norms.append(trainer.step("a", STEP).grad_norm)
        assert norms[0] == pytest.approx(norms[1], rel=1e-5)
        assert norms[0] > STEP.grad_clip_norm
        assert_same_state(backend, baseline, 1e-5)

    @pytest.mark.parametrize("kind", KINDS)
    def test_a_state_moves_to_the_baseline_and_back_with_its_optimizer_and_gradient(
        self, backend, baseline, models, kind
    ):
        backend.restore("a", ModelState(models.weights(**KINDS[kind])))
        for source, destination in [(backend, baseline), (baseline, backend)]:
            train(source, batch(0, 3))
            source.step("a", STEP)
            train(source, batch(1, 3))
            destination.restore("a", source.snapshot("a", copy=True))
            assert_same_state(backend, baseline, 0)
            assert source.step("a", STEP).had_gradient
            assert destination.step("a", STEP).had_gradient
            assert_same_state(backend, baseline, 1e-5)

    def test_an_export_is_left_alone_by_later_training(self, backend):
        backend.create("a", ModelSpec(rank=2))
        exported = tensors(backend)
        before = {name: array.copy() for name, array in exported.items()}
        train(backend, batch(0, 2))
        backend.step("a", STEP)
        assert_same_tensors(exported, before, 0)
        assert any((array != before[name]).any() for name, array in tensors(backend).items())

    def test_a_model_is_untouched_by_interleaved_ones_that_diverge_decay_and_train_everything(
        self, backend, baseline, models
    ):
        weights = models.weights()
        broken = models.weights(rank=9, train_attn=False)
        next(iter(broken.tensors.values()))[:] = np.nan
        backend.restore("b", ModelState(broken))
        backend.create("c", ModelSpec(rank=0))
        for trainer in (backend, baseline):
            trainer.restore("a", ModelState(weights))
        rng = np.random.default_rng(8)
        num_yields = 0
        data = tiny.supervised(rng, [tiny.tokens(rng, 50) for _ in range(24)])
        for num_yields, _ in enumerate(
            backend.forward_backward("a", data, CROSS_ENTROPY, backward=True), 1
        ):
            for other in "bc" if num_yields < 3 else "":
                train(backend, batch(9, 1), other)
                backend.step(other, AdamParams(0.1, weight_decay=5.0))
        train(baseline, data)
        assert num_yields
        assert_same_tensors(
            backend.snapshot("a", copy=True).gradient,
            baseline.snapshot("a", copy=True).gradient,
        )

    def test_an_abandoned_pass_a_forward_pass_and_a_predecessor_leave_no_gradient(self, backend):
        backend.create("a", ModelSpec(rank=2))
        train(backend, batch(0, 2))
        backend.remove("a")
        backend.create("a", ModelSpec(rank=2))
        rng = np.random.default_rng(8)
        data = tiny.supervised(rng, [tiny.tokens(rng, 50) for _ in range(24)])
        next(abandoned := backend.forward_backward("a", data, CROSS_ENTROPY, backward=True))
        abandoned.close()
        finish(backend.forward_backward("a", batch(0, 2), CROSS_ENTROPY, backward=False))
        before = tensors(backend)
        assert not backend.step("a", STEP).had_gradient
        assert_same_tensors(tensors(backend), before, 0)

    def test_a_gradient_that_is_not_finite_is_dropped(self, backend):
        backend.create("a", ModelSpec(rank=2))
        before = tensors(backend)
        inputs = {
            "target_tokens": np.array([2]),
            "logprobs": np.float32([-500]),
            "advantages": np.float32([1]),
        }
        train(backend, [Datum(np.array([1]), inputs)], loss=LossSpec("importance_sampling"))
        assert not math.isfinite(backend.step("a", STEP).grad_norm)
        assert_same_tensors(tensors(backend), before, 0)
        train(backend, batch(0, 2))
        assert 0 < backend.step("a", STEP).grad_norm < math.inf

    @pytest.mark.parametrize(
        ("damage", "message"),
        [
            (
                lambda arrays: arrays.pop("lm_head.lora_B.weight"),
                "lacks the tensor 'lm_head.lora_B.weight'",
            ),
            (
                lambda arrays: arrays.update(extra=np.zeros(1)),
                "'extra' that this model has no place for",
            ),
            (
                lambda arrays: arrays.update({"lm_head.lora_A.weight": np.zeros((64, 4))}),
                r"shape \(64, 4\)",
            ),
        ],
    )
    def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(
        self, backend, models, damage, message
    ):
        weights = models.weights()
        other = models.weights(1)
        backend.restore("a", ModelState(weights))
        damage(arrays := dict(other.tensors))
        with pytest.raises(UserError, match=message):
            backend.restore("a", ModelState(Weights(other.spec, arrays)))
        assert_same_tensors(tensors(backend), weights.tensors, 0)
