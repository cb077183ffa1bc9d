"""The keys of the inference config that describe the servers which we start."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tinsmith.backends.vllm.managed import engine_args
from tinsmith.core.errors import UserError


@dataclass(frozen=True)
class ManagedSettings:
    replicas: int
    """How many servers to start. Each lies on one node, with its `tensor_parallel_size` times its
    `pipeline_parallel_size` GPUs."""
    colocate: bool = False
    """Uses the trainer's GPUs, in turns. Otherwise the servers get GPUs that the trainer does not have."""
    engine_args: Mapping[str, Any] = field(default_factory=dict)
    """vLLM's own arguments."""
    executable: str = "vllm"
    """A path that every node has, or a name that is looked for beside Python and then on the `PATH`."""

    def __post_init__(self) -> None:
        if type(self.replicas) is not int or self.replicas < 1:
            raise UserError(f"replicas must be a positive integer, not {self.replicas!r:.80}")
        if not isinstance(self.colocate, bool):
            raise UserError(f"colocate must be true or false, not {self.colocate!r:.80}")
        if not (isinstance(self.executable, str) and self.executable):
            raise UserError(
                "executable must be the name or path of the vllm program, "
                f"not {self.executable!r:.80}"
            )
        object.__setattr__(self, "engine_args", engine_args.validate(self.engine_args))
