"""The Megatron backend's keys of `--backend-config`, and the models and sizes that it can run."""

import math
from typing import Any, Self

from pydantic import PositiveInt, model_validator

from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.errors import UserError

_MODEL_TYPES = ("llama", "qwen3", "qwen3_moe")
# The frequencies of the other RoPE types change with the length of a batch.
_STATIC_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


class MegatronSettings(TorchSettings):
    """The number of Megatron workers, and the ways in which they split the model."""

    workers: PositiveInt | None = None
    """The number of processes. Unset, it is the fewest that the parallel sizes need. A multiple of
    that gives data parallelism."""
    tensor_parallel_size: PositiveInt = 1
    """Splits attention heads, dense MLPs and the vocabulary, and between layers the tokens. It must
    divide the key-value heads and the MLP's intermediate size. The vocabulary may have any size."""
    pipeline_parallel_size: PositiveInt = 1
    """Splits the layers into equal stages, so it must divide their number."""
    expert_parallel_size: PositiveInt = 1
    """Splits the experts, and must divide their number. Nothing else splits a layer's experts."""

    @model_validator(mode="after")
    def _check_workers(self) -> Self:
        if self.world_size % self._min_workers:
            raise ValueError(
                f"workers is {self.workers}, but these sizes need a multiple of "
                f"{self._min_workers}: pipeline_parallel_size times the least common multiple of "
                "tensor_parallel_size and expert_parallel_size"
            )
        return self

    @property
    def world_size(self) -> int:
        return self.workers or self._min_workers

    @property
    def _min_workers(self) -> int:
        # The same workers of a stage split its attention in one way and its experts in another.
        workers_per_stage = math.lcm(self.tensor_parallel_size, self.expert_parallel_size)
        return self.pipeline_parallel_size * workers_per_stage

    def check_model(self, name: str, config: Any) -> None:
        """Raises `UserError` unless these sizes can run the model with this Hugging Face config."""
        reason = _why_unsupported(config)
        if reason:
            raise UserError(
                f"the megatron backend cannot run {name}, because {reason}. Use --backend fsdp"
            )
        num_experts = getattr(config, "num_experts", 0)
        if self.expert_parallel_size > 1 and not num_experts:
            raise UserError(
                f"expert_parallel_size is {self.expert_parallel_size}, but {name} has no experts"
            )

        def check_divides(key: str, count: int, what: str) -> None:
            size = getattr(self, key)
            if count % size:
                raise UserError(f"{key} is {size}, but it must divide the {count} {what} of {name}")

        check_divides("tensor_parallel_size", config.num_key_value_heads, "key-value heads")
        check_divides("tensor_parallel_size", config.intermediate_size, "units in an MLP")
        check_divides("pipeline_parallel_size", config.num_hidden_layers, "layers")
        check_divides("expert_parallel_size", num_experts, "experts")


def _why_unsupported(config: Any) -> str | None:
    """Returns why the backend cannot compute a model exactly, or None if it can."""
    if config.model_type not in _MODEL_TYPES:
        return f"it is a {config.model_type} model, and not one of {', '.join(_MODEL_TYPES)}"
    for key in ("attention_bias", "mlp_bias", "sliding_window"):
        if getattr(config, key, None):
            return f"its config sets {key}"
    if config.hidden_act != "silu":
        return f"its hidden_act is {config.hidden_act}, and not silu"
    rope_type = config.rope_parameters["rope_type"]
    if rope_type not in _STATIC_ROPE_TYPES:
        return f"its rope_type is {rope_type}, and not one of {', '.join(_STATIC_ROPE_TYPES)}"
    return None
