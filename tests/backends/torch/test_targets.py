"""Which of a family's layers each of `train_attn` and `train_mlp` reaches."""

import re

import pytest
import torch
import transformers

from tinsmith.backends.torch.lora.targets import find_targets
from tinsmith.backends.torch.model import language_modules

ATTENTION = "q_proj k_proj v_proj o_proj"
GATED = "gate_proj up_proj down_proj"
EXPERTS = "experts.gate_up_proj experts.down_proj"


def within(block, *layers):
    return {f"{block}.{layer}" for layer in " ".join(layers).split()}


@pytest.mark.parametrize(
    ("family", "settings", "attention", "mlp"),
    [
        (
            "nemotron_h",
            {"layers_block_type": ["mamba", "attention", "mlp", "moe"], "moe_latent_size": 64},
            within("mixer", ATTENTION, "in_proj out_proj"),
            within("mixer", "up_proj down_proj fc1_latent_proj fc2_latent_proj")
            | within("mixer.experts", "up_proj down_proj")
            | within("mixer.shared_experts", "up_proj down_proj"),
        ),
        ("mamba2", {"num_hidden_layers": 1}, within("mixer", "in_proj out_proj"), set()),
        (
            "jamba",
            {"num_hidden_layers": 5},
            within("self_attn", ATTENTION) | within("mamba", "in_proj x_proj dt_proj out_proj"),
            within("feed_forward", GATED, EXPERTS),
        ),
        (
            "qwen2_moe",
            {"num_hidden_layers": 1},
            within("self_attn", ATTENTION),
            within("mlp", EXPERTS) | within("mlp.shared_expert", GATED),
        ),
        (
            "recurrent_gemma",
            {"num_hidden_layers": 3},
            within("temporal_block", ATTENTION, "linear_x linear_y linear_out"),
            within("mlp_block", GATED),
        ),
        (
            "longcat_flash",
            {"num_layers": 1},
            within("self_attn", "q_a_proj q_b_proj kv_a_proj_with_mqa kv_b_proj o_proj"),
            within("mlp", EXPERTS) | within("mlps", GATED),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_layer_is_in_the_group_of_its_block_and_no_router_is_adapted(
    family, settings, attention, mlp
):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(family, **settings)
        )
    groups = {"train_attn": set(), "train_mlp": set(), "train_unembed": set()}
    for target in find_targets(*language_modules(model)):
        in_layer = target.name.partition(".layers.")[2] or target.name
        groups[target.group].add(re.sub(r"\b\d+\.", "", in_layer))
    assert groups == {"train_attn": attention, "train_mlp": mlp, "train_unembed": {"lm_head"}}
