"""The PyTorch backend on a group of workers, sharded by FSDP2 and perhaps split by tensor parallelism."""
