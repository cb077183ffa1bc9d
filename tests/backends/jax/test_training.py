"""What is the JAX backend's own in training: compilation, memory and limits."""

import os
import subprocess
import sys

import numpy as np
import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from tests import needs
from tests.paths import ROOT

needs.modules("jax", "flax", "optax")

import jax

from tests.backends.jax.helpers import compilations, open_jax_backend, sequences
from tests.backends.torch.torch_helpers import CROSS_ENTROPY, assert_same_tensors
from tests.conformance.backend import STEP, assert_same_pass, assert_same_state, train
from tests.conformance.models import Models
from tinsmith.backends.jax.model_runner import ModelRunner
from tinsmith.backends.jax.training import forward_backward, micro_batch
from tinsmith.backends.jax.training.tree_attention import TreeMask
from tinsmith.core.errors import MemoryBudgetError, UserError
from tinsmith.core.training import AdamParams, Datum, LossSpec
from tinsmith.core.weights import ModelSpec, ModelState


@pytest.fixture(scope="module")
def models(model_folder):
    return Models(model_folder)


@pytest.fixture
def open_with(model_folder):
    """Opens the backend with the conformance suite's shapes, to share its compiled programs."""
    return lambda **config: open_jax_backend(
        model_folder, **{"micro_batch_tokens": 64, "loss_chunk_size": 16} | config
    )


def rollouts(seed, *lengths):
    data = sequences(seed, *lengths)
    for datum in data:
        datum.inputs.update(
            advantages=datum.inputs.pop("weights"), logprobs=np.full(len(datum.tokens), -6, "f")
        )
    return data


def centred(ops, p, inputs, config):
    """Computes a loss that subtracts a sequence's mean, which any padding would change."""
    ratio = ops.exp(p - inputs["logprobs"])
    return -(ratio - ratio.sum() / len(ratio)) * inputs["advantages"]


def test_new_lengths_counts_losses_and_settings_compile_nothing(open_with, models):
    backend = open_with()
    weights = models.weights()
    backend.restore("a", ModelState(weights))
    with compilations() as compiled:
        jax.jit(lambda: 0)()
    assert compiled  # so the count works
    train(backend, sequences(0, 50))
    train(backend, sequences(0, 50))
    backend.step("a", STEP)
    with compilations() as compiled:
        assert_same_pass(backend, models.single, weights, rollouts(1, 20, 13, 5), LossSpec("gspo"))
        assert_same_pass(
            backend, models.single, weights, rollouts(2, 64, 40), LossSpec("mine", formula=centred)
        )
        train(
            backend,
            rollouts(3, 33),
            loss=LossSpec("ppo", {"clip_low_threshold": 0, "clip_high_threshold": 7}),
        )
        backend.step("a", AdamParams(3, 0, 0.5, 1e-3, 0, 0))
    assert not compiled


def test_adamw_keeps_its_digits_with_a_beta_near_one(open_with, models):
    backend = open_with()
    params = AdamParams(1e-2, 0.9, 0.99999, 1e-8, 0.1)
    backend.restore("a", ModelState(models.weights()))
    for seed in range(3):
        train(backend, sequences(seed, 40))
        models.single.restore("a", backend.snapshot("a", copy=True))
        for each in (backend, models.single):
            each.step("a", params)
        assert_same_state(backend, models.single, 1e-6)


def test_an_adapter_on_chosen_layers_goes_back_no_further_than_those(
    open_with, models, monkeypatch
):
    layers = []
    backward = ModelRunner.backward_layer
    monkeypatch.setattr(
        ModelRunner, "backward_layer", lambda *each: (layers.append(each[-1]), backward(*each))
    )
    weights = models.weights(modules=("model.layers.1.mlp.down_proj",))
    assert_same_pass(open_with(), models.single, weights, sequences(0, 40))
    assert layers == [1]


