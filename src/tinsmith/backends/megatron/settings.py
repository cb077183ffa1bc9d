"""The Megatron backend's keys of `--backend-config`, and the models and sizes that it can run."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.errors import UserError

_FAMILIES = ("llama", "qwen3", "qwen3_moe")
_FIXED_ROPES = ("default", "linear", "llama3", "yarn")  # the others change with a batch's length


@dataclass(frozen=True)
class MegatronSettings(TorchSettings):
    workers: int | None = None
    """Unset, the fewest that the sizes need. A multiple of that gives data parallelism."""
    tensor_parallel_size: int = 1
    """Splits attention heads, dense MLPs and the vocabulary, and between layers the tokens. It must divide the
    key-value heads and the MLP's width. The vocabulary may have any size."""
    pipeline_parallel_size: int = 1
    """Splits the layers into equal stages, so it must divide their number."""
    expert_parallel_size: int = 1
    """Splits the experts, and must divide their number. Nothing else splits a layer's experts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in dataclasses.asdict(self).items():
            if name.endswith("_size") and value is None:
                raise UserError(f"{name} must be a positive integer, not null")
        if self.world_size % self._fewest:
            raise UserError(
                f"workers is {self.workers}, but these sizes need a multiple of {self._fewest}: "
                "pipeline_parallel_size "
                "times the least common multiple of tensor_parallel_size and expert_parallel_size"
            )

    @property
    def world_size(self) -> int:
        return self.workers or self._fewest

    @property
    def _fewest(self) -> int:
        """The same workers of a stage split its attention one way and its experts another."""
        return self.pipeline_parallel_size * math.lcm(
            self.tensor_parallel_size, self.expert_parallel_size
        )

    def check_runs(self, name: str, config: Any) -> None:
        """Raises `UserError` unless a model with this `transformers` config can be run exactly, at these sizes."""
        if reason := _unsupported(config):
            raise UserError(
                f"the megatron backend cannot run {name}, because {reason}. Use --backend fsdp"
            )
        experts = getattr(config, "num_experts", 0)
        if self.expert_parallel_size > 1 and not experts:
            raise UserError(
                f"expert_parallel_size is {self.expert_parallel_size}, but {name} has no experts"
            )
        for key, count, what in (
            ("tensor_parallel_size", config.num_key_value_heads, "key-value heads"),
            ("tensor_parallel_size", config.intermediate_size, "units in an MLP"),
            ("pipeline_parallel_size", config.num_hidden_layers, "layers"),
            ("expert_parallel_size", experts, "experts"),
        ):
            if count % (size := getattr(self, key)):
                raise UserError(f"{key} is {size}, but it must divide the {count} {what} of {name}")


def _unsupported(config: Any) -> str | None:
    if config.model_type not in _FAMILIES:
        return f"it is a {config.model_type} model, and not one of {', '.join(_FAMILIES)}"
    for key in ("attention_bias", "mlp_bias", "sliding_window"):
        if getattr(config, key, None):
            return f"its config sets {key}"
    if config.hidden_act != "silu":
        return f"its hidden_act is {config.hidden_act}, and not silu"
    if (rope := config.rope_parameters["rope_type"]) not in _FIXED_ROPES:
        return f"its rope_type is {rope}, and not one of {', '.join(_FIXED_ROPES)}"
    return None
