"""The `[lora]` table, which says which weights are trained."""

from typing import Self

from pydantic import Field, model_validator

from tinsmith.core import limits
from tinsmith.core.lora_options import Alpha, RefusesVariants, TargetModulesSetting
from tinsmith.core.weights import ALL_LINEAR, DEFAULT_ALPHA, LM_HEAD, PartialSpec, TargetModules


class LoraSettings(RefusesVariants):
    """Which weights are trained. With a `checkpoint`, a key that is left out is as that has it."""

    rank: int = Field(32, ge=0, le=limits.MAX_RANK)
    """0 is full fine-tuning."""
    alpha: Alpha = DEFAULT_ALPHA
    """PEFT's `lora_alpha`. An adapter's output is multiplied by `alpha / rank`."""
    use_rslora: bool = False
    """Multiplies it by `alpha / sqrt(rank)` instead."""
    target_modules: TargetModulesSetting | None = None
    """The layers to adapt, as in PEFT: a list of the ends of their names, a regular expression for
    whole names, or `"all-linear"`. Unset, every layer of the groups below.
    """
    train_attn: bool = True
    """Adapts attention. If false, it overrules `target_modules`."""
    train_mlp: bool = True
    """Adapts the MLPs and the experts. If false, it overrules `target_modules`."""
    train_unembed: bool | None = None
    """Adapts the output head, which unties a merged model's embeddings. Unset, it is as the
    `checkpoint` has it, or on only where `target_modules` names it or SFT has to teach an end of
    turn that the base model has never seen.
    """

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if not self.rank:
            self.reject_ineffective(
                ["alpha", "use_rslora", "target_modules", "train_attn", "train_mlp"],
                "rank is above 0: full fine-tuning trains every weight",
            )
        elif not (self.train_attn or self.train_mlp or self._allows_head):
            raise ValueError("one of train_attn, train_mlp and train_unembed must be true")
        return self

    @property
    def unset_keys(self) -> frozenset[str]:
        """The keys that the user has left out, which a checkpoint decides."""
        given = self.model_dump(exclude_unset=True, exclude_none=True)
        return frozenset(type(self).model_fields.keys() - given.keys())

    def spec(self, seed: int, *, value_head: bool = False) -> PartialSpec:
        """Returns the model to ask a service for. A critic has a `value_head`."""
        return PartialSpec(
            self.rank,
            seed,
            self.train_attn,
            self.train_mlp,
            self._allows_head or not self.rank,
            value_head,
            alpha=self.alpha,
            use_rslora=self.use_rslora,
            target_modules=self._spec_targets(),
            unset=self.unset_keys,
        )

    @property
    def _allows_head(self) -> bool:
        if self.train_unembed is None:
            return self.target_modules is not None  # They then say whether it is adapted.
        return self.train_unembed

    def _spec_targets(self) -> TargetModules | None:
        """Returns `target_modules`, with the output head added if `train_unembed` asks for it."""
        targets = self.target_modules
        if isinstance(targets, list):
            return tuple(dict.fromkeys([*targets, LM_HEAD] if self.train_unembed else targets))
        if targets is None or not self.train_unembed:
            return targets
        return (targets, LM_HEAD) if targets.lower() == ALL_LINEAR else f"{targets}|{LM_HEAD}"