def test_the_head_goes_back_over_only_the_positions_that_have_a_gradient(
    open_with, models, monkeypatch
):
    counts = []
    backward_head = ModelRunner.backward_head
    monkeypatch.setattr(
        ModelRunner,
        "backward_head",
        lambda *each: (counts.append(len(each[-1])), backward_head(*each)),
    )
    data = sequences(0, 64, 64)
    data[0].inputs["weights"][:48] = data[1].inputs["weights"][:] = 0
    assert_same_pass(open_with(), models.single, models.weights(), data)
    assert counts == [1]


def test_one_wide_datum_does_not_widen_every_row_of_the_head(open_with, models, monkeypatch):
    chunks = []
    score = ModelRunner.forward_head
    monkeypatch.setattr(
        ModelRunner, "forward_head", lambda *each: chunks.extend(each[-1]) or score(*each)
    )
    monkeypatch.setattr(
        forward_backward, "_MAX_CHUNK_TARGETS", 128
    )  # less than one position of it has
    inputs = {
        "target_tokens": np.arange(600).reshape(2, 300) % 300,
        "weights": np.full((2, 300), 0.01, "f"),
    }
    assert_same_pass(
        open_with(),
        models.single,
        models.weights(),
        [*sequences(0, 60), Datum(np.arange(2), inputs)],
    )
    assert {chunk.targets.size for chunk in chunks} == {128}


def test_recomputing_holds_less_and_changes_nothing(open_with, models):
    saved_bytes = []
    gradients = []
    for setting in (False, True):
        backend = open_with(gradient_checkpointing=setting)
        peaks = []
        backend.restore("a", ModelState(models.weights()))
        before = sum(each.nbytes for each in jax.live_arrays())

        def pause(peaks=peaks, before=before):
            peaks.append(sum(each.nbytes for each in jax.live_arrays()) - before)

        list(
            backend.forward_backward(
                "a", sequences(0, 64), CROSS_ENTROPY, backward=True, pause=pause
            )
        )
        saved_bytes.append(peaks[2] - peaks[0])
        gradients.append(backend.snapshot("a", copy=True).gradient)
    assert len(peaks) == 4
    # At most each product's result and attention's, for two layers: so no weights and no scores.
    assert 0 < 5 * saved_bytes[1] < saved_bytes[0] < 2 * 64 * 4 * (448 + 7 * 4 + 3 * 64)
    assert_same_tensors(*gradients, 0)


