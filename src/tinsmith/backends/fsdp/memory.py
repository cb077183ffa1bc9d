"""The memory that an FSDP worker sets aside for a model, which the memory estimate also counts."""

from tinsmith.core.weights import ModelSpec
from tinsmith.formats.parameter_layout import FLOAT32_BYTES


def request_bytes(spec: ModelSpec, dtype_bytes: int, shard_size: int, adapter_size: int) -> int:
    """Returns what a `forward_backward` holds beside the train state.

    The worker has `shard_size` of the trained numbers, and gathers `adapter_size` of them whole.
    """
    # The whole adapter is gathered in the model's dtype, and its gradient is in fp32.
    bytes_per_adapter_entry = dtype_bytes + FLOAT32_BYTES
    if spec.value_head and dtype_bytes < FLOAT32_BYTES:
        bytes_per_adapter_entry += FLOAT32_BYTES  # A critic is gathered in fp32, then cast.
    # Full fine-tuning sets the base model's shards aside, and FSDP has a gradient of its own.
    swap_bytes = 0 if spec.is_lora else 2 * dtype_bytes * shard_size
    return bytes_per_adapter_entry * adapter_size + swap_bytes
