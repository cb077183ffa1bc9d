"""Models and their weights, in a form that belongs to no framework."""

import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from tinsmith.core.training import Array

LORA_ALPHA = 32

_versions = itertools.count(1)


def canonical_name(base_model: str) -> str:
    """A folder's real path, so that every way of writing it names the same model. A Hub name stays as it is."""
    folder = os.path.expanduser(base_model)
    return os.path.realpath(folder) if os.path.isdir(folder) else base_model


@dataclass(frozen=True)
class BaseModelInfo:
    """`name` is a Hub name or an absolute folder, so a client can load the tokenizer from it."""

    name: str
    architecture: str
    vocab_size: int
    context_length: int


@dataclass(frozen=True)
class ModelSpec:
    """A LoRA tenant of the base model."""

    rank: int = 32
    seed: int = 0
    train_attn: bool = True
    train_mlp: bool = True
    train_unembed: bool = True


@dataclass(frozen=True, eq=False)
class Weights:
    """An immutable version of an adapter, which lives for as long as something refers to it.

    `tensors` maps `<module>.lora_A.weight` [rank, in] and `<module>.lora_B.weight` [out, rank] to fp32 arrays, where
    `<module>` is the layer's Hugging Face name.
    """

    spec: ModelSpec
    tensors: Mapping[str, Array]
    version: int = field(default_factory=lambda: next(_versions))

    @property
    def modules(self) -> set[str]:
        return {name.rpartition(".lora_")[0] for name in self.tensors}


@dataclass(frozen=True, eq=False)
class OptimizerState:
    """AdamW's moments, under the names of the weights."""

    steps: int
    exp_avg: Mapping[str, Array]
    exp_avg_sq: Mapping[str, Array]


@dataclass(frozen=True, eq=False)
class ModelState:
    weights: Weights
    optimizer: OptimizerState | None = None
    gradient: Mapping[str, Array] | None = None  # pending; a checkpoint never has one
