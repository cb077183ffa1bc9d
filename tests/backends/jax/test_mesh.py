"""Meshes of virtual CPU devices, and the keys of the backend's config."""

import tracemalloc

import pytest

from tests import needs

needs.modules("jax", "flax", "optax")

from tests.backends.jax.helpers import (
    FAMILIES,
    compilations,
    open_jax_backend,
    save_tiny_model,
    sequences,
)
from tests.conformance.backend import KINDS, STEP, assert_same_pass, assert_same_state, train
from tests.conformance.models import Models
from tinsmith.backends.jax.model.loading import WeightReader
from tinsmith.backends.jax.settings import JaxSettings
from tinsmith.core.errors import UserError
from tinsmith.core.training import LossSpec
from tinsmith.core.weights import ModelSpec

FSDP = "fully_sharded_data_parallel_size"
EXPERT = "expert_parallel_size"
TENSOR = "tensor_parallel_size"


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return save_tiny_model(
        tmp_path_factory.mktemp("deepseek"),
        "deepseek_v3",
        first_k_dense_replace=0,
        **FAMILIES["deepseek_v3"],
    )


def shard_counts(runner, params):
    """Returns the number of shards of each tensor."""
    return {
        name: each.size // each.addressable_data(0).size
        for name, each in runner._model.named_tensors(params)
    }


@pytest.mark.parametrize("kind", KINDS)
def test_all_three_axes_give_the_results_of_one_device_from_a_share_of_the_state(deepseek, kind):
    backend = open_jax_backend(deepseek, micro_batch_tokens=32, **{FSDP: 2, EXPERT: 2, TENSOR: 2})
    models = Models(deepseek)
    assert_same_pass(
        backend, models.single, models.weights(**KINDS[kind]), sequences(0, 30, 25, 20)
    )
    assert backend.step("a", STEP).grad_norm == pytest.approx(
        models.single.step("a", STEP).grad_norm, rel=1e-5
    )
    assert_same_state(backend, models.single, 1e-5)
    with compilations() as compiled:
        train(backend, sequences(1, 18))
        backend.step("a", STEP)
    assert not compiled

    train(backend, sequences(1, 18))
    runner = backend._runner
    layer = "model.layers.1"
    weights, *others = (shard_counts(runner, params) for params in runner._objects.values())
    assert others == [weights] * 3  # the moments and the gradient
    shards = {
        "mlp.experts.gate_up_proj": 8,
        "self_attn.q_b_proj.weight": 4,
        "self_attn.q_a_proj.weight": 2,
    }
    shards = {f"{layer}.{name}": count for name, count in shards.items()} | {"lm_head.weight": 4}
    assert shards.items() <= shard_counts(runner, runner._model.params).items()
    if kind == "lora":
        shards = {
            f"{name.removesuffix('.weight')}.lora_B.weight": count for name, count in shards.items()
        }
    assert shards.items() <= weights.items()
    assert (
        backend.footprint(ModelSpec(**KINDS[kind]))
        < models.single.footprint(ModelSpec(**KINDS[kind])) / 3
    )


def test_a_tied_critic_with_whole_heads_and_a_vocabulary_that_does_not_divide(tmp_path):
    folder = save_tiny_model(tmp_path, vocab_size=301)
    backend = open_jax_backend(folder, shard_attention_heads=False, **{FSDP: 2, TENSOR: 4})
    models = Models(folder)
    data = sequences(0, 12, 9)
    for datum in data:
        datum.inputs.update(values=datum.inputs["weights"], returns=datum.inputs["weights"] + 1)
    assert_same_pass(
        backend,
        models.single,
        models.weights(rank=0, value_head=True),
        data,
        LossSpec("ppo_critic"),
    )
    shards = shard_counts(backend._runner, backend._runner._model.params)
    assert [
        shards[f"model.layers.0.{name}.weight"] for name in ("self_attn.q_proj", "mlp.up_proj")
    ] == [2, 8]


