"""Each kind of parallelism, and combinations of them, against the PyTorch backend."""

import numpy as np
import pytest

from tests.backends.megatron.helpers import (
    EXPERT,
    ODD_VOCABULARY,
    PIPELINE,
    TENSOR,
    assert_trains_alike,
    batch,
    open_megatron,
    random_state,
    save_tiny_model,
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

# Each layout has a model family, changes to the model's config, and the backend's config.
LAYOUTS = {
    "one": ("qwen3_moe", {"rope_parameters": YARN}, {}),
    "tensor": ("qwen3", ODD_VOCABULARY, TENSOR),
    "pipeline": ("llama", {}, PIPELINE | {"micro_batch_tokens": None}),
    "expert": ("qwen3_moe", {"norm_topk_prob": True}, EXPERT),
    "data": ("llama3", {}, {"workers": 2}),
    "tensor-pipeline": (
        "llama",
        ODD_VOCABULARY | {"num_hidden_layers": 4},
        TENSOR | PIPELINE | RECOMPUTE,
    ),
    "tensor-expert-data": (
        "qwen3_moe",
        {"mlp_only_layers": [1]},
        TENSOR | EXPERT | RECOMPUTE | {"workers": 4},
    ),
    "pipeline-expert": ("qwen3_moe", {}, PIPELINE | EXPERT),
}


@pytest.fixture(scope="module", params=LAYOUTS)
def backends(request, group_device, tmp_path_factory):
    """The Megatron backend, and the PyTorch one on the same files."""
    family, overrides, config = LAYOUTS[request.param]
    folder = save_tiny_model(tmp_path_factory.mktemp(family), family, **overrides)
    with open_megatron(folder, group_device, **{"micro_batch_tokens": 48} | config) as backend:
        yield backend, torch_helpers.backend(load_model(str(folder), group_device, "float32"))


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
def test_two_steps_with_the_checkpoints_swapped_between_them(backends, rank):
    backend, single = backends
    megatron_state, torch_state = assert_trains_alike(
        backend, single, random_state(single, rank=rank), batch()
    )
    *_, megatron_after = train(backend, torch_state, batch(5, 1))
    *_, torch_after = train(single, megatron_state, batch(5, 1))
    assert megatron_after.optimizer.steps == torch_after.optimizer.steps == 2
    torch_helpers.assert_same_tensors(megatron_after.weights.tensors, torch_after.weights.tensors)
    torch_helpers.assert_same_tensors(
        megatron_after.optimizer.exp_avg_sq, torch_after.optimizer.exp_avg_sq, 2e-5
    )


def test_one_token_leaves_most_workers_with_nothing(backends):
    last = backends[0].info.vocab_size - 1
    datum = Datum(
        np.array([last]), {"target_tokens": np.array([last]), "weights": np.ones(1, np.float32)}
    )
    state = random_state(backends[1], rank=2, train_attn=False)
    assert_trains_alike(*backends, state, [datum])


@pytest.mark.parametrize(
    "modules", [["lm_head"], ["model.layers.0.self_attn.v_proj"]], ids=["head", "v"]
)
def test_an_adapter_that_some_stages_and_parts_of_fused_layers_lack(backends, modules):
    assert_trains_alike(*backends, random_state(backends[1], rank=2, modules=modules), batch(4))
