"""Runs a backend as a group of worker processes on Ray, for `--backend fsdp` and `megatron`.

The server's process is the driver. `backend.py` is the `Backend` that it sees, `worker_group.py`
makes its RPCs, and `recovery.py` restarts the workers after a fault. Each worker process holds a
`Worker` (`worker.py`), which wraps the backend's own `Rank` (`rank.py`).
"""
