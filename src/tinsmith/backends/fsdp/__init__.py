"""`--backend fsdp`: the PyTorch backend on a worker group, with FSDP2 and tensor parallelism."""
