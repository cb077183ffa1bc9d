"""Runs a backend as a group of worker processes on Ray, for `--backend fsdp` and `megatron`.

The server's process is the driver. `backend.py` is the `Backend` that it sees, `worker_group.py`
makes its RPCs, and `recovery.py` restarts the workers after a fault. Each worker process holds a
`Worker` (`worker.py`), which wraps the backend's own `Rank` (`rank.py`).

A *replica* here is one data-parallel copy of the model, which may span several workers. A `pause`
is a function that the driver keeps calling while it waits, so that the sampler can take steps.

`collectives.py` and `micro_batch_sizing.py` are for the ranks of both backends, and do not use Ray.
`connection.py` and `placement.py` also serve managed vLLM.
"""
