"""A fixed prompt and small adapters, which show what a server really does with its weights."""

import re
from collections.abc import Sequence

import numpy as np

from tinsmith.core.model_metadata import LoRATarget
from tinsmith.core.training import Array
from tinsmith.core.weights import ModelSpec
from tinsmith.formats.peft_layout import LORA_A, LORA_B

CHECK_SPEC = ModelSpec(rank=1)  # Of the adapters from `make_self_check_adapter`.
CHECK_PROMPT = np.arange(1, 13)
# Only one token is allowed, so replies from different weights can be compared token by token.
CHECK_PARAMS = {"max_tokens": 4, "temperature": 0, "allowed_token_ids": [1]}

_LORA_B_STD = 0.1  # This moves each output of a layer by about 3.


def logprob_tolerance(dtype: str) -> float:
    """Returns how far rounding alone may move a log-probability."""
    return 1e-3 if dtype == "float32" else 0.1


def layer_pattern(target: LoRATarget) -> str:
    """Returns the target's name with `*` for each index, as in `model.layers.*.mlp.up_proj`."""
    return re.sub(r"\.\d+\b", ".*", target.name)


def make_self_check_adapter(
    targets: Sequence[LoRATarget], active_pattern: str = ""
) -> dict[str, Array]:
    """Returns the tensors of a random rank-1 adapter on the targets.

    The adapter changes only the layers whose `layer_pattern` is `active_pattern`. Elsewhere its B
    is zero, so by default it changes nothing.
    """
    rng = np.random.default_rng(0)
    tensors = {}
    for target in targets:
        a_std = target.in_features**-0.5
        b_std = _LORA_B_STD if layer_pattern(target) == active_pattern else 0.0
        tensors[target.name + LORA_A] = rng.normal(0, a_std, (*target.stack, 1, target.in_features))
        tensors[target.name + LORA_B] = rng.normal(
            0, b_std, (*target.stack, target.out_features, 1)
        )
    return tensors
