"""Models and their weights, in a form that belongs to no framework."""

import itertools
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Literal, Protocol, TypeAlias, get_args

from tinsmith.core.chat_format import ChatFormat
from tinsmith.core.errors import UserError
from tinsmith.core.training import Array

LORA_ALPHA = 32
BASE_VERSION = 0
VALUE_HEAD = "value_head"
LANGUAGE_MODEL = "model.language_model"  # in most vision models

# The settings of a `ModelSpec` that each choose a kind of layer.
Group: TypeAlias = Literal["train_attn", "train_mlp", "train_unembed"]
GROUPS: tuple[Group, ...] = get_args(Group)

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
    fingerprint: str | None = field(
        default=None, compare=False
    )  # set by a backend whose files are on other machines


class BaseLayers(Protocol):
    """What an adapter made elsewhere must fit. Any thread may use it."""

    @property
    def groups(self) -> Mapping[str, Group]:
        """Each layer that LoRA reaches, by its name."""

    @property
    def text_names(self) -> bool:
        """As in `Weights`."""

    def head_has(self, parameter: str, values: Array) -> bool:
        """Whether these are the output head's `weight` or `bias`, but for rounding."""


@dataclass(frozen=True)
class ModelSpec:
    """A tenant of the base model: a LoRA adapter or, with rank 0, a whole copy of its weights."""

    rank: int = 32
    seed: int = 0
    train_attn: bool = True
    train_mlp: bool = True
    train_unembed: bool = True
    value_head: bool = False
    modules: tuple[str, ...] | None = (
        None  # narrows the three groups to these layers, for an adapter made elsewhere
    )

    def __post_init__(self) -> None:
        if self.modules is not None:
            object.__setattr__(self, "modules", tuple(self.modules))

    @property
    def is_lora(self) -> bool:
        return self.rank != 0

    def check_takes(self, saved: "ModelSpec", *, optimizer: bool) -> None:
        """Raises `UserError` unless a model of this spec can go on from a checkpoint of that one."""
        for name in ("rank", *(GROUPS if self.is_lora else ())):
            if (found := getattr(saved, name)) != (asked := getattr(self, name)):
                raise UserError(
                    f"it has {name} = {found}, but {name} = {asked} was asked for".lower()
                )
        if saved.value_head and not self.value_head:
            raise UserError("it is a critic's, with a value head")
        if optimizer and self.value_head and not saved.value_head:
            raise UserError(
                "it has no value head, so a critic can take its weights but not its optimizer"
            )


class AutoHeadSpec(ModelSpec):
    """Leaves `train_unembed` to the checkpoint that a model starts from, or else to what its end of turn needs."""

    def check_takes(self, saved: ModelSpec, *, optimizer: bool) -> None:
        replace(plain_spec(self), train_unembed=saved.train_unembed).check_takes(
            saved, optimizer=optimizer
        )


def may_adapt_head(spec: ModelSpec) -> bool:
    return spec.train_unembed or isinstance(spec, AutoHeadSpec)


def plain_spec(spec: ModelSpec) -> ModelSpec:
    """Returns the spec with every choice made, as a model or a checkpoint has it."""
    return ModelSpec(**asdict(spec))


@dataclass(frozen=True, eq=False)
class Weights:
    """An immutable version of a tenant's weights, which lives for as long as something refers to it.

    `tensors` holds fp32 arrays under Hugging Face names:

    - For LoRA, `<module>.lora_A.weight` [rank, in] and `<module>.lora_B.weight` [out, rank]. A stack of experts counts
      as one module, such as `mlp.experts.down_proj`, and its factors have the expert as a first axis.
    - For full fine-tuning, each parameter of the language model, with tied ones under their first name.
    - For a critic, also `value_head.weight` [1, width] and `value_head.bias` [1].

    `text_names` says that the base model's own files have its layers under `LANGUAGE_MODEL`. The cookbook then adds
    that part to an adapter's names, so the adapter is stored without it, under the names that a text model would have.

    `base_fingerprint` identifies the base model that they were trained on, where that is known.
    """

    spec: ModelSpec
    tensors: Mapping[str, Array]
    version: int = field(default_factory=lambda: next(_versions))
    text_names: bool = False
    base_fingerprint: str | None = None
    chat: ChatFormat = field(default_factory=ChatFormat)

    @property
    def modules(self) -> set[str]:
        return {name.rpartition(".lora_")[0] for name in self.tensors if ".lora_" in name}


@dataclass(eq=False)
class InFlight:
    """Weights that move on. A sample in progress takes up a new `latest` at its next token."""

    latest: Weights


# What a sample is drawn from. None is the base model.
Policy: TypeAlias = Weights | InFlight | None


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

    def with_chat(self, chat: ChatFormat) -> "ModelState":
        return replace(self, weights=replace(self.weights, chat=chat))