def test_a_layers_memory_grows_only_in_step_with_a_long_pack(open_with):
    model = open_with()._runner._model

    def bytes_for(tokens):
        def shaped(dtype, *shape):
            return jax.ShapeDtypeStruct(shape, dtype)

        def both_ways(arguments):
            y, vjp = micro_batch.forward_with_vjp(model.static, False, arguments)
            return vjp.apply(arguments, y)

        mask = TreeMask(
            shaped("i", tokens), shaped("i", tokens // 64, tokens // 64), shaped("i", tokens // 64)
        )
        arguments = micro_batch.LayerInputs(
            model.params[0], {}, shaped("f", tokens, 64), shaped("f", tokens, 2, 8), mask
        )
        return jax.jit(both_ways).lower(arguments).compile().memory_analysis().temp_size_in_bytes

    # one head's scores would be 512 hidden states a token
    assert bytes_for(2**15) < 2**15 * 64 * 4 * 40


def test_a_request_that_runs_out_of_memory_is_split_until_it_fits_or_fails_alone(
    open_with, models, monkeypatch
):
    backend = open_with()
    refused = []
    backward = micro_batch.JaxMicroBatch.backward_layer

    def out_of_memory(self, *arguments):
        """Fails on a large pack, after the head's gradient has been added."""
        if len(self._tokens) > 32:
            refused.append(True)
            jax.numpy.zeros(2**50, "int8").block_until_ready()
        backward(self, *arguments)

    monkeypatch.setattr(micro_batch.JaxMicroBatch, "backward_layer", out_of_memory)
    data = sequences(0, 30, 30, 30)
    assert_same_pass(backend, models.single, models.weights(), data)
    assert refused
    with pytest.raises(UserError, match="datum 3: the server ran out of memory on its 40 tokens"):
        train(backend, data + sequences(1, 40))
    assert_same_tensors(
        backend.snapshot("a", copy=False).gradient, models.single.snapshot("a", copy=False).gradient
    )
    backend.remove("a")
    assert not backend._runner._objects


def test_memory_that_models_will_need_is_not_promised_twice(open_with, monkeypatch):
    backend = open_with()
    monkeypatch.setattr(ModelRunner, "free_memory", lambda _: 2 * backend.footprint(ModelSpec()))
    backend.create("a", ModelSpec())
    with pytest.raises(MemoryBudgetError, match="to spare") as raised:
        backend.create("b", ModelSpec())
    assert 0 < raised.value.shortfall < backend.footprint(ModelSpec())
    backend.remove("a")
    backend.create("b", ModelSpec())


def test_skyrls_limits_on_adapters_and_sequences(open_with):
    backend = open_with(max_lora_adapters=1, max_lora_rank=4, train_micro_batch_size=2)
    with pytest.raises(UserError, match="rank 5 is more than this server's max_lora_rank"):
        backend.create("a", ModelSpec(5))
    backend.create("a", ModelSpec(4))
    backend.restore("a", backend.export("a", optimizer=False))
    with pytest.raises(MemoryBudgetError, match="max_lora_adapters"):
        backend.create("b", ModelSpec(4))
    assert (
        len(
            list(
                backend.forward_backward("a", sequences(0, *[9] * 6), CROSS_ENTROPY, backward=False)
            )
        )
        == 2
    )


def test_no_pytorch_operation_runs(open_with):
    class Forbidden(TorchDispatchMode):
        def __torch_dispatch__(self, operation, *arguments, **options):
            raise AssertionError(operation)

    with Forbidden():
        backend = open_with()
        backend.create("a", ModelSpec(4))
        train(backend, rollouts(0, 40), loss=LossSpec("ppo"))
        assert backend.step("a", STEP).grad_norm > 0
        backend.restore("a", backend.export("a", optimizer=True))


_ONE_STEP = """
import collections, sys
sys.modules["torch"] = None
import jax, numpy as np
from tinsmith.backends.jax.factory import open_backend
from tinsmith.core.options import ModelOptions
from tinsmith.core.training import AdamParams, Datum, LossSpec
from tinsmith.core.weights import ModelSpec

events = collections.Counter()
jax.monitoring.register_event_listener(lambda name, **_: events.update([name.rpartition("/")[2]]))
with open_backend(ModelOptions(sys.argv[1], "cpu")) as opened:
    opened.backend.create("a", ModelSpec(2, train_attn=False))
    datum = Datum(np.arange(9), {"target_tokens": np.arange(9), "weights": np.ones(9, "f")})
    list(opened.backend.forward_backward("a", [datum], LossSpec("cross_entropy"), backward=True))
    opened.backend.step("a", AdamParams())
print(events["compile_requests_use_cache"], events["cache_hits"])
"""


def test_a_second_process_compiles_nothing_and_neither_can_import_pytorch(model_folder, tmp_path):
    needs.modules("platformdirs")
    source = str(ROOT / "src")
    environment = os.environ | {
        "HOME": str(tmp_path),
        "XDG_CACHE_HOME": str(tmp_path),
        "PYTHONPATH": source,
    }
    del environment["JAX_COMPILATION_CACHE_DIR"]

    def programs_and_hits():
        printed = subprocess.check_output(
            [sys.executable, "-c", _ONE_STEP, model_folder], env=environment
        )
        return tuple(map(int, printed.split()))

    programs, hits = programs_and_hits()
    second = programs_and_hits()
    assert hits < programs
    assert second == (programs, programs)
    assert list(tmp_path.glob("**/tinsmith/jax/*"))