def test_a_device_is_read_only_its_shard(deepseek, monkeypatch):
    shapes = set()
    read = WeightReader.read

    def recording_read(self, name, *arguments):
        part = read(self, name, *arguments)
        if name.endswith("gate_up_proj"):
            shapes.add(part.shape)
        return part

    monkeypatch.setattr(WeightReader, "read", recording_read)
    open_jax_backend(deepseek, **{FSDP: 2, EXPERT: 2, TENSOR: 2})
    assert shapes == {(4, 2, 8, 32)}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            {TENSOR: 4},
            "must divide the model's 2 key-value heads, unless shard_attention_heads is false",
        ),
        (
            {TENSOR: 5, "shard_attention_heads": False},
            "is 5, but it must divide the model's 96 units",
        ),
        ({FSDP: 3}, "is 3, but it must divide the model's 64 entries"),
        ({EXPERT: 2}, "has no experts"),
        ({FSDP: 16}, "is 16, but JAX has 8 such devices. JAX_NUM_CPU_DEVICES=16"),
        ({FSDP: None}, "should be a valid integer, not None"),
        ({"train_micro_batch_size": None}, "should be a valid integer, not None"),
        ({"loss_chunk_size": -1}, "should be greater than or equal to 0"),
        ({"shard_attention_heads": 1}, "should be a valid boolean"),
        ({"sample_max_num_sequences": 2, "max_batch_sequences": 3}, "give only one"),
        ({"num_processes": 2}, "go together"),
        ({"num_processes": 2, "coordinator_address": "localhost"}, "must be host:port"),
        ({"enforce_eager": True}, "enforce_eager is not offered.*JAX_DISABLE_JIT"),
        ({"mhc_expansion_rate": 4}, "mhc_expansion_rate is not offered"),
        ({"use_ray": True}, "use_ray is not offered.*coordinator_address"),
        ({"ray_actor_options": {"num_cpus": 1}}, "ray_actor_options is not offered"),
        ({"ray_pg_bundles": [{"CPU": 1}]}, "ray_pg_bundles is not offered"),
        ({"tensor_parallel": 2}, "Did you mean 'tensor_parallel_size'"),
        ({"device": "cuda:x"}, "device must be auto, cpu, cuda, cuda:N or tpu"),
        ({"device": "tpu"}, r"'tpu' is not available.*\[tpu\]"),
        ({"dtype": "float16"}, "unknown dtype"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(model_folder, config, message):
    with pytest.raises(UserError, match=message):
        open_jax_backend(model_folder, **config)


def test_an_export_leaves_no_copy_on_the_host(model_folder):
    backend = open_jax_backend(model_folder, **{FSDP: 2})
    backend.create("a", ModelSpec(256))
    tracemalloc.start()
    try:
        size = sum(
            each.nbytes for each in backend.export("a", optimizer=False).weights.tensors.values()
        )
        assert tracemalloc.get_traced_memory()[0] < size / 2
    finally:
        tracemalloc.stop()


def test_the_experts_must_divide(deepseek):
    with pytest.raises(
        UserError, match="expert_parallel_size is 3, but it must divide the model's 8 experts"
    ):
        open_jax_backend(deepseek, **{EXPERT: 3})


def test_values_that_ask_for_nothing_are_taken_and_skyrls_name_limits_the_sampler():
    idle = {
        "enforce_eager": False,
        "mhc_expansion_rate": 1,
        "use_ray": False,
        "ray_actor_options": {},
    }
    assert (
        JaxSettings.from_mapping(idle | {"ray_pg_bundles": [], "sample_max_num_sequences": 0})
        == JaxSettings()
    )
    assert (
        JaxSettings.from_mapping({"ray_actor_options": None, "ray_pg_bundles": None})
        == JaxSettings()
    )
    assert JaxSettings.from_mapping({"sample_max_num_sequences": 5}).max_batch_sequences == 5
