"""The memory that a Megatron worker sets aside for a model, which the estimate also counts."""


def request_bytes(dtype_bytes: int, shard_size: int) -> int:
    """Returns what a `forward_backward` holds beside a train state of `shard_size` numbers.

    That is the weights in the model's dtype, and at most as much again in fused layers.
    """
    return 2 * dtype_bytes * shard_size
