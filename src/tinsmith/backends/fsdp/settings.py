"""The keys of `--backend-config` for `--backend fsdp`: the PyTorch backend's, and two more."""

from dataclasses import dataclass

from tinsmith.backends.torch.settings import TorchSettings
from tinsmith.core.errors import UserError


@dataclass(frozen=True)
class FsdpSettings(TorchSettings):
    workers: int | None = None
    """Processes, each with a GPU on CUDA. A multiple of `tensor_parallel_size`, and unset, just that many."""
    tensor_parallel_size: int = 1
    """The workers of one replica, which run the same tokens and split each layer."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if (ways := self.tensor_parallel_size) is None:
            raise UserError("tensor_parallel_size must be a positive integer, not null")
        if self.world_size % ways:
            raise UserError(
                f"workers is {self.workers}, but it must be a multiple of tensor_parallel_size, "
                f"{ways}"
            )

    @property
    def world_size(self) -> int:
        return self.workers or self.tensor_parallel_size
