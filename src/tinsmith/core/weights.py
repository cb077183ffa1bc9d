"""Trained models and their weights, as NumPy arrays that belong to no framework."""

import itertools
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Protocol, TypeAlias, get_args

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.errors import UserError
from tinsmith.core.training import Array

DEFAULT_ALPHA = 32.0
ALL_LINEAR = "all-linear"  # PEFT's name for every linear layer but the output head.
LM_HEAD = "lm_head"  # In `target_modules`, the output head answers to this in every model.
BASE_VERSION = 0  # The version of the base model's weights. Those of `Weights` start at 1.
VALUE_HEAD = "value_head"
LANGUAGE_MODEL = "model.language_model"  # The module under which most vision models have theirs.

# The fields of a `ModelSpec` that each turn LoRA on for one kind of layer.
LayerGroup: TypeAlias = Literal["train_attn", "train_mlp", "train_unembed"]
LAYER_GROUPS: tuple[LayerGroup, ...] = get_args(LayerGroup)

# As in PEFT: the ends of layers' names, or a regular expression for whole names, or `ALL_LINEAR`.
TargetModules: TypeAlias = tuple[str, ...] | str

_versions = itertools.count(1)


def canonical_name(base_model: str) -> str:
    """Returns a folder's real path, so that each model has one name. A Hub name is unchanged."""
    folder = os.path.expanduser(base_model)
    return os.path.realpath(folder) if os.path.isdir(folder) else base_model


@dataclass(frozen=True)
class BaseModelInfo:
    """What clients and request validation need to know about a base model."""

    name: str  # A Hub name or an absolute folder, so that a client can load the tokenizer from it.
    architecture: str
    vocab_size: int
    context_length: int
    # A backend whose model files are on other machines reports their fingerprint here.
    fingerprint: str | None = field(default=None, compare=False)
    is_four_bit: bool = False  # Whether it holds weights in 4 bits, which cannot be fine-tuned.
    # "nf4" if loading quantised the weights, so that they differ from those in the model's files.
    quantization: str | None = field(default=None, compare=False)

    def check_can_hold(self, spec: "ModelSpec") -> None:
        """Raises `UserError` if the spec is that of a full fine-tune, and the base is in 4 bits."""
        if self.is_four_bit and not spec.is_lora:
            raise UserError(
                f"{self.name} is held in 4 bits, which full fine-tuning cannot use. "
                "Use a LoRA rank above 0, or set the quantization of the server or the run to none"
            )


class BaseLayers(Protocol):
    """The layers of a base model, which an imported adapter must fit. It is thread-safe."""

    @property
    def groups(self) -> Mapping[str, LayerGroup]:
        """The group of each layer that LoRA can adapt, by the layer's name."""

    @property
    def text_names(self) -> bool:
        """Whether adapters are stored under a text model's names. See `Weights`."""

    def head_matches(self, parameter: str, values: Array) -> bool:
        """Returns whether the values are the output head's `weight` or `bias`, up to rounding."""


@dataclass(frozen=True)
class ModelSpec:
    """What a model trains: a LoRA adapter or, with rank 0, a full copy of the base weights.

    The field names are stored in checkpoints and in the database.
    """

    rank: int = 32
    seed: int = 0
    train_attn: bool = True
    train_mlp: bool = True
    train_unembed: bool = True
    value_head: bool = False
    # The layers that it adapts, by name, unless they are all of those in its groups.
    modules: tuple[str, ...] | None = None
    alpha: float = DEFAULT_ALPHA
    use_rslora: bool = False
    # The layers as the user asked for them. A group that is off overrules this. Once a model
    # exists, `modules` has the result, and only the groups that it adapts are on.
    target_modules: TargetModules | None = None

    def __post_init__(self) -> None:
        for name in ("modules", "target_modules"):
            if isinstance(getattr(self, name), list):  # JSON has no tuples.
                object.__setattr__(self, name, tuple(getattr(self, name)))

    @property
    def is_lora(self) -> bool:
        return self.rank != 0

    @property
    def scale(self) -> float:
        """The factor by which an adapter multiplies B @ A. Full fine-tuning has 1."""
        if not self.is_lora:
            return 1.0
        return self.alpha / (math.sqrt(self.rank) if self.use_rslora else self.rank)


@dataclass(frozen=True)
class PartialSpec(ModelSpec):
    """A spec in which the user has left the fields in `unset` open.

    A model that starts from a checkpoint takes them from it. Any other model takes them as they
    stand, except that it adapts its output head if it needs to in order to learn its end of turn.
    """

    unset: frozenset[str] = frozenset()


