"""A fixed question and small adapters, whose answers show what a server really does with the weights it is given."""

import re
from collections.abc import Sequence

import numpy as np

from tinsmith.core.model_metadata import LoRATarget
from tinsmith.core.training import Array
from tinsmith.formats.peft_layout import A, B

PROBE_PROMPT = np.arange(1, 13)
PROBE_PARAMS = {"max_tokens": 4, "temperature": 0, "allowed_token_ids": [1]}

_SCALE = 0.1  # of B, which moves each output of a layer by about 3


def noise(dtype: str) -> float:
    """How far rounding alone may move a log-probability."""
    return 1e-3 if dtype == "float32" else 0.1


def kind_of(target: LoRATarget) -> str:
    return re.sub(r"\.\d+\b", ".*", target.name)


def probe_tensors(targets: Sequence[LoRATarget], moved: str = "") -> dict[str, Array]:
    """An adapter of rank 1, which changes only the layers of the kind `moved`."""
    rng, tensors = np.random.default_rng(0), {}
    for target in targets:
        scale = _SCALE * (kind_of(target) == moved)
        tensors[target.name + A] = rng.normal(
            0, target.in_features**-0.5, (*target.stack, 1, target.in_features)
        )
        tensors[target.name + B] = rng.normal(0, scale, (*target.stack, target.out_features, 1))
    return tensors
