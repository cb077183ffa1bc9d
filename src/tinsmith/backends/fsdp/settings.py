"""The keys of `--backend-config` for `--backend fsdp`: the PyTorch backend's, and two more."""

from typing import Self

from pydantic import PositiveInt, model_validator

from tinsmith.backends.torch.settings import TorchSettings


class FsdpSettings(TorchSettings):
    """The number of FSDP workers, and how they are divided into replicas."""

    workers: PositiveInt | None = None
    """The number of processes, each with a GPU on CUDA. It must be a multiple of
    `tensor_parallel_size`, and unset, it is equal to that."""
    tensor_parallel_size: PositiveInt = 1
    """The number of workers in one replica, which run the same tokens and split each layer."""

    @model_validator(mode="after")
    def _check_workers(self) -> Self:
        if self.world_size % self.tensor_parallel_size:
            raise ValueError(
                f"workers is {self.workers}, but it must be a multiple of tensor_parallel_size, "
                f"{self.tensor_parallel_size}"
            )
        return self

    @property
    def world_size(self) -> int:
        return self.workers or self.tensor_parallel_size