def partial_spec(**stated: Any) -> PartialSpec:
    """Returns a spec that leaves every field open but these."""
    unset = frozenset(each.name for each in fields(ModelSpec)).difference(stated)
    return PartialSpec(**stated, unset=unset)


def with_layers(spec: ModelSpec, layers: Mapping[str, LayerGroup]) -> ModelSpec:
    """Returns the spec of an adapter on just these layers, which are given with their groups."""
    groups = set(layers.values())
    return replace(
        spec,
        train_attn="train_attn" in groups,
        train_mlp="train_mlp" in groups,
        train_unembed="train_unembed" in groups,
        modules=tuple(layers),
    )


def without_rslora(spec: ModelSpec) -> ModelSpec:
    """Returns a spec of the same scale, for programs that always take that to be alpha / rank."""
    if not spec.use_rslora:
        return spec
    return replace(spec, alpha=spec.scale * spec.rank, use_rslora=False)


def stated_fields(spec: ModelSpec) -> dict[str, Any]:
    """Returns the fields that a spec does not leave open, by name."""
    unset = spec.unset if isinstance(spec, PartialSpec) else frozenset()
    values = vars(plain_spec(spec))
    return {
        name: value for name, value in values.items() if name not in unset and value is not None
    }


def may_adapt_head(spec: ModelSpec) -> bool:
    """Returns whether a model of this spec adapts the output head, or may yet decide to."""
    return bool(stated_fields(spec).get("train_unembed", True))


def plain_spec(spec: ModelSpec) -> ModelSpec:
    """Returns the spec as a plain `ModelSpec`, in which every field is taken as it stands."""
    return ModelSpec(**{each.name: getattr(spec, each.name) for each in fields(ModelSpec)})


@dataclass(frozen=True, eq=False)
class Weights:
    """An immutable version of a model's weights, which lives as long as something refers to it.

    `tensors` holds fp32 arrays under Hugging Face names:

    - For LoRA, `<module>.lora_A.weight` [rank, in] and `<module>.lora_B.weight` [out, rank]. A
      stack of experts counts as one module, such as `mlp.experts.down_proj`, and its factors have
      the expert as a first axis.
    - For full fine-tuning, each parameter of the language model. Tied ones are under their first
      name.
    - For a critic, also `value_head.weight` [1, hidden_size] and `value_head.bias` [1].

    `text_names` says that the base model's own files have its layers under `LANGUAGE_MODEL`. For
    such a model, tinker-cookbook adds that prefix to an adapter's names. The adapter is therefore
    stored without it, under the names that a text-only model would have.

    `base_fingerprint` identifies the base model that the weights were trained on, if it is known.
    `base_quantization` is the quantization that the base model was given as it loaded, if any.
    """

    spec: ModelSpec
    tensors: Mapping[str, Array]
    version: int = field(default_factory=lambda: next(_versions))
    text_names: bool = False
    base_fingerprint: str | None = None
    chat: ChatFormat = field(default_factory=ChatFormat)
    base_quantization: str | None = None

    @property
    def modules(self) -> set[str]:
        """The names of the modules that have LoRA factors."""
        return lora_modules(self.tensors)


def lora_modules(tensor_names: Iterable[str]) -> set[str]:
    """Returns the names of the modules that have a LoRA factor among these tensors."""
    return {name.rpartition(".lora_")[0] for name in tensor_names if ".lora_" in name}


@dataclass(eq=False)
class InFlightWeights:
    """Weights that change during sampling. A sample uses a new `latest` from its next token."""

    latest: Weights


# The weights to sample from. None stands for the base model.
Policy: TypeAlias = Weights | InFlightWeights | None


@dataclass(frozen=True, eq=False)
class OptimizerState:
    """AdamW's step count and moments. The moments are under the names of the weights."""

    steps: int
    exp_avg: Mapping[str, Array]
    exp_avg_sq: Mapping[str, Array]


@dataclass(frozen=True, eq=False)
class ModelState:
    """A model's weights and training state on the host, as they are saved, loaded and offloaded."""

    weights: Weights
    optimizer: OptimizerState | None = None
    # The gradient accumulated since the last optimizer step. A user's checkpoint never has one.
    gradient: Mapping[str, Array] | None = None

    def with_chat(self, chat: ChatFormat) -> "ModelState":
        """Returns the same state with another chat format."""
        return replace(self, weights=replace(self.weights, chat=chat))
