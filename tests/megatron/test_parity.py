"""Each kind of parallelism, and combinations of them, against the PyTorch backend."""

import dataclasses

import numpy as np
import pytest
import torch

from tests import tiny
from tests.backends import driving
from tests.megatron.driving import (
    STEP,
    assert_same_results,
    assert_trains_alike,
    batch,
    opened,
    random_state,
    save,
    train,
)
from tinsmith.backends.megatron.settings import MegatronSettings
from tinsmith.backends.torch import load_model
from tinsmith.core.training import Datum, LossSpec
from tinsmith.core.weights import ModelSpec

TENSOR, PIPELINE, EXPERT = ({f"{kind}_parallel_size": 2} for kind in ("tensor", "pipeline", "expert"))
RECOMPUTE = {"gradient_checkpointing": True}
ODD = {"vocab_size": tiny.VOCABULARY + 1}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}

# The family, changes to its config, and the backend's.
GRIDS = {
    "one": ("qwen3_moe", {"rope_parameters": YARN}, {}),
    "tensor": ("qwen3", ODD, TENSOR),
    "pipeline": ("llama", {}, PIPELINE | {"micro_batch_tokens": None}),
    "expert": ("qwen3_moe", {"norm_topk_prob": True}, EXPERT),
    "data": ("llama3", {}, {"workers": 2}),
    "tensor-pipeline": ("llama", ODD | {"num_hidden_layers": 4}, TENSOR | PIPELINE | RECOMPUTE),
    "tensor-expert-data": ("qwen3_moe", {"mlp_only_layers": [1]}, TENSOR | EXPERT | RECOMPUTE | {"workers": 4}),
    "pipeline-expert": ("qwen3_moe", {}, PIPELINE | EXPERT),
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module", params=GRIDS)
def pair(request, device, tmp_path_factory):
    """The Megatron backend, and the PyTorch one on the same files."""
    family, overrides, config = GRIDS[request.param]
    if device == "cuda" and torch.cuda.device_count() < (needed := _workers(config)):
        pytest.skip(f"needs {needed} CUDA devices")
    folder = save(tmp_path_factory.mktemp(family), family, **overrides)
    with opened(folder, device, **{"micro_batch_tokens": 48} | config) as backend:
        yield backend, driving.backend(load_model(str(folder), device, "float32"))


def _workers(config):
    return MegatronSettings.from_mapping(config).world


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
def test_two_steps_with_the_checkpoints_swapped_between_them(pair, rank):
    backend, single = pair
    ours, theirs = assert_trains_alike(backend, single, random_state(single, rank=rank), batch())
    (*_, from_theirs), (*_, from_ours) = train(backend, theirs, batch(5, 1)), train(single, ours, batch(5, 1))
    assert from_theirs.optimizer.steps == from_ours.optimizer.steps == 2
    driving.assert_same_tensors(from_theirs.weights.tensors, from_ours.weights.tensors)
    driving.assert_same_tensors(from_theirs.optimizer.exp_avg_sq, from_ours.optimizer.exp_avg_sq, 2e-5)


def test_new_tenants_and_the_model_itself_are_the_same(pair):
    backend, single = pair
    assert backend.info == single.info
    assert backend.anatomy.eos_tokens == single.anatomy.eos_tokens
    for spec in (ModelSpec(3, seed=7), ModelSpec(0)):
        for each in pair:
            each.create("", spec)
        driving.assert_same_tensors(*(each.export("", optimizer=False).weights.tensors for each in pair), 0)
        results = (each.run_pass("", batch(3), driving.CROSS_ENTROPY, backward=False) for each in pair)
        assert_same_results(*map(driving.finish, results))
    tensors = single.export("", optimizer=False).weights.tensors
    head = tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"]).copy()
    assert backend.layers.head_has("weight", head)
    head[-1] += 1
    assert not backend.layers.head_has("weight", head)


def test_one_token_leaves_most_workers_with_nothing(pair):
    last = pair[0].info.vocab_size - 1
    datum = Datum(np.array([last]), {"target_tokens": np.array([last]), "weights": np.ones(1, np.float32)})
    state = random_state(pair[1], rank=2, train_attn=False)
    assert_trains_alike(*pair, state, [datum])


def test_entropy_and_several_targets_a_position(pair):
    rng, state = np.random.default_rng(0), random_state(pair[1], rank=2)
    data = batch(4)
    for datum in data:
        datum.inputs["advantages"] = rng.normal(size=len(datum.tokens)).astype(np.float32)
    assert_trains_alike(*pair, state, data, LossSpec("reinforce", {"entropy_loss_coef": 0.7}))
    shapes = [(len(datum.tokens), 3) for datum in data]
    inputs = [{"target_tokens": tiny.tokens(rng, each), "weights": rng.random(each, np.float32)} for each in shapes]
    assert_trains_alike(*pair, state, [Datum(datum.tokens, own) for datum, own in zip(data, inputs, strict=True)])


@pytest.mark.parametrize("rank", [2, 0], ids=["lora", "full"])
def test_a_critic(pair, rank):
    rng, data = np.random.default_rng(0), batch(4)
    for datum in data:
        datum.inputs.update({name: rng.random(len(datum.tokens), np.float32) for name in ("values", "returns")})
        datum.inputs["weights"] = np.abs(datum.inputs["weights"])
    assert_trains_alike(*pair, random_state(pair[1], rank=rank, value_head=True), data, LossSpec("ppo_critic"))


@pytest.mark.parametrize("modules", [["lm_head"], ["model.layers.0.self_attn.v_proj"]], ids=["head", "v"])
def test_an_adapter_that_some_stages_and_parts_of_fused_layers_lack(pair, modules):
    assert_trains_alike(*pair, random_state(pair[1], rank=2, modules=modules), batch(4))


def test_tenants_take_turns_within_their_passes_and_some_packs_have_no_gradient(pair):
    backend, single = pair
    data = batch(16, 2)
    data[::2] = [dataclasses.replace(d, inputs={**d.inputs, "weights": 0 * d.inputs["weights"]}) for d in data[::2]]
    states = {"small": random_state(single, rank=1), "full": random_state(single, rank=0)}
    states["large"] = random_state(single, rank=8)
    passes = []
    for name, state in states.items():
        backend.restore(name, state)
        passes.append(backend.run_pass(name, data, driving.CROSS_ENTROPY, backward=True))
    while passes := [each for each in passes if next(each, "done") is None]:
        pass
    for name, state in states.items():
        backend.step(name, STEP)
        gradient = backend.export(name, optimizer=True).optimizer.exp_avg
        driving.assert_same_tensors(gradient, train(single, state, data)[2].optimizer.exp_avg)
        backend.remove(name)
