"""Each kind of parallelism, and combinations of them, against the PyTorch backend."""

import numpy as np
import pytest

from tests.backends.megatron.helpers import (
    EXPERT,
    ODD,
    PIPELINE,
    TENSOR,
    assert_trains_alike,
    batch,
    opened,
    random_state,
    save,
    train,
)
from tests.backends.torch import torch_helpers
from tinsmith.backends.torch.loading import load_model
from tinsmith.core.training import Datum

RECOMPUTE = {"gradient_checkpointing": True}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}

# The family, changes to its config, and the backend's.
GRIDS = {
    "one": ("qwen3_moe", {"rope_parameters": YARN}, {}),
    "tensor": ("qwen3", ODD, TENSOR),
    "pipeline": ("llama", {}, PIPELINE | {"micro_batch_tokens": None}),
    "expert": ("qwen3_moe", {"norm_topk_prob": True}, EXPERT),
    "data": ("llama3", {}, {"workers": 2}),
    "tensor-pipeline": ("llama", ODD | {"num_hidden_layers": 4}, TENSOR | PIPELINE | RECOMPUTE),
    "tensor-expert-data": (
        "qwen3_moe",
        {"mlp_only_layers": [1]},
        TENSOR | EXPERT | RECOMPUTE | {"workers": 4},
    ),
    "pipeline-expert": ("qwen3_moe", {}, PIPELINE | EXPERT),
}


@pytest.fixture(scope="module", params=GRIDS)
def pair(request, group_device, tmp_path_factory):
    """The Megatron backend, and the PyTorch one on the same files."""
    family, overrides, config = GRIDS[request.param]
    folder = save(tmp_path_factory.mktemp(family), family, **overrides)
    with opened(folder, group_device, **{"micro_batch_tokens": 48} | config) as backend:
        yield backend, torch_helpers.backend(load_model(str(folder), group_device, "float32"))


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
def test_two_steps_with_the_checkpoints_swapped_between_them(pair, rank):
    backend, single = pair
    ours, theirs = assert_trains_alike(backend, single, random_state(single, rank=rank), batch())
    (*_, from_theirs), (*_, from_ours) = (
        train(backend, theirs, batch(5, 1)),
        train(single, ours, batch(5, 1)),
    )
    assert from_theirs.optimizer.steps == from_ours.optimizer.steps == 2
    torch_helpers.assert_same_tensors(from_theirs.weights.tensors, from_ours.weights.tensors)
    torch_helpers.assert_same_tensors(
        from_theirs.optimizer.exp_avg_sq, from_ours.optimizer.exp_avg_sq, 2e-5
    )


def test_one_token_leaves_most_workers_with_nothing(pair):
    last = pair[0].info.vocab_size - 1
    datum = Datum(
        np.array([last]), {"target_tokens": np.array([last]), "weights": np.ones(1, np.float32)}
    )
    state = random_state(pair[1], rank=2, train_attn=False)
    assert_trains_alike(*pair, state, [datum])


@pytest.mark.parametrize(
    "modules", [["lm_head"], ["model.layers.0.self_attn.v_proj"]], ids=["head", "v"]
)
def test_an_adapter_that_some_stages_and_parts_of_fused_layers_lack(pair, modules):
    assert_trains_alike(*pair, random_state(pair[1], rank=2, modules=modules), batch(4))
