"""The JAX backend's keys of `--backend-config`, under SkyRL's names where it has them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from tinsmith.backends.common.settings import BackendSettings
from tinsmith.core.errors import UserError

MESH_KEYS = ("fully_sharded_data_parallel_size", "expert_parallel_size", "tensor_parallel_size")

_NO_RAY = "Use coordinator_address and num_processes for several hosts, or --backend fsdp for Ray"
# SkyRL's keys for what is not done here: the value that asks for nothing, and what to do in the place of any other.
_NOT_OFFERED: Mapping[str, tuple[object, str]] = {
    "enforce_eager": (
        False,
        "To debug without compilation, set JAX_DISABLE_JIT=1 in the environment",
    ),
    "mhc_expansion_rate": (
        1,
        "No other backend or PEFT could load such a model. Raise the rank, or use rank 0",
    ),
    "use_ray": (False, _NO_RAY),
    "ray_actor_options": ({}, _NO_RAY),
    "ray_pg_bundles": ([], _NO_RAY),
}
_ZERO_IS_NO_LIMIT = ("train_micro_batch_size", "sample_max_num_sequences", "loss_chunk_size")


@dataclass(frozen=True)
class JaxSettings(BackendSettings):
    fully_sharded_data_parallel_size: int = 1
    """Cuts a request's sequences, and each matrix, which is gathered while its layer runs. It must divide the hidden
    size."""
    expert_parallel_size: int = 1
    """Cuts the experts, and must divide their number."""
    tensor_parallel_size: int = 1
    """Cuts attention's heads, the units of MLPs and experts, and the vocabulary if it divides that. It must divide
    those units and the key-value heads."""
    shard_attention_heads: bool = True
    """False leaves attention whole, for a model with fewer key-value heads than `tensor_parallel_size`."""
    max_lora_adapters: int | None = None
    """Adapters in training on the devices at once. For one more, the server parks the one that was used longest ago."""
    max_lora_rank: int | None = None
    """A higher rank is refused. Each adapter takes only the memory of its own rank."""
    train_micro_batch_size: int = 0
    """The most sequences in a micro-batch, over all replicas. 0 is no limit."""
    sample_max_num_sequences: int = 0
    """SkyRL's name for `max_batch_sequences`. 0 leaves that as it is."""
    loss_chunk_size: int | None = None
    """Positions whose logits a replica holds at once. 0 is a whole micro-batch. Unset, 128 on a CPU and 1,024
    elsewhere."""
    coordinator_address: str | None = None
    """For several hosts: `HOST:PORT` on this one, which the others' `tinsmith worker` joins."""
    num_processes: int | None = None
    """For several hosts: how many there are, with this one."""

    _NOT_COUNTS = ("shard_attention_heads", "coordinator_address", *_ZERO_IS_NO_LIMIT)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in (*MESH_KEYS, "train_micro_batch_size"):
            if getattr(self, name) is None:
                raise UserError(f"{name} must be a positive integer, not null")
        for name in _ZERO_IS_NO_LIMIT:
            if (value := getattr(self, name)) is not None and (type(value) is not int or value < 0):
                raise UserError(
                    f"{name} must be a positive integer, or 0 for no limit, not {value!r}"
                )
        if not isinstance(self.shard_attention_heads, bool):
            raise UserError(
                f"shard_attention_heads must be true or false, not {self.shard_attention_heads!r}"
            )
        if sequences := self.sample_max_num_sequences:
            if self.max_batch_sequences not in (None, sequences):
                raise UserError(
                    "sample_max_num_sequences is another name for max_batch_sequences, "
                    "so give only one"
                )
            object.__setattr__(self, "max_batch_sequences", sequences)
        if (self.coordinator_address is None) != (self.num_processes is None):
            raise UserError(
                "coordinator_address and num_processes go together, so give both or neither"
            )
        if (address := self.coordinator_address) is not None:
            host, _, port = str(address).rpartition(":")
            if not (
                isinstance(address, str) and host and port.isdecimal() and 0 < int(port) < 2**16
            ):
                raise UserError(f"coordinator_address must be host:port, not {address!r}")

    @classmethod
    def from_mapping(cls, config: Mapping[str, Any]) -> Self:
        for name, (idle, remedy) in _NOT_OFFERED.items():
            if config.get(name) not in (None, idle):
                raise UserError(f"--backend-config: SkyRL's {name} is not offered here. {remedy}")
        return super().from_mapping(
            {name: value for name, value in config.items() if name not in _NOT_OFFERED}
        )
