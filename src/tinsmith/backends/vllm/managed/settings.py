"""The keys of the inference config that describe the vLLM servers which Tinsmith starts."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field, PositiveInt, field_validator

from tinsmith.backends.vllm.managed import engine_args
from tinsmith.core.settings import Settings


class ManagedSettings(Settings):
    """How many vLLM servers to start, where, and with which arguments."""

    replicas: PositiveInt
    """How many servers to start. Each is on one node, and has its `tensor_parallel_size` times its
    `pipeline_parallel_size` GPUs."""
    colocate: bool = False
    """The servers share the trainer's GPUs, and alternate with it. Otherwise they get GPUs that the
    trainer does not have."""
    engine_args: Mapping[str, Any] = Field(default_factory=dict)
    """vLLM's own arguments."""
    executable: str = Field(default="vllm", min_length=1)
    """A path that every node has, or a name that is looked for beside Python and then on the
    `PATH`."""

    @field_validator("engine_args", mode="before")
    @classmethod
    def _validate_engine_args(cls, arguments: object) -> dict[str, Any]:
        return engine_args.validate(arguments)
