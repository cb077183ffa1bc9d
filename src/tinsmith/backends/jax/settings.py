"""The JAX backend's keys of `--backend-config`, under SkyRL's names where it has them."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from pydantic import NonNegativeInt, PositiveInt, field_validator, model_validator

from tinsmith.backends.common.settings import BackendSettings
from tinsmith.core.errors import UserError

MESH_KEYS = ("fully_sharded_data_parallel_size", "expert_parallel_size", "tensor_parallel_size")


class _UnsupportedKey(NamedTuple):
    """A key of SkyRL's for a feature that this backend lacks."""

    off_value: object  # The value that leaves the feature off, which is accepted.
    remedy: str  # What to do instead, for a user who gives any other value.


_NO_RAY = "Use coordinator_address and num_processes for several hosts, or --backend fsdp for Ray"
_UNSUPPORTED_KEYS = {
    "enforce_eager": _UnsupportedKey(
        False, "To debug without compilation, set JAX_DISABLE_JIT=1 in the environment"
    ),
    "mhc_expansion_rate": _UnsupportedKey(
        1, "No other backend or PEFT could load such a model. Raise the rank, or use rank 0"
    ),
    "use_ray": _UnsupportedKey(False, _NO_RAY),
    "ray_actor_options": _UnsupportedKey({}, _NO_RAY),
    "ray_pg_bundles": _UnsupportedKey([], _NO_RAY),
}


class JaxSettings(BackendSettings):
    """The shape of the device mesh, the limits on batches and adapters, and the hosts."""

    fully_sharded_data_parallel_size: PositiveInt = 1
    """Shards a request's sequences, and each matrix, which is gathered while its layer runs. It
    must divide the hidden size."""
    expert_parallel_size: PositiveInt = 1
    """Shards the experts, and must divide their number."""
    tensor_parallel_size: PositiveInt = 1
    """Shards the attention heads, the intermediate size of MLPs and experts, and the vocabulary if
    it divides that. It must divide those intermediate sizes and the key-value heads."""
    shard_attention_heads: bool = True
    """False leaves attention unsharded, for a model with fewer key-value heads than
    `tensor_parallel_size`."""
    max_lora_adapters: PositiveInt | None = None
    """The most adapters in training on the devices at once. For one more, the server offloads the
    least recently used."""
    max_lora_rank: PositiveInt | None = None
    """A higher rank is refused. Each adapter takes only the memory of its own rank."""
    train_micro_batch_size: NonNegativeInt = 0
    """The most sequences in a micro-batch, over all replicas. 0 is no limit."""
    sample_max_num_sequences: NonNegativeInt | None = 0
    """SkyRL's name for `max_batch_sequences`. 0 leaves that as it is."""
    loss_chunk_size: NonNegativeInt | None = None
    """The number of positions whose logits a replica holds at once. 0 is a whole micro-batch.
    Unset, it is 128 on a CPU and 1,024 elsewhere."""
    coordinator_address: str | None = None
    """For several hosts: `HOST:PORT` on this one, which the others' `tinsmith worker` joins."""
    num_processes: PositiveInt | None = None
    """For several hosts: how many there are, with this one."""

    @field_validator("coordinator_address")
    @classmethod
    def _check_address(cls, address: str | None) -> str | None:
        if address is not None:
            host, _, port = address.rpartition(":")
            if not (host and port.isdecimal() and 0 < int(port) < 2**16):
                raise ValueError(f"must be host:port, not {address!r}")
        return address

    @model_validator(mode="after")
    def _apply_sequence_limit_alias(self) -> Self:
        if self.sample_max_num_sequences:
            if self.max_batch_sequences not in (None, self.sample_max_num_sequences):
                raise ValueError(
                    "sample_max_num_sequences is another name for max_batch_sequences, "
                    "so give only one"
                )
            object.__setattr__(self, "max_batch_sequences", self.sample_max_num_sequences)
        return self

    @model_validator(mode="after")
    def _check_hosts(self) -> Self:
        if (self.coordinator_address is None) != (self.num_processes is None):
            raise ValueError(
                "coordinator_address and num_processes go together, so give both or neither"
            )
        return self

    @classmethod
    def from_mapping(cls, config: Mapping[str, Any]) -> Self:
        """Validates a user's backend config, which may switch SkyRL's other features off."""
        supported = dict(config)
        for key, unsupported in _UNSUPPORTED_KEYS.items():
            if supported.pop(key, None) not in (None, unsupported.off_value):
                raise UserError(
                    f"--backend-config: SkyRL's {key} is not offered here. {unsupported.remedy}"
                )
        return super().from_mapping(supported)
